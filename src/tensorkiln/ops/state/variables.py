"""Resource variables and TF1's reference variables: making, reading and assigning them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.backends.device_arrays import TENSORS, DeviceArray, Tensor, belongs_on_device, on_host
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, OpError, OutOfRangeError
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.context import HostContext, TracingContext
from tensorkiln.ops.host_arrays import boxed
from tensorkiln.ops.partial_shapes import PartialShape, is_complete
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.resources import HostValue, Resources, Table, Variable, Variant
from tensorkiln.ops.symbolic import NotCompilableError, VariableHandle
from tensorkiln.support.buffers import aligned_copy

op = Lowerings(__name__)
host_op = HostKernels(__name__)

_NAMES = {"container": "", "shared_name": ""}

op.declare("Variable", Signature(outputs=["ref: Ref(dtype)"], attrs=_NAMES, stateful=True))
op.declare("VariableV2", Signature(outputs=["ref: Ref(dtype)"], attrs=_NAMES, stateful=True))
op.declare(
    "VarHandleOp",
    Signature(outputs=["resource: resource"], attrs={**_NAMES, "debug_name": "", "allowed_devices": []}, stateful=True),
)


def require_dtype(variable: VariableHandle | Variable, dtype: DType) -> None:
    found, needed = dtypes.name(variable.dtype), dtypes.name(dtype)
    require(variable.dtype == dtype, f"the variable is {found}, but is used as {needed}")


def uninitialized(name: str) -> OpError:
    return FailedPreconditionError(f"the variable {name!r} has no value yet")


def snapshot(variable: Variable, resources: Resources) -> Array:
    """Copies the variable's value, so that later writes leave it alone."""
    with resources.lock:
        if variable.value is None:
            raise uninitialized(variable.name)
        return on_host(variable.value).copy()


def _device_snapshot(variable: Variable, resources: Resources) -> Tensor:
    """Copies the variable's value for other ops, on the GPU if there is one."""
    with resources.lock:
        value = variable.value
        if value is None or resources.hold is None or not belongs_on_device(value):
            return snapshot(variable, resources)
        variable.value = value = value if isinstance(value, DeviceArray) else resources.hold(value)
        return value.copy()


def dereferenced(x: HostValue, resources: Resources) -> HostValue:
    """Returns `x`, or its value if it is a reference. TensorFlow reads a reference when its consumer runs."""
    return _device_snapshot(x, resources) if type(x) is Variable else x


def _as_variable(resource: HostValue, dtype: DType | None = None) -> Variable:
    if not isinstance(resource, Variable):
        raise InvalidArgumentError("the resource is not a variable")
    if dtype is not None:
        require_dtype(resource, dtype)
    return resource


@op("Variable")
@op("VariableV2")
@op("VarHandleOp")
def variable(*, context: TracingContext) -> VariableHandle:
    return context.variable()


@host_op("Variable")
@host_op("VariableV2")
@host_op("VarHandleOp")
def variable_on_host(*, context: HostContext) -> Variable:
    return context.resources.variable(context.node)


@op("VarIsInitializedOp", inputs=["resource: resource"], outputs=["is_initialized: bool"], stateful=True)
@op("IsVariableInitialized", inputs=["ref: Ref(dtype)"], outputs=["is_initialized: bool"])
def is_initialized(variable: VariableHandle) -> Value:
    return hlo.constant(variable.is_initialized)


@host_op("VarIsInitializedOp")
@host_op("IsVariableInitialized")
def is_initialized_on_host(variable: HostValue) -> Array:
    return np.array(isinstance(variable, Variable) and variable.value is not None)


@op(
    "VariableShape",
    inputs=["input: resource"],
    outputs=["output: out_type"],
    attrs={"out_type": dtypes.I32},
    host_memory=["output"],
    stateful=True,
    out_type=dtypes.INDICES,
)
def variable_shape(variable: VariableHandle, *, out_type: DType) -> Value:
    return hlo.constant(variable.read().shape, out_type)


@op("ReadVariableOp", inputs=["resource: resource"], outputs=["value: dtype"], stateful=True)
def read_variable(variable: VariableHandle, *, dtype: DType) -> Value:
    if dtype == dtypes.VARIANT:
        raise NotCompilableError("cannot compile a variable that holds a list")
    value = variable.read()
    require_dtype(variable, dtype)
    return value


@host_op("ReadVariableOp")
def read_variable_on_host(variable: HostValue, *, dtype: DType, context: HostContext) -> Tensor:
    variable = _as_variable(variable)
    value = _device_snapshot(variable, context.resources)
    require_dtype(variable, dtype)
    return value


_ASSIGN_RESOURCE = Signature(inputs=["resource: resource", "value: dtype"], stateful=True)
_ASSIGN_REF = Signature(inputs=["ref: Ref(T)", "value: T"], outputs=["output_ref: Ref(T)"])


@op("AssignVariableOp", _ASSIGN_RESOURCE, attrs={"validate_shape": False})
def assign_variable(variable: VariableHandle, value: Value, *, validate_shape: bool) -> None:
    require_dtype(variable, value.dtype)
    if validate_shape and variable.is_initialized:
        require_shape("the value", value, variable.read().shape)
    variable.write(value)


