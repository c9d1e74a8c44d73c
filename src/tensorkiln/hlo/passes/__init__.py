"""Transformations of HLO. Each takes a computation and returns one that gives the same results."""
