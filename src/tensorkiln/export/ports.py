"""Settles the type of each input, from what the graph, a signature, a configuration and --shape say of it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tensorkiln import dtypes
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tensorkiln.export.interface import Interface
from tensorkiln.export.program import FixedShape
from tensorkiln.frontends.source import Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec, shape_text
from tensorkiln.graph.nodes import Function
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.hlo.types import fits
from tensorkiln.limits import MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.model.requests import feed_spec


def input_types(interface: Interface, source: Source, request: Function) -> dict[str, TensorType]:
    # For each input, what the graph says of it, and what the signature or the configuration does.
    specs = {
        key: (feed_spec(source, x, request, argument), x.spec)
        for (key, x), argument in zip(interface.inputs.items(), request.arguments)
    } | {key: (declared_spec(x.node), x.spec) for key, x in interface.variables.items()}
    types, unknown = {}, {}
    for key, (declared, stated) in specs.items():
        if declared.dtype not in dtypes.PLAIN:
            node = (
                interface.variables[key].node if key in interface.variables else source.node(interface.inputs[key].name)
            )
            raise UnimplementedError(f"the input {key!r} is {declared}, but only numbers can be exported", node=node)
        shape = _shape_of(key, interface.shapes.get(key), declared, stated)
        if shape is None:
            unknown[key] = declared
        elif len(shape) > MAX_RANK or math.prod(filter(None, shape)) * declared.dtype.itemsize > MAX_TENSOR_BYTES:
            raise ResourceExhaustedError(f"the input {key!r} cannot be as large as {shape_text(shape)}")
        else:
            types[key] = TensorType(declared.dtype, shape)
    if unknown:
        described = " and ".join(f"{key!r} ({spec})" for key, spec in unknown.items())
        options = " ".join(f"--shape={key}={_suggested(spec)}" for key, spec in unknown.items())
        raise InvalidArgumentError(f"export needs every size of the input {described}", hint=f"give {options}")
    return types


def _shape_of(key: str, given: FixedShape | None, declared: TensorSpec, stated: TensorSpec) -> FixedShape | None:
    if given is not None and not fits(given, declared.shape):
        needed = shape_text(declared.shape)
        raise InvalidArgumentError(f"the input {key!r} is given the shape {shape_text(given)}, but must have {needed}")
    for candidate in given, declared.shape, stated.shape:
        sizes = tuple(size for size in candidate or () if size is not None)
        if sizes == candidate and fits(sizes, declared.shape):
            return sizes
    return None


def _suggested(spec: TensorSpec) -> str:
    return "N,..." if spec.shape is None else ",".join("N" if size is None else str(size) for size in spec.shape)


def require_promises(interface: Interface, inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]) -> None:
    sides = ("input", inputs, interface.promised_inputs), ("output", outputs, interface.promised_outputs)
    for side, types, promises in sides:
        for key, promised in promises.items():
            dtype, shape = types[key].dtype, fixed_shape(types[key].shape)
            if (promised.dtype is not None and promised.dtype != dtype) or not fits(shape, promised.shape):
                raise InvalidArgumentError(
                    f"the {side} {key!r} is {TensorSpec(dtype, shape)}, but --config says {promised}"
                )
