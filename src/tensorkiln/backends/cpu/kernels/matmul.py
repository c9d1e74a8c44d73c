"""The register-tiled kernel of matrix products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import costs, epilogue, tiling
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.loop_nest import vectors_along
from tensorkiln.backends.cpu.kernels.products import Product, as_product
from tensorkiln.backends.cpu.kernels.tiling import DepthBlocks
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition, locate
from tensorkiln.codegen.indexing import ZERO, Index, counting, fixed, unravel
from tensorkiln.codegen.products import product_in
from tensorkiln.dtypes import F32, F64, U8, DType
from tensorkiln.hlo import Computation
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.support.target import Target

_MINOR = 0.05  # a smaller share of the work is not worth long code
_MAX_F32_BLOCKS = 64
_DEEP = 200  # from here on, the epilogue is a small part of a tile's time


class _Tile(NamedTuple):
    batch: Index
    row: Index
    height: int
    column: Index
    width: int
    layer: Index
    number: k.Number  # in its block


def _runs_of(block: Index, sums: DepthBlocks) -> Iterator[Index]:
    """Loops over the runs that lie in a block of the depth, or that it is a piece of."""
    if sums.runs_together == 1:
        yield block // sums.pieces
    elif sums.count == 1:
        yield from counting(sums.runs)
    else:
        first = (block * sums.runs_together).emit()
        yield from counting(sums.runs, first, k.minimum(first + sums.runs_together, sums.runs))


def _steps_of(block: Index, sums: DepthBlocks, first: int, count: int, stride: int) -> Iterator[Index]:
    """Loops over those of a run's `count` steps, `stride` apart from `first` on, that lie in a block."""
    bounds: tuple[k.Operand, k.Operand] = 0, count
    if count and sums.pieces > 1:
        top = (block % sums.pieces * sums.size - first).emit()
        bounds = k.maximum(top, 0) // stride, k.minimum((top + sums.size) // stride, count)
    for number in counting(count, *bounds):
        yield number * stride + first


def _carried_dtype(dtype: DType, sums: DepthBlocks) -> DType:
    """Chooses the dtype in which the blocks' totals are added, which is a long sum too if they are many."""
    return F64 if dtype == F32 and sums.count > _MAX_F32_BLOCKS else dtype


@contextmanager
def _after_last_block(
    block: Index, sums: DepthBlocks, totals: Sequence[k.Variable], carried: k.Pointer | None, lanes: int
) -> Iterator[None]:
    """Adds a block's totals to those carried. The code inside runs after the last block, and sees the whole sums."""
    if carried is None:
        yield
        return
    dtype = totals[0].value.dtype
    whole = [k.Variable(k.convert(total.value, carried.dtype)) for total in totals]
    with k.when(block.emit() > 0):
        for i, total in enumerate(whole):
            total.value = total.value + carried.load(i * lanes, total.value.lanes)
    with k.when(block.emit() < sums.count - 1):
        for i, total in enumerate(whole):
            carried.store(i * lanes, total.value)
    with k.otherwise():
        for total, value in zip(totals, whole):
            total.value = k.convert(value.value, dtype)
        yield


