"""The loops around a fusion's element functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import Emitter, Kernel, Phase
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import MAX_SHUFFLED_STRIDE, Elements, reduce_all, reduced_run, window_position
from tensorkiln.codegen.indexing import Bound, Index, Member, Position, Quotient, counting, ravel, unravel
from tensorkiln.dtypes import I64
from tensorkiln.hlo import Computation, Shape, Value
from tensorkiln.hlo.ir import Cost, Elementwise, Get
from tensorkiln.hlo.passes.patterns import has_cost
from tensorkiln.hlo.primitives import Concatenate, DynamicUpdateSlice, Reduce, Reduction
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, fixed_factor, hint, is_fixed, maximum, product
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import Target

# The elements of each result at a position, and the offset at which they go.
Producer = Callable[[Elements, Position], tuple[list[k.Number], Index]]

_MakeWriter = Callable[[Sequence[k.Pointer]], "_Writer"]

_MAX_GROUP = 6
_MAX_TILE = 8
_BLOCK_TILES = 8
_MAX_SHORT_ROW = 4  # in registers
_BAND = 8
_MAX_TILED_INSTRUCTIONS = 24  # since each row of a tile has its own copy of the code
_TASK_CYCLES = 1500
_SHORT_BODY = 64
_STEPS_THAT_DWARF_A_REST = 256
_CYCLES_WORTH_MORE_CODE = 3_000_000


class _Probe(Elements):
    """Walks a fusion without computing anything, to see which indices it needs."""

    def __init__(self, body: Computation) -> None:
        super().__init__({x: k.stack_array(storage.memory_dtype(x.dtype), 1) for x in body.parameters})
        self.indices: list[Index] = []

    def compute(self, instruction: Elementwise, operands: Sequence[k.Number]) -> k.Number:
        return storage.literal(0, instruction.dtype)

    def note(self, index: Index) -> Index:
        self.indices.extend(index.nested())
        return index


@dataclass(frozen=True)
class _Rows:
    """A shape seen as rows along which every index moves evenly, in steps of `group` elements.

    Where a few elements in turn come from different places (the channels of a pixel, the words of an RNG's block),
    each gets a vector of its own, and the store interleaves them.
    """

    length: Dim
    group: int = 1
    crossing: int | None = None  # an axis along which an operand is contiguous, though it is strided along a row
    is_split: bool = False  # a reshape splits the row, so it matters that vectors start at multiples of their length
    onward: int | None = None  # an axis along which an operand's memory goes on where a row ends


def _find_rows(body: Computation, shape: Shape, produce: Producer) -> _Rows:
    """Asks for one element at a symbolic position, and reads the rows off the indices that this takes."""
    with k.function("probe", []), k.open_sizes(lambda: k.stack_array(I64, 1)):
        probe = _Probe(body)
        position = tuple(indexing.symbol(k.constant(0), size) for size in shape)
        probe.note(produce(probe, position)[1])
    axes = [(next(iter(index.terms)), size) for index, size in zip(position, shape) if size != 1]
    if not axes:
        return _Rows(1)
    (inner, length), group = axes.pop(), 1
    # A reshape that splits the last axis shows as a division of its counter.
    divisors = {
        atom.divisor
        for index in probe.indices
        for atom in index.terms
        if isinstance(atom, Quotient) and atom.numerator.terms.get(inner) == 1
    }
    # An outer axis extends the row if every index steps along it as if the inner one went on.
    first, step = inner, length
    for outer, size in reversed(axes):
        if any(index.terms.get(outer, 0) != index.terms.get(inner, 0) * step for index in probe.indices):
            if not isinstance(length, int) or length > _MAX_GROUP or group > 1:
                break
            group = length
        inner, step, length = outer, size, length * size
    if group == 1:
        group = max((n for n in divisors if isinstance(n, int) and n <= _MAX_GROUP), default=1)
    crossing = [
        axis
        for index in probe.indices
        for axis, counter in enumerate(position)
        if not _is_short(index.terms.get(first, 0)) and [index.terms.get(x) for x in counter.terms] == [1]
    ]
    onward = [
        axis
        for index in probe.indices
        for axis, counter in enumerate(position)
        if index.terms.get(first) == 1 and [index.terms.get(x) for x in counter.terms] == [length]
    ]
    crossed, continued = (found[0] if found and group == 1 else None for found in (crossing, onward))
    return _Rows(length, group, crossed, bool(divisors), continued)


def _is_short(stride: Dim) -> bool:
    return isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE


def _registers_per_value(body: Computation, cycles: float) -> int:
    """Wider values give the core independent work while it waits on a long chain, and take longer to compile."""
    if any(isinstance(x, Reduction) for x in body.instructions):
        return 4
    if len(body.instructions) > _SHORT_BODY:
        return 2 if cycles > _CYCLES_WORTH_MORE_CODE else 1
    return 4 if cycles > _TASK_CYCLES and any(has_cost(x, Cost.TRANSCENDENTAL) for x in body.instructions) else 2


class _Writer:
    def __init__(
        self, body: Computation, shape: Shape, produce: Producer, buffers: Sequence[k.Pointer], lanes: int
    ) -> None:
        self._shape, self._produce = shape, produce
        self._read = Elements(dict(zip(body.parameters, buffers)), lanes)
        self._outputs = list(zip(buffers[len(body.parameters) :], body.results))

    def __call__(self, start: Index, lanes: int, group: int = 1, mask: k.Number | None = None) -> None:
        """Computes and stores `lanes * group` elements, from the flat position `start`."""
        with self._read.scope(mask):
            members = [start + member + indexing.lanes(lanes) * group for member in range(group)]
            produced = [self._produce(self._read, unravel(flat, self._shape)) for flat in members]
        offsets = [offset for _, offset in produced]
        for i, (pointer, result) in enumerate(self._outputs):
            vectors = [k.splat(storage.encode(values[i], result.dtype), lanes) for values, _ in produced]
            _store(pointer, offsets, vectors, mask)


def _phase(body: Computation, shape: Shape, produce: Producer, cycles: float, target: Target) -> Phase:
    register = costs.register_lanes(body, target)
    # A reduction along rows makes its own vectors, for one result at a time.
    is_scalar = any(isinstance(x, Reduce) and hint(reduced_run(x)) >= register for x in body.instructions)
    rows = _Rows(product(shape)) if is_scalar else _find_rows(body, shape, produce)
    writer = partial(_Writer, body, shape, produce, lanes=register)
    side = min(register, _MAX_TILE)
    has_reduction = any(isinstance(x, Reduction) for x in body.instructions)
    is_simple = len(body.instructions) <= _MAX_TILED_INSTRUCTIONS and not has_reduction
    if rows.crossing is not None and is_simple and min(hint(shape[rows.crossing]), hint(rows.length)) >= side > 1:
        tasks, emit = _by_tiles(writer, shape, rows.crossing, rows.length, side)
        return Phase(tasks, cycles, emit, product(shape))
    if rows.onward is not None and is_simple and _is_scattered(shape, rows.onward, rows.length, register):
        tasks, emit = _by_bands(writer, shape, rows.onward, rows.length, register)
        return Phase(tasks, cycles, emit, product(shape))
    registers = _registers_per_value(body, cycles)
    if rows.group > 1:
        registers = 2 if cycles > _CYCLES_WORTH_MORE_CODE else 1
    lanes = 1 if is_scalar else register * registers
    dividing = math.gcd(lanes, fixed_factor(rows.length // rows.group))
    lanes = dividing if rows.is_split and dividing >= register and not is_fixed(rows.length) else lanes
    row_count = product(shape) // rows.length
    if is_fixed(rows.length % (lanes * rows.group)):
        tasks, emit = _by_rows(writer, row_count, rows, lanes, register, cycles)
    else:
        tasks, emit = _by_open_rows(writer, row_count, rows, lanes, register, cycles)
    return Phase(tasks, cycles, emit, costs.elements_visited(body, shape))


def _chunk_steps(row_count: Dim, steps: Dim, cycles: float) -> Dim:
    """Chooses how much of a row a task does. Only a few long rows are cut."""
    if hint(row_count) >= 64:
        return steps
    chunks = max(1, min(hint(steps), int(cycles / hint(row_count) / _TASK_CYCLES)))
    if isinstance(steps, int):
        return max(ceil_divide(steps, chunks), 1)
    return max(int(_TASK_CYCLES * hint(row_count * steps) / cycles), 1)


def _pieces(length: int, register: int) -> Iterator[tuple[int, int]]:
    """Yields starts and widths. LLVM takes a vector of several registers apart unless it is a power of two long."""
    first = 0
    while left := length - first:
        width = left if left <= register else 1 << (left.bit_length() - 1)
        yield first, width
        first += width


def _by_rows(
    writer: _MakeWriter, row_count: Dim, rows: _Rows, lanes: int, register: int, cycles: float
) -> tuple[Dim, Emitter]:
    """For rows whose last vector has a fixed length."""
    group, span = rows.group, lanes * rows.group
    steps, rest = rows.length // span, int(rows.length % span)
    chunk_steps = _chunk_steps(row_count, steps, cycles)
    chunks = 1 if chunk_steps == steps else ceil_divide(steps, chunk_steps)
    chunks = maximum(chunks, 1) if rest else chunks

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        write = writer(buffers)

        def write_rest(start: Index) -> None:
            # Odd vectors are slow to compile, so a rest that hardly counts is done one element at a time.
            single = rest if at_most(_STEPS_THAT_DWARF_A_REST, steps) else rest % group
            for first, width in _pieces((rest - single) // group, register):
                write(start + steps * span + first * group, width, group)
            for column in counting(single):
                write(start + column + (rows.length - single), 1)

        if isinstance(begin, int) and row_count == 1 and isinstance(steps, int) and steps <= 2:
            for step in range(steps):  # with no loop, LLVM can keep a small tensor in registers
                write(indexing.fixed(step * span), lanes, group)
            write_rest(indexing.ZERO)
            return
        for task in counting(row_count * chunks, begin, end):
            row, chunk = unravel(task, (row_count, chunks))
            first = (chunk * chunk_steps).emit()
            bounds: tuple[Bound, Bound] = (0, steps) if chunks == 1 else (first, k.minimum(first + chunk_steps, steps))
            for counter in counting(steps, *bounds):
                write(row * rows.length + counter * span, lanes, group)
            if rest:
                with k.when(chunk.emit().eq(chunks - 1)):
                    write_rest(row * rows.length)

    return row_count * chunks, emit


def _by_open_rows(
    writer: _MakeWriter, row_count: Dim, rows: _Rows, lanes: int, register: int, cycles: float
) -> tuple[Dim, Emitter]:
    """For rows that end in masked vectors of one register each, and then perhaps in part of a group."""
    group, count, rest = rows.group, rows.length // rows.group, rows.length % rows.group
    steps = ceil_divide(count, lanes)
    chunk_steps = _chunk_steps(row_count, steps, cycles)
    chunks = 1 if chunk_steps == steps else ceil_divide(count, chunk_steps * lanes)
    chunks = chunks if rest == 0 else maximum(chunks, 1)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        write = writer(buffers)
        for task in counting(row_count * chunks, begin, end):
            row, chunk = unravel(task, (row_count, chunks))
            first = (chunk * (chunk_steps * lanes)).emit()
            last = k.minimum(first + chunk_steps * lanes, count)
            for at in k.loop(first, last & -lanes, lanes):
                write(row * rows.length + indexing.vector_start(at, count, lanes) * group, lanes, group)
            for at in k.loop(last & -lanes, last, register):
                start = row * rows.length + indexing.vector_start(at, count, register) * group
                write(start, register, group, indexing.first_lanes(last - at, register))
            if rest != 0:
                with k.when(chunk.emit().eq(chunks - 1)):
                    for column in counting(rows.length, count * group, rows.length):
                        write(row * rows.length + column, 1)

    return row_count * chunks, emit


def _is_scattered(shape: Shape, axis: int, length: Dim, register: int) -> bool:
    """Tells whether rows in their own order would be many short pieces far apart, as when panels are packed."""
    is_short = isinstance(length, int) and register <= length <= _MAX_SHORT_ROW * register
    return is_short and hint(product(shape[axis + 1 :]) // length) >= 4 * _BAND


def _by_bands(writer: _MakeWriter, shape: Shape, axis: int, length: Dim, lanes: int) -> tuple[Dim, Emitter]:
    """For short rows. A band of them goes all along `axis`, so that it reads a few streams which can be prefetched."""
    size, stride = shape[axis], product(shape[axis + 1 :])
    count = stride // length
    tasks = (product(shape[:axis]), ceil_divide(count, _BAND))

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        write = writer(buffers)
        for task in counting(product(tasks), begin, end):
            before, band = indexing.digits(task, tasks)
            first = (band * _BAND).emit()
            for along in counting(size):
                for row in counting(count, first, k.minimum(first + _BAND, count)):
                    for column, width in _pieces(int(length), lanes):
                        write((before * size + along) * stride + row * length + column, width)

    return product(tasks), emit


def _by_tiles(writer: _MakeWriter, shape: Shape, axis: int, length: Dim, side: int) -> tuple[Dim, Emitter]:
    """For square tiles, of which an operand's are loaded along `axis` and transposed in registers.

    They go in square blocks, so that both sides use their cache lines whole.
    """
    size, stride = shape[axis], product(shape[axis + 1 :])
    bands, rest = size // side, size % side
    tasks = (product(shape[:axis]), stride // length, ceil_divide(size, side * _BLOCK_TILES))

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        write = writer(buffers)
        for task in counting(product(tasks), begin, end):
            before, after, block = indexing.digits(task, tasks)
            start, first = before * (size * stride) + after * length, (block * _BLOCK_TILES).emit()
            for left in k.loop(0, ceil_divide(length, side), _BLOCK_TILES):
                for band in k.loop(first, k.minimum(first + _BLOCK_TILES, bands)):
                    is_whole = is_fixed(rest)
                    top = (
                        indexing.symbol(band, bands) * side
                        if is_whole
                        else indexing.vector_start(band * side, size, side)
                    )
                    for column, lanes, mask in strips(length, side, (left, left + _BLOCK_TILES)):
                        members = [Index({Member(i, side - 1): 1}) for i in range(side)]
                        for row in members if mask is None else counting(side):
                            write(start + (top + row) * stride + column, lanes, 1, mask)
            with k.when(first + _BLOCK_TILES > bands):
                for row in counting(size, size - rest, size) if rest else ():
                    for column, lanes, mask in strips(length, side):
                        write(start + row * stride + column, lanes, 1, mask)

    return product(tasks), emit


def _store(pointer: k.Pointer, offsets: Sequence[Index], vectors: Sequence[k.Number], mask: k.Number | None) -> None:
    group, lanes = len(vectors), vectors[0].lanes
    start, varying = offsets[0].without_lanes()
    if varying == indexing.lanes(lanes) * group and all(at == offsets[0] + i for i, at in enumerate(offsets)):
        joined = k.concatenate(vectors)
        interleaved = [member * lanes + lane for lane in range(lanes) for member in range(group)]
        stored = None if mask is None else k.shuffle(mask, mask, [lane % lanes for lane in interleaved])
        pointer.store(start.emit(), k.shuffle(joined, joined, interleaved), stored)
        return
    for offset, vector in zip(offsets, vectors):
        places = offset.emit()
        for lane in range(lanes):
            with nullcontext() if mask is None else k.when(mask[lane]):
                pointer.store(places[lane], vector[lane])


def loop_kernel(body: Computation, target: Target) -> Kernel:
    """The kernel of a fusion whose root is an element function, a concatenate or a dynamic-update-slice."""
    root = body.results[0]
    if isinstance(root, DynamicUpdateSlice):
        whole, update, *starts = root.operands
        cycles = costs.fusion_cycles(Computation(body.parameters, [update]), target)

        def updated(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
            destination = window_position(read, position, starts, update.shape, whole.shape)
            return [read(update, position)], ravel(destination, whole.shape)

        return Kernel([_phase(body, update.shape, updated, cycles, target)])

    cycles = costs.fusion_cycles(body, target)
    if isinstance(root, Concatenate) and not _is_interleaving(root):
        phases = []
        start: Dim = 0
        for piece in root.operands:
            share = cycles * hint(piece.size) / hint(root.size)
            phases.append(_phase(body, piece.shape, _placed(root, piece, start), share, target))
            start += piece.shape[root.axis]
        return Kernel(phases)

    def produce(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
        if isinstance(root, Get) and isinstance(root.operands[0], Reduction):
            values = reduce_all(root.operands[0], position, read)
            return [values[x.index] for x in body.results if isinstance(x, Get)], ravel(position, root.shape)
        return [read(result, position) for result in body.results], ravel(position, root.shape)

    return Kernel([_phase(body, root.shape, produce, cycles, target)])


def _is_interleaving(concatenate: Concatenate) -> bool:
    run = product(concatenate.shape[concatenate.axis :])
    return isinstance(run, int) and 1 < run <= _MAX_GROUP


def _placed(whole: Concatenate, piece: Value, start: Dim) -> Producer:
    def produce(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
        offset = ravel(position, whole.shape) + start * product(whole.shape[whole.axis + 1 :])
        return [read(piece, position)], offset

    return produce
