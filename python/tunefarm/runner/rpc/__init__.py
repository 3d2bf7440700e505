"""Timing on a farm's devices."""
