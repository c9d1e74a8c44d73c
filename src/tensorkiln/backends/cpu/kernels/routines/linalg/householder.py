"""Householder reflections of the rows of a matrix. A block of them is applied by products, in the compact WY form."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.kernel import one_if_above
from tensorkiln.backends.cpu.kernels.routines.linalg import matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, distances, fold_lanes, strip, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.products import Extents, subtract_product
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import BOOL
from tensorkiln.hlo.sizes import Dim

BLOCK = 32  # a whole number of strips on every target
_ROWS_AT_ONCE = 4
_ROWS_A_TASK = 24
_MAX_TASKS_AT_ONCE = 4
_MAX_UNBLOCKED_LENGTH = 48
_MAX_UNBLOCKED_ROWS = 16


class Reflections(NamedTuple):
    """Number j is I - factors[j] v v^T, where v is row j of `vectors`. That has a 1 at j, after zeros."""

    vectors: Matrix
    factors: k.Pointer
    length: k.Number
    spare: Matrix  # for blocks of them


def plan_reflections(batch: Batch, count: Dim, length: Dim, most_rows: Dim) -> Callable[[k.Pointer], Reflections]:
    """Sets memory aside for reflections that will be applied to at most that many rows."""
    vectors, factors = batch.area(count, length), batch.area(1, count)
    is_blocked = one_if_above(length, _MAX_UNBLOCKED_LENGTH) * one_if_above(most_rows, _MAX_UNBLOCKED_ROWS)
    spare = batch.area((2 * BLOCK + length + 2 * most_rows) * is_blocked, BLOCK)
    return lambda x: Reflections(vectors.matrix(x), factors.vector(x), k.as_number(length), spare.matrix(x))


def squares_after(on: Machine, x: k.Pointer, j: k.Number, length: k.Number, scale: float = 1) -> k.Number:
    total = k.Variable(matrices.zero_strip(on))
    for start in strips(on, j + 1, length):
        part = k.select(distances(on, start, j) > 0, strip(on, x, start), 0) * scale
        total.value = k.fma(part, part, total.value)
    return fold_lanes(total.value)


@Subroutine
def clear_after(on: Machine, reflections: Reflections, j: k.Number, x: k.Pointer) -> None:
    """Makes the reflection that leaves zeros after x[j], and applies it to x. As in TensorFlow, x[j] changes sign."""
    vector, length = reflections.vectors.row(j), reflections.length
    head, tail = x[j], squares_after(on, x, j, length)
    total = k.fma(head, head, tail)
    norm, is_clear = k.Variable(k.sqrt(total)), tail <= float(dtypes.finfo(on.dtype).tiny)
    with k.when(total < matrices.least_safe_square(on), likely=False):
        scale = matrices.epsilon(on) ** -2
        norm.value = k.sqrt(k.fma(head * scale, head * scale, squares_after(on, x, j, length, scale))) / scale
    image = k.select(is_clear, head, k.select(head >= 0, -norm.value, norm.value))
    reflections.factors[j] = k.select(is_clear, 0, (image - head) / image)
    reciprocal = k.select(is_clear, 0, 1 / (head - image))
    matrices.clear_row(on, vector, j & -BLOCK, j)
    for start in strips(on, j, length):
        old, distance = strip(on, x, start), distances(on, start, j)
        vector[start] = k.select(distance > 0, old * reciprocal, k.select(distance < 0, 0, k.constant(1, on.dtype)))
        x[start] = k.select(distance > 0, 0, k.select(distance < 0, old, image))


@Subroutine
def reflect(on: Machine, reflections: Reflections, j: k.Number, c: Matrix, rows: k.Number) -> None:
    vector, factor, length = reflections.vectors.row(j), reflections.factors[j], reflections.length

    def reflect_rows(lines: list[k.Pointer]) -> None:
        totals = [k.Variable(matrices.zero_strip(on)) for _ in lines]
        for start in strips(on, j, length):
            part = strip(on, vector, start)
            for total, line in zip(totals, lines):
                total.value = k.fma(strip(on, line, start), part, total.value)
        weights = [fold_lanes(total.value) * -factor for total in totals]
        for start in strips(on, j, length):
            part = strip(on, vector, start)
            for weight, line in zip(weights, lines):
                line[start] = k.fma(weight, part, strip(on, line, start))

    whole = rows & -_ROWS_AT_ONCE
    for i in k.loop(0, whole, _ROWS_AT_ONCE):
        reflect_rows([c.row(i + step) for step in range(_ROWS_AT_ONCE)])
    for i in k.loop(whole, rows):
        reflect_rows([c.row(i)])


class _Block(NamedTuple):
    """Reflections whose product is I - V^T T V, for the rows V. All start at the first one's column."""

    vectors: Matrix
    transposed: Matrix
    triangle: Matrix
    height: k.Number
    length: k.Number


