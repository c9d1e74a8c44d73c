"""Runs finite automata over strings."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import scanning, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I64, U16
from tensorkiln.hlo.routines.automata import Automaton, MatchAutomaton, ReplaceMatches
from tensorkiln.support.target import Target

_CYCLES_PER_STRING = 400


def _scan(it: Automaton, string: text.Text, start: k.Number, stop: k.Number, step: int) -> k.Number:
    """Does as `Automaton.scan`."""
    columns, table, ahead = k.static_bytes(it.columns), k.static_bytes(it.table).cast(U16), min(step, 0)

    def column(at: k.Number) -> k.Number:
        return k.convert(columns[k.convert(string.data[at], I64)], I64)

    def column_or_edge(at: k.Number) -> k.Number:
        result = k.Variable(it.edge)
        with k.when((at >= 0) & (at < string.length)):
            result.value = column(at)
        return result.value

    state = k.Variable(k.convert(table[column_or_edge(start + (ahead - step)) + (it.edge + 1)], I64))
    at, found = k.Variable(start), k.Variable(-1)

    def advance(column: k.Number) -> None:
        state.value = k.convert((table + column)[state.value], I64)
        found.value = k.select(state.value >= it.first_matched, at.value, found.value)

    with k.forever():
        k.leave_if(at.value.eq(stop))
        advance(column(at.value + ahead))
        k.leave_if(state.value.eq(0))
        at.value = at.value + step
    advance(column_or_edge(stop + ahead))
    return found.value


@kernel(MatchAutomaton)
def match_automaton(it: MatchAutomaton, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i, string in scanning.each_string(buffers[0], begin, end):
            buffers[1][i] = storage.encode(_scan(it.automaton, string, k.constant(0), string.length, 1) >= 0, BOOL)

    return scanning.row_kernel(it.size, _CYCLES_PER_STRING, emit)


def _replace(it: ReplaceMatches, string: text.Text, output: k.Pointer | None) -> k.Number:
    """Gives the length of the result, which it writes if there is an `output`."""
    at, length = k.Variable(0), k.Variable(0)

    def write(part: text.Text) -> None:
        if output is not None:
            k.copy_bytes(output + length.value, part.data, part.length)
        length.value = length.value + part.length

    with k.forever():
        if not it.everywhere:
            k.leave_if(at.value > 0)
        end = _scan(it.forwards, string, at.value, string.length, 1)
        k.leave_if(end <= at.value)
        start = k.maximum(_scan(it.backwards, string, end, at.value, -1), at.value)
        write(string.part(at.value, start))
        for number, piece in enumerate(it.pieces):
            if number:
                write(string.part(start, end))
            if piece:
                write(text.literal(piece))
        at.value = end
    write(string.part(at.value))
    return length.value


@kernel(ReplaceMatches)
def replace_matches(it: ReplaceMatches, target: Target) -> Kernel:
    may_grow = len(it.pieces) > 1 or len(it.pieces[0]) > 1

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for i, string in scanning.each_string(buffers[0], begin, end):
            most = _replace(it, string, None) if may_grow else string.length
            buffers[1][i] = heap.finish(_replace(it, string, heap.reserve(most)))

    return scanning.row_kernel(it.size, _CYCLES_PER_STRING, emit)
