"""Separable resampling: each output row, then each output column, is a weighted sum of a few input ones.

Positions and weights are written in HLO. Where the sizes are fixed, they are evaluated into tables at compile time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.ir import Constant, Effect, Load, Parameter, post_order
from tensorkiln.hlo.specialization import is_open
from tensorkiln.hlo.types import replaced

_MAX_UNROLLED_TAPS = 8


def tabulated(*values: Value) -> list[Array] | None:
    """Evaluates values that depend on no input and on no open size."""
    if any(isinstance(x, Parameter | Load | Effect) or is_open(x) for x in post_order(values)):
        return None
    return hlo.evaluate(hlo.Computation([], values), [])


def folded(*values: Value) -> list[Value]:
    """Replaces the values with constants, if they can be tabulated."""
    tables = tabulated(*values)
    return list(values) if tables is None else [hlo.constant(np.array(table, order="C")) for table in tables]


def repeated(x: Value, times: int, axis: int) -> Value:
    """Repeats each slice of `x` along `axis`."""
    size = x.shape[axis]
    copies = hlo.broadcast(x, replaced(x.shape, axis, size, times), (k for k in range(x.rank + 1) if k != axis + 1))
    return hlo.reshape(copies, replaced(x.shape, axis, size * times))


def take(x: Value, positions: Value, axis: int) -> Value:
    """Takes the slices of `x` at `positions`, which are clamped, by a broadcast where that gives the same."""
    size = x.shape[axis]
    if isinstance(positions, Constant) and isinstance(size, int) and size:
        times = len(positions.value) // size
        if np.array_equal(positions.value.clip(0, size - 1), np.arange(size).repeat(times)):
            return repeated(x, times, axis)
    return hlo.gather(x, [positions], axis)


def along(table: Value, like: Value, axis: int) -> Value:
    """Broadcasts `table` to the shape of `like`, with its own axes from `axis` on."""
    return hlo.broadcast(table, like.shape, range(axis, axis + table.rank))


class Taps(NamedTuple):
    """Tables of shape [outputs, taps]. An unused tap, unlike one of weight 0, passes on no NaN or infinity."""

    positions: Value
    weights: Value
    used: Value

    @classmethod
    def clamped(cls, positions: Value, weights: Value, size: Dim, used: Value | None = None) -> Taps:
        indices = hlo.clamp(hlo.convert(positions, I32), 0, size - 1)
        return cls(*hlo.unify(indices, weights, hlo.constant(True) if used is None else used))

    @property
    def columns(self) -> list[Taps]:
        """Splits the tables into vectors, one for each tap."""
        return [Taps(*folded(*column)) for column in zip(*(hlo.unstack(table, 1) for table in self))]

    def weighted(self, samples: Value, axis: int) -> Value:
        terms = samples * along(hlo.convert(self.weights, samples.dtype), samples, axis)
        used = tabulated(self.used)
        return terms if used and used[0].all() else hlo.select(along(self.used, samples, axis), terms, 0)

    def apply(self, x: Value, axis: int) -> Value:
        if not 0 < self.positions.shape[1] <= _MAX_UNROLLED_TAPS:
            return hlo.reduce_sum(self.weighted(hlo.gather(x, [self.positions], axis), axis), [axis + 1])
        return reduce(hlo.add, (tap.weighted(take(x, tap.positions, axis), axis) for tap in self.columns))


def _transposed(positions: Array, weights: Array, used: Array, size: int) -> Taps:
    """Returns the taps of the gradient, for an input of `size` slices."""
    outputs, _ = np.nonzero(used)
    order = np.argsort(positions[used], kind="stable")
    inputs = positions[used][order]
    slots = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
    tables = [np.zeros((size, slots.max(initial=-1) + 1), x.dtype) for x in (positions, weights, used)]
    for table, entries in zip(tables, [outputs[order], weights[used][order], True]):
        table[inputs, slots] = entries
    return Taps(*map(hlo.constant, tables))


class Filter(NamedTuple):
    """Resamples one axis. `taps` takes the s32 numbers of some taps, as a row, and gives their tables."""

    inputs: Dim
    tap_count: Value  # of one output, as an s32 scalar
    taps: Callable[[Value], Taps]

    def _all_taps(self) -> Taps | None:
        count = tabulated(self.tap_count)
        return Taps(*folded(*self.taps(hlo.iota(I32, (1, count[0].item()), 1)))) if count else None

    def _accumulate(self, add: Callable[[Taps, Value], Value], zeros: Value) -> Value:
        """Adds one tap at a time, since their number is known only at run time."""
        return hlo.for_loop(self.tap_count, lambda k, total: add(self.taps(hlo.reshape(k, (1, 1))), total), [zeros])[0]

    def _zeros(self) -> Value:
        """Returns a zero weight for each output, as a column."""
        return hlo.full_like(self.taps(hlo.zeros((1, 1), I32)).weights, 0)

    def normalized(self, least_total: float = 0) -> Filter:
        """Scales each output's weights to add up to 1, or to 0 if their total is smaller than `least_total`."""
        if taps := self._all_taps():
            total = hlo.expand_dims(hlo.reduce_sum(taps.weights, [1]), 1)
        else:
            total = self._accumulate(lambda tap, total: total + tap.weights, self._zeros())

        def scaled(numbers: Value) -> Taps:
            taps = self.taps(numbers)
            return taps._replace(weights=hlo.select(abs(total) >= least_total, taps.weights / total, 0))

        return self._replace(taps=scaled)

    def apply(self, x: Value, axis: int) -> Value:
        if taps := self._all_taps():
            return taps.apply(x, axis)
        zeros = hlo.zeros(replaced(x.shape, axis, self._zeros().shape[0]), x.dtype)
        return self._accumulate(lambda tap, total: total + tap.apply(x, axis), zeros)

    def spread_back(self, grads: Value, axis: int) -> Value:
        """Computes the gradient of `apply`."""
        taps = self._all_taps()
        if taps and isinstance(self.inputs, int) and (tables := tabulated(*taps)):
            positions, weights, used = tables
            return _transposed(positions, weights, used, self.inputs).apply(grads, axis)
        rows = hlo.move_axis(grads, axis, 0)

        def add(taps: Taps, total: Value) -> Value:
            shares = hlo.broadcast(rows, taps.positions.shape + rows.shape[1:], [0, *range(2, rows.rank + 1)])
            return hlo.scatter(total, [taps.positions], taps.weighted(shares, 0), hlo.add)

        zeros = hlo.zeros((self.inputs, *rows.shape[1:]), grads.dtype)
        return hlo.move_axis(add(taps, zeros) if taps else self._accumulate(add, zeros), 0, axis)
