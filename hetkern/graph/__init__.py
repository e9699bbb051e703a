"""Graph structure: no parameters."""
