"""Spaces of programs for a tensor function, chosen by the structure of its computation."""
