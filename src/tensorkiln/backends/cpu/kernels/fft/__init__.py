"""The kernel of a Fourier transform. A task reads as many signals as a vector has lanes, and transforms them together.

Along an inner axis, adjacent signals already make a vector. Along the last one, they are transposed in registers on
the way in and out. No lane ever meets another, so a signal's result does not depend on the signals beside it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.fft.block import Block
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Elements
from tensorkiln.codegen.indexing import Bound, Index, counting, unravel
from tensorkiln.hlo import Computation, Value
from tensorkiln.hlo.passes.fft import FftLimits
from tensorkiln.hlo.primitives import Fft, FftType, Gather, Pad
from tensorkiln.hlo.sizes import Dim, ceil_divide, hint, is_fixed, product, round_up
from tensorkiln.support.target import Target

# A block stays in L2, and a butterfly, which is unrolled, compiles quickly.
FFT_LIMITS = FftLimits(longest=4096, largest_prime=31)
_CYCLES_PER_POINT_AND_BIT = 1.5
_MIN_RUN = 4


def fft_kernel(body: Computation, root: Fft, target: Target) -> Kernel:
    shape = root.operands[0].shape
    outer, inner = product(shape[: root.axis]), int(product(shape[root.axis + 1 :]))
    lanes = target.vector_bytes // root.dtype.itemsize
    if inner > 1:
        lanes = min(lanes, 1 << (inner.bit_length() - 1))
    tasks = outer * ceil_divide(inner, lanes) if inner > 1 else ceil_divide(outer, lanes)
    cycles = hint(tasks) * root.points * root.points.bit_length() * _CYCLES_PER_POINT_AND_BIT

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        read, output = Elements(dict(zip(body.parameters, buffers))), buffers[len(body.parameters)]
        block = Block(root, lanes)
        if inner > 1:
            for task in read.loop(tasks, begin, end):
                _transform_columns(root, read, block, output, *unravel(task, (outer, ceil_divide(inner, lanes))))
            return
        rows = _Rows(body, root, read, block)
        for first in k.loop(begin * lanes, end * lanes, lanes):
            rows.load(first)
            block.transform()
            rows.store(first, output)

    return Kernel([Phase(tasks, cycles + costs.fusion_cycles(body, target), emit, root.size)])


def _input_parts(it: Fft) -> int:
    """Counts the parts of a point that the input fills."""
    return 2 if it.is_paired else len(it.operands)


def _result_parts(it: Fft) -> int:
    return 1 if it.kind is FftType.IRFFT and not it.is_paired else 2


def _transform_columns(it: Fft, read: Elements, block: Block, output: k.Pointer, signal: Index, band: Index) -> None:
    shape, lanes = it.operands[0].shape, block.lanes
    count, inner = int(shape[it.axis]), int(product(shape[it.axis + 1 :]))
    # The last band overlaps the one before, and writes the same values there.
    first = band * lanes
    if inner % lanes:
        first = indexing.symbol(k.minimum(first.emit(), inner - lanes), inner - lanes + 1)
    before, after = unravel(signal, shape[: it.axis]), unravel(first + indexing.lanes(lanes), shape[it.axis + 1 :])
    samples = _input_parts(it) // len(it.operands)
    for point in read.loop(count // samples):
        values = [read(x, (*before, point * samples + i, *after)) for x in it.operands for i in range(samples)]
        for part, value in enumerate(values):
            block.put(point.emit(), part, value)
    block.transform()
    count, parts = int(it.shape[it.axis]), _result_parts(it)
    if it.kind is FftType.IRFFT:
        for point in counting(count // parts):
            for part in range(parts):
                place = (signal * count + point * parts + part) * inner + first
                output.store(place.emit(), block.take(point.emit(), part))
        return
    for point in counting(count):
        real, imag = (block.take(point.emit(), part) for part in range(2))
        pairs = k.shuffle(real, imag, [part * lanes + lane for lane in range(lanes) for part in range(2)])
        output.store((((signal * count + point) * inner + first) * 2).emit(), pairs)


def _without_padding(it: Fft) -> tuple[Sequence[Value], Sequence[Value]]:
    """Splits operands that only have their rows filled up into what is padded, and the fills."""
    pads = [x for x in it.operands if isinstance(x, Pad)]
    if len(pads) == len(it.operands) and len({x.high for x in pads}) == 1:
        high = pads[0].high
        others = [*high[: it.axis], *high[it.axis + 1 :], *(edge for x in pads for edge in x.low + x.interior)]
        if is_fixed(*high, *others) and high[it.axis] > 0 and not any(others):
            return [x.operands[0] for x in pads], [x.operands[1] for x in pads]
    return it.operands, ()


def _run_length(body: Computation, count: int) -> int:
    """Finds how many elements of a row lie together, where a gather makes the rows of shorter pieces."""
    runs = [product(x.shape[x.axis + x.operands[1].rank :]) for x in body.instructions if isinstance(x, Gather)]
    return min((n for n in runs if isinstance(n, int) and n >= _MIN_RUN and count % n == 0), default=count)


class _Rows:
    """Moves rows into a block's lanes and out again.

    They are computed into a buffer one at a time, so that there is one copy of the fused code, and it runs along a row.
    """

    def __init__(self, body: Computation, it: Fft, read: Elements, block: Block) -> None:
        self._it, self._read, self._block = it, read, block
        self._shape, lanes = it.operands[0].shape, block.lanes
        self._rows: Dim = product(self._shape[: it.axis])
        self._count = int(self._shape[it.axis])
        self._sources, fills = _without_padding(it)
        self._computed = int(self._sources[0].shape[it.axis])
        self._run = _run_length(body, self._computed)
        # One more vector, so that the rows do not fall in the same sets of the cache.
        self._pitch = round_up(self._count, lanes) + lanes
        self._buffers = [k.thread_array(it.dtype, lanes * self._pitch) for _ in it.operands]
        for buffer, fill in zip(self._buffers, fills):
            value = k.splat(read(fill, ()), lanes)
            for row in k.loop(lanes):
                for column in k.loop(self._computed, self._count, lanes):
                    buffer.store(row * self._pitch + column, value)

    def _tiles(self, count: int, parts: int) -> Iterator[tuple[Index, list[tuple[k.Number, int]]]]:
        """Covers a row in which each point has `parts` elements. It gives a column, and the points and parts there."""
        for start, width, _ in strips(count, self._block.lanes):
            point = (start // parts).emit()
            yield start, [(point + i // parts, i % parts) for i in range(width)]

    def _compute(self, row: Index, offset: k.Number) -> None:
        axis = self._it.axis
        before, after = unravel(row, self._shape[:axis]), (indexing.ZERO,) * len(self._shape[axis + 1 :])
        for piece in self._read.loop(self._computed // max(self._run, 1)):
            for start, width, _ in strips(self._run, 2 * self._block.lanes):
                column = piece * self._run + start
                with self._read.scope(None):
                    for buffer, x in zip(self._buffers, self._sources):
                        value = self._read(x, (*before, column + indexing.lanes(width), *after))
                        buffer.store(offset + column.emit(), k.splat(value, width))

    def load(self, first: k.Number) -> None:
        """Lanes past the last row keep what they had."""
        block, lanes = self._block, self._block.lanes
        for row in k.loop(first, k.minimum(first + lanes, self._rows)):
            with self._read.scope(None):
                self._compute(indexing.symbol(row, self._rows), (row - first) * self._pitch)
        for column, places in self._tiles(self._count, _input_parts(self._it) // len(self._buffers)):
            for operand, buffer in enumerate(self._buffers):
                corner = buffer + column.emit()
                vectors = k.transpose([corner.load(row * self._pitch, lanes) for row in range(lanes)])
                for (point, part), vector in zip(places, vectors):
                    block.put(point, operand + part, vector)

    def store(self, first: k.Number, output: k.Pointer) -> None:
        """Lanes past the last row go to that row, before its own lane overwrites them."""
        block, count = self._block, int(product(self._it.shape[self._it.axis :]))
        rows = [output + k.minimum(first + lane, self._rows - 1) * count for lane in range(block.lanes)]
        for column, places in self._tiles(count, _result_parts(self._it)):
            vectors = [block.take(point, part) for point, part in places]
            vectors = k.transpose(vectors + vectors[-1:] * (block.lanes - len(places)))
            for row, vector in reversed([*zip(rows, vectors)]):
                row.store(column.emit(), vector[: len(places)])
