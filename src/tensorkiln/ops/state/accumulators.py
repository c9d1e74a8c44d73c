"""Accumulators, which add up the gradients that are not stale until enough have come. No op waits."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from tensorkiln.dtypes import I32, I64, INEXACT, Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import elements, scalar
from tensorkiln.ops.partial_shapes import PartialShape, merge_shapes
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Store, resource_as

host_op = HostKernels(__name__)


class _Accumulator(Store):
    def __init__(self, dtype: DType, shape: PartialShape, reduction: str) -> None:
        super().__init__()
        require_choice("reduction_type", reduction, ["MEAN", "SUM"])
        self.dtype, self.shape, self.averages = dtype, shape, reduction == "MEAN"
        self.step = self.count = 0
        self.sums: list[Array] = []

    def contents(self) -> list[object]:
        return [self.step, self.count, *self.sums] if self.step or self.count else []

    def is_fresh(self, local_step: Array) -> bool:
        return bool(scalar("local_step", local_step) >= self.step)

    def take(self, num_required: Array) -> tuple[int, list[Array]]:
        """Returns the number of gradients and their sums, and starts the next step."""
        required = scalar("num_required", num_required)
        require(required > 0, f"num_required is {required}, but must be positive")
        with self.lock:
            if self.count < required:
                raise UnimplementedError(
                    f"cannot wait for {required} gradients in an accumulator that holds {self.count}"
                )
            taken = self.count, self.sums
            self.step, self.count, self.sums = self.step + 1, 0, []
        return taken


class _Dense(_Accumulator):
    """Its one sum is that of the gradients."""


class _Sparse(_Accumulator):
    """Its sums are the indices in order, the sum of each one's rows, and their number."""


_Kind = TypeVar("_Kind", bound=_Accumulator)


def _as(kind: type[_Kind], handle: HostValue, dtype: DType) -> _Kind:
    accumulator = resource_as(kind, handle)
    require(accumulator.dtype == dtype, "the gradient's type differs from the accumulator's")
    return accumulator


def _register_creator(name: str, kind: type[_Accumulator], handle: str) -> None:
    attrs = {"container": "", "shared_name": "", "reduction_type": "MEAN"}

    @host_op(name, outputs=[handle], attrs=attrs, stateful=True, dtype=INEXACT)
    def create(*, dtype: DType, shape: PartialShape, reduction_type: str, context: HostContext) -> _Accumulator:
        return context.resources.named_by(context.node, kind, lambda: kind(dtype, shape, reduction_type))


def apply_gradient(handle: HostValue, local_step: Array, gradient: Array) -> None:
    with (accumulator := _as(_Dense, handle, gradient.dtype)).lock:
        if accumulator.is_fresh(local_step):
            merge_shapes(accumulator.sums[0].shape if accumulator.sums else accumulator.shape, gradient.shape)
            accumulator.sums = [np.array(sum(accumulator.sums, gradient))]
            accumulator.count += 1


def take_gradient(handle: HostValue, num_required: Array, *, dtype: DType) -> Array:
    accumulator = _as(_Dense, handle, dtype)
    count, (total,) = accumulator.take(num_required)
    return total / dtype.type(count) if accumulator.averages else total


def number_accumulated(handle: HostValue) -> Array:
    return np.array(resource_as(_Accumulator, handle).count, I32)


def set_step(handle: HostValue, step: Array) -> None:
    with (accumulator := resource_as(_Accumulator, handle)).lock:
        accumulator.step = scalar("new_global_step", step)


_REFERENCE, _STEP, _REQUIRED = "handle: Ref(string)", "local_step: int64", "num_required: int32"
for _prefix, _handle in (("", _REFERENCE), ("Resource", "handle: resource")):
    _uses = Signature(inputs=[_handle], stateful=True)
    _register_creator(f"{_prefix}ConditionalAccumulator", _Dense, _handle)
    host_op(f"{_prefix}AccumulatorApplyGradient", _uses, inputs=[_STEP, "gradient: dtype"])(apply_gradient)
    host_op(f"{_prefix}AccumulatorTakeGradient", _uses, inputs=[_REQUIRED], outputs=["average: dtype"])(take_gradient)
    host_op(f"{_prefix}AccumulatorNumAccumulated", _uses, outputs=["num_accumulated: int32"])(number_accumulated)
    host_op(f"{_prefix}AccumulatorSetGlobalStep", _uses, inputs=["new_global_step: int64"])(set_step)
_register_creator("SparseConditionalAccumulator", _Sparse, _REFERENCE)


@host_op(
    "SparseAccumulatorApplyGradient",
    inputs=[_REFERENCE, _STEP, "gradient_indices: int64", "gradient_values: dtype", "gradient_shape: int64"],
    stateful=True,
)
def apply_sparse_gradient(
    handle: HostValue, local_step: Array, indices: Array, values: Array, shape: Array, *, has_known_shape: bool
) -> None:
    with (accumulator := _as(_Sparse, handle, values.dtype)).lock:
        if not accumulator.is_fresh(local_step):
            return
        require_rank("gradient_indices", indices, 1)
        require_min_rank("gradient_values", values, 1)
        require(len(indices) == len(values), f"there are {len(indices)} indices, but {len(values)} rows")
        if declared := accumulator.shape:
            merge_shapes(declared, tuple(elements(shape)[: len(declared)]) if has_known_shape else None)
            merge_shapes(declared[1:], values.shape[1 : len(declared)])
            require(declared[0] <= 0 or (indices < declared[0]).all(), f"an index is not below {declared[0]}")
        parts = [indices, values, np.ones(len(indices), I64)]
        if accumulator.sums:
            merge_shapes(accumulator.sums[1].shape[1:], values.shape[1:])
            parts = list(map(np.concatenate, zip(accumulator.sums, parts)))
        distinct, places = np.unique(parts[0], return_inverse=True)
        sums = [np.zeros((len(distinct), *x.shape[1:]), x.dtype) for x in parts[1:]]
        for total, x in zip(sums, parts[1:]):
            np.add.at(total, places, x)
        accumulator.sums = [distinct, *sums]
        accumulator.count += 1


@host_op(
    "SparseAccumulatorTakeGradient",
    inputs=[_REFERENCE, _REQUIRED],
    outputs=["indices: int64", "values: dtype", "shape: int64"],
    stateful=True,
)
def take_sparse_gradient(handle: HostValue, num_required: Array, *, dtype: DType) -> tuple[Array, Array, Array]:
    accumulator = _as(_Sparse, handle, dtype)
    _, (indices, values, counts) = accumulator.take(num_required)
    values = (values.T / counts.astype(dtype)).T if accumulator.averages else values
    return indices, values, np.array([(accumulator.shape or [-1])[0], *values.shape[1:]], I64)
