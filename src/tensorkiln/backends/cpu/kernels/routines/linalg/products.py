"""The product that the factorisations spend their time in: C -= A B, on parts of matrices, in place."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import (
    Matrix,
    View,
    padded,
    strip,
    strip_width,
    strips,
    zero_strip,
)
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k

# A strip of B this deep stays in L1 while the rows of A pass by. It also decides where sums are rounded.
_LAYER = 192
_SHORT_TILE = 4
_MAX_TILES_UNPACKED = 2
_LEAST_SHARED = 1 << 17  # in multiplications


class Extents(NamedTuple):
    rows: k.Number
    columns: k.Number
    depth: k.Number


def tile_rows(on: Machine) -> int:
    return 6 if on.target.vector_registers == 16 else 8


def _tile(on: Machine, height: int, c: Matrix, a: View, b: Matrix, rows: k.Number, depth: k.Number) -> None:
    """Updates one strip. The rows past the last repeat it, and store the same values again."""
    own = [k.minimum(i, rows - 1) if i else k.constant(0) for i in range(height)]
    starts, results = [a.at(i, 0).data for i in own], [c.row(i) for i in own]
    totals = [k.Variable(zero_strip(on)) for _ in own]
    for result in results:
        result.prefetch()
    for step in k.loop(depth):
        right, along = strip(on, b.row(step)), step * a.along
        for total, start in zip(totals, starts):
            total.value = k.fma(start[along], right, total.value)
    for result, new in zip(results, [strip(on, x) - total.value for x, total in zip(results, totals)]):
        result[0] = new


@Subroutine
def _update_strip(on: Machine, c: Matrix, a: View, b: Matrix, rows: k.Number, depth: k.Number) -> None:
    height = tile_rows(on)
    for i in k.loop(0, rows, height):
        with k.when(rows - i > _SHORT_TILE, likely=True):
            _tile(on, height, c.at(i, 0), a.at(i, 0), b, rows - i, depth)
        with k.otherwise():
            _tile(on, _SHORT_TILE, c.at(i, 0), a.at(i, 0), b, rows - i, depth)


@Subroutine
def _update_block(on: Machine, c: Matrix, a: View, b: Matrix, size: Extents, bands: k.Number) -> None:
    width = strip_width(on)
    panel = k.stack_array(on.dtype, _LAYER * width)
    for front in k.loop(0, size.depth, _LAYER):
        depth = k.minimum(size.depth - front, _LAYER)
        for j in strips(on, 0, size.columns):
            rows, right = k.minimum(size.rows, j + width + bands), b.at(front, j)
            packs = rows > _MAX_TILES_UNPACKED * tile_rows(on)
            for step in k.loop(k.select(packs, depth, 0)):
                panel[step * width] = strip(on, right.row(step))
                right.row(step).prefetch(width, level=2)
            right = Matrix(k.select(packs, panel, right.data), k.select(packs, width, right.stride))
            _update_strip(on, c.at(0, j), a.at(0, front), right, rows, depth)


def _ceil_divide(a: k.Number, b: k.Operand) -> k.Number:
    return (a + b - 1) // b


@Subroutine
def _update_blocks(
    on: Machine,
    operands: tuple[Matrix, View, Matrix],
    size: Extents,
    bands: k.Number,
    block: tuple[k.Number, k.Number],
    begin: k.Number,
    end: k.Number,
) -> None:
    (c, a, b), (height, span) = operands, block
    down = _ceil_divide(size.rows, height)
    for task in k.loop(begin, end):
        services.return_if_late()
        i, j = task % down * height, task // down * span
        own = Extents(k.minimum(size.rows - i, height), k.minimum(size.columns - j, span), size.depth)
        _update_block(on, c.at(i, j), a.at(i, 0), b.at(0, j), own, bands + j - i)


@Subroutine
def subtract_banded_product(on: Machine, c: Matrix, a: View, b: Matrix, size: Extents, bands: k.Number) -> None:
    """What lies more than `bands` below the diagonal of C may be left as it was."""
    rows, columns, depth = size
    multiplications, width, tile = rows * padded(on, columns) * depth, strip_width(on), tile_rows(on)
    with k.when(multiplications < _LEAST_SHARED):
        _update_block(on, c, a, b, size, bands)
        k.return_()
    # A layer of A takes half of L2. Threads split the columns first, so that each packs other strips.
    wanted = k.select(on.threads > 1, 4 * on.threads, 1)
    span = padded(on, k.maximum(_ceil_divide(columns, wanted), 4 * width))
    across = _ceil_divide(columns, span)
    most_rows = max(on.target.l2_bytes // (2 * _LAYER * on.dtype.itemsize), tile)
    down = k.maximum(_ceil_divide(rows, most_rows), k.minimum(wanted // across, rows // (8 * tile)))
    height = _ceil_divide(rows, down * tile) * tile
    tasks = _ceil_divide(rows, height) * across
    _update_blocks.share_out(on, tasks, multiplications // width, (c, a, b), size, bands, (height, span))


def subtract_product(on: Machine, c: Matrix, a: View, b: Matrix, size: Extents) -> None:
    subtract_banded_product(on, c, a, b, size, size.rows)
