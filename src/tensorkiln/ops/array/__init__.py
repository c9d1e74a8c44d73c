"""Ops that shape, cut, join, index and order tensors."""
