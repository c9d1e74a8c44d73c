"""Orders and groups the rows of an integer matrix on the host, by one number for each row."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import I64, Array


def row_keys(*columns: Array) -> Array:
    """Gives integers that compare as the rows do. There must be at least one column."""
    ends = [(int(x.min(initial=0)), int(x.max(initial=0))) for x in columns]
    if math.prod(high - low + 1 for low, high in ends) >= 2**63:
        return np.unique(np.stack(columns, 1), axis=0, return_inverse=True)[1].ravel()
    keys = np.zeros(len(columns[0]), I64)
    for column, (low, high) in zip(columns, ends):
        keys *= high - low + 1
        keys += column - low if low else column
    return keys


def index_keys(indices: Array) -> Array:
    return row_keys(*indices.T) if indices.size else np.zeros(len(indices), I64)


def is_increasing(keys: Array) -> bool:
    return bool((keys[:-1] < keys[1:]).all())


class Groups(NamedTuple):
    """The items with equal keys, in the order of the keys and then of the items."""

    order: Array
    starts: Array  # of each group in `order`

    @classmethod
    def of(cls, keys: Array) -> Groups:
        order = np.argsort(keys, kind="stable")
        ordered, is_first = keys[order], np.ones(len(keys), bool)
        is_first[1:] = ordered[1:] != ordered[:-1]
        return cls(order, np.flatnonzero(is_first))

    @property
    def firsts(self) -> Array:
        return self.order[self.starts]

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=len(self.order))

    @property
    def ids(self) -> Array:
        """Tells the group of each item."""
        ids = np.empty(len(self.order), I64)
        ids[self.order] = np.arange(len(self.starts)).repeat(self.lengths)
        return ids

    def reduce(self, combine: np.ufunc, values: Array) -> Array:
        return combine.reduceat(values[self.order], self.starts, dtype=values.dtype)
