"""Holds what all the layers of one file share while its graph is built."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field
from typing import TYPE_CHECKING

from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.frontends.keras.emit.tensors import Graph, Tensor, building
from tensorkiln.limits import MAX_DEPTH, MAX_LAYER_CALLS
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.frontends.keras.layers.base import Layer


@dataclass
class Context:
    version: str  # of the Keras that wrote the file
    backend: str | None
    read_vocabulary: Callable[[str], list[str] | None]  # by a layer's location
    graph: Graph = field(default_factory=Graph)
    made: dict[tuple[str, str], Layer] = field(default_factory=dict)  # the latest layer of each class and name
    refusals: list[str] = field(default_factory=list)  # the layers that cannot run, each with the reason
    active: list[Layer] = field(default_factory=list)  # After an error, the last is the one at fault.
    is_training: bool = False  # A call may fix this, as for Monte Carlo dropout.
    is_stateful: bool = False
    states: list[Tensor] = field(default_factory=list)  # the handles of the variables that start as zeros
    updates: list[str] = field(default_factory=list)  # the nodes that write those
    table_initializers: list[str] = field(default_factory=list)
    _calls: int = 0

    def since(self, major: int, minor: int) -> bool:
        return tuple(map(int, re.findall(r"\d{1,9}", self.version)[:2])) >= (major, minor)

    @property
    def is_keras2(self) -> bool:
        return self.version.startswith("2")

    @property
    def sequences_keep_masks(self) -> bool:
        """Tells whether recurrent layers and TimeDistributed hand their masks on."""
        return not self.since(3, 16)

    @property
    def is_multi_backend(self) -> bool:
        """Tells whether the file is from the Keras 2 that was not yet a part of TensorFlow."""
        return self.version[:4] in ("2.0.", "2.1.", "2.2.", "2.3.") and not self.version.endswith("-tf")

    @contextmanager
    def inside(self, layer: Layer) -> Iterator[None]:
        """Has the block's nodes and errors belong to a layer."""
        self._calls += 1
        if len(self.active) >= MAX_DEPTH or self._calls > MAX_LAYER_CALLS:
            raise ResourceExhaustedError(
                f"the layers pass the limit of {MAX_DEPTH} levels, or of {MAX_LAYER_CALLS} calls"
            )
        self.active.append(layer)
        with building(self.graph, f"{layer.path}/" if layer.path else ""):
            yield
        self.active.pop()
