"""Shuffles by one swap after another."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I32, I64, U32
from tensorkiln.hlo.routines.shuffling import Shuffle
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_SWAP = 8


@kernel(Shuffle)
def shuffle(it: Shuffle, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        draws, order = buffers[:2]
        for place in k.loop(it.size):
            order[place] = k.convert(place, I32)
        for step in k.loop(it.size):
            left = k.convert(k.minimum(k.as_number(it.size) - step, (1 << 32) - 1), U32)
            other = step + k.convert(draws[step] % left, I64)
            order[step], order[other] = order[other], order[step]

    return Kernel([Phase(1, _CYCLES_PER_SWAP * hint(it.size), emit, it.size)])
