"""The features of a batch of tf.Example or tf.SequenceExample records, as dense, sparse and ragged tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, I64, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.formats.messages import Message
from tensorkiln.ops.host_arrays import Scalar, as_sparse, column_ids, flatten_rows, row_ids, splits_of, vector
from tensorkiln.ops.preconditions import require
from tensorkiln.support import memory

_LIST_OF_DTYPE = {F32: "float_list", I64: "int64_list", STRING: "bytes_list"}


def _value_lists(features: Sequence[Message | None], key: str, dtype: DType) -> list[Sequence[Scalar] | None]:
    """Returns what each feature holds; None if it is missing or has no kind."""
    require(dtype in _LIST_OF_DTYPE, f"the feature {key!r} must be float32, int64 or string")
    kinds = [None if feature is None else feature.WhichOneof("kind") for feature in features]
    if wrong := set(kinds) - {None, _LIST_OF_DTYPE[dtype]}:
        raise InvalidArgumentError(f"the feature {key!r} holds a {wrong.pop()}, but must be {dtypes.name(dtype)}")
    return [None if kind is None else getattr(feature, kind).value for feature, kind in zip(features, kinds)]


def _flat_values(features: Sequence[Message | None], key: str, dtype: DType) -> tuple[Array, Array]:
    return flatten_rows([values or () for values in _value_lists(features, key, dtype)], dtype)


def _require_size(lengths: Array, shape: tuple[int, ...], key: str) -> None:
    if (wrong := lengths[lengths != math.prod(shape)]).size:
        raise InvalidArgumentError(f"the feature {key!r} has {wrong[0]} values, but must have shape {list(shape)}")


def _known(shape: tuple[int, ...] | None, key: str) -> tuple[int, ...]:
    if shape is None or -1 in shape:
        raise InvalidArgumentError(f"the feature {key!r} has the shape {shape}, of which too little is known")
    return shape


def _padded(items: Array, lengths: Array, padding: Array) -> Array:
    """Cuts `items` into rows of the given lengths, and pads each to the longest."""
    shape = len(lengths), lengths.max(initial=0), *items.shape[1:]
    memory.require_array(shape, items.dtype)
    dense = np.full(shape, padding, items.dtype)
    dense[row_ids(lengths), column_ids(lengths)] = items
    return dense


class _Batch:
    """One map from keys for each record. A lone record is a batch of one whose results lose their first axis."""

    def __init__(self, maps: Sequence[Mapping[str, Message]], is_batch: bool) -> None:
        self.maps, self.is_batch = maps, is_batch

    def _entries(self, key: str) -> list[Message | None]:
        try:
            return [entries.get(key) for entries in self.maps]
        except UnicodeEncodeError:
            raise InvalidArgumentError(f"the key {key!r} is not UTF-8, so no record can have it") from None

    def _dense(self, dense: Array) -> Array:
        return dense if self.is_batch else dense[0, ...]

    def _sparse(self, indices: Array, values: Array, shape: Array) -> tuple[Array, Array, Array]:
        return (indices, values, shape) if self.is_batch else (indices[:, 1:].copy(), values, shape[1:])


class Features(_Batch):
    def dense(self, key: str, shape: tuple[int, ...] | None, default: Array) -> Array:
        if shape and shape[0] == -1:
            return self._dense(self._padded_sequence(key, _known(shape[1:], key), default))
        shape = _known(shape, key)
        require(not default.size or default.shape == shape, f"the default of {key!r} must have shape {list(shape)}")
        rows, fallback = _value_lists(self._entries(key), key, default.dtype), default.ravel().tolist()
        if not default.size and None in rows:
            raise InvalidArgumentError(f"the feature {key!r} is required, but record {rows.index(None)} lacks it")
        memory.require((len(rows) * default.nbytes * 3) // 2)  # The array grows by halves.
        values, lengths = flatten_rows([fallback if row is None else row for row in rows], default.dtype)
        _require_size(lengths, shape, key)
        return self._dense(values.reshape(len(rows), *shape))

    def _padded_sequence(self, key: str, shape: tuple[int, ...], padding: Array) -> Array:
        require(padding.size == 1, f"the feature {key!r} varies in length, so its default must be one value")
        values, lengths = _flat_values(self._entries(key), key, padding.dtype)
        steps, extra = np.divmod(lengths, max(math.prod(shape), 1))
        fits = not extra.any() and steps.sum() * math.prod(shape) == len(values)
        require(fits, f"the values of the feature {key!r} do not make whole items of shape {list(shape)}")
        return _padded(values.reshape(steps.sum(), *shape), steps, padding.reshape(()))

    def sparse(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        return self._sparse(*as_sparse(*_flat_values(self._entries(key), key, dtype)))

    def ragged(self, key: str, dtype: DType, split_dtype: DType) -> tuple[Array, Array]:
        values, lengths = _flat_values(self._entries(key), key, dtype)
        return values, splits_of(lengths, split_dtype)


class FeatureLists(_Batch):
    def _steps(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns all the values, how many each step has, and how many steps each record has."""
        steps = [() if entry is None else entry.feature for entry in self._entries(key)]
        return *_flat_values(list(chain.from_iterable(steps)), key, dtype), vector(map(len, steps), I64)

    def dense(self, key: str, dtype: DType, shape: tuple[int, ...] | None, may_be_missing: bool) -> tuple[Array, Array]:
        shape = _known(shape, key)
        require(may_be_missing or None not in self._entries(key), f"the feature list {key!r} is missing")
        values, lengths, steps = self._steps(key, dtype)
        _require_size(lengths, shape, key)
        dense = _padded(values.reshape(len(lengths), *shape), steps, dtypes.zeros((), dtype))
        return self._dense(dense), self._dense(steps)

    def sparse(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        values, lengths, steps = self._steps(key, dtype)
        step = row_ids(lengths)
        indices = np.stack([row_ids(steps)[step], column_ids(steps)[step], column_ids(lengths)], axis=1)
        return self._sparse(indices, values, np.array([len(steps), steps.max(initial=0), lengths.max(initial=0)], I64))

    def ragged(self, key: str, dtype: DType, split_dtype: DType) -> tuple[Array, Array, Array]:
        values, lengths, steps = self._steps(key, dtype)
        return values, splits_of(steps, split_dtype), splits_of(lengths, split_dtype)
