"""Describes a model's state as plain data, for the layer that owns a session to load and to save."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorkiln.dtypes import Array
from tensorkiln.formats.slices import Region
from tensorkiln.formats.tensors import Shape
from tensorkiln.frontends.specs import TensorSpec, declared_spec
from tensorkiln.graph.nodes import Endpoint, Function, Node
from tensorkiln.support.records import dataclass


class VariablePart(NamedTuple):
    node: Node
    region: Region | None = None  # where it lies in a partitioned variable


@dataclass(frozen=True)
class NamedVariable:
    """A variable as the user sees it. It has one part, unless it is partitioned over several nodes."""

    parts: Sequence[VariablePart]
    whole_shape: Shape | None = None  # if it is partitioned
    checks_shape: bool = True  # whether a value must have the shape that the node declares

    @property
    def spec(self) -> TensorSpec:
        declared = declared_spec(self.parts[0].node)
        return TensorSpec(declared.dtype, self.whole_shape or (declared.shape if self.checks_shape else None))


class SetupStep(NamedTuple):
    """Nodes that run once while a model is loaded, such as those that fill its tables."""

    graph: Function
    targets: Sequence[str]
    feeds: Sequence[Endpoint]
    read_feed: Callable[[Endpoint], Array]  # is called only for the feeds of the targets that can run


class SavedState(NamedTuple):
    """The contents of a checkpoint, matched to the graph."""

    values: Iterable[tuple[Node, Array]]  # for variables' nodes; each is read when its turn comes
    setup: SetupStep | None  # restores what is more than a variable's value
    digest: str  # equal for equal checkpoints
    read_ahead: Callable[[int], None] | None = None  # reads the large values at once, on so many threads


class SavePlan(NamedTuple):
    """Says how to write a checkpoint."""

    other_state: Function | None  # computes what is saved besides the variables, such as the contents of tables
    # Takes the checkpoint's path, the variables by name, and the results of `other_state`.
    write: Callable[[Path, Mapping[str, Array], Sequence[Array]], None]
