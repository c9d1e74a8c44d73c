"""The register-tiled kernel of matrix products and convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import costs, tiling
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase, one_if_above
from tensorkiln.backends.cpu.kernels.narrow_sides import RightSide
from tensorkiln.backends.cpu.kernels.products import Addressing, addressing
from tensorkiln.backends.cpu.kernels.tiling import DepthBlocks
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition
from tensorkiln.codegen.indexing import ZERO, Bound, Index, counting, fixed, unravel
from tensorkiln.codegen.products import result_offset
from tensorkiln.dtypes import F32, F64, U8, DType
from tensorkiln.hlo.contractions import Algorithm, Contraction
from tensorkiln.hlo.ir import Computation
from tensorkiln.hlo.sizes import Dim, Size, at_most, ceil_divide, fixed_factor, hint, is_fixed, product
from tensorkiln.support.target import Target

_MINOR = 0.05  # a smaller share of the work is not worth long code
_MAX_F32_BLOCKS = 64
_DEEP = 200  # from here on, the epilogue is a small part of a tile's time
# Up to so many open rows go one by one through tiles that are one row high, unless thousands are likely.
_FEW_ROWS, _MANY_ROWS = 2, 2048


class _Tile(NamedTuple):
    batch: Index
    row: Index
    rows: Sequence[Index]  # that it reads, of which any past the end repeat the last
    height: k.Number | None  # how many of those exist, unless all do
    column: Index
    width: int
    layer: Index
    number: k.Number  # in its block
    staged: k.Pointer | None  # its columns of the right side, if those are widened already


def _runs_of(block: Index, sums: DepthBlocks) -> Iterator[Index]:
    """Loops over the runs that lie in a block of the depth, or that it is a piece of."""
    if sums.runs_together == 1 and is_fixed(sums.runs):
        yield block // sums.pieces
    elif sums.count == 1:
        yield from counting(sums.runs)
    else:
        first = (block // sums.pieces * sums.runs_together).emit()
        yield from counting(sums.runs, first, k.minimum(first + sums.runs_together, sums.runs))


def _steps_of(block: Index, sums: DepthBlocks, first: Dim, count: Dim, stride: int) -> Iterator[Index]:
    """Loops over those of a run's `count` steps, `stride` apart from `first` on, that lie in a block."""
    bounds: tuple[Bound, Bound] = 0, count
    if count and sums.piece:
        top = (block % sums.pieces * sums.piece - first).emit()
        bounds = k.maximum(top, 0) // stride, k.minimum((top + sums.piece) // stride, count)
    for number in counting(count, *bounds):
        yield number * stride + first


def _carried_dtype(dtype: DType, sums: DepthBlocks) -> DType:
    """Chooses the dtype in which the blocks' totals are added, which is a long sum too if they are many."""
    return F64 if dtype == F32 and not at_most(sums.count, _MAX_F32_BLOCKS) else dtype


@contextmanager
def _after_last_block(
    block: Index, sums: DepthBlocks, totals: Sequence[k.NumberVariable], carried: k.Pointer | None, lanes: int
) -> Iterator[None]:
    """Adds a block's totals to those carried. The code inside runs after the last block, and sees the whole sums."""
    if carried is None:
        yield
        return
    dtype, is_last = totals[0].value.dtype, block.emit().eq(sums.count - 1)
    with _only_if(fixed(1).below(sums.count)):
        whole = [k.Variable(k.convert(total.value, carried.dtype)) for total in totals]
        with k.when(block.emit() > 0):
            for i, total in enumerate(whole):
                total.value = total.value + carried.load(i * lanes, total.value.lanes)
        with k.when(is_last):
            for total, value in zip(totals, whole):
                total.value = k.convert(value.value, dtype)
        with k.otherwise():
            for i, total in enumerate(whole):
                carried.store(i * lanes, total.value)
    with k.when(is_last):
        yield


