"""Separable resampling: each output row, then each output column, is a weighted sum of a few input ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Value
from tensorkiln.hlo.types import replaced

_MAX_UNROLLED_TAPS = 8


def take(x: Value, positions: Array, axis: int) -> Value:
    """Takes the slices of `x` at `positions`, by a broadcast where that gives the same."""
    size = x.shape[axis]
    repeats = len(positions) // size if size else 0
    if not repeats or not np.array_equal(positions, np.arange(size).repeat(repeats)):
        return hlo.gather(x, [hlo.constant(positions, dtypes.I32)], axis)
    repeated = hlo.broadcast_to(hlo.expand_dims(x, axis + 1), replaced(x.shape, axis, size, repeats))
    return hlo.reshape(repeated, replaced(x.shape, axis, len(positions)))


def along(table: Array, like: Value, axis: int) -> Value:
    """Broadcasts `table` to the shape of `like`, with its own axes from `axis` on."""
    values = hlo.constant(table, dtypes.BOOL if table.dtype == dtypes.BOOL else like.dtype)
    return hlo.broadcast(values, like.shape, range(axis, axis + table.ndim))


@dataclass(frozen=True)
class Taps:
    """Tables of shape [outputs, taps]. An unused tap, unlike one of weight 0, passes on no NaN or infinity."""

    positions: Array
    weights: Array
    used: Array

    @classmethod
    def clamped(cls, positions: Array, weights: Array, size: int, used: Array | bool = True) -> Taps:
        return cls(np.clip(positions, 0, size - 1).astype(np.int32), weights, np.broadcast_to(used, positions.shape))

    def apply(self, x: Value, axis: int) -> Value:
        def weighted(samples: Value, weights: Array, used: Array) -> Value:
            terms = samples * along(weights, samples, axis)
            return terms if used.all() else hlo.select(along(used, samples, axis), terms, 0)

        if not 0 < self.positions.shape[1] <= _MAX_UNROLLED_TAPS:
            samples = hlo.gather(x, [hlo.constant(self.positions)], axis)
            return hlo.reduce_sum(weighted(samples, self.weights, self.used), [axis + 1])
        columns = zip(self.positions.T, self.weights.T, self.used.T)
        return reduce(hlo.add, (weighted(take(x, at, axis), weights, used) for at, weights, used in columns))

    def transposed(self, size: int) -> Taps:
        """Returns the taps of the gradient, for an input of `size` slices."""
        outputs, _ = np.nonzero(self.used)
        order = np.argsort(self.positions[self.used], kind="stable")
        inputs = self.positions[self.used][order]
        slots = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        shape = (size, slots.max(initial=-1) + 1)
        result = Taps(np.zeros(shape, np.int32), np.zeros(shape, self.weights.dtype), np.zeros(shape, bool))
        result.positions[inputs, slots] = outputs[order]
        result.weights[inputs, slots] = self.weights[self.used][order]
        result.used[inputs, slots] = True
        return result
