"""Dots and convolutions, both seen as batches of matrix products.

A convolution is a product whose left side is never built: a row is an output pixel, and for each tap of the filter
the kernel points that row at the input pixel's channels, or at zeros in the padding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition, Elements, both, locate
from tensorkiln.codegen.indexing import ZERO, Index, Position, fixed, ravel, unravel
from tensorkiln.dtypes import U64
from tensorkiln.hlo import Instruction, Opcode


class Product(ABC):
    """`batch` products of a [rows, depth] matrix by a [depth, columns] one. The depth is read in runs."""

    batch: int
    rows: int
    columns: int
    depth: int
    run: int
    row_bytes: int
    left_stride = 1

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.left, self.right = instruction.operands

    def prepare(self) -> None:  # noqa: B027
        """Emits what all tiles share."""

    @abstractmethod
    def run_at(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Callable[[Index], list[k.Pointer]]:
        """A function from the number of a run to where it lies for each row."""

    @abstractmethod
    def right_position(self, batch: Index, depth: Index, column: Index) -> Position: ...

    @abstractmethod
    def result_offset(self, batch: Index, row: Index, column: Index) -> Index: ...


class _Dot(Product):
    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        *self.batch_shape, self.rows, self.columns = instruction.shape
        self.batch = math.prod(self.batch_shape)
        self.depth = self.run = self.left.shape[-1]
        self.row_bytes = self.depth * instruction.dtype.itemsize
        corner = (ZERO,) * (instruction.rank - 1)
        self.left_stride = (locate(self.left, (*corner, fixed(1)))[1] - locate(self.left, (*corner, ZERO))[1]).offset

    def run_at(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Callable[[Index], list[k.Pointer]]:
        return lambda _: [read.address(self.left, (*unravel(batch, self.batch_shape), row, ZERO)) for row in rows]

    def right_position(self, batch: Index, depth: Index, column: Index) -> Position:
        return (*unravel(batch, self.batch_shape), depth, column)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (batch * self.rows + row) * self.columns + column


class _Convolution(Product):
    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        *self.window, self.run, outputs = self.right.shape
        self.batch, self.columns = instruction.groups, outputs // instruction.groups
        self.rows, self.depth = instruction.size // outputs, self.right.size // outputs
        self.row_bytes = max(self.left.type.nbytes // self.rows, 1)
        self.is_padded = any(max(pair) > 0 for pair in instruction.padding)
        if self.batch == 1 and instruction.dilation[-1] == 1 and max(instruction.padding[-1]) <= 0:
            # The pixels under one line of the window are adjacent.
            self.run, self.window[-1] = self.run * self.window[-1], 1

    def prepare(self) -> None:
        if self.is_padded:
            self.zeros = k.thread_array(self.left.dtype, self.run)
            k.zero_bytes(self.zeros, self.run * self.left.dtype.itemsize)

    def run_at(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Callable[[Index], list[k.Pointer]]:
        it, space = self.instruction, self.left.shape[1:-1]
        corners, origins = [], []
        for row in rows:
            image, *pixel = unravel(row, it.shape[:-1])
            corner = [at * stride - low for at, stride, (low, _) in zip(pixel, it.strides, it.padding)]
            origins.append(read.address(self.left, (image, *corner, batch * self.right.shape[-2])))
            corners.append([at.emit() for at in corner])

        def at_tap(tap: Index) -> list[k.Pointer]:
            shifts = [at * gap for at, gap in zip(unravel(tap, self.window), it.dilation)]
            offset = (ravel(shifts, space) * self.left.shape[-1]).emit()
            distances, pointers = [shift.emit() for shift in shifts], []
            for corner_values, origin in zip(corners, origins):
                valid: Condition = True
                for at, distance, size, padding in zip(corner_values, distances, space, it.padding):
                    valid = both(valid, k.convert(at + distance, U64) < size) if max(padding) > 0 else valid
                inside = origin + offset
                pointers.append(inside if isinstance(valid, bool) else k.select(valid, inside, self.zeros))
            return pointers

        return at_tap

    def right_position(self, batch: Index, depth: Index, column: Index) -> Position:
        return (*unravel(depth, self.right.shape[:-1]), batch * self.columns + column)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (row * self.batch + batch) * self.columns + column


def as_product(instruction: Instruction) -> Product:
    return _Dot(instruction) if instruction.opcode is Opcode.DOT else _Convolution(instruction)