class _Tiles:
    """Emits the register tiles of one product."""

    def __init__(self, where: Addressing, rows: Dim, target: Target) -> None:
        it = where.it
        self.where, self.it, self.rows, self.dtype = where, it, rows, it.dtype
        self.lanes = target.vector_bytes // it.dtype.itemsize
        self.tiling = tiling.choose(rows, it.columns, it.depth, where.run, where.row_bytes, it.dtype, target)
        self.right = RightSide(it, self.tiling)
        is_large = is_fixed(it.depth, it.columns) and hint(it.right.size) * it.dtype.itemsize > target.l2_bytes // 4
        self.prefetches = bool(it.right.panel) and is_large and self.tiling.block_tiles > 1 and it.depth != 1

    def _is_minor(self, tile: _Tile) -> bool:
        """An edge that is a small part of the work gets short code, which compiles faster."""
        covered = sum(
            x.tiles * x.height for x in tiling.bands(self.rows, self.tiling.rows) if x.height == len(tile.rows)
        )
        across = 1 if tile.width == self.tiling.columns else tile.width / hint(self.it.columns)
        return min(hint(covered) / hint(self.rows), across) < _MINOR

    def emit(self, out: Epilogue, tile: _Tile, carried: k.Pointer | None) -> None:
        """`carried` holds the totals of the blocks of the depth so far."""
        widths = [min(self.lanes, tile.width - start) for start in range(0, tile.width, self.lanes)]
        # A packed panel ends in zeros, so its last vector can be read whole.
        lanes = [self.lanes] * len(widths) if self.it.right.panel else widths
        is_minor, sums = self._is_minor(tile), self.tiling.sums
        bounds: tuple[Bound, Bound] = 0, sums.count
        if carried is not None and self.tiling.layers != 1:
            carried += tile.number * (self.tiling.rows * self.tiling.columns)
            first = (tile.layer * self.tiling.layer).emit()
            bounds = first, k.minimum(first + self.tiling.layer, sums.count)
        for block in counting(sums.count, *bounds):
            totals = [[k.Variable(k.constant(0, self.dtype, n)) for n in lanes] for _ in tile.rows]
            self._accumulate(out, tile, block, totals, is_minor)
            with _after_last_block(block, sums, [*itertools.chain(*totals)], carried, self.lanes):
                rows = [k.concatenate([total.value[:n] for total, n in zip(row, widths)]) for row in totals]
                self._finish(out, tile, rows, is_minor or hint(self.it.depth) >= _DEEP)

    def _tops(self, out: Epilogue, batch: Index, column: Index, width: int) -> list[k.Pointer]:
        return [self.where.column(out.operands[1], batch, column + start) for start in range(0, width, self.lanes)]

    def fill_stage(
        self, stage: k.Pointer, out: Epilogue, batch: Index, column: Index, width: int, layer: Index
    ) -> k.Pointer:
        return self.right.fill_stage(
            stage, out.operands, self._tops(out, batch, column, width), column, layer, self.lanes
        )

    def _finish(self, out: Epilogue, tile: _Tile, rows: Sequence[k.Number], is_minor: bool) -> None:
        columns, stride = self.it.columns, result_offset(self.it, ZERO, fixed(1), ZERO).offset
        if is_fixed(columns):
            out.finish(result_offset(self.it, tile.batch, tile.row, tile.column), stride, rows, is_minor, tile.height)
            return
        column = tile.column.emit()
        offset = result_offset(self.it, tile.batch, tile.row, indexing.vector_start(column, columns, tile.width))
        with k.when(column + tile.width <= columns, likely=True):
            out.finish(offset, stride, rows, is_minor, tile.height)
        with k.otherwise():
            out.finish(offset, stride, rows, True, tile.height, indexing.first_lanes(columns - column, tile.width))

    def _accumulate(
        self, out: Epilogue, tile: _Tile, block: Index, totals: Sequence[Sequence[k.NumberVariable]], is_minor: bool
    ) -> None:
        where, run, sums, left = self.where, self.where.run, self.tiling.sums, out.operands[0]
        panels, stride = self._tops(out, tile.batch, tile.column, tile.width), where.right_stride
        prefetch = self._prefetcher(panels[0], tile)
        if tile.staged:
            panels, stride = [tile.staged + j * self.lanes for j in range(len(panels))], self.tiling.columns

        def load_right(rights: Sequence[k.Pointer], j: int) -> k.Number:
            lanes = totals[0][j].value.lanes
            if tile.staged:
                return rights[j].load(0, lanes)
            return self.right.load(out.operands, rights[j], tile.column + j * self.lanes, lanes)

        unrolls = (1,) if is_minor else (4,) if sums.piece else (4, 3, 5, 2, 1)
        unroll = next((n for n in unrolls if run % n == 0 or hint(run) >= 8 * n), 1)
        run_at = where.runs(left, tile.batch, tile.rows)
        for number in _runs_of(block, sums):
            lefts, depth = run_at(number), (number * run).emit()
            rights = [panel + depth * stride for panel in panels]
            for first, iterations, count in ((0, run // unroll, unroll), (run - run % unroll, run % unroll, 1)):
                for step in _steps_of(block, sums, first, iterations, count):
                    at = step.emit()
                    prefetch(depth + at, count)
                    a = [x + at * where.left_stride for x in lefts]
                    b = [x + at * stride for x in rights]
                    for i in range(count):
                        vector = partial(load_right, [x + i * stride for x in b])
                        _outer_product(totals, [x + i * where.left_stride for x in a], vector, self.it.paired)
                        # Or LLVM puts all the FMAs of one total in a row, each waiting for the last.
                        k.keep_order()

    def _prefetcher(self, stretch: k.Pointer, tile: _Tile) -> Callable[[k.Number, int], None]:
        """A large right side comes from memory, so a block's tiles fetch what they will read next, a share each.

        The function takes the depth that the tile has reached, and the number of steps until it is called again.
        """
        if not self.prefetches:
            return lambda depth, steps: None
        depth, layers, panel = hint(self.it.depth), hint(self.tiling.layers), self.it.right.panel
        layer = min(hint(self.tiling.layer) * self.tiling.sums.steps, depth)
        tiles = min(self.tiling.block_tiles, ceil_divide(max(hint(self.rows), 48), self.tiling.rows))
        step_bytes, panels = panel * self.right.stored.itemsize, self.tiling.columns // panel
        panel_bytes, top = step_bytes * depth, (tile.layer * layer).emit()
        ahead = k.select(tile.layer.emit() < layers - 1, (top + layer) * step_bytes, panels * panel_bytes)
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

    def __init__(self, where: Addressing, rows: Dim, target: Target) -> None:
        self.where, self.dtype = where, where.it.dtype
        self.lanes = target.vector_bytes // self.dtype.itemsize
        self.tiling = tiling.choose_narrow(rows, int(where.it.columns), where.it.depth, where.run, self.dtype, target)

    def emit(self, out: Epilogue, tile: _Tile, carried: k.Pointer | None) -> None:
        where, sums, run, (left, right) = self.where, self.tiling.sums, int(self.where.run), out.operands
        columns = [where.column(right, tile.batch, fixed(j)) for j in range(tile.width)]

        def load(pointer: k.Pointer, count: int) -> k.Number:
            parts = [pointer.load(0, count), k.constant(0, self.dtype, self.lanes - count)]
            return k.concatenate(parts[: 1 + (count < self.lanes)])

        run_at, rest = where.runs(left, tile.batch, tile.rows), run % self.lanes
        for block in counting(sums.count):
            totals = [[k.Variable(k.constant(0, self.dtype, self.lanes)) for _ in columns] for _ in tile.rows]
            for number in _runs_of(block, sums):
                lefts, depth = run_at(number), number * run
                for start, vectors, count in ((0, run // self.lanes, self.lanes), (run - rest, min(rest, 1), rest)):
                    for at in _steps_of(block, sums, start, vectors, count):
                        rights = [load(column + (depth + at).emit(), count) for column in columns]
                        for row, row_totals in zip(lefts, totals):
                            values = load(row + at.emit(), count)
                            for total, factors in zip(row_totals, rights):
                                total.value = k.fma(values, factors, total.value)

            folded = k.concatenate([total.value for row_totals in totals for total in row_totals])
            while folded.lanes > len(tile.rows) * tile.width:
                folded = folded[0::2] + folded[1::2]
            results = k.Variable(folded)
            with _after_last_block(block, sums, [results], carried, folded.lanes):
                mask = None if tile.height is None else indexing.first_lanes(tile.height * tile.width, folded.lanes)
                out.finish_vector(result_offset(where.it, tile.batch, tile.row, tile.column), results.value, mask)


def _outer_product(
    totals: Sequence[Sequence[k.NumberVariable]],
    lefts: Sequence[k.Pointer],
    load_right: Callable[[int], k.Number],
    paired: bool,
) -> None:
    """One step of a tile. The shorter side stays in registers while the other passes by."""
    cells = [(i, j) for i in range(len(lefts)) for j in range(len(totals[0]))]
    factor, vector = cache(lambda i: lefts[i].load()), cache(load_right)
    for i, j in cells if len(lefts) >= len(totals[0]) else sorted(cells, key=lambda cell: cell[1]):
        a, b, total = factor(i), vector(j), totals[i][j]
        total.value = total.value + k.multiply_pairs(a, b) if paired else k.fma(a, b, total.value)


def _only_if(condition: Condition) -> AbstractContextManager[None]:
    return nullcontext() if isinstance(condition, bool) else k.when(condition)


def product_kernel(body: Computation, it: Contraction, target: Target) -> Kernel:
    rows = it.rows
    may_be_few = isinstance(rows, Size) and fixed_factor(rows) <= _FEW_ROWS and hint(rows) < _MANY_ROWS
    if not (may_be_few and it.algorithm is Algorithm.TILED and it.window is None and is_fixed(it.columns, it.depth)):
        return Kernel([product_phase(body, it, target)])
    # Both kinds of tile sum in the same order.
    few, many = product_phase(body, it, target, line=1), product_phase(body, it, target)
    has_many = one_if_above(rows, _FEW_ROWS)
    return Kernel([replace(few, tasks=few.tasks * (1 - has_many)), replace(many, tasks=many.tasks * has_many)])


def product_phase(body: Computation, it: Contraction, target: Target, line: Dim | None = None) -> Phase:
    """Given a `line`, each line of that many rows has its own consecutive tasks. The last may overlap another."""
    where, rows = addressing(it), line or it.rows
    tiles = _NarrowTiles(where, rows, target) if it.algorithm is Algorithm.NARROW else _Tiles(where, rows, target)
    width, block, layers = tiles.tiling.columns, tiles.tiling.block_tiles, tiles.tiling.layers
    across, last_width = (
        divmod(it.columns, width) if isinstance(it.columns, int) else (ceil_divide(it.columns, width), 0)
    )
    bands = tiling.bands(rows, tiles.tiling.rows)
    blocks = ceil_divide(sum(band.tiles for band in bands), block)
    tasks = (it.batch, ceil_divide(it.rows, rows), blocks, across + bool(last_width))

    def rows_of(top: Index, band: tiling.Band, tile: Index) -> tuple[Index, list[Index], k.Number | None]:
        first = tile * band.height + band.first_row
        if band.is_exact:
            first = first if is_fixed(band.first_row) else indexing.symbol(first.emit(), rows - band.height + 1)
            return top + first, [top + first + i for i in range(band.height)], None
        at = first.emit()
        clamped = [top + indexing.symbol(k.minimum(at + i, rows - 1), rows) for i in range(band.height)]
        return top + indexing.vector_start(at, rows, band.height), clamped, k.minimum(rows - at, band.height)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out = Epilogue(body, it, buffers)
        where.prepare()
        sums, carried = tiles.tiling.sums, None
        if sums.count != 1:
            length = (1 if layers == 1 else block) * tiles.tiling.rows * width
            carried = k.thread_array(_carried_dtype(it.dtype, sums), length)
        stage = tiles.right.allocate_stage() if isinstance(tiles, _Tiles) else None

        def emit_block(batch: Index, top: Index, number: Index, column: Index, width: int) -> None:
            first = (number * block).emit()
            for layer in counting(layers):
                staged = None
                if stage and isinstance(tiles, _Tiles):
                    staged = tiles.fill_stage(stage, out, batch, column, width, layer)
                for band in bands:
                    start = first - band.first_tile
                    bounds: tuple[Bound, Bound] = 0, band.tiles
                    if blocks != 1:
                        bounds = k.maximum(start, 0), k.minimum(start + block, band.tiles)
                    for tile in counting(band.tiles, *bounds):
                        row, read, count = rows_of(top, band, tile)
                        tiles.emit(
                            out,
                            _Tile(batch, row, read, count, column, width, layer, tile.emit() - start, staged),
                            carried,
                        )

        for task in counting(product(tasks), begin, end):
            batch, line, number, stretch = unravel(task, tasks)
            top = line * rows
            if it.rows % rows:
                top = indexing.symbol(k.minimum(top.emit(), it.rows - rows), it.rows - rows + 1)
            if across:
                with _only_if(not last_width or stretch.below(across)):
                    emit_block(batch, top, number, indexing.symbol(stretch.emit(), across) * width, width)
            if last_width:
                with _only_if(across == 0 or stretch.emit().eq(across)):
                    emit_block(batch, top, number, fixed(across * width), last_width)

    cycles = hint(product(tasks[:2])) * tiles.tiling.cycles + costs.fusion_cycles(body, target)
    return Phase(product(tasks), cycles, emit, it.size * (it.depth + 1))