class _Tiles:
    """Emits the register tiles of one product."""

    def __init__(self, product: Product, rows: int, is_packed: bool, target: Target) -> None:
        dtype = product.instruction.dtype
        self.product, self.rows, self.is_packed, self.dtype = product, rows, is_packed, dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.tiling = tiling.choose(rows, product.columns, product.depth, product.run, product.row_bytes, dtype, target)
        self.layers = ceil_divide(product.depth, self.tiling.layer)
        first, second = (locate(product.right, product.right_position(ZERO, fixed(i), ZERO))[1] for i in (0, 1))
        self.right_stride = (second - first).offset
        is_large = product.right.type.nbytes > target.l2_bytes // 4
        self.prefetches = is_packed and is_large and self.tiling.block_tiles > 1 and product.depth > 1

    def emit(self, out: Epilogue, tile: _Tile, carried: k.Pointer | None) -> None:
        """`carried` holds the totals of the blocks of the depth so far."""
        product, height, width = self.product, tile.height, tile.width
        widths = [min(self.lanes, width - start) for start in range(0, width, self.lanes)]
        # A packed panel ends in zeros, so its last vector can be read whole.
        lanes = [self.lanes] * len(widths) if self.is_packed else widths
        # An edge that is a small part of the work gets short code, which compiles faster.
        covered = sum(x.tiles * height for x in tiling.bands(self.rows, self.tiling.rows) if x.height == height)
        is_minor = min(covered / self.rows, 1 if width == self.tiling.columns else width / product.columns) < _MINOR

        sums = self.tiling.sums
        bounds: tuple[k.Operand, k.Operand] = 0, sums.count
        if carried is not None and self.layers > 1:
            carried += tile.number * (self.tiling.rows * self.tiling.columns)
            each = sums.count_in(self.tiling.layer)
            bounds = tile.layer.emit() * each, k.minimum((tile.layer.emit() + 1) * each, sums.count)
        for block in counting(sums.count, *bounds):
            totals = [[k.Variable(k.constant(0, self.dtype, n)) for n in lanes] for _ in range(height)]
            self._accumulate(out, tile, block, totals, is_minor)
            with _after_last_block(block, sums, [*itertools.chain(*totals)], carried, self.lanes):
                offset = product.result_offset(tile.batch, tile.row, tile.column)
                stride = product.result_offset(ZERO, fixed(1), ZERO).offset
                rows = [k.concatenate([total.value[:n] for total, n in zip(row, widths)]) for row in totals]
                out.finish(offset, stride, rows, is_minor or product.depth >= _DEEP)

    def _accumulate(
        self, out: Epilogue, tile: _Tile, block: Index, totals: Sequence[Sequence[k.Variable]], is_minor: bool
    ) -> None:
        product, run, sums = self.product, self.product.run, self.tiling.sums
        panels = [
            out.operands.address(product.right, product.right_position(tile.batch, ZERO, tile.column + start))
            for start in range(0, tile.width, self.lanes)
        ]
        prefetch = self._prefetcher(panels[0], tile)
        unrolls = (1,) if is_minor else (4,) if sums.pieces > 1 else (4, 3, 5, 2, 1)
        unroll = next((n for n in unrolls if run % n == 0 or run >= 8 * n), 1)
        run_at = product.run_at(out.operands, tile.batch, [tile.row + i for i in range(tile.height)])
        for number in _runs_of(block, sums):
            lefts, depth = run_at(number), (number * run).emit()
            rights = [panel + depth * self.right_stride for panel in panels]
            for first, iterations, count in ((0, run // unroll, unroll), (run - run % unroll, run % unroll, 1)):
                for step in _steps_of(block, sums, first, iterations, count):
                    at = step.emit()
                    prefetch(depth + at, count)
                    a = [left + at * product.left_stride for left in lefts]
                    b = [right + at * self.right_stride for right in rights]
                    for i in range(count):
                        steps = i * product.left_stride, i * self.right_stride
                        _outer_product(totals, [x + steps[0] for x in a], [x + steps[1] for x in b])
                        # Or LLVM puts all the FMAs of one total in a row, each waiting for the last.
                        k.keep_order()

    def _prefetcher(self, stretch: k.Pointer, tile: _Tile) -> Callable[[k.Number, int], None]:
        """A large right side comes from memory, so a block's tiles fetch what they will read next, a share each.

        The function takes the depth that the tile has reached, and the number of steps until it is called again.
        """
        if not self.prefetches:
            return lambda depth, steps: None
        tiles, layer = self.tiling.block_tiles, self.tiling.layer
        step_bytes, panels = self.right_stride * self.dtype.itemsize, self.tiling.columns // self.right_stride
        panel_bytes, top = step_bytes * self.product.depth, (tile.layer * layer).emit()
        ahead = k.select(tile.layer.emit() < self.layers - 1, (top + layer) * step_bytes, panels * panel_bytes)
        # Several tiles share a panel, or each has several.
        several, pace = ceil_divide(panels, tiles), ceil_divide(step_bytes, max(tiles // panels, 1))
        own = tile.number % panels * several * panel_bytes + (tile.number // panels * layer - top) * pace
        start = stretch.cast(U8) + (ahead + own)

        def prefetch(depth: k.Number, steps: int) -> None:
            for panel, byte in itertools.product(range(several), range(0, pace * steps, costs.CACHE_LINE)):
                (start + depth * pace).prefetch(panel * panel_bytes + byte, level=2)

        return prefetch


class _NarrowTiles:
    """For too few columns to fill a vector. The vectors run along the depth, and their lanes are summed at the end."""

    def __init__(self, product: Product, rows: int, target: Target) -> None:
        self.product, self.dtype = product, product.instruction.dtype
        self.lanes = target.vector_bytes // self.dtype.itemsize
        self.tiling = tiling.choose_narrow(rows, product.columns, product.depth, product.run, self.dtype, target)

    def emit(self, out: Epilogue, tile: _Tile, carried: k.Pointer | None) -> None:
        product, (batch, row, height, column, width, *_) = self.product, tile
        columns = [
            out.operands.address(product.right, product.right_position(batch, ZERO, fixed(j))) for j in range(width)
        ]

        def load(pointer: k.Pointer, count: int) -> k.Number:
            parts = [pointer.load(0, count), k.constant(0, self.dtype, self.lanes - count)]
            return k.concatenate(parts[: 1 + (count < self.lanes)])

        run_at = product.run_at(out.operands, batch, [row + i for i in range(height)])
        sums = self.tiling.sums
        for block in counting(sums.count):
            totals = [[k.Variable(k.constant(0, self.dtype, self.lanes)) for _ in range(width)] for _ in range(height)]
            for number in _runs_of(block, sums):
                lefts, depth = run_at(number), number * product.run
                for start, vectors, count in vectors_along(product.run, self.lanes):
                    for at in _steps_of(block, sums, start, vectors, count):
                        rights = [load(right + (depth + at).emit(), count) for right in columns]
                        for left, row_totals in zip(lefts, totals):
                            values = load(left + at.emit(), count)
                            for total, right in zip(row_totals, rights):
                                total.value = k.fma(values, right, total.value)

            folded = k.concatenate([total.value for row_totals in totals for total in row_totals])
            while folded.lanes > height * width:
                folded = folded[0::2] + folded[1::2]
            results = k.Variable(folded)
            with _after_last_block(block, sums, [results], carried, folded.lanes):
                out.finish(product.result_offset(batch, row, column), 0, [results.value])


def _outer_product(
    totals: Sequence[Sequence[k.Variable]],
    lefts: Sequence[k.Pointer],
    rights: Sequence[k.Pointer],
) -> None:
    """One step of a tile. The shorter side stays in registers while the other passes by."""
    cells = [(i, j) for i in range(len(lefts)) for j in range(len(rights))]
    factor, vector = cache(lambda i: lefts[i].load()), cache(lambda j: rights[j].load(0, totals[0][j].value.lanes))
    for i, j in cells if len(lefts) >= len(rights) else sorted(cells, key=lambda cell: cell[1]):
        totals[i][j].value = k.fma(factor(i), vector(j), totals[i][j].value)


def _only_if(condition: Condition) -> AbstractContextManager[None]:
    return nullcontext() if isinstance(condition, bool) else k.when(condition)


def product_kernel(body: Computation, target: Target, line: int | None = None) -> Kernel:
    """Given a `line`, each line of that many rows has its own consecutive tasks. The last may overlap another."""
    fusion = product_in(body)
    product = as_product(fusion.body.results[0])
    rows, is_packed = line or product.rows, fusion.kind == "packed"
    tiles = _NarrowTiles(product, rows, target) if fusion.kind == "narrow" else _Tiles(product, rows, is_packed, target)
    width, block = tiles.tiling.columns, tiles.tiling.block_tiles
    bands, (across, last_width) = tiling.bands(rows, tiles.tiling.rows), divmod(product.columns, width)
    blocks = ceil_divide(sum(band.tiles for band in bands), block)
    tasks = (product.batch, ceil_divide(product.rows, rows), blocks, across + bool(last_width))

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out = Epilogue(body, buffers)
        product.prepare()
        layers = ceil_divide(product.depth, tiles.tiling.layer)
        sums, carried = tiles.tiling.sums, None
        if sums.count > 1:
            length = (block if layers > 1 else 1) * tiles.tiling.rows * width
            carried = k.thread_array(_carried_dtype(product.instruction.dtype, sums), length)

        def emit_block(batch: Index, top: Index, number: Index, column: Index, width: int) -> None:
            first = (number * block).emit()
            for layer in counting(layers):
                for band in bands:
                    start = first - band.first_tile
                    bounds: tuple[k.Operand, k.Operand] = 0, band.tiles
                    if blocks > 1:
                        bounds = k.maximum(start, 0), k.minimum(start + block, band.tiles)
                    for tile in counting(band.tiles, *bounds):
                        row = top + tile * band.height + band.first_row
                        tiles.emit(
                            out, _Tile(batch, row, band.height, column, width, layer, tile.emit() - start), carried
                        )

        for task in counting(math.prod(tasks), begin, end):
            batch, line, number, stretch = unravel(task, tasks)
            top = line * rows
            if product.rows % rows:
                top = indexing.symbol(k.minimum(top.emit(), product.rows - rows), product.rows - rows + 1)
            if across:
                with _only_if(stretch.below(across)):
                    emit_block(batch, top, number, indexing.symbol(stretch.emit(), across) * width, width)
            if last_width:
                with _only_if(across == 0 or stretch.emit().eq(across)):
                    emit_block(batch, top, number, fixed(across * width), last_width)

    cycles = math.prod(tasks[:2]) * tiles.tiling.cycles + epilogue.cycles(body, target)
    return Kernel([Phase(math.prod(tasks), cycles, emit)])
