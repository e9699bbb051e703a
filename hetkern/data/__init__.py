"""Readers, and the built-in synthetic graphs."""
