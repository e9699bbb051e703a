"""Timing, and the peers that hetkern is timed beside."""
