"""The routines on hash tables, whose state is a table's cell. Keys and values are the rows of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import ClassVar

import numpy as np

from tensorkiln.dtypes import I8, I64, Array
from tensorkiln.hlo.routines import StatefulRoutine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.table_layout import Block, BucketState, Column, Entries, build, empty_buckets
from tensorkiln.hlo.types import TOKEN, TensorType, TupleType, Type

_COUNT = TensorType(I64)


def _column(rows: Array) -> Column:
    return Column(rows.dtype, rows.shape[-1])


class MeasureTable(StatefulRoutine):
    """Gives the numbers of entries and of buckets."""

    def infer(self) -> Type:
        return TupleType((TOKEN, _COUNT, _COUNT))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        block = Block(operands[0])
        return np.array(len(block), I64), np.array(len(block.buckets), I64)


class FindInTable(StatefulRoutine):
    """(token, cell, keys, defaults). The defaults are a row for each key, or one vector for all."""

    def infer(self) -> Type:
        _, _, keys, defaults = self.operands
        return TupleType((TOKEN, TensorType(defaults.dtype, (keys.shape[0], defaults.shape[-1]))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        cell, keys, defaults = operands
        block, values = Block(cell), np.broadcast_to(defaults, (len(keys), defaults.shape[-1])).copy()
        records = block.find(keys)
        values[records != 0] = block.values(records[records != 0], _column(defaults))
        return [values]


class ListTable(StatefulRoutine):
    """Gives the keys, the values and the `BucketState`s of the first rows: the buckets, or else the entries.

    What is empty holds zeros.
    """

    rows: Dim
    key: TensorType  # of a row
    value: TensorType

    def infer(self) -> Type:
        matrices = (TensorType(x.dtype, (self.rows, *x.shape)) for x in (self.key, self.value))
        return TupleType((TOKEN, *matrices, TensorType(I8, (self.rows,))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        columns = (Column(x.dtype, int(x.shape[0])) for x in (self.key, self.value))
        keys, values, states, _ = Block(operands[0]).entries(*columns)
        return keys, values, np.full(len(keys), BucketState.LIVE, I8) if states is None else states


class _Change(StatefulRoutine):
    """Gives the number of entries afterwards."""

    writes: ClassVar[bool] = True

    def infer(self) -> Type:
        return TupleType((TOKEN, _COUNT))


class RemoveFromTable(_Change):
    """(token, cell, keys)."""

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        cell, keys = operands
        block = Block(cell)
        records = np.unique(block.find(keys))
        block.remove(records[records != 0])
        return [np.array(len(block), I64)]


def _install(cell: Array, parts: Sequence[Entries]) -> Sequence[Array]:
    fresh = build(parts, 0 if parts[0].states is None else len(parts[0].states)).cell
    cell[0], fresh[0] = fresh[0], cell[0]
    return [np.array(len(Block(cell)), I64)]


class FillTable(_Change):
    """(token, cell, keys, values) replaces all the entries. Of equal keys the last counts.

    With two more operands, their `BucketState`s and hashes, the rows become the buckets. There must be 2**n of them.
    """

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        return _install(operands[0], [Entries(*operands[1:])])


class InsertIntoTable(_Change):
    """(token, cell, keys, values), and the keys' hashes for a table with buckets, whose values must be numbers.

    The buckets first double until they have room for all the keys at `max_load`.
    """

    max_load: float = 0.0

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        cell, keys, values, *hashes = operands
        old = Block(cell).entries(_column(keys), _column(values))
        if not hashes:
            return _install(cell, [old, Entries(keys, values)])
        assert old.hashes is not None
        live, size = np.flatnonzero(old.states == BucketState.LIVE), len(old.keys)
        while len(live) + len(keys) > size * self.max_load:
            size *= 2
        buckets = old
        if size > len(old.keys):
            buckets = empty_buckets(size, _column(keys), _column(values))
            _place(buckets, old.keys[live], old.values[live], old.hashes[live])
        _place(buckets, keys, values, *hashes)
        return _install(cell, [buckets])


def _place(buckets: Entries, keys: Array, values: Array, hashes: Array) -> None:
    states, size = buckets.states, len(buckets.keys)
    assert states is not None and buckets.hashes is not None
    live = np.flatnonzero(states == BucketState.LIVE)
    places = dict(zip(map(tuple, buckets.keys[live].tolist()), live.tolist()))
    for key, value, home in zip(map(tuple, keys.tolist()), values, hashes.tolist()):
        if key not in places:
            probes = ((home + step * (step + 1) // 2) % size for step in count())
            places[key] = next(at for at in probes if states[at] != BucketState.LIVE)
        at = places[key]
        buckets.keys[at], buckets.values[at], states[at], buckets.hashes[at] = key, value, BucketState.LIVE, home
