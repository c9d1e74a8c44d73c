"""The loops around a fusion's element functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.codegen import indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import MAX_SHUFFLED_STRIDE, REDUCTIONS, Elements, reduced_run, window_position
from tensorkiln.codegen.indexing import Index, Member, Position, Quotient, counting, ravel, unravel
from tensorkiln.hlo import Computation, Instruction, Opcode, Shape, Value
from tensorkiln.hlo.opcodes import TRANSCENDENTAL
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.support.target import Target

# The elements of each result at a position, and the offset at which they go.
Producer = Callable[[Elements, Position], tuple[list[k.Number], Index]]

_MakeWriter = Callable[[Sequence[k.Pointer]], "_Writer"]

_MAX_GROUP = 6
_MAX_TILE = 8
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

    def compute(self, instruction: Instruction, operands: Sequence[k.Number]) -> k.Number:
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

    length: int
    group: int = 1
    crossing: int | None = None  # an axis along which an operand is contiguous, though it is strided along a row


def _find_rows(body: Computation, shape: Shape, produce: Producer) -> _Rows:
    """Asks for one element at a symbolic position, and reads the rows off the indices that this takes."""
    with k.function("probe", []):
        probe = _Probe(body)
        position = tuple(indexing.symbol(k.constant(0), size) for size in shape)
        probe.note(produce(probe, position)[1])
    axes = [(next(iter(index.terms)), size) for index, size in zip(position, shape) if size > 1]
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
            if length > _MAX_GROUP or group > 1:
                break
            group = length
        inner, step, length = outer, size, length * size
    if group == 1 and (small := [divisor for divisor in divisors if divisor <= _MAX_GROUP]):
        group = max(small)
    crossing = [
        axis
        for index in probe.indices
        for axis, counter in enumerate(position)
        if abs(index.terms.get(first, 0)) > MAX_SHUFFLED_STRIDE and [index.terms.get(x) for x in counter.terms] == [1]
    ]
    return _Rows(length, group, crossing[0] if crossing and group == 1 else None)


def _registers_per_value(body: Computation, cycles: float) -> int:
    """Wider values give the core independent work while it waits on a long chain, and take longer to compile."""
    opcodes = [x.opcode for x in body.instructions]
    if not REDUCTIONS.keys().isdisjoint(opcodes):
        return 4
    if len(opcodes) > _SHORT_BODY:
        return 2 if cycles > _CYCLES_WORTH_MORE_CODE else 1
    return 4 if cycles > _TASK_CYCLES and not TRANSCENDENTAL.isdisjoint(opcodes) else 2


class _Writer:
    def __init__(
        self, body: Computation, shape: Shape, produce: Producer, buffers: Sequence[k.Pointer], lanes: int
    ) -> None:
        self._shape, self._produce = shape, produce
        self._read = Elements(dict(zip(body.parameters, buffers)), lanes)
        self._outputs = list(zip(buffers[len(body.parameters) :], body.results))

    def __call__(self, start: Index, lanes: int, group: int = 1) -> None:
        """Computes and stores `lanes * group` elements, from the flat position `start`."""
        with self._read.scope(None):
            members = [start + member + indexing.lanes(lanes) * group for member in range(group)]
            produced = [self._produce(self._read, unravel(flat, self._shape)) for flat in members]
        offsets = [offset for _, offset in produced]
        for i, (pointer, result) in enumerate(self._outputs):
            vectors = [k.splat(storage.encode(values[i], result.dtype), lanes) for values, _ in produced]
            _store(pointer, offsets, vectors)


def _phase(body: Computation, shape: Shape, produce: Producer, cycles: float, target: Target) -> Phase:
    register = costs.register_lanes(body, target)
    # A reduction along rows makes its own vectors, for one result at a time.
    is_scalar = any(x.opcode is Opcode.REDUCE and reduced_run(x) >= register for x in body.instructions)
    rows = _Rows(math.prod(shape)) if is_scalar else _find_rows(body, shape, produce)
    writer = partial(_Writer, body, shape, produce, lanes=register)
    side = min(register, _MAX_TILE)
    has_reduction = any(x.opcode in REDUCTIONS for x in body.instructions)
    is_simple = len(body.instructions) <= _MAX_TILED_INSTRUCTIONS and not has_reduction
    if rows.crossing is not None and is_simple and min(shape[rows.crossing], rows.length) >= side > 1:
        return _tiled_phase(writer, shape, rows.crossing, rows.length, side, cycles)
    registers = _registers_per_value(body, cycles)
    if rows.group > 1:
        registers = 2 if cycles > _CYCLES_WORTH_MORE_CODE else 1
    return _row_phase(writer, math.prod(shape) // rows.length, rows, 1 if is_scalar else register * registers, cycles)


def _row_phase(writer: _MakeWriter, row_count: int, rows: _Rows, lanes: int, cycles: float) -> Phase:
    group, span = rows.group, lanes * rows.group
    steps, rest = divmod(rows.length, span)
    chunks = max(1, min(steps, int(cycles / row_count / _TASK_CYCLES))) if row_count < 64 else 1
    chunk_steps = max(ceil_divide(steps, chunks), 1)
    chunks = max(ceil_divide(steps, chunk_steps), 1)

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        write = writer(buffers)

        def write_rest(start: Index) -> None:
            # Odd vectors are slow to compile, so a rest that hardly counts is done one element at a time.
            single = rest if steps >= _STEPS_THAT_DWARF_A_REST else rest % group
            if rest > single:
                write(start + steps * span, rest // group, group)
            for column in counting(single):
                write(start + column + (rows.length - single), 1)

        if isinstance(begin, int) and row_count == 1 and steps <= 2:
            for step in range(steps):  # with no loop, LLVM can keep a small tensor in registers
                write(indexing.fixed(step * span), lanes, group)
            write_rest(indexing.ZERO)
            return
        for task in counting(row_count * chunks, begin, end):
            start, first = task // chunks * rows.length, task % chunks * chunk_steps
            bounds = (first.emit(), k.minimum(first.emit() + chunk_steps, steps)) if chunks > 1 else (0, steps)
            for counter in counting(steps, *bounds):
                write(start + counter * span, lanes, group)
            if rest:
                with k.when((task % chunks).emit().eq(chunks - 1)):
                    write_rest(start)

    return Phase(row_count * chunks, cycles, emit)


def _tiled_phase(writer: _MakeWriter, shape: Shape, axis: int, length: int, side: int, cycles: float) -> Phase:
    """Square tiles, of which an operand's are loaded along `axis` and transposed in registers."""
    size, stride = shape[axis], math.prod(shape[axis + 1 :])
    bands, rest = divmod(size, side)
    tasks = (math.prod(shape[:axis]), stride // length, bands + bool(rest))

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        write = writer(buffers)

        def write_rows(start: Index, rows: Sequence[Index]) -> None:
            for first, count, lanes in vectors_along(length, side):
                for step in counting(count):
                    for row in rows:
                        write(start + row * stride + step * lanes + first, lanes)

        for task in counting(math.prod(tasks), begin, end):
            before, after, band = unravel(task, tasks)
            start = before * (size * stride) + after * length
            with k.when(band.emit() < bands):
                top = indexing.symbol(band.emit(), bands) * side
                write_rows(start, [top + Index({Member(i, side - 1): 1}) for i in range(side)])
            with k.otherwise():
                for row in counting(rest):
                    write_rows(start, [row + bands * side])

    return Phase(math.prod(tasks), cycles, emit)


def _store(pointer: k.Pointer, offsets: Sequence[Index], vectors: Sequence[k.Number]) -> None:
    group, lanes = len(vectors), vectors[0].lanes
    start, varying = offsets[0].without_lanes()
    if varying == indexing.lanes(lanes) * group and all(at == offsets[0] + i for i, at in enumerate(offsets)):
        joined = k.concatenate(vectors)
        interleaved = [member * lanes + lane for lane in range(lanes) for member in range(group)]
        pointer.store(start.emit(), k.shuffle(joined, joined, interleaved))
        return
    for offset, vector in zip(offsets, vectors):
        places = offset.emit()
        for lane in range(lanes):
            pointer.store(places[lane], vector[lane])


def loop_kernel(body: Computation, target: Target) -> Kernel:
    """The kernel of a fusion whose root is an element function, a concatenate or a dynamic-update-slice."""
    root = body.results[0]
    if root.opcode is Opcode.DYNAMIC_UPDATE_SLICE:
        whole, update, *starts = root.operands
        cycles = costs.fusion_cycles(Computation(body.parameters, [update]), target)

        def updated(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
            destination = window_position(read, position, starts, update.shape, whole.shape)
            return [read(update, position)], ravel(destination, whole.shape)

        return Kernel([_phase(body, update.shape, updated, cycles, target)])

    cycles = costs.fusion_cycles(body, target)
    if root.opcode is Opcode.CONCATENATE and not is_interleaving(root):
        phases, start = [], 0
        for piece in root.operands:
            share = cycles * piece.size / root.size
            phases.append(_phase(body, piece.shape, _placed(root, piece, start), share, target))
            start += piece.shape[root.axis]
        return Kernel(phases)

    def produce(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
        if root.opcode is Opcode.GET:
            values = REDUCTIONS[root.operands[0].opcode](root.operands[0], position, read)
            return [values[result.index] for result in body.results], ravel(position, root.shape)
        return [read(result, position) for result in body.results], ravel(position, root.shape)

    return Kernel([_phase(body, root.shape, produce, cycles, target)])


def is_interleaving(concatenate: Instruction) -> bool:
    return 1 < math.prod(concatenate.shape[concatenate.axis :]) <= _MAX_GROUP


def _placed(whole: Instruction, piece: Value, start: int) -> Producer:
    def produce(read: Elements, position: Position) -> tuple[list[k.Number], Index]:
        offset = ravel(position, whole.shape) + start * math.prod(whole.shape[whole.axis + 1 :])
        return [read(piece, position)], offset

    return produce


def vectors_along(length: int, lanes: int) -> Sequence[tuple[int, int, int]]:
    """How to cover range(length): triples of a start, a number of vectors and their lanes."""
    count, rest = divmod(length, lanes)
    return [part for part in ((0, count, lanes), (length - rest, 1, rest)) if part[1] and part[2]]
