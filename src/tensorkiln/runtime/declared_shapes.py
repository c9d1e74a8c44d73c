"""Tells which sizes of a tensor the graph says are the same in every call."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.bridge.symbols import ALL_AXES, FixedAxes
from tensorkiln.graph.nodes import OUTPUT_SHAPES, VARIABLES, Endpoint, Node, partial_shape
from tensorkiln.hlo.types import PartialShape

_FORWARDERS = ("Identity", "Enter", "RefEnter", "Switch", "RefSwitch", "ReadVariableOp")
_MAX_FORWARDS = 8


def declared_shape(node: Node, port: int) -> PartialShape:
    shapes: list[PartialShape] = node.attrs.get(OUTPUT_SHAPES, [])
    return shapes[port] if port < len(shapes) else None


def axes_fixed_in(shape: PartialShape) -> FixedAxes:
    return {axis for axis, size in enumerate(shape or ()) if size is not None}


def fixed_axes(nodes: Mapping[str, Node], tensor: Endpoint) -> FixedAxes:
    """Finds the axes of a fixed size. Programs are guarded by those, so a wrong graph costs only compilations."""
    is_read = False
    for _ in range(_MAX_FORWARDS):
        node = nodes[tensor.node]
        if node.op in VARIABLES:
            shape = partial_shape(node.attrs.get("shape", ()))
            return axes_fixed_in(shape) if shape is None or None in shape else ALL_AXES
        # Behind a read, the declared shapes are those of the handle.
        if not is_read and (shape := declared_shape(node, tensor.port)) is not None:
            return axes_fixed_in(shape)
        if node.op not in _FORWARDERS or not node.inputs:
            break
        is_read, tensor = is_read or node.op == "ReadVariableOp", node.inputs[0]
    return ALL_AXES if is_read or node.op == "Const" else ()
