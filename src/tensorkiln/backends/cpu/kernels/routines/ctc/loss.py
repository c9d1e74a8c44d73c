"""The forward-backward algorithm, in vectors along the states: the labels, with a blank on either side of each."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.ctc.steps import step_count, step_of
from tensorkiln.backends.cpu.kernels.services import Timeout
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.math.exponential import exp
from tensorkiln.codegen.math.logarithm import log
from tensorkiln.dtypes import F64, I32, I64, DType
from tensorkiln.hlo.routines.ctc import CtcLoss
from tensorkiln.hlo.sizes import hint, round_up
from tensorkiln.support.target import Target

_CYCLES_PER_STATE = 25  # in each step


def _log_sum(dtype: DType, *terms: k.Number) -> k.Number:
    """The terms are f64, since they grow with each step. Their differences need only the precision of `dtype`."""
    largest = k.maximum(reduce(k.maximum, terms), -sys.float_info.max)
    return largest + k.convert(log(reduce(add, (exp(k.convert(x - largest, dtype)) for x in terms))), F64)


class _Lattice:
    """One thread's tables. Each row has a margin of one vector, since a path moves by up to two states."""

    def __init__(self, it: CtcLoss, target: Target) -> None:
        (steps, _, classes), self._dtype = it.operands[0].shape, it.operands[0].dtype
        self._it, self._blank, self._lanes = it, classes - 1, target.vector_bytes // self._dtype.itemsize
        width = round_up(2 * it.longest + 1, self._lanes) + self._lanes
        self._classes, self._occupancy = k.thread_array(I32, width), k.thread_array(self._dtype, width)
        # The first two are 0 where a path may stay in a state or skip to it, and otherwise minus infinity.
        self._stay, self._skip, self._suffixes = (k.thread_array(F64, width) for _ in range(3))
        self._prefixes = k.thread_array(F64, (steps + 1) * width)
        self._last, self._width = k.Variable(0), k.Variable(0)

    def _prefix_row(self, steps: k.Operand) -> k.Pointer:
        """Gives the log probabilities of reaching each state in so many steps."""
        return self._prefixes + (self._width.value * steps + self._lanes)

    def _vectors(self) -> Iterator[k.Number]:
        return k.loop(0, self._last.value + 1, self._lanes)

    def _emissions(self, probabilities: k.Pointer, first: k.Number) -> k.Number:
        return k.convert(log(probabilities.gather(self._classes.load(first, self._lanes))), F64)

    def start(self, labels: k.Pointer, count: k.Number) -> None:
        self._width.value = ((2 * count + self._lanes) & -self._lanes) + self._lanes
        for state in k.loop(self._width.value):
            self._classes[state], self._stay[state] = self._blank, 0
            self._skip[state] = self._suffixes[state] = self._prefixes[state] = -math.inf
        self._last.value = 0
        previous, given = k.Variable(k.constant(-1, I32)), k.Variable(k.constant(-1, I32))
        for i in k.loop(count):
            label, state = labels[i], self._last.value + 1
            with k.when((label >= 0) & (label < self._blank) & label.ne(given.value if self._it.collapses else -1)):
                self._classes[state], self._stay[state] = label, 0 if self._it.merges else -math.inf
                is_repeat = label.eq(previous.value if self._it.merges else -1)
                self._skip[state] = k.select(is_repeat, -math.inf, k.constant(0, F64))
                self._last.value, previous.value = state + 1, label
            given.value = label
        self._prefix_row(0)[0] = self._suffixes[self._last.value] = 0

    def forward(self, step: k.Number, probabilities: k.Pointer) -> None:
        before, after, lanes = self._prefix_row(step), self._prefix_row(step + 1), self._lanes
        after[-lanes] = k.constant(-math.inf, F64, lanes)
        for first in self._vectors():
            staying = before.load(first, lanes) + self._stay.load(first, lanes)
            skipping = before.load(first - 2, lanes) + self._skip.load(first, lanes)
            arriving = _log_sum(self._dtype, staying, before.load(first - 1, lanes), skipping)
            after[first] = arriving + self._emissions(probabilities, first)

    def total(self, steps: k.Number) -> k.Number:
        end = self._prefix_row(steps) + self._last.value
        return _log_sum(self._dtype, end[0], end[-1])

    def backward(self, step: k.Number, probabilities: k.Pointer, total: k.Number, gradient: k.Pointer) -> None:
        """Takes from the gradient each class's share of the paths at this step."""
        suffixes, lanes = self._suffixes, self._lanes
        for first in self._vectors():
            staying = suffixes.load(first, lanes) + self._stay.load(first, lanes)
            skipping = suffixes.load(first + 2, lanes) + self._skip.load(first + 2, lanes)
            leaving = _log_sum(self._dtype, staying, suffixes.load(first + 1, lanes), skipping)
            suffixes[first] = leaving + self._emissions(probabilities, first)
            through = self._prefix_row(step + 1).load(first, lanes) + leaving
            self._occupancy[first] = exp(k.convert(through - total, self._dtype))
        blanks = k.Variable(self._occupancy[0])
        for state in k.loop(1, self._last.value, 2):
            gradient[self._classes[state]] -= self._occupancy[state]
            blanks.value += self._occupancy[state + 1]
        gradient[self._blank] -= blanks.value


@kernel(CtcLoss)
def loss(it: CtcLoss, target: Target) -> Kernel:
    x, label_count = it.operands[0], it.operands[2].size
    (steps, examples, classes), dtype = x.shape, x.dtype

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        probabilities, lengths, labels, starts, counts, losses, gradients = buffers[:7]
        lattice, timeout = _Lattice(it, target), Timeout()
        for example in k.loop(begin, end):
            start = k.minimum(k.maximum(starts[example], 0), label_count)
            count = k.minimum(k.maximum(counts[example], 0), label_count - start)
            length = step_count(it, lengths, example)
            length = k.select(count <= k.minimum(length, it.longest), length, 0)
            losses[example] = 0
            for step in k.loop(length, steps):
                k.zero_bytes(step_of(it, gradients, example, step), classes * dtype.itemsize)
            with k.when(length > 0):
                lattice.start(labels + start, count)
                for step in k.loop(length):
                    timeout.spend(count * 8 + 16)
                    lattice.forward(step, step_of(it, probabilities, example, step))
                total = lattice.total(length)
                losses[example] = k.convert(-total, dtype)
                # Where there is no path, no class has a share.
                divisor = k.select(total.eq(-math.inf), math.inf, total)
                for back in k.loop(length):
                    timeout.spend(count * 8 + 16)
                    step = length - 1 - back
                    row, gradient = (step_of(it, y, example, step) for y in (probabilities, gradients))
                    k.copy_bytes(gradient, row, classes * dtype.itemsize)
                    lattice.backward(step, row, divisor, gradient)
                    for label in k.loop(k.convert(total.ne(total), I64) * classes):
                        gradient[label] = math.nan

    states = steps * examples * (2 * it.longest + 8)
    return Kernel([Phase(examples, _CYCLES_PER_STATE * hint(states) + hint(x.size) / 4, emit, states)])
