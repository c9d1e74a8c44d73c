"""Reads a model's files as a `Source`: a graph with its signatures and state. Each format has a package here."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.frontends import tensorflow
from tensorkiln.frontends.keras.recognition import keras_file
from tensorkiln.frontends.source import Source

__all__ = ["read_source"]


def read_source(
    path: Path, tags: Collection[str] | None, checkpoint: Path | None, cache: DiskCache | None = None
) -> Source:
    """A `cache` spares a later process the parsing of a graph."""
    if file := keras_file(path):
        from tensorkiln.frontends.keras import source  # Only a Keras file needs the layers.

        return source.read_source(file, tags, checkpoint)
    return tensorflow.read_source(path, tags, checkpoint, cache)
