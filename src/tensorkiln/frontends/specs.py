"""Describes tensors whose dtype and shape may be only partly known."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node, partial_shape
from tensorkiln.hlo.types import PartialShape


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's dtype and shape. None stands for what is unknown: a size, the rank or the dtype."""

    dtype: DType | None
    shape: PartialShape

    def __str__(self) -> str:
        return f"{'?' if self.dtype is None else dtypes.name(self.dtype)} {shape_text(self.shape)}"


def shape_text(shape: PartialShape) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def sparse_specs(dtype: DType | None, rank: int | None) -> dict[str, TensorSpec]:
    """Describes the dense parts of a sparse tensor."""
    return {
        "indices": TensorSpec(dtypes.I64, (None, rank)),
        "values": TensorSpec(dtype, (None,)),
        "dense_shape": TensorSpec(dtypes.I64, (rank,)),
    }


def declared_spec(node: Node) -> TensorSpec:
    """Reads the dtype and shape that a placeholder or a variable declares."""
    if not isinstance(dtype := node.attrs.get("dtype"), np.dtype):
        raise InvalidArgumentError("the attribute 'dtype' is missing, or is no dtype", node=node)
    return TensorSpec(dtype, partial_shape(node.attrs.get("shape")))
