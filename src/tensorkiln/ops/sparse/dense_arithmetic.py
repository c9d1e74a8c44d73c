"""Arithmetic on a sparse tensor that has a dense operand or a dense result."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln import hlo
from tensorkiln.dtypes import COMPLEX, I32, I64, INDICES, INEXACT, INTEGERS, NUMBERS, REALS, Array
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.sparse_dot import SparseDot
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_each, listed
from tensorkiln.ops.operands import normalize_axis, valid_shape, widen
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.sparse.entries import Entries, all_of, flat_positions_of
from tensorkiln.ops.sparse.rows import LIKELY_WIDTH
from tensorkiln.ops.sparse.tensors import sparse_arguments

op = Lowerings(__name__, cpu_only=True)


@op(
    "SparseTensorDenseMatMul",
    inputs=["a_indices: Tindices", "a_values: T", "a_shape: int64", "b: T"],
    outputs=["product: T"],
    attrs={"Tindices": I64, "adjoint_a": False, "adjoint_b": False},
    host_memory=["a_shape"],
    T=INEXACT | {I32},
    Tindices=INDICES,
)
def sparse_dense_matmul(
    indices: Value, values: Value, shape: Value, b: Value, *, adjoint_a: bool, adjoint_b: bool, context: LoweringContext
) -> Value:
    require_rank("b", b, 2)
    require_shape("a_shape", shape, [2])
    a, b = Entries.bounded(indices, values, shape), hlo.adjoint(b) if adjoint_b else b
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    shown = listed([a.sizes[outer], a.sizes[inner]])
    hlo.check(hlo.equal(a.sizes[inner], b.shape[0]), "cannot multiply shapes ", *shown, f" and {list(b.shape)}")
    height = a.size(context, outer, a.count // LIKELY_WIDTH)

    def product(values: Value, dense: Value) -> Value:
        return hlo.convert(SparseDot((a.indices, values, dense), height, outer), dense.dtype)

    if b.dtype not in COMPLEX:
        return product(values, b)
    values = hlo.conjugate(values) if adjoint_a else values
    (p, q), (x, y) = ((hlo.real(z), hlo.imag(z)) for z in (values, b))
    return hlo.make_complex(product(p, x) - product(q, y), product(p, y) + product(q, x))


@op(
    "SparseTensorDenseAdd",
    inputs=["a_indices: Tindices", "a_values: T", "a_shape: Tindices", "b: T"],
    outputs=["output: T"],
    host_memory=["a_shape"],
    T=NUMBERS,
    Tindices=INDICES,
)
def sparse_dense_add(indices: Value, values: Value, shape: Value, b: Value) -> Value:
    a = Entries.bounded(indices, values, shape)
    require(a.sizes, "the operands must have at least one dimension")
    require_rank("b", b, len(a.sizes))
    hlo.check(
        all_of(list(map(hlo.equal, a.sizes, b.shape))), "cannot add shapes ", *listed(a.sizes), f" and {list(b.shape)}"
    )
    return hlo.scatter(b, a.columns, values, hlo.add)


def _register_elementwise(name: str, combine: Callable[[Value, Value], Value]) -> None:
    @op(name, inputs=[*sparse_arguments("sp_"), "dense: T"], outputs=["output: T"], host_memory=["sp_shape"], T=REALS)
    def lower(indices: Value, values: Value, shape: Value, dense: Value) -> Value:
        entries = Entries.bounded(indices, values, shape)
        extra, complaint = len(entries.sizes) - dense.rank, f"cannot broadcast the dense shape {list(dense.shape)} to "
        require(extra >= 0, f"{complaint}rank {len(entries.sizes)}")
        sizes = [hlo.constant(size, I64) for size in dense.shape]
        fits = all_of([hlo.equal(n, 1) | hlo.equal(n, m) for n, m in zip(sizes, entries.sizes[extra:])])
        hlo.check(fits, complaint, *listed(entries.sizes))
        # A gather clamps its indices, which broadcasts the axes of size 1.
        others = hlo.gather(dense, entries.columns[extra:]) if dense.rank else dense
        return combine(values, hlo.broadcast_to(others, values.shape))


def _checked_divide(dividend: Value, divisor: Value) -> Value:
    if divisor.dtype in INTEGERS:
        check_each(hlo.not_equal(divisor, 0), lambda i: ("integer division by zero, for values[", i, "]"))
    return dividend / divisor


_register_elementwise("SparseDenseCwiseAdd", hlo.add)
_register_elementwise("SparseDenseCwiseMul", hlo.multiply)
_register_elementwise("SparseDenseCwiseDiv", _checked_divide)


def _register_reduction(name: str, accumulate: Callable[[Value, Value, Value], Value], types: Signature) -> None:
    """`accumulate` takes zeros, the place of each value among them, and the values."""

    @op(
        name,
        types,
        inputs=[*sparse_arguments("input_"), "reduction_axes: int32"],
        outputs=["output: T"],
        attrs={"keep_dims": False},
        constants=["reduction_axes"],
        host_memory=["input_shape"],
    )
    def lower(
        indices: Value, values: Value, shape: Value, axes: Array, *, keep_dims: bool, context: LoweringContext
    ) -> Value:
        entries = Entries.bounded(indices, values, shape)
        rank, columns, wide = len(entries.sizes), entries.columns, widen(values)
        reduced = {normalize_axis(axis, rank) for axis in axes.ravel().tolist()}
        kept = {axis: entries.size(context, axis, LIKELY_WIDTH) for axis in range(rank) if axis not in reduced}
        result = valid_shape("the result", [kept.get(axis, 1) for axis in range(rank)] if keep_dims else kept.values())
        places = flat_positions_of([columns[axis] for axis in kept], [entries.sizes[axis] for axis in kept], wide.size)
        totals = accumulate(hlo.zeros([math.prod(result)], wide.dtype), places, wide)
        return hlo.reshape(hlo.convert(totals, values.dtype), result)


def _sums(zeros: Value, places: Value, values: Value) -> Value:
    return hlo.scatter(zeros, [places], values, hlo.add)


def _maxima(zeros: Value, places: Value, values: Value) -> Value:
    # Only a place without entries keeps its zero.
    return hlo.scatter(hlo.scatter(zeros, [places], values), [places], values, hlo.maximum)


_register_reduction("SparseReduceSum", _sums, Signature(T=NUMBERS))
_register_reduction("SparseReduceMax", _maxima, Signature(T=REALS))
