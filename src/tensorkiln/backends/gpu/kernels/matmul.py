"""The kernels of a product: tiles in a group's memory and in registers, the vendor's library, or plain sums."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.backends.gpu.kernels import reductions
from tensorkiln.backends.gpu.kernels.fusions import FusionElements
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    GROUP_SIZE,
    SMALL_OPERATIONS,
    Capabilities,
    Gemm,
    Groups,
    Kernel,
    Matrix,
    Phase,
    Pointers,
    if_below,
    index_of,
)
from tensorkiln.backends.gpu.kernels.products import LEFT, RIGHT, FusedContraction, FusedDot, fused_contraction
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Elements, both
from tensorkiln.codegen.indexing import Index, unravel
from tensorkiln.codegen.loops import groups
from tensorkiln.codegen.products import result_offset
from tensorkiln.dtypes import F32, FLOATS
from tensorkiln.hlo import Computation
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.sizes import ceil_divide

# A thread's rows and columns come in runs of this many, each of which is one wide load from the group's memory.
_RUN = 4
_THIN = 4
_LEAST_SPLIT_DEPTH = 128
# The error of a running sum grows with its number of terms. So registers sum one block of the depth, a thread's array
# sums the blocks of one split, and a second phase sums the splits.
_BLOCK_DEPTH = 128
_MAX_SPLIT_DEPTH = 128 * _BLOCK_DEPTH
_LIBRARY_BLOCK_DEPTH = 512  # for one call, which also reads and writes the whole result
_LEAST_LIBRARY_PRODUCTS = 1 << 28
_LEAST_LIBRARY_SIDE = 32


class _Tile(NamedTuple):
    """What one group computes at a time, and the part of it that one thread holds."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    speed: float  # a guess, from the loads for each product

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    def counts(self, product: FusedContraction) -> tuple[int, int, int]:
        return product.batches, ceil_divide(product.rows, self.rows), ceil_divide(product.columns, self.columns)

    def total_threads(self, product: FusedContraction) -> int:
        batches, down, across = self.counts(product)
        return batches * down * across * self.threads


_TILES = (
    _Tile(128, 128, 8, 8, 8, 1.0),
    _Tile(128, 64, 16, 8, 4, 0.85),
    _Tile(64, 64, 16, 4, 4, 0.65),
    _Tile(128, 32, 16, 4, 4, 0.6),
    _Tile(32, 32, 16, 4, 4, 0.45),
    _Tile(64, 16, 16, 4, 4, 0.4),
    _Tile(16, 64, 16, 4, 4, 0.4),
)


