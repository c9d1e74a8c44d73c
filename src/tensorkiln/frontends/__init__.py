"""Reads a model's files as a `Source`: a graph with its signatures and state. Each format has a package here."""

from tensorkiln.frontends.tensorflow import read_source

__all__ = ["read_source"]
