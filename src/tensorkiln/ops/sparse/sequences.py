"""Ops that give one number for each row of a sparse tensor, which is a set or a sequence along its last dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import ALL, BOOL, COMPLEX, F32, I32, I64, INTEGERS, STRING
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.edits import CountEdits
from tensorkiln.hlo.routines.unique import NumberRows
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import valid_shape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.entries import Entries, flat_positions_of
from tensorkiln.ops.sparse.rows import LIKELY_WIDTH, Partition, count_rows
from tensorkiln.ops.sparse.tensors import sparse_arguments

op = Lowerings(__name__, cpu_only=True)


def _with_rows(*parts: Value) -> Entries:
    entries = Entries.bounded(*parts)
    require(len(entries.sizes) >= 2, f"a sparse input has rank {len(entries.sizes)}, but needs at least 2")
    return entries


def _result_shape(sizes: Sequence[Value], context: LoweringContext) -> Sequence[Dim]:
    return valid_shape("the result", [context.late_size(hlo.maximum(size, 0), LIKELY_WIDTH) for size in sizes])


def _numbered(rows: Value) -> list[Value]:
    require(rows.shape[0] <= MAX_LATE_SIZE, f"has {rows.shape[0]} values, but the limit is {MAX_LATE_SIZE}")
    return NumberRows((rows,)).unpack()


def _tokens(*vectors: Value) -> list[Value]:
    """Gives s64s that are equal where the values are."""
    if vectors[0].dtype in INTEGERS | {BOOL}:
        return [hlo.convert(x, I64) for x in vectors]
    values = hlo.concatenate(vectors, 0)
    rows = hlo.stack([hlo.real(values), hlo.imag(values)] if values.dtype in COMPLEX else [values], 1)
    return hlo.split(hlo.convert(_numbered(rows)[0], I64), 0, [x.size for x in vectors])


@op(
    "SetSize",
    inputs=sparse_arguments("set_"),
    outputs=["size: int32"],
    attrs={"validate_indices": True},
    T=INTEGERS | {STRING},
)
def set_size(*parts: Value, validate_indices: bool, context: LoweringContext) -> Value:
    members = _with_rows(*parts)
    if validate_indices:
        members.check_order()
    sets = flat_positions_of(members.columns[:-1], members.sizes, members.count)
    numbers, firsts, _ = _numbered(hlo.stack([sets, *_tokens(members.values)], 1))
    is_new = hlo.equal(hlo.gather(firsts, [numbers]), hlo.iota(I32, numbers.shape))
    shape = _result_shape(members.sizes[:-1], context)
    return hlo.reshape(
        hlo.scatter(hlo.zeros([math.prod(shape)], I32), [sets], hlo.convert(is_new, I32), hlo.add), shape
    )


@op(
    "EditDistance",
    inputs=[*sparse_arguments("hypothesis_"), *sparse_arguments("truth_")],
    outputs=["output: float32"],
    attrs={"normalize": True},
    T=ALL,
)
def edit_distance(*parts: Value, normalize: bool, context: LoweringContext) -> Value:
    guesses, truths = _with_rows(*parts[:3]), _with_rows(*parts[3:])
    require(len(guesses.sizes) == len(truths.sizes), "the hypothesis and the truth must have one rank")
    sizes = list(map(hlo.maximum, guesses.sizes[:-1], truths.sizes))
    shape = _result_shape(sizes, context)

    def sequences(entries: Entries, tokens: Value) -> tuple[Value, Value, Value]:
        rows = flat_positions_of(entries.columns[:-1], sizes, entries.count)
        lengths, columns = count_rows(rows, math.prod(shape))
        parts = Partition.of_lengths(lengths)
        grouped = hlo.scatter(hlo.zeros(tokens.shape, I64), [hlo.gather(parts.splits, [rows]) + columns], tokens)
        return grouped, parts.starts, parts.ends

    guessed, true = map(sequences, (guesses, truths), _tokens(guesses.values, truths.values))
    distances = hlo.convert(CountEdits((*guessed, *true)), F32)
    if normalize:
        _, starts, ends = true
        distances = hlo.select(distances > 0, distances / hlo.convert(ends - starts, F32), 0)
    return hlo.reshape(distances, shape)