@host_op("AssignVariableOp")
def assign_variable_on_host(resource: HostValue, value: Tensor, *, validate_shape: bool, context: HostContext) -> None:
    require(isinstance(value, (*TENSORS, Variant)), "a variable cannot hold a resource")
    variable = _as_variable(resource, value.dtype)
    with context.resources.lock:
        if validate_shape and variable.value is not None:
            require_shape("the value", value, variable.value.shape)
        if value.dtype == dtypes.VARIANT:
            variable.assign(boxed(value).copy())
        else:
            variable.assign(value.copy() if isinstance(value, DeviceArray) else aligned_copy(value))


@op("Assign", _ASSIGN_REF, attrs={"validate_shape": True, "use_locking": True})
def assign(variable: VariableHandle, value: Value, *, validate_shape: bool) -> VariableHandle:
    assign_variable(variable, value, validate_shape=validate_shape)
    return variable


@host_op("Assign")
def assign_on_host(variable: HostValue, value: Tensor, *, validate_shape: bool, context: HostContext) -> HostValue:
    assign_variable_on_host(variable, value, validate_shape=validate_shape, context=context)
    return variable


def _register_update(kind: str, combine: Callable[[Value, Value], Value]) -> None:
    @op(f"Assign{kind}VariableOp", _ASSIGN_RESOURCE, dtype=dtypes.NUMBERS)
    def update(variable: VariableHandle, value: Value) -> None:
        old = read_variable(variable, dtype=value.dtype)
        require_shape("the value", value, old.shape)
        variable.write(combine(old, value))

    @op(f"Assign{kind}", _ASSIGN_REF, attrs={"use_locking": False}, T=dtypes.NUMBERS)
    def update_reference(variable: VariableHandle, value: Value) -> VariableHandle:
        update(variable, value)
        return variable


_register_update("Add", hlo.add)
_register_update("Sub", hlo.subtract)


@op("CountUpTo", inputs=["ref: Ref(T)"], outputs=["output: T"], T=dtypes.INDICES)
@op("ResourceCountUpTo", inputs=["resource: resource"], outputs=["output: T"], stateful=True, T=dtypes.INDICES)
def count_up_to(variable: VariableHandle, *, limit: int, T: DType) -> Value:
    count = read_variable(variable, dtype=T)
    require_rank("the counter", count, 0)
    hlo.check(hlo.convert(count, dtypes.I64) < limit, f"reached the limit of {limit}", error=OutOfRangeError)
    variable.write(count + 1)
    return count


@host_op("DestroyResourceOp", inputs=["resource: resource"], attrs={"ignore_lookup_error": True}, stateful=True)
def destroy_resource(resource: HostValue, *, ignore_lookup_error: bool, context: HostContext) -> None:
    resources = context.resources
    with resources.lock:
        if isinstance(resource, Variable):
            # Programs and handles refer to this object, so it stays, with no value.
            exists = resource.value is not None
            resource.assign(None)
        elif isinstance(resource, Table):
            exists = True
            resource.clear()
        else:
            keys = [key for key, item in resources.items.items() if item is resource]
            exists = bool([resources.items.pop(key) for key in keys])
    if not (exists or ignore_lookup_error):
        raise NotFoundError("the resource does not exist")


@op("_AnonymousVarHandleOp", outputs=["resource: resource"], stateful=True)
def anonymous_variable(*, dtype: DType, context: TracingContext) -> VariableHandle:
    """Makes a new variable each time that it runs. The importer puts this op in place of an anonymous VarHandleOp."""
    return context.temporary(dtype)


@host_op("_AnonymousVarHandleOp")
def anonymous_variable_on_host(*, dtype: DType, context: HostContext) -> Variable:
    return Variable(context.node.name, dtype)


def _complete(shape: PartialShape) -> tuple[int, ...]:
    if not is_complete(shape):
        raise InvalidArgumentError("the shape of a temporary variable must be fully known")
    return fixed_shape(shape)


@op("TemporaryVariable", outputs=["ref: Ref(dtype)"], attrs={"var_name": ""}, stateful=True)
def temporary_variable(*, shape: PartialShape, dtype: DType, context: TracingContext) -> VariableHandle:
    variable = context.temporary(dtype)
    variable.write(hlo.zeros(_complete(shape), dtype))
    return variable


@host_op("TemporaryVariable")
def temporary_variable_on_host(*, shape: PartialShape, dtype: DType, context: HostContext) -> Variable:
    return Variable(context.node.name, dtype, dtypes.zeros(_complete(shape), dtype))


@op("DestroyTemporaryVariable", inputs=["ref: Ref(T)"], outputs=["value: T"])
def destroy_temporary_variable(variable: VariableHandle) -> Value:
    return variable.read()


@host_op("DestroyTemporaryVariable")
def destroy_temporary_variable_on_host(variable: HostValue, *, context: HostContext) -> Array:
    return snapshot(_as_variable(variable), context.resources)
