"""Tells whether a model's variables, tables, queues and seeded random streams have changed."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from tensorkiln.backends.device_arrays import on_host
from tensorkiln.dtypes import Array
from tensorkiln.hlo.table_layout import Block, BucketState
from tensorkiln.ops.resources import Resources, Store, Table, TableContents, Variable


def _stateful(resources: Resources) -> Iterator[tuple[Hashable, object]]:
    """Yields the resources whose state matters: all but unseeded random streams and variables with no value.

    A table stands for its contents.
    """
    for key, item in resources.items.copy().items():
        state = item.contents if isinstance(item, Table) else item
        is_idle = isinstance(state, Variable) and (state.starts_at_random or state.value is None)
        if not (is_idle or isinstance(item, TableContents)):
            yield key, item


def versions(resources: Resources) -> dict[Hashable, object]:
    """Returns a version of each resource. If two calls return equal versions, nothing was written between them."""
    return {key: _version(item) for key, item in _stateful(resources)}


def _version(resource: object) -> object:
    if isinstance(resource, Variable):
        return resource.version
    # Stores do not count their writes, so their versions never match.
    return resource.contents.version if isinstance(resource, Table) else object()


def differences(first: Resources, second: Resources) -> list[str]:
    """Names the resources whose contents differ between two loads of one graph."""
    return sorted({name for name, _ in _contents(first) ^ _contents(second)})


def _contents(resources: Resources) -> set[tuple[str, bytes]]:
    # Not at the top, since only the families of ops that a model uses are imported.
    from tensorkiln.ops.random.streams import has_advanced

    contents = set()
    with resources.lock:
        for key, item in _stateful(resources):
            assert isinstance(key, tuple)
            name = "/".join(filter(None, key[:2]))
            if isinstance(item, Variable) and item.value is not None:
                is_stream = len(key) > 2
                if not is_stream or has_advanced(on_host(item.value)):
                    contents.add((item.name if is_stream else name, _digest([on_host(item.value)])))
            elif isinstance(item, Table) and (entries := _sorted_entries(item)):
                contents.add((name, _digest(entries)))
            elif isinstance(item, Store):
                with item.lock:
                    if held := item.contents():
                        contents.add((name, _digest(held)))
    return contents


def _sorted_entries(table: Table) -> list[Array]:
    cell = table.contents.value
    if cell is None or not len(block := Block(on_host(cell))):
        return []
    keys, values, states, _ = block.entries(table.key, table.value)
    order = np.lexsort(keys.T)
    order = order if states is None else order[states[order] == BucketState.LIVE]
    return [keys[order], values[order]]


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
