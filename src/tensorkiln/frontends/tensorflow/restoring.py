"""Reads a checkpoint's tensors for the variables and tables that a saver binds them to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorkiln import dtypes
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, NotFoundError, OpError, nearest
from tensorkiln.formats import checkpoints
from tensorkiln.frontends.specs import TensorSpec, declared_spec, shape_text
from tensorkiln.frontends.state import SavedState, SetupStep
from tensorkiln.frontends.tensorflow.saver import Binding, Entry, Restorer
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo.types import fits
from tensorkiln.support.buffers import aligned_copy
from tensorkiln.support.files import quoted
from tensorkiln.support.helper_threads import map_with_helpers

_LARGE_BYTES = 256 << 10  # For a smaller tensor, threads would mostly wait for the GIL.
_BYTES_WORTH_A_THREAD = 8 << 20


def _declared_bytes(variable: Node) -> int:
    spec = declared_spec(variable)
    if spec.dtype is None or spec.dtype not in dtypes.PLAIN or spec.shape is None:
        return 0
    return math.prod(size or 0 for size in spec.shape) * spec.dtype.itemsize


class CheckpointReader:
    """Reads each tensor of a checkpoint once, however many parts it has. One that has a single use is not copied."""

    def __init__(self, prefix: Path, cache: DiskCache | None = None) -> None:
        self.prefix, self.tensors = prefix, checkpoints.read(prefix, cache)
        self._partitioned: dict[str, Array] = {}
        self._taken: set[str] = set()
        self._ahead: dict[str, Array] = {}

    def state_for(self, restorer: Restorer) -> SavedState:
        """Matches the checkpoint to what `restorer` asks for."""
        graph, writes, entries = restorer.graph, restorer.other_writes, restorer.entries
        setup = SetupStep(graph, writes, list(entries), lambda tensor: self._take(entries[tensor])) if writes else None
        read_ahead = partial(self._read_ahead, restorer.bindings)
        return SavedState(self._values(restorer.bindings), setup, self.tensors.digest, read_ahead)

    def _read_ahead(self, bindings: Iterable[Binding], threads: int) -> None:
        def read(key: str) -> None:
            with suppress(OpError):  # It is raised again in its turn, so that the first fault is the one reported.
                self._ahead[key] = self.tensors[key]

        sizes = {x.entry.key: _declared_bytes(x.variable) for x in bindings if x.entry.region is None}
        large = [key for key, size in sizes.items() if size >= _LARGE_BYTES and key in self.tensors]
        if (threads := min(threads, sum(sizes[key] for key in large) // _BYTES_WORTH_A_THREAD)) > 1:
            map_with_helpers(read, sorted(large), threads)

    def _values(self, bindings: Iterable[Binding]) -> Iterator[tuple[Node, Array]]:
        for variable, entry, checks_shape in sorted(bindings, key=lambda binding: binding.entry.key):
            spec = declared_spec(variable)
            if spec.dtype in dtypes.ALL:  # No supported op could read any other.
                value = self._take(entry)
                self._require(entry, value, spec if checks_shape else TensorSpec(spec.dtype, None))
                yield variable, value

    def _take(self, entry: Entry) -> Array:
        key = entry.key
        if key not in self.tensors:
            message = f"the checkpoint {quoted(self.prefix)} has no tensor {key!r}"
            raise NotFoundError(message, hint=nearest(key, self.tensors))
        if entry.region is None:
            value = self._ahead.pop(key) if key in self._ahead else self.tensors[key]
            value = aligned_copy(value) if key in self._taken else value
            self._taken.add(key)
            return value
        if key not in self._partitioned:
            self._partitioned = {key: self.tensors[key]}
        whole = self._partitioned[key]
        self._require(entry, whole, TensorSpec(whole.dtype, entry.whole_shape))
        return aligned_copy(whole[entry.region])

    def _require(self, entry: Entry, value: Array, spec: TensorSpec) -> None:
        if value.dtype != spec.dtype or not fits(value.shape, spec.shape):
            raise InvalidArgumentError(
                f"{entry.key!r} is {dtypes.name(value.dtype)} {shape_text(value.shape)} in the checkpoint "
                f"{quoted(self.prefix)}, but the graph needs {spec}"
            )
