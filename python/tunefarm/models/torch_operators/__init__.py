"""A converter for each of PyTorch's core operators, and for a few that their decomposition would slow down.

A converter takes the operator's arguments. It is also given those of `faults`, `dtype` and `shape` (of the
result) and `source` (the operator's node) that it names as keywords.
"""
