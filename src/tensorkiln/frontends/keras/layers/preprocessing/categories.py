"""The layers that turn values into numbered categories, and the encodings of those."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, I64, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.shapes import Shape
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, constant, emit, op
from tensorkiln.frontends.keras.layers.base import Conversion, Layer, register

OutputMode: TypeAlias = Literal["int", "one_hot", "multi_hot", "binary", "count", "tf_idf", "tf-idf"]


class Categorical(Layer):
    output_mode: OutputMode = "int"
    sparse: bool = False  # The result is always dense.
    casts_inputs = False
    may_store_more = True  # which the configuration then has too

    @property
    def is_binary(self) -> bool:
        return self.output_mode in ("multi_hot", "binary")

    def encode(self, ids: Tensor, depth: int, dtype: DType, weights: Tensor | None = None) -> Tensor:
        """Encodes as `output_mode` says. An id of `depth` or more counts for nothing."""
        if self.output_mode == "int":
            return cast(ids, I64)
        ids = cast(ids, I64)
        if self.output_mode == "one_hot":
            is_column = ids.shape[-1:] == (1,) and (ids.rank > 1 or self.context.is_keras2)
            return arrays.one_hot(arrays.squeeze(ids, -1) if is_column else ids, depth, dtype)
        if ids.rank not in (1, 2):
            return arrays.reduce("Max" if self.is_binary else "Sum", arrays.one_hot(ids, depth, dtype), 1)
        counts = op(
            "DenseBincount",
            ids,
            constant(depth, I64),
            cast(weights, F32) if weights else constant([], F32),
            binary_output=self.is_binary,
            gives=[(*ids.shape[:-1], depth)],
        )
        return cast(counts, dtype)


def hashed(x: Tensor, count: int, salt: int | list[int] | None) -> Tensor:
    strings = x if x.dtype == STRING else op("AsString", cast(x, I64))
    if salt is None:
        return op("StringToHashBucketFast", strings, num_buckets=count)
    return op("StringToHashBucketStrong", strings, num_buckets=count, key=[salt] * 2 if isinstance(salt, int) else salt)


@register()
class CategoryEncoding(Categorical):
    num_tokens: int
    output_mode: OutputMode = "multi_hot"

    def call(self, x: Tensor, count_weights: Tensor | None = None) -> Tensor:
        if self.context.is_keras2:
            is_valid = arrays.reduce("All", (x >= 0) & (x < self.num_tokens))
            message = constant(f"each input must be from 0 to {self.num_tokens - 1}")
            x = op("Identity", x, after=[emit("Assert", is_valid, [message], gives=[])[0].name])
        return self.encode(x, self.num_tokens, self.dtype, count_weights)


@register()
class Discretization(Categorical):
    bin_boundaries: list[float] | None = None
    num_bins: int | None = None
    irrelevant = re.compile("epsilon")

    def conversion(self, name: str, stored: Mapping[str, Shape]) -> Conversion:
        """Finds the boundaries as quantiles of what Keras 2 keeps of its data: some values, and the weight of each."""
        count = self.num_bins or 1

        def boundaries(summary: Array) -> Array:
            values, weights = summary
            if len(values) >= count:
                shares = np.cumsum(weights) / (np.sum(weights) or 1)
                values = np.interp(np.arange(1, count + 1) / count, shares, values)
            return np.concatenate([values[:-1], np.full(count, np.inf)])[: count - 1]

        return Conversion((2, None), boundaries)

    def call(self, x: Tensor) -> Tensor:
        if self.bin_boundaries is None:
            if self.num_bins is None or self.num_bins < 1:
                raise InvalidArgumentError("it has neither boundaries nor a number of bins")
            arrays.require_small(self.num_bins)
            boundaries = self.weight("boundaries", [self.num_bins - 1], F32, is_trainable=False)
            bins = arrays.reduce("Sum", cast(~(cast(x, F32)[..., None] < boundaries), I64), -1)
            return self.encode(bins, self.num_bins, self.dtype)
        x = x if x.dtype in dtypes.INDICES | {dtypes.F64} else cast(x, F32)
        bins = op("Bucketize", x, boundaries=self.bin_boundaries)
        if self.output_mode == "int" and self.has_policy and not self.context.is_keras2:
            return bins  # It gave int64 for as long as the file said so.
        return self.encode(bins, len(self.bin_boundaries) + 1, self.dtype)


@register()
class Hashing(Categorical):
    num_bins: int
    mask_value: int | str | None = None
    salt: int | list[int] | None = None

    def call(self, x: Tensor) -> Tensor:
        if self.mask_value is None or self.num_bins <= 1:
            bins = hashed(x, self.num_bins, self.salt)
        else:
            bins = arrays.where(binary("Equal", x, self.mask_value), 0, hashed(x, self.num_bins - 1, self.salt) + 1)
        return self.encode(bins, self.num_bins, self.dtype)


@register()
class HashedCrossing(Categorical):
    num_bins: int
    takes_list = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        columns = [arrays.reshape(x if x.dtype == STRING else cast(x, I64), [-1, 1]) for x in inputs]
        options = {"hashed_output": True, "hash_key": 0xDECAFCAFFE, "out_type": I64, "internal_type": I64}
        shapes = [(None, 2), (None,), (2,)]
        _, (_, bins, _) = emit(
            "SparseCross",
            [],
            [],
            [],
            columns,
            num_buckets=self.num_bins,
            gives=shapes,
            after=(),
            node_name=None,
            **options,
        )
        return self.encode(arrays.reshape(bins, arrays.sizes(inputs[0])), self.num_bins, self.dtype)
