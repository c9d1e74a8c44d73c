"""How the executor runs one node: as a dataflow primitive, a custom op, a host kernel or a program of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, OpError, PermissionDeniedError, UnimplementedError, UnknownError
from tensorkiln.graph.frames import MERGES, PRIMITIVES, SWITCHES
from tensorkiln.graph.nodes import ARGUMENT, Callee, Endpoint, Function, Node
from tensorkiln.ops.dataflow import scalar_predicate
from tensorkiln.ops.host.lists import VARIANT_KERNELS
from tensorkiln.ops.registry import OpDef
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.variables import snapshot
from tensorkiln.runtime.programs import Programs
from tensorkiln.runtime.steps import DEAD, Kernel, Request

CustomOp = Callable[..., Any]


class Host(Protocol):
    """What kernels need of the executor."""

    programs: Programs
    folder: Path | None

    def call(self, function: Function, arguments: Sequence[Any], request: Request) -> list[Any]: ...


def builtin_kernel(node: Node, host: Host) -> Kernel:
    resources = host.programs.resources
    definition = ops.lookup(node.op)
    if definition is None:
        raise UnimplementedError("this op is not supported", node=node)
    if node.op == "ControlTrigger":
        return lambda inputs, request: ()
    if node.op in PRIMITIVES or (node.op == "Identity" and len(node.inputs) == 1):
        return _forwarding(node, resources)
    if node.op == "Const" and "value" in node.attrs:
        value = (node.attrs["value"],)
        return lambda inputs, request: value
    if node.op in VARIANT_KERNELS and node.attrs.get("T") == dtypes.VARIANT:
        return lambda inputs, request: [VARIANT_KERNELS[node.op](*inputs)]
    return _host_kernel(node, definition, host) if definition.host else _lone_program(node, definition, host.programs)


def _is_handle(dtype: DType | None) -> bool:
    return dtype is not None and dtype == dtypes.RESOURCE


def _read(x: Any, resources: Resources) -> Any:
    """A reference is read when its consumer runs."""
    return snapshot(x, resources) if type(x) is Variable else x


def _forwarding(node: Node, resources: Resources) -> Kernel:
    keeps_handles = node.op.startswith("Ref") or _is_handle(node.attrs.get("T"))

    def passed(x: Any) -> Any:
        return x if keeps_handles else _read(x, resources)

    def switch(inputs: list[Any], request: Request) -> Sequence[Any]:
        data = passed(inputs[0])
        return (DEAD, data) if scalar_predicate(_read(inputs[1], resources)) else (data, DEAD)

    def merge(inputs: list[Any], request: Request) -> Sequence[Any] | None:
        for index, x in enumerate(inputs):
            if x is not DEAD:
                return passed(x), np.array(index, dtypes.I32)
        return None

    return (
        switch if node.op in SWITCHES else merge if node.op in MERGES else lambda inputs, request: [passed(inputs[0])]
    )


@dataclass(slots=True)
class _Context:
    node: Node
    resources: Resources
    host: Host
    request: Request

    def call(self, callee: Callee, arguments: Sequence[Any]) -> list[Any]:
        return self.host.call(callee.function, arguments, self.request.deeper())

    def asset(self, name: bytes) -> Path:
        folder = self.host.folder
        if folder is not None and b"\0" not in name:
            path = Path(os.path.realpath(folder / os.fsdecode(name)))
            if path.is_relative_to(os.path.realpath(folder)):
                return path
        raise PermissionDeniedError(f"the file {os.fsdecode(name)!r} lies outside the model's folder")


def _host_kernel(node: Node, definition: OpDef, host: Host) -> Kernel:
    resources, function = host.programs.resources, definition.host
    assert function
    takes = [
        (position, argument.name, dtype)
        for position, (argument, dtype) in enumerate((a, d) for a in definition.inputs for d in a.dtypes(node.attrs))
        if not argument.is_ref and not _is_handle(dtype) and position < len(node.inputs)
    ]
    gives = definition.carried_dtypes(node.attrs)

    def run(inputs: list[Any], request: Request) -> list[Any]:
        for position, name, dtype in takes:
            x = inputs[position] = _read(inputs[position], resources)
            if dtype is not None and getattr(x, "dtype", dtypes.STRING) != dtype:
                found = dtypes.name(x.dtype) if hasattr(x, "dtype") else "a resource"
                raise InvalidArgumentError(f"{name} is {found}, but must be {dtypes.name(dtype)}")
        results = definition.invoke(function, node, inputs, _Context(node, resources, host, request))
        if len(results) != len(gives):
            raise InvalidArgumentError(f"has {len(gives)} outputs, but gives {len(results)} values")
        return [x if _is_handle(dtype) else _as_tensor(_read(x, resources), dtype) for x, dtype in zip(results, gives)]

    return run


def _as_tensor(x: Any, dtype: DType | None) -> Any:
    """NumPy turns a result of rank 0 into a scalar."""
    return np.asarray(x, dtype) if isinstance(x, np.generic | bytes) else x


def _lone_program(node: Node, definition: OpDef, programs: Programs) -> Kernel:
    """Compiles the node on demand. The program reads references by itself."""
    names = tuple(f"{node.name}:input{position}" for position in range(len(node.inputs)))
    nodes = {name: Node(name, ARGUMENT) for name in names}
    nodes[node.name] = replace(node, inputs=tuple(map(Endpoint, names)), controls=())
    gives = definition.carried_dtypes(node.attrs)
    results = tuple(Endpoint(node.name, port) for port in range(len(gives)))
    runner = programs.runner(Function(node.name, nodes, names, results, (node.name,)), lazy=True)
    if not (definition.shape_only and node.attrs.get("T") == dtypes.VARIANT):
        return lambda inputs, request: runner(inputs, request.deadline)
    # A list is a scalar, whatever it holds; a batch of ragged tensors is a vector.
    scalars = replace(nodes[node.name], attrs={**node.attrs, "T": dtypes.BOOL})
    on_scalars = _lone_program(scalars, definition, programs)
    return lambda inputs, request: on_scalars([np.zeros(x.shape, bool) for x in inputs], request)


def custom_kernel(node: Node, function: CustomOp, resources: Resources) -> Kernel:
    attrs = {name: _plain(value) for name, value in node.attrs.items() if not name.startswith("_")}

    def run(inputs: list[Any], request: Request) -> list[Any]:
        arrays = [_read_only(_read(x, resources)) for x in inputs]
        try:
            results = function(*arrays, **attrs)
        except OpError:
            raise
        except Exception as error:
            raise UnknownError(f"the custom op raised {type(error).__name__}: {error}") from error
        if not isinstance(results, tuple | list):
            raise InvalidArgumentError(f"the custom op must return a tuple, but returned {type(results).__name__}")
        return list(map(_custom_result, results))

    return run


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return list(map(_plain, attribute))
    if isinstance(attribute, Callee):
        attribute = attribute.name
    return attribute.encode(errors="surrogateescape") if isinstance(attribute, str) else attribute


def _read_only(x: Any) -> Array:
    if not isinstance(x, np.ndarray):
        raise InvalidArgumentError("a custom op cannot take a resource, a list or an optional")
    view = x.view()
    view.flags.writeable = False
    return view


def _custom_result(result: Any) -> Array:
    """A copy, since the function may use its buffer again."""
    try:
        array = np.asarray(result)
    except ValueError as error:
        raise InvalidArgumentError(f"the custom op returned something that is no array: {error}") from None
    if array.dtype.kind in "OSU":
        items = [x.encode() if isinstance(x, str) else x for x in np.array(result, object).flat]
        if all(isinstance(x, bytes) for x in items):
            return np.array(items, object).reshape(array.shape)
    elif (dtype := array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype) in dtypes.PLAIN:
        return np.array(array, dtype, order="C")
    raise InvalidArgumentError(f"the custom op returned {array.dtype} values, which are neither numbers nor strings")
