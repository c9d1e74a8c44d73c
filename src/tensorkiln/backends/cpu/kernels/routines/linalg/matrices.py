"""Matrices in a kernel, and copies of them.

Work on rows goes by strips of two vectors. The rows of a padded matrix hold whole strips, so it needs no masks: a range
of columns starts at a strip, and runs on into the padding if it is the last.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import first_lanes
from tensorkiln.dtypes import F32, I32, I64

_MAX_TRANSPOSED_SIDE = 8
_TRANSPOSED_ROWS = 32


class Matrix(NamedTuple):
    data: k.Pointer
    stride: k.Number

    def row(self, i: k.Operand) -> k.Pointer:
        return self.data + self.stride * i

    def at(self, i: k.Operand, j: k.Operand) -> Matrix:
        """Gives the part that starts at this element."""
        return Matrix(self.row(i) + j, self.stride)

    @property
    def view(self) -> View:
        return View(self.data, self.stride, k.constant(1))


class View(NamedTuple):
    """A matrix that is used an element at a time, so it needs no padding and may lie in any direction."""

    data: k.Pointer
    down: k.Number
    along: k.Number

    def at(self, i: k.Operand, j: k.Operand) -> View:
        return self._replace(data=self.data + (self.down * i + self.along * j))

    def element(self, i: k.Operand, j: k.Operand) -> k.Number:
        return self.at(i, j).data[0]


def strip_width(on: Machine) -> int:
    return 2 * on.lanes


def strip_start(on: Machine, column: k.Number) -> k.Number:
    return column & -strip_width(on)


def padded(on: Machine, columns: k.Number) -> k.Number:
    return strip_start(on, columns + (strip_width(on) - 1))


def strips(on: Machine, first: k.Operand, stop: k.Number) -> Iterator[k.Number]:
    """Loops over the starts of the strips that hold the columns from `first` up to `stop`."""
    return k.loop(strip_start(on, k.as_number(first)), stop, strip_width(on))


def strip(on: Machine, row: k.Pointer, start: k.Operand = 0) -> k.Number:
    return row.load(start, strip_width(on))


def zero_strip(on: Machine) -> k.Number:
    return k.constant(0, on.dtype, strip_width(on))


def distances(on: Machine, start: k.Number, column: k.Number) -> k.Number:
    """Tells for each lane of a strip how far right of `column` it is. Only the sign is exact."""
    dtype, width = I32 if on.dtype == F32 else I64, strip_width(on)
    return k.lane_ids(width, dtype) + k.convert(k.minimum(start - column, 1), dtype)


def fold_lanes(x: k.Number, combine: Callable[[k.Number, k.Number], k.Number] = operator.add) -> k.Number:
    while half := x.lanes // 2:
        x = combine(x[half:], x[:half])
    return x


def dot(on: Machine, x: k.Pointer, y: k.Pointer, first: k.Operand, stop: k.Number) -> k.Number:
    total = k.Variable(zero_strip(on))
    for j in strips(on, first, stop):
        total.value = k.fma(strip(on, x, j), strip(on, y, j), total.value)
    return fold_lanes(total.value)


def clear_row(on: Machine, row: k.Pointer, first: k.Operand, stop: k.Number) -> None:
    for j in strips(on, first, stop):
        row[j] = zero_strip(on)


def swap_rows(on: Machine, x: k.Pointer, y: k.Pointer, columns: k.Number) -> None:
    for j in strips(on, 0, columns):
        x[j], y[j] = strip(on, y, j), strip(on, x, j)


def epsilon(on: Machine) -> float:
    return float(dtypes.finfo(on.dtype).eps)


def least_safe_square(on: Machine) -> float:
    """Above this, a sum of squares has lost nothing to underflow."""
    return float(dtypes.finfo(on.dtype).tiny) / epsilon(on) ** 2


def fill(data: k.Pointer, count: k.Operand, value: float) -> None:
    for i in k.loop(count):
        data[i] = value


@Subroutine
def clear(on: Machine, a: Matrix, rows: k.Number, columns: k.Number) -> None:
    for i in k.loop(rows):
        clear_row(on, a.row(i), 0, columns)


@Subroutine
def set_identity(on: Machine, a: Matrix, rows: k.Number, columns: k.Number) -> None:
    for i in k.loop(rows):
        for j in strips(on, 0, columns):
            a.row(i)[j] = k.select(distances(on, j, i).eq(0), k.constant(1, on.dtype), 0)


def _copy(on: Machine, to: Matrix, source: Matrix, rows: k.Number, columns: k.Number, pads: bool) -> None:
    width = strip_width(on) if pads else on.lanes
    whole = columns & -width
    mask = first_lanes(columns - whole, width)
    for i in k.loop(rows):
        for j in k.loop(0, whole, width):
            to.row(i)[j] = source.row(i).load(j, width)
        with k.when(whole < columns):
            if pads:
                to.row(i)[whole] = source.row(i).load(whole, width, mask)
            else:
                # Some cores take longer over a masked store.
                for j in k.loop(whole, columns):
                    to.row(i)[j] = source.row(i)[j]


@Subroutine
def load(on: Machine, to: Matrix, source: Matrix, rows: k.Number, columns: k.Number) -> None:
    """Copies into a padded matrix, with zeros to the end of each last strip."""
    _copy(on, to, source, rows, columns, pads=True)


@Subroutine
def store(on: Machine, to: Matrix, source: Matrix, rows: k.Number, columns: k.Number) -> None:
    """Copies just these columns."""
    _copy(on, to, source, rows, columns, pads=False)


@Subroutine
def transpose(on: Machine, to: Matrix, source: Matrix, rows: k.Number, columns: k.Number) -> None:
    """Copies just these rows and columns of `source`."""
    side = min(on.lanes, _MAX_TRANSPOSED_SIDE)
    whole_rows, whole_columns = rows & -side, columns & -side
    for top in k.loop(0, whole_rows, _TRANSPOSED_ROWS):
        bottom = k.minimum(top + _TRANSPOSED_ROWS, whole_rows)
        for j in k.loop(0, whole_columns, side):
            for i in k.loop(top, bottom, side):
                for step, line in enumerate(k.transpose([source.row(i + r).load(j, side) for r in range(side)])):
                    to.row(j + step)[i] = line
        for j in k.loop(whole_columns, columns):
            for i in k.loop(top, bottom):
                to.row(j)[i] = source.row(i)[j]
    for i in k.loop(whole_rows, rows):
        for j in k.loop(columns):
            to.row(j)[i] = source.row(i)[j]


def load_transposed(on: Machine, to: Matrix, source: Matrix, rows: k.Number, columns: k.Number) -> None:
    """Transposes into a padded matrix, with zeros to the end of each last strip."""
    for j in k.loop(columns):
        clear_row(on, to.row(j), rows, rows)
    transpose(on, to, source, rows, columns)


@Subroutine
def _mirror_bands(on: Machine, to: Matrix, source: Matrix, size: k.Number, begin: k.Number, end: k.Number) -> None:
    for top in k.loop(begin * _TRANSPOSED_ROWS, end * _TRANSPOSED_ROWS, _TRANSPOSED_ROWS):
        bottom = k.minimum(top + _TRANSPOSED_ROWS, size)
        transpose(on, to.at(0, top), source.at(top, 0), bottom - top, top)
        for i in k.loop(top, bottom):
            for j in k.loop(top, i + 1):
                to.row(j)[i] = to.row(i)[j] = source.row(i)[j]


def mirror_lower(on: Machine, to: Matrix, source: Matrix, size: k.Number) -> None:
    """Writes a symmetric matrix, given by its lower triangle, from the strip of each row's diagonal element on."""
    _mirror_bands.share_out(on, (size + (_TRANSPOSED_ROWS - 1)) // _TRANSPOSED_ROWS, size * size, to, source, size)


@Subroutine
def normalize(on: Machine, a: Matrix, rows: k.Number, columns: k.Number, scale: k.Pointer) -> None:
    """Divides by the largest magnitude, so that squares neither overflow nor vanish.

    It stores that divisor, or NaN if an element is not finite.
    """
    largest, poison = k.Variable(zero_strip(on)), k.Variable(zero_strip(on))
    for i in k.loop(rows):
        for j in strips(on, 0, columns):
            x = strip(on, a.row(i), j)
            largest.value, poison.value = k.maximum(k.absolute(x), largest.value), poison.value + (x - x)
    divisor = fold_lanes(largest.value, k.maximum)
    divisor = k.select(divisor > 0, divisor, 1)
    scale[0] = divisor + fold_lanes(poison.value)
    for i in k.loop(rows):
        for j in strips(on, 0, columns):
            a.row(i)[j] = strip(on, a.row(i), j) / divisor
