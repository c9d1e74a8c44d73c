"""Tile and block sizes for matrix products, from a model of the registers and caches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels.costs import FMA_LATENCY, FMAS_PER_CYCLE
from tensorkiln.dtypes import FLOATS, DType
from tensorkiln.hlo.opcodes import SUM_BLOCK
from tensorkiln.hlo.sizes import ceil_divide, even_piece, round_up
from tensorkiln.support.target import Target

_LOADS_PER_CYCLE = 2
_MAX_ROWS = 8  # each row needs a general register for its address
_MAX_VECTORS = 8
_MANY_STRETCHES = 32
_BLOCK_ROWS = 160  # enough to hide the reading of a right side that is not in the cache
_MAX_NARROW_COLUMNS = 6
_BLOCK_UNIT = 16


def panel_width(columns: int, dtype: DType, target: Target) -> int:
    """The columns in one panel of a packed right side. No batch size changes it, so one packed copy serves all."""
    lanes = target.vector_bytes // dtype.itemsize
    vectors = ceil_divide(columns, lanes)
    return lanes * (vectors if vectors <= 3 else 2)


@dataclass(frozen=True)
class DepthBlocks:
    """Cuts a depth of `runs` runs into blocks, each of which is summed from zero and then added to the total.

    A block is several whole runs, or a piece of one run.
    """

    runs: int
    run: int
    size: int  # the steps in a block that is not the last of its kind

    @classmethod
    def of(cls, depth: int, run: int, most: int, unit: int) -> DepthBlocks:
        """Makes even blocks of about `most` steps at most. A piece of a run is a multiple of `unit`."""
        size = even_piece(depth // run, most // run) * run if run <= most else round_up(even_piece(run, most), unit)
        return cls(depth // run, run, size)

    @property
    def pieces(self) -> int:
        """Of each run."""
        return ceil_divide(self.run, self.size)

    @property
    def runs_together(self) -> int:
        return max(self.size // self.run, 1)

    def count_in(self, steps: int) -> int:
        """Counts the blocks in the first `steps` of the depth."""
        runs, rest = divmod(steps, self.run)
        return ceil_divide(runs, self.runs_together) * self.pieces + ceil_divide(rest, self.size)

    @property
    def count(self) -> int:
        return self.count_in(self.runs * self.run)


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a register tile
    columns: int  # of a register tile: whole panels
    block_tiles: int  # tiles down that meet one stretch of the right side before the next is read
    layer: int  # of the depth: all of a block's tiles go through one layer before any goes through the next
    sums: DepthBlocks  # a layer is a whole number of these
    cycles: float


class Band(NamedTuple):
    """Consecutive tiles of one height."""

    first_tile: int
    tiles: int
    first_row: int
    height: int


def bands(rows: int, most: int) -> list[Band]:
    """Tiles whose heights differ by at most one. A low tile at the end would wait on the latency of its FMAs."""
    tiles = ceil_divide(rows, most)
    height, taller = divmod(rows, tiles)
    both = Band(0, taller, 0, height + 1), Band(taller, tiles - taller, taller * (height + 1), height)
    return [band for band in both if band.tiles]


def _step_cycles(rows: int, vectors: int) -> float:
    if not rows or not vectors:
        return 0
    # Loads never quite hide, least of all those of the right side, which seldom fits L1.
    traffic = rows / 8 + vectors / 2.5
    return max(rows * vectors / FMAS_PER_CYCLE, (rows + vectors) / _LOADS_PER_CYCLE, FMA_LATENCY * 1.1) + traffic


def choose(rows: int, columns: int, depth: int, run: int, row_bytes: int, dtype: DType, target: Target) -> Tiling:
    """`row_bytes` is how much more of the left side each further row brings into the cache."""
    lanes = target.vector_bytes // dtype.itemsize
    panel, vectors = panel_width(columns, dtype, target) // lanes, ceil_divide(columns, lanes)
    # Without FMA a product needs a register of its own.
    registers = target.vector_registers - (target.is_x86 and not target.has("fma"))

    def cycles(tile: tuple[int, int]) -> float:
        across, last_vectors = divmod(vectors, tile[1])
        widths = (across, tile[1]), (1, last_vectors)
        return sum(x.tiles * n * _step_cycles(x.height, width) for x in bands(rows, tile[0]) for n, width in widths)

    # Memory is fastest when many panels are read at once, but that must leave the threads enough to share.
    widest = max(min(target.vector_registers // 2, vectors // _MANY_STRETCHES), _MAX_VECTORS)
    tiles = [
        (height, width)
        for width in range(panel, widest + 1, panel)
        for height in range(min(rows, _MAX_ROWS), 0, -1)
        if height * width + min(height, width) + 1 <= registers and width < vectors + panel
    ]
    height, width = min(tiles, key=cycles)

    right_bytes = depth * columns * dtype.itemsize
    if right_bytes <= target.l2_bytes // 2:
        # The right side stays in L2 whatever we do, so keep a block's rows, and the results', in L1.
        block_rows = max(target.l1_bytes // 2 // (row_bytes + columns * dtype.itemsize), 4 * height)
    else:
        # Blocks make us read the right side again, which has to be spread over many rows.
        block_rows = max(target.l2_bytes // 2 // row_bytes, _BLOCK_ROWS)
    down, layer = ceil_divide(rows, height), depth
    stretch_bytes = depth * width * target.vector_bytes
    if down > 1 and stretch_bytes > target.l2_bytes // 4:
        # This stretch and the next, which is being fetched, would push each other and the rows out of L2.
        layer, block_rows = ceil_divide(depth, ceil_divide(stretch_bytes, target.l2_bytes // 16)), _BLOCK_ROWS
    most = even_piece(layer, SUM_BLOCK) if dtype in FLOATS else layer
    sums = DepthBlocks.of(depth, run, max(most, min(run, SUM_BLOCK)) if run < depth else most, _BLOCK_UNIT)
    layer = min(max(round(layer / sums.size), 1) * sums.size, depth) if layer < depth else depth
    layer = round_up(layer, run) if run < depth else layer
    blocks = max(round(rows / block_rows), 1)
    return Tiling(height, width * lanes, ceil_divide(down, blocks), layer, sums, cycles((height, width)) * depth)


def is_narrow(columns: int, run: int, dtype: DType, target: Target) -> bool:
    """Whether vectors along runs of the depth would be much fuller than vectors along the columns."""
    lanes = target.vector_bytes // dtype.itemsize
    return columns <= _MAX_NARROW_COLUMNS and run / ceil_divide(run, lanes) >= 2 * columns + 1 and run >= lanes


def choose_narrow(rows: int, columns: int, depth: int, run: int, dtype: DType, target: Target) -> Tiling:
    height = min((target.vector_registers - columns - 1) // columns, _MAX_ROWS, rows)
    steps = depth * dtype.itemsize / target.vector_bytes + FMA_LATENCY
    lanes = target.vector_bytes // dtype.itemsize
    # Each lane has a total of its own.
    sums = DepthBlocks.of(depth, run, SUM_BLOCK * lanes // 2 if dtype in FLOATS else depth, lanes)
    return Tiling(height, columns, 8, depth, sums, cycles=rows / height * steps * _step_cycles(height, columns))
