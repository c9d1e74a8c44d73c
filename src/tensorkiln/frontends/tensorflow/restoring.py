"""Reads a checkpoint's tensors for the variables and tables that a saver binds them to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest
from tensorkiln.formats import checkpoints
from tensorkiln.frontends.specs import TensorSpec, declared_spec, fits, shape_text
from tensorkiln.frontends.state import SavedState, SetupStep
from tensorkiln.frontends.tensorflow.saver import Binding, Entry, Restorer
from tensorkiln.graph.nodes import Node
from tensorkiln.support.buffers import aligned_copy
from tensorkiln.support.files import quoted


class CheckpointReader:
    """Reads each tensor of a checkpoint once, however many parts it has. One that has a single use is not copied."""

    def __init__(self, prefix: Path) -> None:
        self.prefix, self.tensors = prefix, checkpoints.read(prefix)
        self._partitioned: dict[str, Array] = {}
        self._taken: set[str] = set()

    def state_for(self, restorer: Restorer) -> SavedState:
        """Matches the checkpoint to what `restorer` asks for."""
        graph, writes, entries = restorer.graph, restorer.other_writes, restorer.entries
        setup = SetupStep(graph, writes, list(entries), lambda tensor: self._take(entries[tensor])) if writes else None
        return SavedState(self._values(restorer.bindings), setup, self.tensors.digest)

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
            value = aligned_copy(self.tensors[key]) if key in self._taken else self.tensors[key]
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
