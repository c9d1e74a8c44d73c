"""Arithmetic, reductions and matrix products."""
