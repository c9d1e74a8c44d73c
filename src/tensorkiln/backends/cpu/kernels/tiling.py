"""Tile and block sizes for matrix products, from a model of the registers and caches."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu.kernels.costs import FMA_LATENCY, FMAS_PER_CYCLE
from tensorkiln.dtypes import FLOATS, DType
from tensorkiln.hlo.primitives import SUM_BLOCK
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, even_piece, fixed_factor, hint, is_fixed, maximum, round_up
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import Target

_LOADS_PER_CYCLE = 2
_MAX_ROWS = 8  # each row needs a general register for its address
_MAX_VECTORS = 8
_MANY_STRETCHES = 32
_BLOCK_ROWS = 160  # enough to hide the reading of a right side that is not in the cache
_MAX_NARROW_COLUMNS = 6
_BLOCK_UNIT = 16
_MAX_WASTE = 1.05
_LEAST_OPEN_ROWS = 48  # that tiles are chosen for, since very few rows have tiles of their own


def panel_width(columns: Dim, dtype: DType, target: Target) -> int:
    """The columns in one panel of a packed right side. No batch size changes it, so one packed copy serves all."""
    lanes = target.vector_bytes // dtype.itemsize
    vectors = ceil_divide(columns, lanes)
    return lanes * (vectors if isinstance(vectors, int) and vectors <= 3 else 2)


@dataclass(frozen=True)
class DepthBlocks:
    """Cuts a depth of `runs` runs into blocks, each of which is summed from zero and then added to the total.

    A block is several whole runs, or a piece of one run.
    """

    runs: Dim
    run: Dim
    runs_together: Dim
    piece: int | None  # the steps in a piece, if runs may be cut

    @classmethod
    def of(cls, depth: Dim, run: Dim, most: int | None, unit: int) -> DepthBlocks:
        """Makes even blocks of about `most` steps at most. A piece of a run is a multiple of `unit`.

        The blocks decide the bits of the result, so no cache size has a say in them.
        """
        runs = depth // run
        if most is None:
            return cls(runs, run, runs, None)
        if not isinstance(run, int):
            return cls(runs, run, 1 if runs == 1 else maximum(most // run, 1), most)
        if run > most:
            return cls(runs, run, 1, round_up(even_piece(run, most), unit))
        return cls(runs, run, even_piece(runs, most // run) if isinstance(runs, int) else most // run, None)

    @property
    def pieces(self) -> Dim:
        """Of each run."""
        return maximum(ceil_divide(self.run, self.piece), 1) if self.piece else 1

    @property
    def count(self) -> Dim:
        """An empty depth has one block too, which gives zeros."""
        return maximum(ceil_divide(self.runs, self.runs_together), 1) * self.pieces

    @property
    def steps(self) -> int:
        """Roughly those of a block."""
        return self.piece or hint(self.runs_together * self.run)


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a register tile
    columns: int  # of a register tile: whole panels
    block_tiles: int  # tiles down that meet one stretch of the right side before the next is read
    sums: DepthBlocks
    layer: Dim  # so many of the depth's blocks: all tiles of a block of rows go through one layer before the next
    cycles: float  # at the sizes' hints

    @property
    def layers(self) -> Dim:
        return ceil_divide(self.sums.count, self.layer)


class Band(NamedTuple):
    """Consecutive tiles of one height."""

    first_tile: Dim
    tiles: Dim
    first_row: Dim
    height: int
    is_exact: bool = True  # or its last tile may reach past the end


def bands(rows: Dim, most: int) -> list[Band]:
    """Makes tiles whose heights differ by at most one. A low tile at the end would wait on the latency of its FMAs.

    Open rows have tiles of one height, which is half the code, unless they are the pixels of a few small images.
    """
    tiles, unit = ceil_divide(rows, most), fixed_factor(rows)
    if isinstance(rows, int):
        height = rows // int(tiles)
    elif unit * _MAX_WASTE < round_up(unit, most) <= unit + ceil_divide(unit, most) and unit > 2 * most:
        height = most - 1  # Two heights cover the unit, and so any multiple of it.
    else:
        return [Band(0, tiles, 0, most, rows % most == 0)]
    taller = rows - tiles * height
    both = Band(0, taller, 0, height + 1), Band(taller, tiles - taller, taller * (height + 1), height)
    return [band for band in both if band.tiles]


def _step_cycles(rows: int, vectors: int, target: Target) -> float:
    if not rows or not vectors:
        return 0
    # Loads never quite hide, least of all those of the right side, which seldom fits L1.
    # With 64-byte vectors on Zen, 8 x 2 tiles are up to a tenth faster than the 6 x 4 that suit Intel's cores.
    is_wide_zen = target.vector_bytes == 64 and target.tuning.startswith("znver")
    traffic = rows / 8 + vectors * (1.5 if is_wide_zen else 0.4)
    return max(rows * vectors / FMAS_PER_CYCLE, (rows + vectors) / _LOADS_PER_CYCLE, FMA_LATENCY * 1.1) + traffic


def choose(rows: Dim, columns: Dim, depth: Dim, run: Dim, row_bytes: int, dtype: DType, target: Target) -> Tiling:
    """`row_bytes` is how much more of the left side each further row brings into the cache."""
    lanes = target.vector_bytes // dtype.itemsize
    panel, vectors = panel_width(columns, dtype, target) // lanes, ceil_divide(hint(columns), lanes)
    # Without FMA a product needs a register of its own.
    registers = target.vector_registers - (target.is_x86 and not (target.has("fma") and dtype in FLOATS))
    likely_rows = rows if isinstance(rows, int) else max(hint(rows), _LEAST_OPEN_ROWS)

    def cycles(tile: tuple[int, int]) -> float:
        across, last_vectors = divmod(vectors, tile[1])
        widths = (across, tile[1]), (1, last_vectors)
        down = bands(likely_rows if is_fixed(rows) else round_up(likely_rows, tile[0]), tile[0])
        return sum(hint(x.tiles) * n * _step_cycles(x.height, width, target) for x in down for n, width in widths)

    # Memory is fastest when many panels are read at once, but that must leave the threads enough to share.
    widest = max(min(target.vector_registers // 2, vectors // _MANY_STRETCHES), _MAX_VECTORS)
    tiles = [
        (height, width)
        for width in range(panel, (widest if is_fixed(columns) else panel) + 1, panel)
        for height in range(min(likely_rows, _MAX_ROWS), 0, -1)
        if height * width + min(height, width) + 1 <= registers and width < vectors + panel
    ]
    height, width = min(tiles, key=cycles)

    if hint(depth * columns) * dtype.itemsize <= target.l2_bytes // 2:
        # The right side stays in L2 whatever we do, so keep a block's rows, and the results', in L1.
        block_rows = max(target.l1_bytes // 2 // (row_bytes + hint(columns) * dtype.itemsize), 4 * height)
    else:
        # Blocks make us read the right side again, which has to be spread over many rows.
        block_rows = max(target.l2_bytes // 2 // row_bytes, _BLOCK_ROWS)
    sums = DepthBlocks.of(depth, run, SUM_BLOCK if dtype in FLOATS else None, _BLOCK_UNIT)
    down, layer, step_bytes = ceil_divide(likely_rows, height), sums.count, width * target.vector_bytes
    if down > 1 and sums.count != 1 and not at_most(depth * step_bytes, target.l2_bytes // 4):
        # This stretch and the next, which is being fetched, would push each other and the rows out of L2.
        layer = max(round(target.l2_bytes / 16 / step_bytes / sums.steps), 1)
        block_rows = _BLOCK_ROWS if hint(depth) * step_bytes > target.l2_bytes // 4 else block_rows
    if is_fixed(rows) or likely_rows > block_rows:
        block_tiles = ceil_divide(down, max(round(likely_rows / block_rows), 1))
    else:
        block_tiles = ceil_divide(min(block_rows, max(likely_rows, _BLOCK_ROWS)), height)
    total = cycles((height, width)) * hint(depth) * hint(rows) / likely_rows
    return Tiling(height, width * lanes, block_tiles, sums, layer, total)


def is_narrow(columns: Dim, run: Dim, dtype: DType, target: Target) -> bool:
    """Tells whether vectors along runs of the depth would be much fuller than vectors along the columns."""
    lanes = target.vector_bytes // dtype.itemsize
    if not (isinstance(columns, int) and isinstance(run, int)):
        return False
    return columns <= _MAX_NARROW_COLUMNS and run >= lanes and run / ceil_divide(run, lanes) >= 2 * columns + 1


def choose_narrow(rows: Dim, columns: int, depth: Dim, run: Dim, dtype: DType, target: Target) -> Tiling:
    height = min((target.vector_registers - columns - 1) // columns, _MAX_ROWS, rows if isinstance(rows, int) else 4)
    steps = hint(depth) * dtype.itemsize / target.vector_bytes + FMA_LATENCY
    lanes = target.vector_bytes // dtype.itemsize
    # Each lane has a total of its own.
    sums = DepthBlocks.of(depth, run, SUM_BLOCK * lanes // 2 if dtype in FLOATS else None, lanes)
    cycles = hint(rows) / height * steps * _step_cycles(height, columns, target)
    return Tiling(height, columns, 8, sums, sums.count, cycles)
