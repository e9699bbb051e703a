"""Readers, and the built-in synthetic graphs."""

from hetkern.data import synthetic
from hetkern.data.formats import from_tables, load

__all__ = ["from_tables", "load", "synthetic"]
