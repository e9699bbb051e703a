"""Readers, and the built-in synthetic graphs."""

from hetkern.data import synthetic
from hetkern.data.formats import load

__all__ = ["load", "synthetic"]
