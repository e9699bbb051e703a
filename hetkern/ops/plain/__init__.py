"""The plain torch twin of every op: the fallback, and the float64 path."""
