"""Random walks, neighbour samplers and loaders."""
