"""Tables and pictures for people to read."""
