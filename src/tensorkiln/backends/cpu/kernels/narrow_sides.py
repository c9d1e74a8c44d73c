"""Reads a product's right side, which may be stored in a narrower type than the one that it is multiplied in.

With few rows, memory sets the pace, so each vector is widened in registers as a tile needs it. With many, the tiles
would all repeat that work, so what a block of them reads is widened once, into memory that stays in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.tiling import Tiling
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Index
from tensorkiln.dtypes import F16, I8, I16, INTEGERS, U8
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.sizes import Dim

_FEW_TILES = 3
_STEPS = {"add": k.Number.__add__, "subtract": k.Number.__sub__, "multiply": k.Number.__mul__}


class RightSide:
    def __init__(self, it: Contraction, tiling: Tiling) -> None:
        self._it, self._tiling, self.stored = it, tiling, it.operands[1].dtype
        # An integer takes more instructions to become a float than a narrow float does.
        few_tiles = 1 if self.stored in INTEGERS and not it.paired else _FEW_TILES
        self.is_staged = self.stored != it.dtype and tiling.block_tiles > few_tiles

    def load(self, operands: Sequence[k.Pointer], address: k.Pointer, column: Index, lanes: int) -> k.Number:
        """Loads and widens the vector at `address`, which starts in that column."""
        it, x = self._it, address.load(0, lanes)
        if self.stored == it.dtype:
            return x
        if it.paired:
            return k.bitcast(k.convert(k.bitcast(x, I8 if self.stored == I16 else U8), I16), it.dtype)
        x = k.from_half(x) if self.stored == F16 else k.convert(storage.decode(x, self.stored), it.dtype)
        for i, name in enumerate(it.steps):
            x = _STEPS[name](x, operands[2].load((column + i * it.operands[2].shape[1]).emit(), lanes))
        return x

    @property
    def _layer_depth(self) -> Dim:
        return self._it.depth if self._tiling.layers == 1 else self._tiling.layer * self._tiling.sums.steps

    def allocate_stage(self) -> k.Pointer | None:
        return k.thread_array(self._it.dtype, self._layer_depth * self._tiling.columns) if self.is_staged else None

    def fill_stage(
        self,
        stage: k.Pointer,
        operands: Sequence[k.Pointer],
        tops: Sequence[k.Pointer],
        column: Index,
        layer: Index,
        lanes: int,
    ) -> k.Pointer:
        """Widens one layer of the vectors that start at `tops`. Gives the place that step 0 would have."""
        it, width, first = self._it, self._tiling.columns, (layer * self._layer_depth).emit()
        origin = stage + first * -width
        for step in k.loop(first, k.minimum(first + self._layer_depth, it.depth)):
            for i, top in enumerate(tops):
                vector = self.load(operands, top + step * it.right.strides[-2], column + i * lanes, lanes)
                origin.store(step * width + i * lanes, vector)
        return origin
