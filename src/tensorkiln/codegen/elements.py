"""What one element of each instruction is. A fusion is one such function calling another."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln import dtypes
from tensorkiln.codegen import elementwise, indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index, Lane, Member, Position, counting, ravel, unravel
from tensorkiln.dtypes import I64
from tensorkiln.hlo import Computation, Instruction, Opcode, Shape, Value
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.opcodes import ELEMENTWISE, SUM_BLOCK
from tensorkiln.hlo.rule_tables import registrar
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.hlo.types import replaced

Condition = k.Number | bool
# Up to this stride, one wide load and a shuffle beat a load for each lane.
MAX_SHUFFLED_STRIDE = 4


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
            return x.operands if x.opcode in ELEMENTWISE and (x, position) not in self._known else ()

        # Elementwise chains can be long, so only a change of position recurses.
        for x in post_order([value], missing):
            if (x, position) in self._known:
                continue
            if x in self.given:
                result = self.given[x]
            elif x.opcode in ELEMENTWISE:
                result = self.compute(x, [self._known[operand, position] for operand in x.operands])
            elif x.opcode in _VIEWS:
                result = self(x.operands[0], _VIEWS[x.opcode](x, position))
            else:
                result = _ELEMENTS[x.opcode](x, position, self)
            self._known[x, position] = result
        return self._known[value, position]

    def compute(self, instruction: Instruction, operands: Sequence[k.Number]) -> k.Number:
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

    def loop(self, count: int, begin: k.Operand = 0, end: k.Operand = None) -> Iterator[Index]:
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

    def inside(self, index: Index, start: int, stop: int) -> Condition:
        early = self.note(index).below(start)
        return both(not early if isinstance(early, bool) else ~early, index.below(stop))

    def load(self, buffer: k.Pointer, offset: Index) -> k.Number:
        uniform, varying = self.note(offset).without_lanes()
        pointer, lanes, mask = buffer + uniform.emit(), offset.lanes, self._mask
        if lanes == 1:
            return pointer.load()
        stride = varying.terms.get(Lane(lanes)) if len(varying.terms) == 1 else None
        if stride == 1:
            return pointer.load(0, lanes, mask)
        if stride is None or mask is not None:
            return pointer.gather(varying.emit(), mask)
        if abs(stride) <= MAX_SHUFFLED_STRIDE:
            return pointer.load(varying.low, varying.high - varying.low + 1)[::stride]
        for atom, factor in uniform.terms.items():
            # Under a guard, the tile's other rows may not exist.
            if isinstance(atom, Member) and factor == 1 and atom.high + 1 == lanes and not self._guards:
                return _transposed_tile(buffer, uniform - Index({atom: 1}), stride, lanes)[atom.number]
        return k.from_lanes([pointer[lane * stride] for lane in range(lanes)])

    def offset(self, value: Value, position: Position, count: int) -> Index:
        """An index that comes from data, clamped into range(count)."""
        index = self(value, position)
        if index.dtype == dtypes.U64:
            index = k.minimum(index, count - 1)
        fits = index.lanes > 1 and index.dtype.itemsize <= 4 and index.dtype != dtypes.U32 and count < 2**31
        index = k.convert(index, dtypes.I32 if fits else I64)
        return indexing.symbol(k.minimum(k.maximum(index, 0), count - 1), count)


@k.once_per_block
def _transposed_tile(buffer: k.Pointer, corner: Index, stride: int, size: int) -> list[k.Number]:
    """Loads a square tile and transposes it, by swapping ever smaller blocks across the diagonal."""
    rows = [(buffer + corner.emit()).load(i * stride, size) for i in range(size)]
    for block in (1 << bit for bit in reversed(range(size.bit_length() - 1))):
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [size + lane if lane & block else lane + block for lane in range(size)]
        rows = [k.shuffle(rows[i & ~block], rows[i | block], lower if i & block else upper) for i in range(size)]
    return rows


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def lanes_of(position: Position) -> int:
    return max((index.lanes for index in position), default=1)


# The instructions that only look at their operand differently: from a position to the operand's.
_VIEWS: dict[Opcode, Callable[[Instruction, Position], Position]] = {
    Opcode.BROADCAST: lambda it, at: tuple(at[axis] for axis in it.axes),
    Opcode.RESHAPE: lambda it, at: unravel(ravel(at, it.shape), it.operands[0].shape),
    Opcode.TRANSPOSE: lambda it, at: tuple(at[it.permutation.index(axis)] for axis in range(it.rank)),
    Opcode.SLICE: lambda it, at: tuple(i * step + start for i, start, step in zip(at, it.starts, it.steps)),
    Opcode.REVERSE: lambda it, at: tuple(
        i * -1 + (size - 1) if axis in it.axes else i for axis, (i, size) in enumerate(zip(at, it.shape))
    ),
}


def locate(value: Value, position: Position) -> tuple[Value, Index]:
    """The value under a chain of views, and the offset of the element in it."""
    while value.opcode in _VIEWS:
        value, position = value.operands[0], _VIEWS[value.opcode](value, position)
    return value, ravel(position, value.shape)


_Element = Callable[[Instruction, Position, Elements], k.Number]
_ELEMENTS: dict[Opcode, _Element] = {}
element = registrar(_ELEMENTS)


@element(Opcode.PARAMETER)
def parameter(it: Instruction, position: Position, read: Elements) -> k.Number:
    return storage.decode(read.load(read.buffers[it], ravel(position, it.shape)), it.dtype)


@element(Opcode.CONSTANT)
def constant(it: Instruction, position: Position, read: Elements) -> k.Number:
    return storage.literal(it.value.reshape(())[()], it.dtype)


@element(Opcode.IOTA)
def iota(it: Instruction, position: Position, read: Elements) -> k.Number:
    return elementwise.convert(read.note(position[it.axis]).emit(), it.dtype)


@element(Opcode.CONCATENATE)
def concatenate(it: Instruction, position: Position, read: Elements) -> k.Number:
    result, start = [storage.literal(0, it.dtype)], 0
    for piece in it.operands:
        stop, source = start + piece.shape[it.axis], replaced(position, it.axis, position[it.axis] - start)
        chosen = read.inside(position[it.axis], start, stop)
        result = read.guarded(chosen, lanes_of(position), _reader(read, [piece], source), result)
        start = stop
    return result[0]


def _reader(read: Elements, values: Sequence[Value], position: Position) -> Callable[[], list[k.Number]]:
    return lambda: [read(value, position) for value in values]


@element(Opcode.PAD)
def pad(it: Instruction, position: Position, read: Elements) -> k.Number:
    x, fill = it.operands
    valid: Condition = True
    source = []
    for index, size, low, gap in zip(position, x.shape, it.low, it.interior):
        valid = both(valid, read.inside(index - low, 0, (size - 1) * (gap + 1) + 1))
        valid = both(valid, read.inside((index - low) % (gap + 1), 0, 1)) if gap else valid
        source.append((index - low) // (gap + 1))
    return read.guarded(valid, lanes_of(position), _reader(read, [x], tuple(source)), [read(fill, ())])[0]


def window_position(
    read: Elements, position: Position, starts: Sequence[Value], window: Shape, whole: Shape
) -> Position:
    """Where `position` of a window at the run-time `starts` lies in the whole."""
    return tuple(i + read.offset(start, (), n - size + 1) for i, start, size, n in zip(position, starts, window, whole))


@element(Opcode.DYNAMIC_SLICE)
def dynamic_slice(it: Instruction, position: Position, read: Elements) -> k.Number:
    x, *starts = it.operands
    return read(x, window_position(read, position, starts, it.shape, x.shape))


@element(Opcode.GATHER)
def gather(it: Instruction, position: Position, read: Elements) -> k.Number:
    x, *indices = it.operands
    start, stop = it.axis, it.axis + indices[0].rank
    chosen = [read.offset(index, position[start:stop], size) for index, size in zip(indices, x.shape[start:])]
    return read(x, (*position[:start], *chosen, *position[stop:]))


class _Accumulators:
    def __init__(self, it: Instruction, read: Elements, lanes: int) -> None:
        self.reducer: Computation = it.reducer
        self.lanes = lanes
        self.identities = [read(x, ()) for x in it.operands[len(it.operands) // 2 :]]
        self.totals = self._new_totals()
        self._read = read

    def _new_totals(self) -> list[k.Variable]:
        return [k.Variable(k.splat(x, self.lanes)) for x in self.identities]

    def loop(self, count: int, terms: int = 1) -> Iterator[Index]:
        """Loops over range(count), where each step adds `terms` times. A long float sum goes in blocks of blocks."""
        is_sum = any(x.opcode is Opcode.ADD and x.dtype in dtypes.FLOATS for x in self.reducer.instructions)
        sizes = [max(SUM_BLOCK // terms, 1)] if is_sum and count > 1 and count * terms > SUM_BLOCK else []
        while sizes and sizes[-1] * SUM_BLOCK < count:
            sizes.append(sizes[-1] * SUM_BLOCK)
        return self._blocks(count, 0, count, sizes)

    def _blocks(self, count: int, begin: k.Operand, end: k.Operand, sizes: Sequence[int]) -> Iterator[Index]:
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
        return [total.value for total in self.totals]

    def add(self, elements: Sequence[k.Number]) -> None:
        for total, value in zip(self.totals, elementwise.apply_function(self.reducer, [*self.values, *elements])):
            total.value = value

    def add_partial(self, elements: Sequence[k.Number], lanes: int) -> None:
        """Adds to the first `lanes` lanes only."""
        pairs = zip(elements, self.identities)
        self.add([k.concatenate([k.splat(x, lanes), k.splat(zero, self.lanes - lanes)]) for x, zero in pairs])

    def fold_lanes(self) -> list[k.Number]:
        values, lanes = self.values, self.lanes
        while lanes > 1:
            lanes //= 2
            halves = [*(x[:lanes] for x in values), *(x[lanes:] for x in values)]
            values = [k.splat(x, lanes) for x in elementwise.apply_function(self.reducer, halves)]
        return values


def reduced_run(it: Instruction) -> int:
    """How many adjacent elements of its operand a reduction combines."""
    shape, run = it.operands[0].shape, 1
    for axis in reversed(range(len(shape))):
        if axis not in it.axes and shape[axis] > 1:
            break
        run *= shape[axis]
    return run


def reduce_all(it: Instruction, position: Position, read: Elements) -> list[k.Number]:
    """An element of each result of a reduce."""
    xs, shape = it.operands[: len(it.operands) // 2], it.operands[0].shape
    sizes = [shape[axis] for axis in it.axes]

    def elements(flat: Index) -> list[k.Number]:
        kept, reduced = iter(position), iter(unravel(flat, sizes))
        source = tuple(next(reduced if axis in it.axes else kept) for axis in range(len(shape)))
        return [read(x, source) for x in xs]

    count, run = math.prod(sizes), reduced_run(it)
    if lanes_of(position) > 1 or run < 4 or read.vector_lanes == 1:
        totals = _Accumulators(it, read, lanes_of(position))
        for step in totals.loop(count):
            totals.add(elements(step))
        return totals.values
    # Several registers' worth, so that additions need not wait for each other.
    lanes = min(read.vector_lanes * (4 // len(xs) or 1), 1 << (run.bit_length() - 1))
    lanes = 1 << (lanes.bit_length() - 1)
    totals = _Accumulators(it, read, lanes)
    with read.scope(None):
        for outer in totals.loop(count // run, ceil_divide(run, lanes)):
            for step in totals.loop(run // lanes):
                totals.add(elements(outer * run + step * lanes + indexing.lanes(lanes)))
            if rest := run % lanes:
                totals.add_partial(elements(outer * run + (run - rest) + indexing.lanes(rest)), rest)
    return totals.fold_lanes()


def reduce_window_all(it: Instruction, position: Position, read: Elements) -> list[k.Number]:
    """An element of each result of a reduce-window."""
    xs, lanes = it.operands[: len(it.operands) // 2], lanes_of(position)
    totals = _Accumulators(it, read, lanes)

    def taps(source: Position, valid: Condition) -> None:
        axis = len(source)
        if axis == len(position):
            totals.add(read.guarded(valid, lanes, _reader(read, xs, source), totals.identities))
            return
        for tap in read.loop(it.window[axis]):
            index = position[axis] * it.strides[axis] + tap * it.dilation[axis] - it.padding[axis][0]
            taps((*source, index), both(valid, read.inside(index, 0, xs[0].shape[axis])))

    taps((), True)
    return totals.values


REDUCTIONS = {Opcode.REDUCE: reduce_all, Opcode.REDUCE_WINDOW: reduce_window_all}


@element(*REDUCTIONS)
def reduction(it: Instruction, position: Position, read: Elements) -> k.Number:
    return REDUCTIONS[it.opcode](it, position, read)[0]
