"""What every backend does to make a contraction of a dot or a convolution, and to read its operands."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import locate
from tensorkiln.codegen.indexing import Index, Position
from tensorkiln.hlo import Value
from tensorkiln.hlo.contractions import Algorithm, Contraction, Layout
from tensorkiln.hlo.primitives import Iota, Window
from tensorkiln.hlo.sizes import product
from tensorkiln.hlo.types import Axes


class Side(NamedTuple):
    """An operand as a kernel gets it."""

    stored: Value
    layout: Layout


def widened(x: Value) -> Value:
    """Converts a factor to the type that products are summed in."""
    return x if x.dtype.itemsize >= 4 else hlo.convert(x, dtypes.F32 if x.dtype in dtypes.FLOATS else dtypes.I32)


def dense(x: Value) -> Side:
    return Side(x, Layout.dense(x.shape))


def strided(x: Value) -> Side:
    """Reads through the views at the top of `x`, if they step evenly along each axis."""
    position = tuple(indexing.symbol(k.constant(0), size) for size in x.shape)
    base, offset = locate(x, position)
    if len(list(offset.nested())) > 1 or isinstance(base, Iota):
        return dense(x)
    strides = tuple(offset.terms.get(next(iter(index.terms)), 0) if index.terms else 1 for index in position)
    return Side(base, Layout(x.shape, strides, offset.offset))


def by_group(kernel: Value, groups: int) -> Value:
    """Views a convolution's filter as [groups, depth, columns]."""
    depth, outputs = product(kernel.shape[:-1]), kernel.shape[-1]
    return hlo.transpose(hlo.reshape(kernel, (depth, groups, outputs // groups)), (1, 0, 2))


def contract(
    algorithm: Algorithm, left: Side, right: Side, window: Window | None = None, input_dilation: Axes = ()
) -> Contraction:
    operands = left.stored, right.stored
    return Contraction(operands, algorithm, left.layout, right.layout, left.stored.dtype, window, input_dilation)


def result_offset(it: Contraction, batch: Index, row: Index, column: Index) -> Index:
    """Finds where an element goes in the result. A convolution's groups lie side by side in each pixel."""
    return (row * it.batch + batch if it.window else batch * it.rows + row) * it.columns + column


def result_position(it: Contraction, offset: Index) -> Position:
    """Inverts `result_offset`."""
    if not it.window:
        return indexing.unravel(offset, (it.batch, it.rows, it.columns))
    row, batch, column = indexing.unravel(offset, (it.rows, it.batch, it.columns))
    return batch, row, column


def offset_in(layout: Layout, position: Position) -> Index:
    *others, column = position
    start = indexing.fixed(layout.offset)
    if layout.panel:
        start, column = start + column // layout.panel * layout.panel_stride, column % layout.panel
    return sum((at * stride for at, stride in zip((*others, column), layout.strides)), start)
