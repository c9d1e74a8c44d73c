"""Adds a node that a file describes as a NodeDef in JSON."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.frontends.keras.emit.shapes import SHAPES
from tensorkiln.frontends.keras.emit.tensors import Tensor, constant, emit
from tensorkiln.frontends.keras.layers.values import dtype_named
from tensorkiln.graph.nodes import AttrValue

_RESERVED = ("gives", "node_name", "after")  # `emit` would take them for its own


def is_supported(kind: str) -> bool:
    """Tells whether an op computes tensors from tensors, with shapes that can be worked out."""
    if (definition := ops.lookup(kind)) is None:
        return False
    has_handles = any(x.type in ("resource", "variant") or x.is_ref for x in definition.inputs + definition.outputs)
    has_functions = any(x.item == "func" for x in definition.attr_kinds.values())
    is_plain = definition.lower is not None and not definition.stateful and bool(definition.inputs)
    return not (has_handles or has_functions) and (kind in SHAPES or is_plain)


def _dtype(name: object) -> DType:
    return dtype_named(str(name).removeprefix("DT_").lower())


def _attribute(value: object) -> AttrValue:
    match value:
        case {"list": dict(lists)}:
            return [_attribute({kind: item}) for kind, items in lists.items() for item in items]
        case {"type": name}:
            return _dtype(name)
        case {"s": str(text)}:
            return base64.b64decode(text).decode(errors="surrogateescape")
        case {"i": number}:
            return int(number)
        case {"f": number}:
            return float(number)
        case {"b": bool(flag)}:
            return flag
        case {"shape": dict(shape)}:
            return None if shape.get("unknownRank") else tuple(int(x.get("size", 0)) for x in shape.get("dim", []))
    raise UnimplementedError("one of its op's attributes is of a kind that is not supported")


def emit_node(
    node_def: Mapping[str, object], inputs: Sequence[Tensor], constants: Mapping[str, object]
) -> list[Tensor]:
    """Adds the node. `constants` has some of its inputs by their ports, and `inputs` the others in order."""
    definition, given = ops.definition(str(node_def["op"])), node_def.get("attr", {})
    if not isinstance(given, dict):
        raise InvalidArgumentError("its op's attributes are not a mapping")
    attrs = {name: _attribute(x) for name, x in given.items() if not name.startswith("_") and name not in _RESERVED}
    definition.check_attrs(attrs)
    needed = definition.input_dtypes({**definition.defaults, **attrs})
    if len(needed) != len(inputs) + len(constants):
        raise InvalidArgumentError(f"its op needs {len(needed)} inputs, but has {len(inputs) + len(constants)}")
    rest = iter(inputs)
    flat = [
        constant(constants[str(port)], x) if str(port) in constants else next(rest) for port, x in enumerate(needed)
    ]
    ports = definition.input_ports({**definition.defaults, **attrs}).values()
    return emit(definition.name, *(flat[x.start : x.stop] for x in ports), **attrs)[1]
