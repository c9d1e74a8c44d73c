"""A permutation that is never stored: the Simon cipher is applied to an index until it falls in range again."""

from __future__ import annotations

import math
from bisect import bisect_right

from tensorkiln import hlo
from tensorkiln.dtypes import INDICES, U32, U64
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.cycle_walking import KEY_WORDS, MAX_WIDTH, MIN_WIDTH, WalkCycles
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)

_TYPES = INDICES | {U32, U64}
_MAX_ROUNDS = 1000


def _word_width(last: Value) -> Value:
    """Gives ceil(log2(last) / 2), with TensorFlow's logarithm, which rounds just above a large power of two."""
    width = hlo.full(last.shape, MIN_WIDTH, U64)
    for bits in range(2 * MIN_WIDTH, 2 * MAX_WIDTH, 2):
        above = range(1 << bits, 2 << bits)
        width += hlo.convert(last >= above[bisect_right(above, float(bits), key=math.log2)], U64)
    return width


@op(
    "RandomIndexShuffle",
    inputs=["index: dtype", "seed: Tseed", "max_index: dtype"],
    outputs=["output: dtype"],
    attrs={"rounds": 4},
    dtype=_TYPES,
    Tseed=_TYPES,
)
def index_shuffle(index: Value, seed: Value, max_index: Value, *, rounds: int) -> Value:
    require(
        rounds in range(4, _MAX_ROUNDS + 1, 2), f"rounds is {rounds}, but must be even, and from 4 to {_MAX_ROUNDS}"
    )
    shapes = index.shape, seed.shape[:-1], max_index.shape
    shape = max(shapes, key=len)
    count = math.prod(shape)
    fits = (
        seed.shape[-1:] == (KEY_WORDS,) and all(not x or x == (count,) for x in shapes) and (all(shapes) or count > 0)
    )
    found = f"{list(index.shape)}, {list(seed.shape)} and {list(max_index.shape)}"
    require(
        fits, f"index, seed and max_index have shapes {found}, but must have [], [3] and [], or one row for each index"
    )
    hlo.check(hlo.reduce_all((index >= 0) & (index <= max_index)), "each index must be in [0, max_index]")
    last = hlo.convert(max_index, U64)
    vectors = [hlo.broadcast_to(x, [count]) for x in (hlo.convert(index, U64), last, _word_width(last))]
    results = WalkCycles((*vectors, hlo.broadcast_to(hlo.convert(seed, U32), [count, KEY_WORDS])), rounds)
    return hlo.reshape(hlo.convert(results, index.dtype), shape)
