"""Matrix products and Einsum."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BF16, F32, NUMBERS, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.general.products import Labels, arranged, contract
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.operands import widen
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_SUBSCRIPT = re.compile(r"([^.]*)(\.\.\.)?([^.]*)")


def batch_matmul(left: Value, right: Value) -> Value:
    """Multiplies stacks of matrices, whose leading axes broadcast."""
    fits = left.shape[-1] == right.shape[-2]
    require(fits, f"cannot multiply matrices of shapes {list(left.shape)} and {list(right.shape)}")
    batch = hlo.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if identical(math.prod(right.shape[:-2]), 1):
        rows = hlo.reshape(left, [math.prod(left.shape[:-1]), left.shape[-1]])
        product = hlo.dot(rows, hlo.reshape(right, right.shape[-2:]))
        return hlo.reshape(product, (*batch, left.shape[-2], right.shape[-1]))
    return hlo.dot(*(hlo.broadcast_to(x, batch + x.shape[-2:]) for x in (left, right)))


_TRANSPOSES = {"transpose_a": False, "transpose_b": False}


@op(
    "MatMul",
    inputs=["a: T", "b: T"],
    outputs=["product: T"],
    attrs={**_TRANSPOSES, "grad_a": False, "grad_b": False},
    T=NUMBERS,
)
def matmul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    require_rank("a", a, 2)
    require_rank("b", b, 2)
    return batch_matmul(hlo.swap_last_axes(a) if transpose_a else a, hlo.swap_last_axes(b) if transpose_b else b)


@op(
    "SparseMatMul",
    inputs=["a: Ta", "b: Tb"],
    outputs=["product: float32"],
    attrs={**_TRANSPOSES, "a_is_sparse": False, "b_is_sparse": False, "Ta": F32, "Tb": F32},
    Ta={F32, BF16},
    Tb={F32, BF16},
)
def sparse_matmul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return matmul(widen(a), widen(b), transpose_a=transpose_a, transpose_b=transpose_b)


_ADJOINTS = {"adj_x": False, "adj_y": False, "grad_x": False, "grad_y": False}


@op("BatchMatMulV2", inputs=["x: T", "y: T"], outputs=["output: T"], attrs=_ADJOINTS, T=NUMBERS)
def batch_matmul_v2(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    require_min_rank("x", x, 2)
    require_min_rank("y", y, 2)
    return batch_matmul(hlo.adjoint(x) if adj_x else x, hlo.adjoint(y) if adj_y else y)


@op("BatchMatMul", inputs=["x: T", "y: T"], outputs=["output: T"], attrs=_ADJOINTS, T=NUMBERS)
def batch_matmul_v1(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    require(x.shape[:-2] == y.shape[:-2], f"shapes {list(x.shape)} and {list(y.shape)} differ in their batch axes")
    return batch_matmul_v2(x, y, adj_x=adj_x, adj_y=adj_y)


@op("BatchMatMulV3", inputs=["x: Ta", "y: Tb"], outputs=["output: Tout"], attrs=_ADJOINTS, Tout=NUMBERS)
def batch_matmul_v3(x: Value, y: Value, *, adj_x: bool, adj_y: bool, Tout: DType) -> Value:
    return batch_matmul_v2(hlo.convert(x, Tout), hlo.convert(y, Tout), adj_x=adj_x, adj_y=adj_y)


def _split_subscript(subscript: str) -> tuple[str, bool, str]:
    match = _SUBSCRIPT.fullmatch(subscript)
    if match is None:
        raise InvalidArgumentError(f"the subscript {subscript!r} has a stray period")
    return match[1], bool(match[2]), match[3]


def _operand_labels(subscript: str, x: Value) -> list[Hashable]:
    """Labels the axes with letters, and those under an ellipsis with negative numbers, which align from the right."""
    before, has_ellipsis, after = _split_subscript(subscript)
    unnamed = x.rank - len(before + after)
    fits = unnamed >= 0 if has_ellipsis else unnamed == 0
    require(fits, f"the subscript {subscript!r} does not suit shape {list(x.shape)}")
    return [*before, *range(-unnamed, 0), *after]


def _on_diagonal(shape: Sequence[Dim], labels: Labels) -> Value:
    """Returns a mask of the places where all axes with the same label have the same position."""
    mask = hlo.full(shape, True, dtypes.BOOL)
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            mask &= hlo.equal(hlo.iota(dtypes.I32, shape, first), hlo.iota(dtypes.I32, shape, axis))
    return mask


def _simplified(x: Value, labels: Labels, needed: Labels) -> tuple[Value, Labels]:
    """Takes the diagonal of repeated labels, and sums over those that nothing else needs."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        shape = [x.shape[labels.index(label)] for label in distinct]
        x = hlo.gather(x, [hlo.iota(dtypes.I32, shape, distinct.index(label)) for label in labels])
    if summed := [axis for axis, label in enumerate(distinct) if label not in needed]:
        x = hlo.convert(hlo.reduce_sum(widen(x), summed), x.dtype)
    return x, [label for label in distinct if label in needed]


def _label_sizes(operands: Sequence[tuple[Value, Labels]]) -> dict[Hashable, Dim]:
    sizes: dict[Hashable, Dim] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape):
            if isinstance(label, int):
                (sizes[label],) = hlo.broadcast_shapes((size,), (sizes.get(label, 1),))
            else:
                require(sizes.setdefault(label, size) == size, f"{label!r} has both size {sizes[label]} and {size}")
    return sizes


def _without_stretched_axes(x: Value, labels: Labels, sizes: dict[Hashable, Dim]) -> tuple[Value, Labels]:
    def is_whole(size: Dim, whole: Dim) -> bool:
        return identical(whole, 1) if identical(size, 1) else size == whole

    kept = [label for label, size in zip(labels, x.shape) if not isinstance(label, int) or is_whole(size, sizes[label])]
    return hlo.reshape(x, [sizes[label] for label in kept]), kept


@op("Einsum", inputs=["inputs: N * T"], outputs=["output: T"], T=NUMBERS)
def einsum(inputs: list[Value], *, equation: str) -> Value:
    sides = equation.split("->")
    subscripts = sides[0].split(",")
    fits = len(sides) == 2 and len(subscripts) == len(inputs) <= 2
    require(fits, f"the equation {equation!r} must have one '->' and a subscript for each of one or two inputs")
    operands: list[tuple[Value, Labels]] = [(x, _operand_labels(text, x)) for text, x in zip(subscripts, inputs)]
    sizes = _label_sizes(operands)
    before, has_ellipsis, after = _split_subscript(sides[1])
    unnamed = sorted(label for label in sizes if isinstance(label, int))
    require(has_ellipsis or not unnamed, f"the output of {equation!r} lacks an ellipsis for the broadcast axes")
    require(set(before + after) <= set(sizes), f"the output of {equation!r} has a label that no input has")
    output: list[Hashable] = [*before, *unnamed, *after]
    distinct = list(dict.fromkeys(output))

    operands = [_without_stretched_axes(x, labels, sizes) for x, labels in operands]
    if len(operands) == 1:
        result = arranged(*_simplified(*operands[0], distinct), distinct)
    else:
        left, right = operands
        left, right = _simplified(*left, [*distinct, *right[1]]), _simplified(*right, [*distinct, *left[1]])
        result = contract(*left, *right, distinct)
    if len(distinct) == len(output):
        return result
    shape = [sizes[label] for label in output]
    return hlo.select(_on_diagonal(shape, output), hlo.broadcast(result, shape, map(output.index, distinct)), 0)
