"""Rewrites of a model's graph, by structure alone."""
