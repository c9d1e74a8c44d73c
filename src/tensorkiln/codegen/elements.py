"""What one element of each instruction is. A fusion is one such function calling another."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln import dtypes, hlo
from tensorkiln.codegen import elementwise, indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound, Index, Lane, Member, Position, counting, ravel, unravel
from tensorkiln.dtypes import I64
from tensorkiln.hlo import Instruction, Shape, Value
from tensorkiln.hlo.ir import Broadcast, Constant, Elementwise, Parameter, Sizes, View, applies, post_order
from tensorkiln.hlo.primitives import (
    SUM_BLOCK,
    Concatenate,
    DynamicSlice,
    Gather,
    Iota,
    Pad,
    Reduce,
    ReduceWindow,
    Reduction,
    Reverse,
    Slice,
    Transpose,
    spread,
)
from tensorkiln.hlo.rules import Rules
from tensorkiln.hlo.sizes import Dim, Size, at_most, ceil_divide, fixed_factor, hint, identical, is_fixed, product
from tensorkiln.hlo.types import replaced

Condition = k.Number | bool
# Up to this stride, one wide load and a shuffle beat a load for each lane.
MAX_SHUFFLED_STRIDE = 4
# An open sum gets blocks for so many terms. Beyond that its outermost total takes more than a block's worth.
_LONGEST_OPEN_SUM = SUM_BLOCK**3
# Like terms, such as those of padded rows, all round the same way, so their error grows with the block.
_FIRST_BLOCK = 64


class Elements:
    """Emits code for elements of the values in a fusion. A position with lanes gives a vector of elements.

    `vector_lanes` is how wide a reduction may make its own vectors where it is asked for a single element.
    """

    def __init__(self, buffers: Mapping[Value, k.Pointer], vector_lanes: int = 1) -> None:
        self.buffers, self.vector_lanes = buffers, vector_lanes
        self.given: dict[Value, k.Number] = {}  # values that the kernel has computed for the current position
        self._mask: k.Number | None = None
        self._guards = 0
        self._known: ChainMap[tuple[Value, Position], k.Number] = ChainMap()

    def __call__(self, value: Value, position: Position) -> k.Number:
        def missing(x: Value) -> Sequence[Value]:
            return x.operands if isinstance(x, Elementwise) and (x, position) not in self._known else ()

        # Elementwise chains can be long, so only a change of position recurses.
        for x in post_order([value], missing):
            if (x, position) in self._known:
                continue
            if x in self.given:
                result = self.given[x]
            elif isinstance(x, Elementwise):
                result = self.compute(x, [self._known[operand, position] for operand in x.operands])
            elif isinstance(x, View):
                result = self(x.operands[0], viewed(x, position))
            else:
                result = _ELEMENTS[type(x)](x, position, self)
            self._known[x, position] = result
        return self._known[value, position]

    def compute(self, instruction: Elementwise, operands: Sequence[k.Number]) -> k.Number:
        return elementwise.apply(instruction, operands)

    def note(self, index: Index) -> Index:
        """Sees every index that is about to be computed at run time."""
        return index

    def address(self, value: Value, position: Position) -> k.Pointer:
        """Where an element of a view of a buffer lies."""
        buffer, offset = locate(value, position)
        return self.buffers[buffer] + offset.emit()

    @contextmanager
    def scope(self, mask: k.Number | None) -> Iterator[None]:
        """For a block whose values do not outlive it, and in which only the lanes of `mask` may touch memory."""
        outside = self._known, self._mask
        self._known, self._mask = self._known.new_child(), mask
        try:
            yield
        finally:
            self._known, self._mask = outside

    def loop(self, count: Dim, begin: Bound = 0, end: Bound | None = None) -> Iterator[Index]:
        for index in counting(count, begin, end):
            with self.scope(self._mask):
                yield index

    def guarded(
        self, condition: Condition, lanes: int, produce: Callable[[], list[k.Number]], otherwise: list[k.Number]
    ) -> list[k.Number]:
        """What `produce` gives where `condition` holds. Elsewhere it reads no memory."""
        if isinstance(condition, bool):
            return produce() if condition else otherwise
        results = [k.Variable(k.splat(value, lanes)) for value in otherwise]
        mask = self._mask
        if condition.lanes > 1:
            condition = mask = condition if mask is None else condition & mask
        self._guards += 1
        with k.when(k.any_lane(condition)), self.scope(mask):
            for result, value, other in zip(results, produce(), otherwise):
                result.value = value if condition.lanes == 1 else k.select(condition, value, other)
        self._guards -= 1
        return [result.value for result in results]

    def inside(self, index: Index, start: Dim, stop: Dim) -> Condition:
        early = self.note(index).below(start)
        return both(not early if isinstance(early, bool) else ~early, index.below(stop))

    def load(self, buffer: k.Pointer, offset: Index, size: Dim) -> k.Number:
        uniform, varying = self.note(offset).without_lanes()
        pointer, lanes, mask = buffer + uniform.emit(), offset.lanes, self._mask
        if lanes == 1:
            return pointer.load()
        stride = varying.terms.get(Lane(lanes)) if len(varying.terms) == 1 else None
        if stride == 1:
            return pointer.load(0, lanes, mask)
        if stride is None and mask is None and isinstance(offset.offset, int):
            width = math.gcd(fixed_factor(size), *map(fixed_factor, offset.terms.values()))
            if 1 < width <= MAX_SHUFFLED_STRIDE:
                column = offset.offset % width
                return _short_rows(buffer, offset - column, width)[column]
        if stride is None or mask is not None:
            return pointer.gather(varying.emit(), mask)
        if isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE:
            return pointer.load(varying.low, abs(stride) * (lanes - 1) + 1)[::stride]
        for atom, factor in uniform.terms.items():
            # Under a guard, the tile's other rows may not exist.
            if isinstance(atom, Member) and factor == 1 and atom.high + 1 == lanes and not self._guards:
                return _transposed_tile(buffer, uniform - Index({atom: 1}), stride, lanes)[atom.number]
        return k.from_lanes([pointer[lane * stride] for lane in range(lanes)])

    def offset(self, value: Value, position: Position, count: Dim) -> Index:
        """An index that comes from data, clamped into range(count)."""
        return _clamped(self(value, position), count)


@k.once_per_block
def _clamped(index: k.Number, count: Dim) -> Index:
    if index.dtype == dtypes.U64:
        index = k.minimum(index, count - 1)
    fits = index.lanes > 1 and index.dtype.itemsize <= 4 and index.dtype != dtypes.U32
    last = k.convert(k.minimum(count - 1, 2**31 - 1), dtypes.I32) if fits else count - 1
    return indexing.symbol(k.minimum(k.maximum(k.convert(index, dtypes.I32 if fits else I64), 0), last), count)


@k.once_per_block
def _short_rows(buffer: k.Pointer, starts: Index, width: int) -> list[k.Number]:
    """Loads a row for each lane, and gives the columns. Whoever needs one column mostly needs them all."""
    places = starts.emit()
    rows = k.concatenate([buffer.load(k.convert(places[lane], I64), width) for lane in range(starts.lanes)])
    return [rows[column::width] for column in range(width)]


@k.once_per_block
def _transposed_tile(buffer: k.Pointer, corner: Index, stride: Dim, size: int) -> list[k.Number]:
    return k.transpose([(buffer + corner.emit()).load(i * stride, size) for i in range(size)])


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def lanes_of(position: Position) -> int:
    return max((index.lanes for index in position), default=1)


def viewed(it: View, at: Position) -> Position:
    """Maps a position in a view to that in its operand."""
    match it:
        case Broadcast():
            return tuple(at[axis] for axis in it.axes)
        case Transpose():
            return tuple(at[it.permutation.index(axis)] for axis in range(it.rank))
        case Slice():
            return tuple(i * step + start for i, start, step in zip(at, it.starts, it.steps))
        case Reverse():
            return tuple(i * -1 + (n - 1) if axis in it.axes else i for axis, (i, n) in enumerate(zip(at, it.shape)))
    return _reshaped(at, it.shape, it.operands[0].shape)


def _reshaped(at: Position, shape: Shape, other: Shape) -> Position:
    """Axes that hold the same elements in both shapes are mapped by themselves, so that merging needs no division."""
    for i, j in itertools.product(range(1, len(shape)), range(1, len(other))):
        if identical(product(shape[:i]), product(other[:j])) and identical(product(shape[i:]), product(other[j:])):
            return unravel(ravel(at[:i], shape[:i]), other[:j]) + _reshaped(at[i:], shape[i:], other[j:])
    return unravel(ravel(at, shape), other)


def locate(value: Value, position: Position) -> tuple[Value, Index]:
    """Finds the value under a chain of views, and the offset of the element in it."""
    while isinstance(value, View):
        position = viewed(value, position)
        value = value.operands[0]
    return value, ravel(position, value.shape)


_ELEMENTS: Rules[type[Instruction], k.Number] = Rules()
element = _ELEMENTS.rule


@element(Parameter)
def parameter(it: Parameter, position: Position, read: Elements) -> k.Number:
    return storage.decode(read.load(read.buffers[it], ravel(position, it.shape), it.size), it.dtype)


@element(Constant)
def constant(it: Constant, position: Position, read: Elements) -> k.Number:
    return storage.literal(it.value.flat[0], it.dtype)


@element(Sizes)
def open_sizes(it: Sizes, position: Position, read: Elements) -> k.Number:
    flat = ravel(position, it.shape)
    if not flat.terms and isinstance(flat.offset, int):
        return k.as_number(it.values[flat.offset])
    at, result = read.note(flat).emit(), k.as_number(it.values[0])
    for number, size in enumerate(it.values[1:], 1):
        result = k.select(at.eq(number), size, result)
    return result


@element(Iota)
def iota(it: Iota, position: Position, read: Elements) -> k.Number:
    wraps_alike = it.dtype in dtypes.INTEGERS and it.dtype.itemsize <= 4 and position[it.axis].lanes > 1
    return elementwise.convert(read.note(position[it.axis]).emit(dtypes.I32 if wraps_alike else None), it.dtype)


@element(Concatenate)
def concatenate(it: Concatenate, position: Position, read: Elements) -> k.Number:
    result = [storage.literal(0, it.dtype)]
    start: Dim = 0
    for piece in it.operands:
        stop, source = start + piece.shape[it.axis], replaced(position, it.axis, position[it.axis] - start)
        chosen = read.inside(position[it.axis], start, stop)
        result = read.guarded(chosen, lanes_of(position), _reader(read, [piece], source), result)
        start = stop
    return result[0]


def _reader(read: Elements, values: Sequence[Value], position: Position) -> Callable[[], list[k.Number]]:
    return lambda: [read(value, position) for value in values]


def _pixel_start(it: Pad) -> int:
    """Finds the first of the last axes that are not padded, if they hold few elements. Otherwise gives the rank."""
    amounts = enumerate(zip(it.low, it.high, it.interior))
    start = max((axis + 1 for axis, amount in amounts if amount != (0, 0, 0)), default=it.rank)
    size = product(it.shape[start:])
    return start if isinstance(size, int) and 0 < size <= MAX_SHUFFLED_STRIDE else it.rank


@element(Pad)
def pad(it: Pad, position: Position, read: Elements) -> k.Number:
    (x, fill), start = it.operands, _pixel_start(it)
    valid: Condition = True
    source = []
    for axis, (index, size, low, gap) in enumerate(zip(position[:start], x.shape, it.low, it.interior)):
        # A test that counts a pixel's few channels too lets vectors run along a row of pixels, with no gather.
        pixel = slice(start, None if axis + 1 == start else start)
        run, channel = product(it.shape[pixel]), ravel(position[pixel], it.shape[pixel])
        valid = both(valid, read.inside((index - low) * run + channel, 0, spread(size, gap) * run))
        valid = both(valid, read.inside((index - low) % (gap + 1), 0, 1)) if gap else valid
        source.append((index - low) // (gap + 1))
    reader = _reader(read, [x], (*source, *position[start:]))
    return read.guarded(valid, lanes_of(position), reader, [read(fill, ())])[0]


def window_position(
    read: Elements, position: Position, starts: Sequence[Value], window: Shape, whole: Shape
) -> Position:
    """Where `position` of a window at the run-time `starts` lies in the whole."""
    return tuple(i + read.offset(start, (), n - size + 1) for i, start, size, n in zip(position, starts, window, whole))


@element(DynamicSlice)
def dynamic_slice(it: DynamicSlice, position: Position, read: Elements) -> k.Number:
    x, *starts = it.operands
    return read(x, window_position(read, position, starts, it.shape, x.shape))


def _run_start(index: Value, position: Position, read: Elements) -> k.Number | None:
    """Gives the first lane of an index that counts up along the lanes, as in a window that data has placed."""
    if not applies(index, hlo.add) or index.dtype not in dtypes.INDICES:
        return None
    for base, counter in (index.operands, index.operands[::-1]):
        if isinstance(counter, Iota) and (lanes := position[counter.axis].lanes) > 1:
            uniform, varying = position[counter.axis].without_lanes()
            if varying == indexing.lanes(lanes) and (start := read(base, position)).lanes == 1:
                return k.convert(start, I64) + uniform.emit()
    return None


@element(Gather)
def gather(it: Gather, position: Position, read: Elements) -> k.Number:
    x, *indices = it.operands
    start, stop = it.axis, it.axis + indices[0].rank
    sizes, at, lanes = x.shape[start : start + len(indices)], position[start:stop], lanes_of(position)

    def source(*given: Index) -> Position:
        clamped = zip(indices[: len(indices) - len(given)], sizes)
        return (*position[:start], *(read.offset(index, at, size) for index, size in clamped), *given, *position[stop:])

    has_any, result = indexing.ZERO.below(product(sizes)), [storage.literal(0, it.dtype)]
    if at_most(sizes[-1] + 1, lanes) or (first := _run_start(indices[-1], at, read)) is None:
        chosen = source()
        return read.guarded(has_any, lanes_of(chosen), _reader(read, [x], chosen), result)[0]
    # Where no lane needs clamping, they are all loaded at once.
    is_whole = (first >= 0) & (first <= k.minimum(sizes[-1], 2**31) - lanes)
    run = indexing.vector_start(first, sizes[-1], lanes) + indexing.lanes(lanes)
    result = read.guarded(both(has_any, is_whole), lanes, lambda: [read(x, source(run))], result)
    return read.guarded(both(has_any, ~is_whole), lanes, lambda: [read(x, source())], result)[0]


class _Accumulators:
    def __init__(self, it: Reduction, read: Elements, lanes: int) -> None:
        self.reducer, self.lanes = it.reducer, lanes
        self.identities = [read(x, ()) for x in it.identities]
        # A running "and" is held in bytes. As a mask, it would make each comparison on x86 wait for the one before.
        root, *others = self.reducer.results
        is_and = applies(root, hlo.logical_and) and {*root.operands} == {*self.reducer.parameters} and not others
        self._is_in_bytes = is_and and root.dtype == dtypes.BOOL and lanes > 1
        self.totals = self._new_totals()
        self._read = read

    def _new_totals(self) -> list[k.NumberVariable]:
        starts = [k.convert(x, dtypes.U8) if self._is_in_bytes else x for x in self.identities]
        return [k.Variable(k.splat(x, self.lanes)) for x in starts]

    def loop(self, count: Dim, terms: int = 1) -> Iterator[Index]:
        """Loops over range(count), where each step adds `terms` times. A long float sum goes in blocks of blocks."""
        is_sum = any(applies(x, hlo.add) and x.dtype in dtypes.FLOATS for x in self.reducer.instructions)
        most = count if isinstance(count, int) else _LONGEST_OPEN_SUM // terms
        sizes = [max(_FIRST_BLOCK // terms, 1)] if is_sum and most > 1 and most * terms > 2 * _FIRST_BLOCK else []
        while sizes and sizes[-1] * SUM_BLOCK < most:
            sizes.append(sizes[-1] * SUM_BLOCK)
        return self._blocks(count, 0, count, sizes)

    def _blocks(self, count: Dim, begin: Bound, end: Bound, sizes: Sequence[int]) -> Iterator[Index]:
        if not sizes:
            yield from self._read.loop(count, begin, end)
            return
        for first in k.loop(begin, end, sizes[-1]):
            outer, self.totals = self.totals, self._new_totals()
            yield from self._blocks(count, first, k.minimum(first + sizes[-1], end), sizes[:-1])
            block, self.totals = self.values, outer
            self.add(block)

    @property
    def values(self) -> list[k.Number]:
        return [total.value.ne(0) if self._is_in_bytes else total.value for total in self.totals]

    def add(self, elements: Sequence[k.Number]) -> None:
        if self._is_in_bytes:
            self.totals[0].value = k.select(elements[0], self.totals[0].value, 0)
            return
        for total, value in zip(self.totals, elementwise.apply_function(self.reducer, [*self.values, *elements])):
            total.value = value

    def add_partial(self, elements: Sequence[k.Number], lanes: int) -> None:
        """Adds to the first `lanes` lanes only."""

        def filled(x: k.Number, zero: k.Number) -> k.Number:
            if x.dtype == dtypes.BOOL:  # LLVM would move the bits of a mask one at a time.
                return filled(k.convert(x, dtypes.U8), k.convert(zero, dtypes.U8)).ne(0)
            return k.concatenate([k.splat(x, lanes), k.splat(zero, self.lanes - lanes)])

        self.add([filled(x, zero) for x, zero in zip(elements, self.identities)])

    def fold_lanes(self) -> list[k.Number]:
        values, lanes = self.values, self.lanes
        while lanes > 1:
            lanes //= 2
            halves = [*(x[:lanes] for x in values), *(x[lanes:] for x in values)]
            values = [k.splat(x, lanes) for x in elementwise.apply_function(self.reducer, halves)]
        return values


def reduced_run(it: Reduce) -> Dim:
    """Counts the adjacent elements of its operand that a reduction combines."""
    shape = it.operands[0].shape
    kept = [axis for axis, size in enumerate(shape) if axis not in it.axes and size != 1]
    return product(shape[max(kept, default=-1) + 1 :])


def _reduce(it: Reduce, position: Position, read: Elements) -> list[k.Number]:
    shape = it.operands[0].shape
    sizes = [shape[axis] for axis in it.axes]

    def elements(flat: Index) -> list[k.Number]:
        kept, reduced = iter(position), iter(unravel(flat, sizes))
        source = tuple(next(reduced if axis in it.axes else kept) for axis in range(len(shape)))
        return [read(x, source) for x in it.inputs]

    count, run = product(sizes), reduced_run(it)
    if lanes_of(position) > 1 or hint(run) < 4 or read.vector_lanes == 1:
        totals = _Accumulators(it, read, lanes_of(position))
        for step in totals.loop(count):
            totals.add(elements(step))
        return totals.values
    # Several registers' worth, so that additions need not wait for each other. An open run may be short.
    registers = (4 if is_fixed(run) else 2) // len(it.inputs) or 1
    lanes = 1 << (min(read.vector_lanes * registers, hint(run)).bit_length() - 1)
    totals, steps, rest = _Accumulators(it, read, lanes), run // lanes, run % lanes
    with read.scope(None):
        for outer in totals.loop(count // run, ceil_divide(run, lanes) if isinstance(run, int) else 2):
            for step in totals.loop(steps):
                start = step * lanes if is_fixed(rest) else indexing.vector_start((step * lanes).emit(), run, lanes)
                totals.add(elements(outer * run + start + indexing.lanes(lanes)))
            if isinstance(rest, Size):
                with k.when(k.as_number(rest) > 0), read.scope(mask := indexing.first_lanes(rest, lanes)):
                    start = indexing.vector_start(k.as_number(run - rest), run, lanes)
                    found = elements(outer * run + start + indexing.lanes(lanes))
                    totals.add([k.select(mask, x, zero) for x, zero in zip(found, totals.identities)])
            elif rest:
                totals.add_partial(elements(outer * run + (run - rest) + indexing.lanes(rest)), rest)
    return totals.fold_lanes()


def _reduce_window(it: ReduceWindow, position: Position, read: Elements) -> list[k.Number]:
    lanes = lanes_of(position)
    totals = _Accumulators(it, read, lanes)

    def taps(source: Position, valid: Condition) -> None:
        axis = len(source)
        if axis == len(position):
            totals.add(read.guarded(valid, lanes, _reader(read, it.inputs, source), totals.identities))
            return
        size, stride, (low, _), gap = list(zip(*it.window))[axis]
        for tap in read.loop(size):
            index = position[axis] * stride + tap * gap - low
            taps((*source, index), both(valid, read.inside(index, 0, it.inputs[0].shape[axis])))

    taps((), True)
    return totals.values


def reduce_all(it: Reduction, position: Position, read: Elements) -> list[k.Number]:
    """Computes an element of each result."""
    if isinstance(it, ReduceWindow):
        return _reduce_window(it, position, read)
    assert isinstance(it, Reduce)
    return _reduce(it, position, read)


@element(Reduction)
def reduction(it: Reduction, position: Position, read: Elements) -> k.Number:
    return reduce_all(it, position, read)[0]
