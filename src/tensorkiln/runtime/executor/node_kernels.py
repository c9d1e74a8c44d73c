"""Makes the kernel that runs one node: a dataflow primitive, a custom op, a host kernel or a program of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.device_arrays import DeviceArray, belongs_on_device, on_host
from tensorkiln.bridge.symbols import FixedAxes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.frames import MERGES, PRIMITIVES, SWITCHES
from tensorkiln.graph.nodes import Callee, Function, Node, callees_of
from tensorkiln.ops.containers.variant_math import VARIANT_KERNELS
from tensorkiln.ops.control.dataflow import scalar_predicate
from tensorkiln.ops.host_arrays import boxed, unboxed
from tensorkiln.ops.registry import OpDef
from tensorkiln.ops.resources import Resources
from tensorkiln.ops.state.variables import dereferenced
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.executor.lone_ops import LoneOps
from tensorkiln.runtime.executor.steps import DEAD, Call, Kernel, Slot
from tensorkiln.runtime.host_ops import CustomOp, custom_function
from tensorkiln.support.records import dataclass

_OPAQUE = (dtypes.RESOURCE, dtypes.VARIANT)


class Host(Protocol):
    """What kernels need of the executor."""

    compiler: Compiler
    lone_ops: LoneOps
    assets: Assets

    def call(self, function: Function, arguments: Sequence[Slot], call: Call) -> list[Slot]: ...


def builtin_kernel(node: Node, fixed: Sequence[FixedAxes], host: Host) -> Kernel:
    resources = host.compiler.resources
    definition = ops.lookup(node.op)
    if definition is None:
        raise UnimplementedError("this op is not supported", node=node)
    if node.op == "ControlTrigger":
        return lambda inputs, call: ()
    if node.op in PRIMITIVES or (node.op == "Identity" and len(node.inputs) == 1):
        return _forwarding(node, resources)
    if node.op == "Const" and "value" in node.attrs:
        return _constant(node.attrs["value"], resources)
    if node.op in VARIANT_KERNELS and node.attrs.get("T") == dtypes.VARIANT:
        return lambda inputs, call: [VARIANT_KERNELS[node.op](*inputs)]
    if definition.prefers_host(node.attrs):
        return _host_kernel(node, definition, host)
    opaque = {x.type for x in definition.inputs if not x.is_type_list and node.attrs.get(x.type) in _OPAQUE}
    if opaque:
        return _boxing_program(node, fixed, opaque, definition, host.lone_ops)
    return host.lone_ops.kernel(node, fixed, definition)


def _constant(value: Array, resources: Resources) -> Kernel:
    if (hold := resources.hold) and belongs_on_device(value) and any(value.strides):
        held = cache(lambda: hold(value))
        return lambda inputs, call: (held(),)

    def filled(inputs: list[Slot], call: Call) -> Sequence[Array]:
        """Expands a constant of one repeated value, which then takes memory only while a request needs it."""
        call.budget.require(value.nbytes)
        return (value.copy(),)

    return filled if value.size > 1 and not any(value.strides) else lambda inputs, call: (value,)


def forwards_handles(node: Node) -> bool:
    """Tells whether an Identity or a dataflow primitive hands on a variable, rather than its value."""
    return node.op.startswith("Ref") or bool(node.attrs.get("T") == dtypes.RESOURCE)


def _forwarding(node: Node, resources: Resources) -> Kernel:
    keeps_handles = forwards_handles(node)

    def passed(x: Slot) -> Slot:
        return x if keeps_handles else dereferenced(x, resources)

    def switch(inputs: list[Slot], call: Call) -> Sequence[Slot]:
        data = passed(inputs[0])
        return (DEAD, data) if scalar_predicate(on_host(dereferenced(inputs[1], resources))) else (data, DEAD)

    def merge(inputs: list[Slot], call: Call) -> Sequence[Slot] | None:
        for index, x in enumerate(inputs):
            if x is not DEAD:
                return passed(x), np.array(index, dtypes.I32)
        return None

    if node.op in SWITCHES:
        return switch
    return merge if node.op in MERGES else lambda inputs, call: [passed(inputs[0])]


@dataclass(slots=True)
class _Context:
    node: Node
    resources: Resources
    host: Host
    limits: Call

    def call(self, callee: Callee, arguments: Sequence[Slot]) -> list[Slot]:
        return self.host.call(callee.function, arguments, self.limits.deeper())

    def check_deadline(self) -> None:
        self.limits.check_deadline()

    @property
    def assets(self) -> Assets:
        return self.host.assets


def _host_kernel(node: Node, definition: OpDef, host: Host) -> Kernel:
    resources, function = host.compiler.resources, definition.host
    assert function
    takes = [
        (position, argument.name, dtype)
        for position, (argument, dtype) in enumerate(definition.typed_inputs(node.attrs))
        if not argument.is_ref and dtype != dtypes.RESOURCE and position < len(node.inputs)
    ]
    gives = definition.carried_dtypes(node.attrs)
    fetches = _host_memory_ports(node, definition) if resources.hold else []

    def run(inputs: list[Slot], call: Call) -> list[Slot]:
        for position, name, dtype in takes:
            x = inputs[position] = dereferenced(inputs[position], resources)
            if dtype is not None and getattr(x, "dtype", dtypes.STRING) != dtype:
                found = dtypes.name(x.dtype) if hasattr(x, "dtype") else "a resource"
                raise InvalidArgumentError(f"{name} is {found}, but must be {dtypes.name(dtype)}")
        for position in fetches:
            if isinstance(x := inputs[position], DeviceArray):
                inputs[position] = x.read()
        results = definition.invoke(function, node, inputs, _Context(node, resources, host, call))
        if len(results) != len(gives):
            raise InvalidArgumentError(f"has {len(gives)} outputs, but gives {len(results)} values")
        return [
            x if dtype == dtypes.RESOURCE else _as_tensor(dereferenced(x, resources), dtype)
            for x, dtype in zip(results, gives)
        ]

    return run


def _host_memory_ports(node: Node, definition: OpDef) -> list[int]:
    """Finds the inputs that a host kernel reads. An assignment, a call, a branch and a loop only hand tensors on."""
    if node.op in ("Assign", "AssignVariableOp"):
        return []
    calls = any(callees_of(node))
    ports = zip(range(len(node.inputs)), definition.typed_inputs(node.attrs))
    return [
        port
        for port, (argument, _) in ports
        if argument.name in definition.host_memory or not (calls and argument.is_type_list)
    ]


def _as_tensor(x: Slot, dtype: DType | None) -> Slot:
    """Gives a result of rank 0 its usual form: an array for what NumPy has made a scalar, and a list bare."""
    return np.asarray(x, dtype) if isinstance(x, np.generic | bytes) else unboxed(x)


def _boxing_program(
    node: Node, fixed: Sequence[FixedAxes], type_attrs: set[str], definition: OpDef, lone_ops: LoneOps
) -> Kernel:
    """Runs an op such as Pack or Shape on resources or lists, by making them the elements of tensors of variants."""
    on_variants = replace(node, attrs={**node.attrs, **dict.fromkeys(type_attrs, dtypes.VARIANT)})
    program, gives = lone_ops.kernel(on_variants, fixed, definition), definition.output_dtypes(node.attrs)
    boxes = [x.type in type_attrs for x, _ in definition.typed_inputs(node.attrs)]

    def result(x: Array, dtype: DType | None) -> Slot:
        is_handle = dtype == dtypes.RESOURCE and x.dtype == dtypes.VARIANT and not x.ndim
        return item if is_handle and (item := x["variant"].item()) is not None else unboxed(x)

    def run(inputs: list[Slot], call: Call) -> list[Slot]:
        operands = [boxed(x) if takes_box else x for x, takes_box in zip(inputs, boxes)]
        return list(map(result, program(operands, call) or (), gives))

    return run


def custom_kernel(node: Node, function: CustomOp, resources: Resources) -> Kernel:
    run = custom_function(node, function)

    def kernel(inputs: list[Slot], call: Call) -> Sequence[Slot]:
        arrays: list[Slot] = [on_host(dereferenced(x, resources)) for x in inputs]
        return run(arrays)

    return kernel
