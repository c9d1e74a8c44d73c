"""Tells which sizes of a tensor the graph says are the same in every call."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.bridge.symbols import ALL_AXES, FixedAxes
from tensorkiln.graph.nodes import VARIABLES, Endpoint, Node
from tensorkiln.hlo.types import PartialShape

# The shape of each of a node's outputs, as far as it is declared.
OUTPUT_SHAPES = "_output_shapes"
_WEIGHTS = VARIABLES | {"Const", "ReadVariableOp"}
_MAX_FORWARDS = 8


def declared_shape(nodes: Mapping[str, Node], tensor: Endpoint) -> PartialShape:
    shapes = nodes[tensor.node].attrs.get(OUTPUT_SHAPES)
    shape = shapes[tensor.port] if isinstance(shapes, list) and tensor.port < len(shapes) else None
    return shape if isinstance(shape, tuple) else None


def axes_fixed_in(shape: PartialShape) -> FixedAxes:
    return {axis for axis, size in enumerate(shape or ()) if size is not None}


def fixed_axes(nodes: Mapping[str, Node], tensor: Endpoint) -> FixedAxes:
    """A program is guarded by these sizes, so a graph that is wrong about them costs only compilations."""
    for _ in range(_MAX_FORWARDS):
        node = nodes[tensor.node]
        if (shape := declared_shape(nodes, tensor)) is not None:
            return axes_fixed_in(shape)
        if node.op not in ("Identity", "Enter", "RefEnter", "Switch", "RefSwitch") or not node.inputs:
            break
        tensor = node.inputs[0]
    return ALL_AXES if node.op in _WEIGHTS else ()
