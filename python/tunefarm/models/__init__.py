"""Tuning whole models."""
