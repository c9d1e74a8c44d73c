"""The register-tiled kernel of matrix products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

from tensorkiln.backends.cpu import costs, epilogue, tiling
from tensorkiln.backends.cpu.epilogue import Epilogue
from tensorkiln.backends.cpu.kernel import Kernel, Phase
from tensorkiln.backends.cpu.loop_nest import vectors_along
from tensorkiln.backends.cpu.products import Product, as_product
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Computation
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.kernels import indexing
from tensorkiln.kernels import loops as k
from tensorkiln.kernels.elements import Condition, locate
from tensorkiln.kernels.indexing import ZERO, Index, counting, fixed, unravel
from tensorkiln.kernels.products import product_in
from tensorkiln.target import Target

_MINOR = 0.05  # a smaller share of the work is not worth long code
_DEEP = 200  # from here on, the epilogue is a small part of a tile's time


class _Tile(NamedTuple):
    batch: Index
    row: Index
    height: int
    column: Index
    width: int
    layer: Index
    number: k.Number  # in its block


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
        """`carried` holds the block's totals between layers."""
        product, height, width = self.product, tile.height, tile.width
        widths = [min(self.lanes, width - start) for start in range(0, width, self.lanes)]
        # A packed panel ends in zeros, so its last vector can be read whole.
        lanes = [self.lanes] * len(widths) if self.is_packed else widths
        totals = [[k.Variable(k.constant(0, self.dtype, n)) for n in lanes] for _ in range(height)]
        # An edge that is a small part of the work gets short code, which compiles faster.
        covered = sum(x.tiles * height for x in tiling.bands(self.rows, self.tiling.rows) if x.height == height)
        is_minor = min(covered / self.rows, 1 if width == self.tiling.columns else width / product.columns) < _MINOR

        def finish() -> None:
            offset = product.result_offset(tile.batch, tile.row, tile.column)
            stride = product.result_offset(ZERO, fixed(1), ZERO).offset
            rows = [k.concatenate([total.value[:n] for total, n in zip(row_totals, widths)]) for row_totals in totals]
            out.finish(offset, stride, rows, is_minor or product.depth >= _DEEP)

        if carried is None:
            self._accumulate(out, tile, totals, is_minor)
            return finish()
        own = carried + tile.number * (self.tiling.rows * self.tiling.columns)
        slots = [(own + i * self.lanes, total) for i, total in enumerate(itertools.chain(*totals))]
        with k.when(tile.layer.emit() > 0):
            for slot, total in slots:
                total.value = slot.load(0, total.value.lanes)
        self._accumulate(out, tile, totals, is_minor)
        with k.when(tile.layer.emit() < self.layers - 1):
            for slot, total in slots:
                slot.store(0, total.value)
        with k.otherwise():
            finish()

    def _accumulate(self, out: Epilogue, tile: _Tile, totals: Sequence[Sequence[k.Variable]], is_minor: bool) -> None:
        product, run = self.product, self.product.run
        panels = [
            out.operands.address(product.right, product.right_position(tile.batch, ZERO, tile.column + start))
            for start in range(0, tile.width, self.lanes)
        ]
        prefetch = self._prefetcher(panels[0], tile)
        unroll = 1 if is_minor else next(n for n in (4, 3, 5, 2, 1) if run % n == 0 or run >= 8 * n)
        groups, rest = divmod(run, unroll)

        def pieces(first: int, count: int, size: int, are_layered: bool) -> Iterator[Index]:
            """A loop over `count` pieces of the depth, or over those of them that are in the tile's layer."""
            if self.layers == 1 or not are_layered:
                return counting(count)
            top = (tile.layer * self.tiling.layer - first).emit()
            return counting(count, k.maximum(top, 0) // size, k.minimum((top + self.tiling.layer) // size, count))

        run_at = product.run_at(out.operands, tile.batch, [tile.row + i for i in range(tile.height)])
        for number in pieces(0, product.depth // run, run, run < product.depth):
            lefts, depth = run_at(number), (number * run).emit()
            rights = [panel + depth * self.right_stride for panel in panels]
            for first, iterations, count in ((0, groups, unroll), (groups * unroll, rest, 1)):
                for group in pieces(first, iterations, count, run == product.depth):
                    at = (group * count + first).emit()
                    prefetch(depth + at, count)
                    a = [left + at * product.left_stride for left in lefts]
                    b = [right + at * self.right_stride for right in rights]
                    for step in range(count):
                        steps = step * product.left_stride, step * self.right_stride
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
        self.tiling = tiling.choose_narrow(rows, product.columns, product.depth, self.dtype, target)

    def emit(self, out: Epilogue, tile: _Tile, carried: k.Pointer | None) -> None:
        product, (batch, row, height, column, width, *_) = self.product, tile
        totals = [[k.Variable(k.constant(0, self.dtype, self.lanes)) for _ in range(width)] for _ in range(height)]
        columns = [
            out.operands.address(product.right, product.right_position(batch, ZERO, fixed(j))) for j in range(width)
        ]

        def load(pointer: k.Pointer, count: int) -> k.Number:
            parts = [pointer.load(0, count), k.constant(0, self.dtype, self.lanes - count)]
            return k.concatenate(parts[: 1 + (count < self.lanes)])

        run_at = product.run_at(out.operands, batch, [row + i for i in range(height)])
        for number in counting(product.depth // product.run):
            lefts, depth = run_at(number), number * product.run
            for start, vectors, count in vectors_along(product.run, self.lanes):
                for vector in counting(vectors):
                    at = vector * count + start
                    rights = [load(right + (depth + at).emit(), count) for right in columns]
                    for left, row_totals in zip(lefts, totals):
                        values = load(left + at.emit(), count)
                        for total, right in zip(row_totals, rights):
                            total.value = k.fma(values, right, total.value)

        sums = k.concatenate([total.value for row_totals in totals for total in row_totals])
        while sums.lanes > height * width:
            sums = sums[0::2] + sums[1::2]
        out.finish(product.result_offset(batch, row, column), 0, [sums])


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
        carried = k.stack_array(product.instruction.dtype, block * tiles.tiling.rows * width) if layers > 1 else None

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
