"""Triton kernels and their launchers. Imported as `hetkern.kernels`."""
