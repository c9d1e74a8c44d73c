"""Finds the operands and the results of a contraction's tiles.

A convolution is a product whose left side is never built: a row is an output pixel, and for each tap of the filter
the kernel points that row at the input pixel's channels, or at zeros in the padding.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition, both
from tensorkiln.codegen.indexing import ZERO, Index, unravel
from tensorkiln.codegen.products import offset_in
from tensorkiln.dtypes import U64
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.primitives import Window
from tensorkiln.hlo.sizes import Dim, at_most, hint

# Given the number of a run, finds where it lies for each row of a tile.
RunFinder = Callable[[Index], list[k.Pointer]]


def pads(edges: Sequence[Dim]) -> bool:
    return not all(at_most(edge, 0) for edge in edges)


def joins_lines(window: Window, groups: Dim) -> bool:
    """Tells whether the pixels under one line of the window are adjacent."""
    return groups == 1 and window.dilation[-1] == 1 and not pads(window.padding[-1])


class Addressing(ABC):
    """The depth is read in runs, within which the left side steps evenly."""

    run: Dim
    left_stride: Dim
    row_bytes: int  # roughly how much more of the left side each further row brings into the cache

    def __init__(self, it: Contraction) -> None:
        self.it, self.right_stride = it, it.right.strides[-2]

    def prepare(self) -> None:  # noqa: B027
        """Emits what all tiles share."""

    @abstractmethod
    def runs(self, left: k.Pointer, batch: Index, rows: Sequence[Index]) -> RunFinder: ...

    def column(self, right: k.Pointer, batch: Index, column: Index) -> k.Pointer:
        """Finds the top of a column of the right side."""
        layout = self.it.right
        return right + offset_in(layout, (*unravel(batch, layout.shape[:-2]), ZERO, column)).emit()


class _Dot(Addressing):
    def __init__(self, it: Contraction) -> None:
        super().__init__(it)
        self.run, self.left_stride, self.row_bytes = it.depth, it.left.strides[-1], hint(it.depth) * it.dtype.itemsize

    def runs(self, left: k.Pointer, batch: Index, rows: Sequence[Index]) -> RunFinder:
        layout = self.it.left
        return lambda _: [left + offset_in(layout, (*unravel(batch, layout.shape[:-2]), x, ZERO)).emit() for x in rows]


class _Convolution(Addressing):
    def __init__(self, it: Contraction, window: Window) -> None:
        super().__init__(it)
        self.window, self.taps = window, list(window.sizes)
        self.run = self.channels = it.left.shape[-1] // it.batch
        self.left_stride, self.row_bytes = 1, max(hint(it.left.size) * it.dtype.itemsize // hint(it.rows), 1)
        if joins_lines(window, it.batch):
            self.run, self.taps[-1] = self.run * self.taps[-1], 1

    def prepare(self) -> None:
        if any(map(pads, self.window.padding)):
            self.zeros = k.thread_array(self.it.dtype, self.run)
            k.zero_bytes(self.zeros, self.run * self.it.dtype.itemsize)

    def runs(self, left: k.Pointer, batch: Index, rows: Sequence[Index]) -> RunFinder:
        window, shape = self.window, self.it.left.shape
        corners, origins = [], []
        for row in rows:
            image, *pixel = unravel(row, self.it.shape[:-1])
            corner = [at * stride - low for at, stride, (low, _) in zip(pixel, window.strides, window.padding)]
            origins.append(left + offset_in(self.it.left, (image, *corner, batch * self.channels)).emit())
            corners.append([at.emit() for at in corner])

        def at_tap(tap: Index) -> list[k.Pointer]:
            shifts = [at * gap for at, gap in zip(unravel(tap, self.taps), window.dilation)]
            offset = sum((shift * stride for shift, stride in zip(shifts, self.it.left.strides[1:])), ZERO).emit()
            distances, pointers = [shift.emit() for shift in shifts], []
            for corner_values, origin in zip(corners, origins):
                valid: Condition = True
                for at, distance, size, edges in zip(corner_values, distances, shape[1:-1], window.padding):
                    valid = both(valid, k.convert(at + distance, U64) < size) if pads(edges) else valid
                inside = origin + offset
                pointers.append(inside if isinstance(valid, bool) else k.select(valid, inside, self.zeros))
            return pointers

        return at_tap


def addressing(it: Contraction) -> Addressing:
    return _Convolution(it, it.window) if it.window else _Dot(it)
