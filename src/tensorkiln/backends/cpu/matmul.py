"""Matrix products and convolutions, on one register-tiled kernel.

A convolution is a product whose left side is never built: a row is an output pixel, and for each tap of the filter
the kernel points that row at the input pixel's channels, or at zeros in the padding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

from tensorkiln.backends.cpu import epilogue, tiling
from tensorkiln.backends.cpu.epilogue import Epilogue
from tensorkiln.backends.cpu.kernel import Kernel, Phase
from tensorkiln.dtypes import U8, U64
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.kernels import indexing
from tensorkiln.kernels import loops as k
from tensorkiln.kernels.elements import Condition, Elements, both, locate
from tensorkiln.kernels.indexing import ZERO, Index, Position, counting, fixed, ravel, unravel
from tensorkiln.target import Target

_UNROLL = 4
_CACHE_LINE = 64


class _Product(ABC):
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
    def runs(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Iterator[tuple[Index, list[k.Pointer]]]:
        """A loop over the runs: how deep each begins, and where it lies for each row."""

    @abstractmethod
    def right_position(self, batch: Index, depth: Index, column: Index) -> Position: ...

    @abstractmethod
    def result_offset(self, batch: Index, row: Index, column: Index) -> Index: ...


class _Dot(_Product):
    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        *self.batch_shape, self.rows, self.columns = instruction.shape
        self.batch = math.prod(self.batch_shape)
        self.depth = self.run = self.left.shape[-1]
        self.row_bytes = self.depth * instruction.dtype.itemsize
        corner = (ZERO,) * (instruction.rank - 1)
        self.left_stride = (locate(self.left, (*corner, fixed(1)))[1] - locate(self.left, (*corner, ZERO))[1]).offset

    def runs(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Iterator[tuple[Index, list[k.Pointer]]]:
        yield ZERO, [read.address(self.left, (*unravel(batch, self.batch_shape), row, ZERO)) for row in rows]

    def right_position(self, batch: Index, depth: Index, column: Index) -> Position:
        return (*unravel(batch, self.batch_shape), depth, column)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (batch * self.rows + row) * self.columns + column


class _Convolution(_Product):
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
            self.zeros = k.stack_array(self.left.dtype, self.run)
            k.zero_bytes(self.zeros, self.run * self.left.dtype.itemsize)

    def runs(self, read: Elements, batch: Index, rows: Sequence[Index]) -> Iterator[tuple[Index, list[k.Pointer]]]:
        it, space = self.instruction, self.left.shape[1:-1]
        corners, origins = [], []
        for row in rows:
            image, *pixel = unravel(row, it.shape[:-1])
            corner = [at * stride - low for at, stride, (low, _) in zip(pixel, it.strides, it.padding)]
            origins.append(read.address(self.left, (image, *corner, batch * self.right.shape[-2])))
            corners.append([at.emit() for at in corner])
        for tap in counting(math.prod(self.window)):
            shifts = [at * gap for at, gap in zip(unravel(tap, self.window), it.dilation)]
            offset = (ravel(shifts, space) * self.left.shape[-1]).emit()
            distances, pointers = [shift.emit() for shift in shifts], []
            for corner_values, origin in zip(corners, origins):
                valid: Condition = True
                for at, distance, size, padding in zip(corner_values, distances, space, it.padding):
                    valid = both(valid, k.convert(at + distance, U64) < size) if max(padding) > 0 else valid
                inside = origin + offset
                pointers.append(inside if isinstance(valid, bool) else k.select(valid, inside, self.zeros))
            yield tap * self.run, pointers

    def right_position(self, batch: Index, depth: Index, column: Index) -> Position:
        return (*unravel(depth, self.right.shape[:-1]), batch * self.columns + column)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return (row * self.batch + batch) * self.columns + column


class _Tiles:
    """Emits the register tiles of one product."""

    def __init__(self, product: _Product, is_packed: bool, target: Target) -> None:
        dtype = product.instruction.dtype
        self.product, self.is_packed, self.dtype = product, is_packed, dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.tiling = tiling.choose(product.rows, product.columns, product.depth, product.row_bytes, dtype, target)
        first, second = (locate(product.right, product.right_position(ZERO, fixed(i), ZERO))[1] for i in (0, 1))
        self.right_stride = (second - first).offset
        # A large right side comes from memory. The tiles of a block fetch the next stretch, a share each.
        is_large = product.right.type.nbytes > target.l2_bytes // 4
        self.prefetches = is_packed and is_large and self.tiling.block_tiles > 1

    def emit(
        self, out: Epilogue, batch: Index, row: Index, height: int, column: Index, width: int, share: k.Operand
    ) -> None:
        product = self.product
        widths = [min(self.lanes, width - start) for start in range(0, width, self.lanes)]
        # A packed panel ends in zeros, so its last vector can be read whole.
        lanes = [self.lanes] * len(widths) if self.is_packed else widths
        totals = [[k.Variable(k.constant(0, self.dtype, n)) for n in lanes] for _ in range(height)]
        panels = [
            out.operands.address(product.right, product.right_position(batch, ZERO, column + start))
            for start in range(0, width, self.lanes)
        ]
        stretch = self.tiling.columns * self.dtype.itemsize
        pace = -(-stretch // self.tiling.block_tiles)  # bytes to prefetch in one step
        ahead = panels[0].cast(U8) + (share * pace + stretch) * product.depth

        for depth, lefts in product.runs(out.operands, batch, [row + i for i in range(height)]):
            rights = [panel + depth.emit() * self.right_stride for panel in panels]
            unroll = product.run if product.run < 2 * _UNROLL else _UNROLL
            for first, count in ((0, unroll), (product.run - product.run % unroll, product.run % unroll)):
                for group in counting(product.run // unroll if first == 0 else min(count, 1)):
                    at = (group * unroll + first).emit()
                    for byte in range(0, pace * count if self.prefetches else 0, _CACHE_LINE):
                        ahead.prefetch((depth.emit() + at) * pace + byte, level=2)
                    for step in range(count):
                        _outer_product(
                            totals,
                            [left + at * product.left_stride + step * product.left_stride for left in lefts],
                            [right + at * self.right_stride + step * self.right_stride for right in rights],
                            lanes,
                        )

        offset = product.result_offset(batch, row, column)
        stride = product.result_offset(ZERO, fixed(1), ZERO).offset
        out.finish(offset, stride, [k.concatenate([t.value[:n] for t, n in zip(ts, widths)]) for ts in totals])


def _outer_product(
    totals: Sequence[Sequence[k.Variable]],
    lefts: Sequence[k.Pointer],
    rights: Sequence[k.Pointer],
    lanes: Sequence[int],
) -> None:
    """One step of a tile. The shorter side stays in registers while the other passes by."""
    cells = [(i, j) for i in range(len(lefts)) for j in range(len(rights))]
    factor, vector = cache(lambda i: lefts[i].load()), cache(lambda j: rights[j].load(0, lanes[j]))
    for i, j in cells if len(lefts) >= len(rights) else sorted(cells, key=lambda cell: cell[1]):
        totals[i][j].value = k.fma(factor(i), vector(j), totals[i][j].value)


def _only_if(condition: Condition) -> AbstractContextManager[None]:
    return nullcontext() if isinstance(condition, bool) else k.when(condition)


def product_kernel(body: Computation, target: Target) -> Kernel:
    fusion = epilogue.product_in(body)
    assert fusion is not None
    (root,) = fusion.body.results
    product = _Dot(root) if root.opcode is Opcode.DOT else _Convolution(root)
    tiles = _Tiles(product, fusion.kind == "packed", target)
    height, width, block = tiles.tiling.rows, tiles.tiling.columns, tiles.tiling.block_tiles
    (down, last_height), (across, last_width) = divmod(product.rows, height), divmod(product.columns, width)
    tasks = (product.batch, -(-(down + bool(last_height)) // block), across + bool(last_width))

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out = Epilogue(body, buffers)
        product.prepare()

        def emit_block(batch: Index, number: Index, column: Index, width: int) -> None:
            first = (number * block).emit()
            bounds = (first, k.minimum(first + block, down)) if tasks[1] > 1 else (0, down)
            for tile in counting(down, *bounds):
                tiles.emit(out, batch, tile * height, height, column, width, tile.emit() - first)
            if last_height:
                with _only_if(tasks[1] == 1 or number.emit().eq(tasks[1] - 1)):
                    tiles.emit(out, batch, fixed(down * height), last_height, column, width, down - first)

        for task in counting(math.prod(tasks), begin, end):
            batch, number, stretch = unravel(task, tasks)
            if across:
                with _only_if(stretch.below(across)):
                    emit_block(batch, number, indexing.symbol(stretch.emit(), across) * width, width)
            if last_width:
                with _only_if(across == 0 or stretch.emit().eq(across)):
                    emit_block(batch, number, fixed(across * width), last_width)

    return Kernel([Phase(math.prod(tasks), product.batch * tiles.tiling.cycles + epilogue.cycles(body, target), emit)])
