"""Prefix beam search. In each step the beams grow in turn, best first, and what they grow competes in a heap."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.ctc.steps import step_count, step_of
from tensorkiln.backends.cpu.kernels.services import Timeout
from tensorkiln.backends.cpu.kernels.sorting.ranges import set_bits
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.math.exponential import exp
from tensorkiln.codegen.math.logarithm import log
from tensorkiln.dtypes import BOOL, F32, F64, I32, I64
from tensorkiln.hlo.routines.ctc import CtcBeamSearch
from tensorkiln.hlo.sizes import Dim, hint
from tensorkiln.support.target import Target

_NONE = -1
_NEVER = 2**63 - 1
_LANES = 8
_CYCLES_PER_BEAM = 400  # in each step


def _log_sum(a: k.Number, b: k.Number) -> k.Number:
    larger, smaller = k.maximum(a, b), k.minimum(a, b)
    gain = k.convert(k.convert(log(1 + exp(smaller - larger)), F32), F64)
    return k.select(smaller.eq(-math.inf), larger, larger + gain)


class _Entry(NamedTuple):
    """A beam that goes on has its rank as its number. New ones have higher numbers, in the order in which they come."""

    score: k.Number
    number: k.Number

    def is_worse(self, other: _Entry) -> k.Number:
        return (self.score < other.score) | (~(self.score > other.score) & (self.number > other.number))


class _Heap:
    """Holds the best `capacity` entries, with the worst at the top."""

    def __init__(self, capacity: int) -> None:
        self._scores, self._numbers = k.thread_array(F64, capacity), k.thread_array(I64, capacity)
        self.capacity, self.size = capacity, k.Variable(0)

    def __getitem__(self, at: k.Operand) -> _Entry:
        return _Entry(self._scores[at], self._numbers[at])

    def __setitem__(self, at: k.Operand, entry: _Entry) -> None:
        self._scores[at], self._numbers[at] = entry

    def threshold(self) -> k.Number:
        return k.select(self.size.value < self.capacity, -math.inf, self._scores[0])

    def push(self, entry: _Entry) -> None:
        at = k.Variable(self.size.value)
        self.size.value += 1
        with k.forever():
            k.leave_if(at.value.eq(0))
            above = (at.value - 1) >> 1
            k.leave_if(~entry.is_worse(self[above]))
            self[at.value], at.value = self[above], above
        self[at.value] = entry

    def replace_worst(self, entry: _Entry, size: k.Number | int) -> None:
        at = k.Variable(0)
        with k.forever():
            left = 2 * at.value + 1
            k.leave_if(left >= size)
            right = k.minimum(left + 1, size - 1)
            below = k.select(self[right].is_worse(self[left]), right, left)
            k.leave_if(~self[below].is_worse(entry))
            self[at.value], at.value = self[below], below
        self[at.value] = entry

    def sort(self) -> None:
        """Puts the best first."""
        for done in k.loop(1, self.size.value):
            last = self.size.value - done
            entry, self[last] = self[last], self[0]
            self.replace_worst(entry, last)


class _Trie:
    """The labellings that have been beams. One that comes back gets its old node, where its children still hang."""

    def __init__(self, capacity: Dim) -> None:
        self.parents, self.labels, self.ranks = (k.thread_array(I64, capacity) for _ in range(3))
        self._first_children, self._siblings = (k.thread_array(I64, capacity) for _ in range(2))
        self._size = k.Variable(0)

    def clear(self) -> None:
        """Leaves the root, which is node 0 and its own parent."""
        self.parents[0], self.labels[0], self.ranks[0], self._first_children[0] = 0, _NONE, 0, _NONE
        self._size.value = 1

    def children(self, parent: k.Number) -> Iterator[k.Number]:
        node = k.Variable(self._first_children[parent])
        with k.forever():
            k.leave_if(node.value.eq(_NONE))
            yield node.value
            node.value = self._siblings[node.value]

    def child(self, parent: k.Number, label: k.Number) -> k.Number:
        found = k.Variable(node := self._size.value)
        for child in self.children(parent):
            found.value = k.select(self.labels[child].eq(label), child, found.value)
        with k.when(found.value.eq(node)):
            self.parents[node], self.labels[node], self._first_children[node] = parent, label, _NONE
            self._siblings[node], self._first_children[parent] = self._first_children[parent], node
            self._size.value = node + 1
        return found.value


class _Search:
    """One thread's beams, by rank, with the log probabilities of their paths: all, and by how they end."""

    def __init__(self, it: CtcBeamSearch) -> None:
        (steps, _, self._classes), width = it.operands[0].shape, it.width
        self._it, self._heap, self._trie = it, _Heap(width), _Trie(steps * width + 1)
        self._nodes, self._old_nodes = (k.thread_array(I64, width) for _ in range(2))
        self.totals, self._in_blank, self._in_label = (k.thread_array(F64, width) for _ in range(3))
        self._next_in_blank, self._next_in_label = (k.thread_array(F64, width) for _ in range(2))
        # In this step: the entry that took a beam's place, and whether the beam has had its turn to grow.
        self._evictors, self._has_grown = (k.thread_array(I64, width) for _ in range(2))
        self._is_taken = k.thread_array(I32, self._classes)  # the labels with which the growing beam is a beam already
        k.zero_bytes(self._is_taken, self._classes * I32.itemsize)
        self.count, self._timeout = k.Variable(0), Timeout()

    def start(self) -> None:
        self._trie.clear()
        self.count.value = 1
        self._nodes[0], self.totals[0], self._in_blank[0], self._in_label[0] = 0, 0, 0, -math.inf

    def step(self, row: k.Pointer) -> None:
        self._heap.size.value = 0
        for rank in k.loop(self.count.value):
            self._advance(rank, row)
        for rank in k.loop(self.count.value):
            self._timeout.spend(self._classes + _CYCLES_PER_BEAM // 4)
            k.leave_if(~(self.totals[rank] > self._heap.threshold()))
            with k.when(~self._is_forgotten(rank)):
                self._grow(rank, row)
        self._adopt_heap()

    def _parent_rank(self, node: k.Number) -> k.Number:
        return k.select(node.eq(0), _NONE, self._trie.ranks[self._trie.parents[node]])

    def _extendable(self, rank: k.Number, label: k.Number) -> k.Number:
        """Gives the score of the paths that `label` can extend. A repeated label needs a blank between."""
        return k.select(self._trie.labels[self._nodes[rank]].eq(label), self._in_blank[rank], self.totals[rank])

    def _number(self, rank: k.Number, label: k.Number) -> k.Number:
        return rank * self._classes + label + self._it.width

    def _advance(self, rank: k.Number, row: k.Pointer) -> None:
        """Enters a beam with the labels that it has."""
        node = self._nodes[rank]
        label, parent, in_label = self._trie.labels[node], self._parent_rank(node), k.Variable(self._in_label[rank])
        with k.when(parent >= 0):
            in_label.value = _log_sum(in_label.value, self._extendable(parent, label))
        self._next_in_label[rank] = ending = in_label.value + k.convert(row[k.maximum(label, 0)], F64)
        self._next_in_blank[rank] = in_blank = self.totals[rank] + k.convert(row[self._classes - 1], F64)
        self._evictors[rank], self._has_grown[rank] = _NEVER, 0
        self._heap.push(_Entry(_log_sum(in_blank, ending), rank))

    def _is_forgotten(self, rank: k.Number) -> k.Number:
        """A beam does not grow if it had lost its place by the time that its parent came to its label."""
        node = self._nodes[rank]
        parent = self._parent_rank(node)
        was_reached = (parent >= 0) & k.convert(self._has_grown[k.maximum(parent, 0)], BOOL)
        return was_reached & (self._evictors[rank] < self._number(parent, self._trie.labels[node]))

    def _mark_children(self, rank: k.Number, mark: int) -> None:
        for child in self._trie.children(self._nodes[rank]):
            self._is_taken[self._trie.labels[child]] = k.convert(self._trie.ranks[child] >= 0, I32) * mark

    def _grow(self, rank: k.Number, row: k.Pointer) -> None:
        heap, labels = self._heap, self._classes - 1
        self._has_grown[rank] = 1
        self._mark_children(rank, 1)
        for first in k.loop(0, labels, _LANES):
            exists = indexing.first_lanes(labels - first, _LANES)
            bounds = self.totals[rank] + k.convert(row.load(first, _LANES, exists), F64)
            for lane in set_bits(k.lane_bits(exists & (bounds > heap.threshold()))):
                label = first + lane
                entry = _Entry(self._extendable(rank, label) + k.convert(row[label], F64), self._number(rank, label))
                with k.when(self._is_taken[label].eq(0) & (entry.score > heap.threshold())):
                    with k.when(heap.size.value < heap.capacity):
                        heap.push(entry)
                    with k.otherwise():
                        with k.when((worst := heap[0].number) < heap.capacity):
                            self._evictors[worst] = entry.number
                        heap.replace_worst(entry, heap.capacity)
        self._mark_children(rank, 0)

    def _adopt_heap(self) -> None:
        for rank in k.loop(self.count.value):
            self._old_nodes[rank] = node = self._nodes[rank]
            self._trie.ranks[node] = _NONE
        self._heap.sort()
        self.count.value = self._heap.size.value
        for rank in k.loop(self.count.value):
            self._timeout.spend(self._classes + _CYCLES_PER_BEAM // 4)
            score, number = self._heap[rank]
            with k.when(number < self._it.width):
                self._nodes[rank] = self._old_nodes[number]
                self._in_blank[rank], self._in_label[rank] = self._next_in_blank[number], self._next_in_label[number]
            with k.otherwise():
                place, classes = number - self._it.width, k.maximum(self._classes, 1)
                self._nodes[rank] = self._trie.child(self._old_nodes[place // classes], place % classes)
                self._in_blank[rank], self._in_label[rank] = -math.inf, score
            self.totals[rank], self._trie.ranks[self._nodes[rank]] = score, rank

    def _labels_backwards(self, rank: k.Number) -> Iterator[k.Number]:
        node, later = k.Variable(self._nodes[rank]), k.Variable(_NONE)
        with k.forever():
            k.leave_if(node.value.eq(0))
            label = self._trie.labels[node.value]
            with k.when(label.ne(later.value if self._it.merges else _NONE)):
                yield label
            node.value, later.value = self._trie.parents[node.value], label

    def write(self, rank: k.Number, path: k.Pointer) -> k.Number:
        """Writes a beam's labels, and gives their number."""
        count = k.Variable(0)
        for _ in self._labels_backwards(rank):
            count.value += 1
        place = k.Variable(count.value)
        for label in self._labels_backwards(rank):
            place.value -= 1
            path[place.value] = k.convert(label, I32)
        return count.value


@kernel(CtcBeamSearch)
def beam_search(it: CtcBeamSearch, target: Target) -> Kernel:
    steps, examples, classes = it.operands[0].shape

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        log_probabilities, lengths, labels, counts, scores, found = buffers[:6]
        search = _Search(it)
        for example in k.loop(begin, end):
            search.start()
            for step in k.loop(step_count(it, lengths, example)):
                search.step(step_of(it, log_probabilities, example, step))
            found[example] = search.count.value
            for rank in k.loop(it.paths):
                row, score = rank * examples + example, scores + (example * it.paths + rank)
                k.zero_bytes(labels + row * steps, steps * I32.itemsize)
                counts[row], score[0] = 0, 0
                with k.when(rank < search.count.value):
                    counts[row] = search.write(rank, labels + row * steps)
                    score[0] = k.convert(search.totals[rank], scores.dtype)

    cycles = hint(steps * examples) * it.width * (_CYCLES_PER_BEAM + hint(classes) / 2)
    return Kernel([Phase(examples, cycles, emit, steps * examples)])