def _compacted(on: Machine, reflections: Reflections, first: k.Number, count: k.Number, backward: k.Number) -> _Block:
    spare, length, side = reflections.spare, reflections.length - first, k.constant(BLOCK)
    block = _Block(reflections.vectors.at(first, first), spare.at(2 * BLOCK, 0), spare.at(BLOCK, 0), count, length)
    matrices.clear(on, spare, 2 * side, side)
    matrices.transpose(on, block.transposed, block.vectors, count, length)
    subtract_product(on, spare, block.vectors.view, block.transposed, Extents(count, count, length))
    # Each row of T follows from those of the reflections that are applied later.
    for step in k.loop(count):
        j = k.select(backward, step, count - 1 - step)
        row = k.Variable(k.select(k.lane_ids(BLOCK, j.dtype).eq(j), k.constant(1, on.dtype), 0))
        for i in k.loop(k.select(backward, 0, j + 1), k.select(backward, j, count)):
            row.value = k.fma(spare.row(j)[i], block.triangle.row(i).load(0, BLOCK), row.value)
        block.triangle.row(j)[0] = row.value * reflections.factors[first + j]
    return block


@Subroutine
def _apply_block(
    on: Machine, block: _Block, c: Matrix, rows: k.Number, spare: Matrix, begin: k.Number, end: k.Number
) -> None:
    stop, most = k.minimum(end * _ROWS_A_TASK, rows), _MAX_TASKS_AT_ONCE * _ROWS_A_TASK
    for top in k.loop(begin * _ROWS_A_TASK, stop, most):
        height, own = k.minimum(stop - top, most), c.at(top, 0)
        overlaps, weights = spare.at(2 * top, 0), spare.at(2 * top + height, 0)
        matrices.clear(on, overlaps, 2 * height, block.height)
        subtract_product(on, overlaps, own.view, block.transposed, Extents(height, block.height, block.length))
        subtract_product(on, weights, overlaps.view, block.triangle, Extents(height, block.height, block.height))
        subtract_product(on, own, weights.view, block.vectors, Extents(height, block.length, block.height))


@Subroutine
def _reflect_block(
    on: Machine,
    reflections: Reflections,
    first: k.Number,
    count: k.Number,
    backward: k.Number,
    c: Matrix,
    rows: k.Number,
) -> None:
    with k.when((reflections.length - first <= _MAX_UNBLOCKED_LENGTH) | (rows <= _MAX_UNBLOCKED_ROWS)):
        for step in k.loop(count):
            reflect(on, reflections, first + k.select(backward, count - 1 - step, step), c, rows)
    with k.otherwise():
        block = _compacted(on, reflections, first, count, backward)
        tasks, cycles = (rows + (_ROWS_A_TASK - 1)) // _ROWS_A_TASK, rows * block.length * count // on.lanes
        _apply_block.share_out(on, tasks, cycles, block, c.at(0, first), rows, block.transposed.at(block.length, 0))


@Subroutine
def triangularize(on: Machine, reflections: Reflections, a: Matrix, rows: k.Number) -> None:
    """Makes `a` lower triangular. That is the QR factorisation of its transpose."""
    count = k.minimum(rows, reflections.length)
    for first in k.loop(0, count, BLOCK):
        stop = k.minimum(first + BLOCK, count)
        for j in k.loop(first, stop):
            clear_after(on, reflections, j, a.row(j))
            reflect(on, reflections, j, a.at(j + 1, 0), stop - j - 1)
        with k.when(stop < rows):
            services.return_if_late()
            _reflect_block(on, reflections, first, stop - first, k.constant(False, BOOL), a.at(stop, 0), rows - stop)


@Subroutine
def undo(
    on: Machine, reflections: Reflections, count: k.Number, c: Matrix, rows: k.Number, is_identity: k.Number
) -> None:
    """Applies the reflections to the rows, the last one first. That makes the identity into the transpose of Q."""
    for done in k.loop(0, count, BLOCK):
        first = (count - 1 - done) & -BLOCK
        top, own = k.select(is_identity, first, 0), k.minimum(count - first, BLOCK)
        _reflect_block(on, reflections, first, own, k.constant(True, BOOL), c.at(top, 0), rows - top)
        with k.when(first > 0):
            services.return_if_late()


def multiply_out(on: Machine, reflections: Reflections, count: k.Number, c: Matrix, rows: k.Number) -> None:
    """Writes the first rows of the transpose of Q."""
    matrices.set_identity(on, c, rows, reflections.length)
    undo(on, reflections, count, c, rows, k.constant(True, BOOL))
