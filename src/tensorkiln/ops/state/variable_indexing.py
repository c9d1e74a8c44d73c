"""Ops that read or write a part of a variable."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.array.gather import BAD_INDICES_POLICY, gather, gather_nd
from tensorkiln.ops.array.scatter import Combiner, scatter_nd, scatter_rows
from tensorkiln.ops.array.slicing import BOUNDS, MASKS, StridedSlice
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.state.variables import read_variable
from tensorkiln.ops.symbolic import VariableHandle

op = Lowerings(__name__)

_INDICES = "indices: Tindices"
_GATHER = Signature(inputs=["resource: resource", _INDICES], outputs=["output: dtype"], stateful=True)
_GIVES_REF = ["output_ref: Ref(T)"]


@op("ResourceGather", _GATHER, attrs={"batch_dims": 0, "validate_indices": True}, Tindices=dtypes.INDICES)
def resource_gather(variable: VariableHandle, indices: Value, *, dtype: DType, batch_dims: int) -> Value:
    require(batch_dims >= 0, f"batch_dims must not be negative, but is {batch_dims}")
    return gather(read_variable(variable, dtype=dtype), indices, batch_dims, batch_dims)


@op("ResourceGatherNd", _GATHER, Tindices=dtypes.INDICES)
def resource_gather_nd(variable: VariableHandle, indices: Value, *, dtype: DType) -> Value:
    return gather_nd(read_variable(variable, dtype=dtype), indices)


def _register_scatter(kind: str, combiner: Combiner, types: Collection[DType]) -> None:
    def update(variable: VariableHandle, indices: Value, updates: Value, *, may_be_zero: bool = True) -> None:
        updated = scatter_rows(read_variable(variable, dtype=updates.dtype), indices, updates, combiner)
        if kind == "Div" and not may_be_zero:
            hlo.check(hlo.reduce_all(hlo.not_equal(updates, 0)), "updates must not contain 0")
        variable.write(updated)

    @op(
        f"ResourceScatter{kind}",
        inputs=["resource: resource", _INDICES, "updates: dtype"],
        stateful=True,
        dtype=types,
        Tindices=dtypes.INDICES,
    )
    def on_resource(variable: VariableHandle, indices: Value, updates: Value) -> None:
        update(variable, indices, updates, may_be_zero=False)

    @op(
        f"Scatter{kind}",
        inputs=["ref: Ref(T)", _INDICES, "updates: T"],
        outputs=_GIVES_REF,
        attrs={"use_locking": combiner is None},
        T=types,
        Tindices=dtypes.INDICES,
    )
    def on_reference(variable: VariableHandle, indices: Value, updates: Value) -> VariableHandle:
        update(variable, indices, updates, may_be_zero=updates.dtype in dtypes.INEXACT)
        return variable


def _register_scatter_nd(kind: str, combiner: Combiner, types: Collection[DType]) -> None:
    signature = Signature(T=types, Tindices=dtypes.INDICES)

    @op(
        f"ResourceScatterNd{kind}",
        signature,
        inputs=["ref: resource", _INDICES, "updates: T"],
        attrs={"use_locking": True, **BAD_INDICES_POLICY},
        stateful=True,
    )
    def on_resource(variable: VariableHandle, indices: Value, updates: Value, *, bad_indices_policy: str) -> None:
        old = read_variable(variable, dtype=updates.dtype)
        variable.write(scatter_nd(old, indices, updates, combiner, bad_indices_policy))

    @op(
        f"ScatterNd{kind}",
        signature,
        inputs=["ref: Ref(T)", _INDICES, "updates: T"],
        outputs=_GIVES_REF,
        attrs={"use_locking": combiner is None, **BAD_INDICES_POLICY},
    )
    def on_reference(
        variable: VariableHandle, indices: Value, updates: Value, *, bad_indices_policy: str
    ) -> VariableHandle:
        on_resource(variable, indices, updates, bad_indices_policy=bad_indices_policy)
        return variable


for _scatter in (
    ("Update", None, dtypes.ALL),
    ("Add", hlo.add, dtypes.NUMBERS),
    ("Sub", hlo.subtract, dtypes.NUMBERS),
    ("Min", hlo.minimum, dtypes.REALS),
    ("Max", hlo.maximum, dtypes.REALS),
):
    _register_scatter(*_scatter)
    _register_scatter_nd(*_scatter)
_register_scatter("Mul", hlo.multiply, dtypes.NUMBERS)
_register_scatter("Div", hlo.divide, dtypes.NUMBERS)

_SLICED = Signature(attrs=MASKS, constants=["strides"], host_memory=["begin", "end"])


@op("ResourceStridedSliceAssign", _SLICED, inputs=["ref: resource", *BOUNDS, "value: T"], stateful=True)
def assign_slice(
    variable: VariableHandle, begin: Value, end: Value, strides: Array, value: Value, *, context: TracingContext
) -> None:
    old = read_variable(variable, dtype=value.dtype)
    variable.write(StridedSlice.of(old.shape, begin, end, strides, context).write(old, value))


@op("StridedSliceAssign", _SLICED, inputs=["ref: Ref(T)", *BOUNDS, "value: T"], outputs=_GIVES_REF)
def assign_reference_slice(
    variable: VariableHandle, begin: Value, end: Value, strides: Array, value: Value, *, context: TracingContext
) -> VariableHandle:
    assign_slice(variable, begin, end, strides, value, context=context)
    return variable
