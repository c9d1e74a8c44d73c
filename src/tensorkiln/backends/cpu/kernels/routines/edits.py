"""Measures Levenshtein's distance by Myers' method, which keeps 64 cells of the table as bits of their differences."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I8, I64, U64
from tensorkiln.hlo.routines.edits import CountEdits
from tensorkiln.hlo.sizes import Dim, hint
from tensorkiln.support.target import Target

_BAND, _LANES = 64, 16
_CYCLES_PER_TOKEN = 20


def _part(buffers: Sequence[k.Pointer], size: Dim, pair: k.Number) -> tuple[k.Pointer, k.Number]:
    tokens, starts, ends = buffers
    start = k.minimum(k.maximum(starts[pair], 0), size)
    return tokens + start, k.minimum(k.maximum(ends[pair], start), size) - start


def _matches(band: k.Pointer, height: k.Number, token: k.Number) -> k.Number:
    """Gives a bit for each of the band's tokens. Those past `height` mean nothing."""
    bits = k.Variable(k.constant(0, U64))
    for at in k.loop(0, height, _LANES):
        bits.value = bits.value | k.lane_bits(band.load(at, _LANES).eq(token)) << k.convert(at, U64)
    return bits.value


def _cross_band(band: k.Pointer, height: k.Number, b: k.Pointer, width: k.Number, slopes: k.Pointer) -> None:
    """`slopes` has the rise from each cell to the next along the row above the band, and then along its last row."""
    rises, falls = k.Variable(~k.constant(0, U64)), k.Variable(k.constant(0, U64))  # down the column
    last = k.convert(height - 1, U64)
    for column in k.loop(width):
        rose, fell = k.convert(slopes[column] > 0, U64), k.convert(slopes[column] < 0, U64)
        equal = _matches(band, height, b[column])
        down, entering = equal | falls.value, equal | fell
        across = (((entering & rises.value) + rises.value) ^ rises.value) | entering
        up, lower = falls.value | ~(across | rises.value), rises.value & across
        slopes[column] = k.convert((up >> last & 1) - (lower >> last & 1), I8)
        up, lower = up << 1 | rose, lower << 1 | fell
        rises.value, falls.value = lower | ~(down | up), up & down


@kernel(CountEdits)
def count_edits(it: CountEdits, target: Target) -> Kernel:
    a_size, b_size = it.operands[0].size, it.operands[3].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        band, slopes, timeout = k.stack_array(I64, _BAND), k.thread_array(I8, b_size), services.Timeout()
        k.zero_bytes(band, _BAND * I64.itemsize)
        for pair in k.loop(begin, end):
            (a, length), (b, width) = _part(buffers[:3], a_size, pair), _part(buffers[3:6], b_size, pair)
            for column in k.loop(width):
                slopes[column] = 1
            for top in k.loop(0, length, _BAND):
                height = k.minimum(length - top, _BAND)
                k.copy_bytes(band, a + top, height * I64.itemsize)
                _cross_band(band, height, b, width, slopes)
                timeout.spend(width * (_BAND // _LANES))
            distance = k.Variable(length)
            for column in k.loop(width):
                distance.value = distance.value + k.convert(slopes[column], I64)
            buffers[6][pair] = distance.value

    work = it.size + a_size + b_size
    return Kernel([Phase(it.size, _CYCLES_PER_TOKEN * hint(work), emit, work)])