def _choose_tile(product: FusedContraction) -> _Tile:
    def time(tile: _Tile) -> float:
        threads = max(tile.total_threads(product), ENOUGH_THREADS // 2)
        return threads * tile.thread_rows * tile.thread_columns / tile.speed

    def waste(tile: _Tile) -> float:
        return tile.total_threads(product) * tile.thread_rows * tile.thread_columns / tile.speed

    # 64-bit totals take twice the registers.
    tiles = [tile for tile in _TILES if product.dtype.itemsize * tile.thread_rows * tile.thread_columns <= 256]
    return min(tiles, key=lambda tile: time(tile) + waste(tile))


class _Panel:
    """The part of one side that a tile needs for `tile.depth` steps. It lies step by step in the group's memory."""

    def __init__(self, product: FusedContraction, tile: _Tile, width: int, is_deep: bool, thread: Index) -> None:
        self._product, self._stride = product, width + _RUN  # The gap puts a column's elements in different banks.
        self._memory = groups.group_array(product.dtype, tile.depth * self._stride)
        flat = [thread + turn for turn in range(0, tile.depth * width, tile.threads)]
        self._places = [
            unravel(x, (width, tile.depth))[::-1] if is_deep else unravel(x, (tile.depth, width)) for x in flat
        ]
        self._fetched = [k.Variable(product.zero) for _ in flat]

    def fetch(
        self, read: Elements, first_step: Index, first: Index, count: int, element: Callable[[Index, Index], k.Number]
    ) -> None:
        """Loads the panel into registers, so that the loads are under way while the last one is multiplied."""
        depth = self._product.depth
        for variable, (step, at) in zip(self._fetched, self._places):
            step, at = first_step + step, first + at

            def produce(step: Index = step, at: Index = at) -> list[k.Number]:
                return [element(step.within(0, depth - 1), at.within(0, count - 1))]

            with read.scope(None):
                (variable.value,) = read.guarded(
                    both(step.below(depth), at.below(count)), 1, produce, [self._product.zero]
                )

    def publish(self) -> None:
        for variable, (step, at) in zip(self._fetched, self._places):
            self._memory[(step * self._stride + at).emit()] = variable.value

    def load(self, step: Index, places: Sequence[Index]) -> list[k.Number]:
        return [self._memory[(step * self._stride + at).emit()] for at in places]


def _place(thread: Index, threads: int, run: Index | int, member: Index | int) -> Index:
    """Finds a thread's row or column in the tile. Its runs lie apart, so that neighbours have adjacent ones."""
    return thread * _RUN + run * (threads * _RUN) + member


def _tiled(product: FusedContraction, tile: _Tile, splits: int) -> Groups:
    """Multiplies tile by tile. With several `splits` of the depth, each one's totals go to the scratch memory."""
    grid = (splits, *tile.counts(product))
    count = splits * tile.total_threads(product) // tile.threads
    panels = ceil_divide(ceil_divide(product.depth, tile.depth), splits)
    block_panels = _BLOCK_DEPTH // tile.depth
    has_blocks = panels > block_panels and product.dtype in FLOATS
    down, across = tile.rows // tile.thread_rows, tile.columns // tile.thread_columns
    runs = (tile.thread_rows // _RUN, _RUN), (tile.thread_columns // _RUN, _RUN)

    def multiply(
        read: FusionElements, thread: Index, split: Index, batch: Index, top: Index, first: Index
    ) -> k.Pointer:
        left = _Panel(product, tile, tile.rows, product.is_left_deep, thread)
        right = _Panel(product, tile, tile.columns, product.is_right_deep, thread)
        rows, columns = (
            [_place(mine, threads, *at) for at in itertools.product(*map(range, shape))]
            for mine, threads, shape in zip(unravel(thread, (down, across)), (down, across), runs)
        )
        totals = [k.Variable(product.zero) for _ in range(len(rows) * len(columns))]
        # The result is an array, so that the elementwise work that follows is emitted only for one run.
        array = k.stack_array(product.dtype, len(totals))
        if has_blocks:
            for place in k.loop(len(totals)):
                array[place] = product.zero

        def fetch(panel: Index) -> None:
            start = (split * panels + panel) * tile.depth
            left.fetch(read, start, top, product.rows, lambda step, at: product.left(read, batch, at, step))
            right.fetch(read, start, first, product.columns, lambda step, at: product.right(read, batch, step, at))

        fetch(indexing.ZERO)
        for panel in indexing.counting(panels):
            left.publish()
            right.publish()
            groups.barrier()
            for following in if_below(panel + 1, panels):
                fetch(following)
            for step in indexing.counting(tile.depth):
                for total, (a, b) in zip(totals, itertools.product(left.load(step, rows), right.load(step, columns))):
                    total.value = k.fma(a, b, total.value)
            if has_blocks:
                with k.when(((panel + 1) % block_panels).emit().eq(0)):
                    for at, total in enumerate(totals):
                        array[at], total.value = array[at] + total.value, product.zero
            groups.barrier()
        for at, total in enumerate(totals):
            array[at] = array[at] + total.value if has_blocks else total.value
        return array

    def emit(pointers: Pointers, group: k.Number, thread: Index) -> None:
        fusion = FusionElements(product.body, pointers, product.capabilities)
        split, batch, row_tile, column_tile = unravel(index_of(group, count), grid)
        top, first = row_tile * tile.rows, column_tile * tile.columns
        totals = multiply(fusion, thread, split, batch, top, first)
        my_row, my_column = unravel(thread, (down, across))
        together = _RUN if product.columns % _RUN == 0 else 1
        for turn in indexing.counting(tile.thread_rows * tile.thread_columns // together):
            at = unravel(turn * together, (*runs[0], *runs[1]))
            column = first + _place(my_column, across, *at[2:])
            for row in if_below(top + _place(my_row, down, *at[:2]), product.rows):
                for run in if_below(column // together, product.columns // together):
                    offsets = [
                        result_offset(product.it, batch, row, run * together + member) for member in range(together)
                    ]
                    elements = [(x, totals[(turn * together + member).emit()]) for member, x in enumerate(offsets)]
                    if splits == 1:
                        product.finish(fusion, elements)
                        continue
                    for offset, value in elements:
                        fusion.scratch[0][(split * product.size + offset).emit()] = value

    return Groups(tile.threads, [(count,)], emit)


def _then_finished(first: Phase, product: FusedContraction, splits: int) -> Kernel:
    whole = product.as_accumulation()
    second = reductions.single_phase(reductions.of_partial_totals(whole, splits))
    return Kernel([first, second], reductions.partial_totals(whole, splits))


def _library_kernel(dot: FusedDot, writes_variable: bool) -> Kernel | None:
    sizes = dot.batches, dot.rows, dot.depth, dot.columns
    block_depth = min(dot.depth, _LIBRARY_BLOCK_DEPTH)
    is_large = dot.size * block_depth >= _LEAST_LIBRARY_PRODUCTS and min(sizes[1:]) >= _LEAST_LIBRARY_SIDE
    if not (dot.capabilities.has_gemm and dot.dtype == F32 and is_large):
        return None
    left, right = dot.matrix(LEFT), dot.matrix(RIGHT)
    if left is None or right is None or max(*sizes, left.row_stride, right.row_stride) >= 1 << 31:
        return None
    # The library runs even after a check has failed, so it must not touch a variable.
    is_direct = dot.body.results == (dot.it,) and not writes_variable
    buffer = len(dot.body.parameters) + (0 if is_direct else len(dot.body.results))
    gemm = Gemm(*sizes, block_depth, left, right, Matrix(buffer, 0, False, dot.columns, dot.rows * dot.columns))
    return Kernel([gemm]) if is_direct else _then_finished(gemm, dot, 1)


def product_kernel(body: Computation, it: Contraction, capabilities: Capabilities, writes_variable: bool) -> Kernel:
    product = fused_contraction(body, it, capabilities)
    if isinstance(product, FusedDot) and (kernel := _library_kernel(product, writes_variable)):
        return kernel
    is_small = ceil_divide(product.size, GROUP_SIZE) * product.depth * 2 <= SMALL_OPERATIONS
    if is_small or min(product.rows, product.columns, product.depth) <= _THIN:
        return reductions.reduction_kernel(product.as_accumulation())
    tile = _choose_tile(product)
    splits = min(ENOUGH_THREADS // tile.total_threads(product), product.depth // _LEAST_SPLIT_DEPTH)
    splits = max(splits if splits > 2 else 1, ceil_divide(product.depth, _MAX_SPLIT_DEPTH))
    if splits == 1:
        return Kernel([_tiled(product, tile, 1)])
    return _then_finished(_tiled(product, tile, splits), product, splits)
