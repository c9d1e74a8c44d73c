"""Finds the shapes of an op that has no rule, by lowering it with two different sizes for the unknown ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.frontends.keras.emit.shapes import Described, Shape, items_of, known
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import TensorType, Value
from tensorkiln.ops.registry import OpDef
from tensorkiln.support.records import dataclass

_SIZES = (120, 240)  # Many numbers divide them.


class Typed(Described, Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def value(self) -> Array | None: ...


@dataclass(frozen=True)
class _Context:
    """The part of a `LoweringContext` that an op without state or functions uses."""

    node: Node
    size: int

    def known(self, value: Value, *, may_be_open: bool = False) -> None:
        return None

    def late_size(self, value: Value, likely: object) -> int:
        return self.size


def probed_shapes(definition: OpDef, node: Node, inputs: Sequence[Typed]) -> list[Shape]:
    first, second = (_shapes(definition, node, inputs, size) for size in _SIZES)
    return [tuple(m if m == n else None for m, n in zip(a, b, strict=True)) for a, b in zip(first, second)]


def _shapes(definition: OpDef, node: Node, inputs: Sequence[Typed], size: int) -> list[Shape]:
    if definition.lower is None:
        raise UnimplementedError(f"the shape that the op {node.op!r} gives is not known before the model runs")
    constants = definition.constant_ports(node.attrs)

    def filled(sizes: Shape) -> tuple[int, ...]:
        return tuple(size if x is None else x for x in sizes)

    def stand_in(port: int, x: Typed) -> Array | Value:
        if port not in constants:
            return hlo.parameter(TensorType(x.dtype, filled(x.shape)))
        if x.value is not None:
            return x.value
        return np.array(filled(items_of(x)), x.dtype).reshape(known(x.shape, "a size"))

    with hlo.scope():
        arguments = [stand_in(port, x) for port, x in enumerate(inputs)]
        return [tuple(x.shape) for x in definition.invoke(definition.lower, node, arguments, _Context(node, size))]
