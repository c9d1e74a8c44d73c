"""Reads and writes the elements of HLO lists, for TensorList and TensorArray ops alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Dim, Operand, TensorType, Value
from tensorkiln.hlo.primitives import Iota
from tensorkiln.hlo.sizes import identical, natural
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import int_vector
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.symbolic import NotCompilableError, Stacked


def require_element_dtype(held: DType, used: DType) -> None:
    if held != used:
        raise InvalidArgumentError(f"the list holds {dtypes.name(held)}, but is used for {dtypes.name(used)}")


def require_compilable(dtype: DType) -> None:
    if dtype not in dtypes.ALL:
        raise NotCompilableError("cannot compile a list of lists, optionals or resources")


def require_uniform(element: TensorType, other: TensorType) -> None:
    if element != other:
        raise NotCompilableError(f"cannot compile a list that holds both {element} and {other}")


def check_index(index: Value, length: Value) -> None:
    require_rank("index", index, 0)
    hlo.check((index >= 0) & (index < length), "index ", index, " is outside a list of ", length, " elements")


def row_type(rows: Value, indices: Value) -> TensorType:
    """Returns the type of the elements that a scatter writes."""
    require_min_rank("the tensor", rows, 1)
    require_shape("indices", indices, rows.shape[:1])
    return TensorType(rows.dtype, rows.shape[1:])


def repeat(count: Value | Dim, action: Callable[[Value], object]) -> None:
    """Does `action` for each s32 position below `count`."""

    def step(position: Value) -> list[Value]:
        action(position)
        return []

    hlo.for_loop(count, step, [])


def for_each(indices: Value, action: Callable[[Value], object]) -> None:
    repeat(indices.size, lambda position: action(hlo.gather(indices, [position])))


def _counts_up(indices: Value, context: LoweringContext) -> bool:
    known = context.known(indices)
    return isinstance(indices, Iota) if known is None else np.array_equal(known, np.arange(known.size))


def end_of(indices: Value) -> Value:
    """Returns the length that a list needs for a vector of indices. It is known if they are a range."""
    return hlo.constant(indices.size, indices.dtype) if isinstance(indices, Iota) else hlo.reduce_max(indices) + 1


def _known_length(length: Value, context: LoweringContext) -> Dim | None:
    known = context.known(length, may_be_open=True)
    return None if known is None else natural(known.item())


def gather(items: Value, indices: Value, context: LoweringContext) -> Value:
    """Stacks the elements at a vector of indices."""
    if not _counts_up(indices, context):
        source, empty = items, hlo.list_new(items.element, indices.size)

        def pick(i: Value, picked: Value) -> Value:
            return hlo.list_set(picked, i, hlo.list_get(source, hlo.gather(indices, [i])))

        (items,) = hlo.for_loop(indices.size, pick, [empty])
    return hlo.list_to_tensor(items, indices.size)


def accumulate(items: Value, index: Operand, value: Value) -> Value:
    return hlo.list_set(items, index, hlo.list_get(items, index) + value)


def scatter(
    items: Value,
    length: Value,
    indices: Value,
    rows: Value,
    context: LoweringContext,
    put: Callable[[Value, Value, Value], Value] = hlo.list_set,
) -> Value:
    """Puts each row at its index, in a list of that length."""
    if put is hlo.list_set and _counts_up(indices, context) and identical(_known_length(length, context), indices.size):
        return hlo.list_from_tensor(rows)

    def step(i: Value, updated: Value) -> Value:
        return put(updated, hlo.gather(indices, [i]), hlo.gather(rows, [i]))

    return hlo.for_loop(indices.size, step, [items])[0]


def stacked(items: Value, length: Value, context: LoweringContext) -> Value | Stacked:
    known = _known_length(length, context)
    return Stacked(items, length) if known is None else hlo.list_to_tensor(items, known)


def concatenated(rows: Value) -> tuple[Value, Value]:
    """Joins stacked elements along their first axis. Also returns the length of each."""
    require(rows.rank > 1, "cannot concatenate scalars")
    count, size, *rest = rows.shape
    return hlo.reshape(rows, (count * size, *rest)), hlo.full([count], size, dtypes.I64)


def piece_sizes(x: Value | Array, lengths: Array) -> list[int]:
    """Checks that `lengths` splits the rows of `x`, and returns it as a list."""
    require_min_rank("the tensor", x, 1)
    sizes = int_vector("lengths", lengths)
    require(min(sizes, default=0) >= 0 and sum(sizes) == x.shape[0], f"cannot split {x.shape[0]} rows into {sizes}")
    return sizes


def split_evenly(x: Value, lengths: Array) -> Value:
    """Splits `x` into pieces of these lengths, which must be equal, and stacks them."""
    sizes = piece_sizes(x, lengths)
    if len(set(sizes)) != 1:
        raise NotCompilableError("cannot compile a list of pieces whose lengths differ")
    return hlo.reshape(x, (len(sizes), sizes[0], *x.shape[1:]))
