"""HAN, HetGNN and their layers."""
