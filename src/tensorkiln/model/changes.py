"""Tells whether a model's variables, tables, queues and seeded random streams have changed."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from tensorkiln.backends.device_arrays import on_host
from tensorkiln.ops.resources import Resources, Variable


def _stateful(resources: Resources) -> Iterator[tuple[Hashable, object]]:
    """Yields the resources whose state matters: all but unseeded random streams and variables with no value."""
    for key, item in resources.items.copy().items():
        if not (isinstance(item, Variable) and (item.starts_at_random or item.value is None)):
            yield key, item


def versions(resources: Resources) -> dict[Hashable, object]:
    """Returns a version of each resource. If two calls return equal versions, nothing was written between them."""
    return {key: _version(item) for key, item in _stateful(resources)}


def _version(resource: object) -> object:
    if isinstance(resource, Variable):
        return resource.version
    # A static table is filled once. Other resources do not count their writes, so their versions never match.
    return getattr(resource, "is_initialized", object())


def differences(first: Resources, second: Resources) -> list[str]:
    """Names the resources whose contents differ between two loads of one graph."""
    return sorted({name for name, _ in _contents(first) ^ _contents(second)})


def _contents(resources: Resources) -> set[tuple[str, bytes]]:
    # Not at the top, since only the families of ops that a model uses are imported.
    from tensorkiln.ops.random.streams import has_advanced
    from tensorkiln.ops.state.queues import Queue
    from tensorkiln.ops.state.tables import Table

    contents = set()
    with resources.lock:
        for key, item in _stateful(resources):
            assert isinstance(key, tuple)
            name = "/".join(filter(None, key[:2]))
            if isinstance(item, Variable) and item.value is not None:
                is_stream = len(key) > 2
                if not is_stream or has_advanced(on_host(item.value)):
                    contents.add((item.name if is_stream else name, _digest([on_host(item.value)])))
            elif isinstance(item, Table) and item.entries:
                with item.lock:
                    contents.add((name, _digest(x for entry in sorted(item.entries.items()) for x in entry)))
            elif isinstance(item, Queue) and (item.elements or item.is_closed):
                with item.lock:
                    contents.add((name, _digest([item.is_closed, *(x for row in item.elements for x in row)])))
    return contents


def _digest(values: Iterable[object]) -> bytes:
    digest = hashlib.sha256()
    for value in values:
        if not isinstance(value, np.ndarray):
            digest.update(f"{value!r},".encode())
        elif value.dtype.hasobject:
            digest.update(f"{value.tolist()!r},".encode())
        else:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.digest()
