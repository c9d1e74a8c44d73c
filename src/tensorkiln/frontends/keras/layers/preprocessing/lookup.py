"""The layers that look tokens up in a vocabulary."""

from __future__ import annotations

import re
from typing import Literal

import numpy as np

from tensorkiln.dtypes import F32, I64, STRING, DType
from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, constant, emit, op
from tensorkiln.frontends.keras.layers.base import register
from tensorkiln.frontends.keras.layers.preprocessing.categories import Categorical, hashed

Token = int | str


@register("StringLookup", "IntegerLookup")
class Lookup(Categorical):
    max_tokens: int | None = None
    num_oov_indices: int = 1
    mask_token: Token | None = None
    oov_token: Token | None = "[UNK]"
    vocabulary: list[Token] | str | None = None
    idf_weights: list[float] | None = None
    invert: bool = False
    pad_to_max_tokens: bool = False
    oov_method: Literal["floormod", "farmhash"] = "floormod"
    salt: int | list[int] | None = None
    irrelevant = re.compile("vocabulary_size|vocabulary_dtype|has_input_vocabulary|encoding")

    def prepare(self) -> None:
        self._token_dtype: DType = I64 if self.spec.kind == "IntegerLookup" else STRING
        self._first_oov = int(self.mask_token is not None and self.output_mode == "int")
        self._first_token = self._first_oov + self.num_oov_indices
        self._table: Tensor | None = None

    def _read_tokens(self) -> None:
        """Finds the vocabulary, which may begin with the tokens for the mask and for unknown words."""
        # A string here is a path on the author's machine, which is never opened.
        words = self.vocabulary if isinstance(self.vocabulary, list) else self.context.read_vocabulary(self.location)
        if words is None:
            raise NotFoundError("the file does not hold its vocabulary", hint="save the model as a .keras file")
        arrays.require_small(self.num_oov_indices)
        convert = str if self._token_dtype == STRING else int
        special = [self.mask_token] * self._first_oov + [self.oov_token] * self.num_oov_indices
        self._has_special = list(map(str, words[: len(special)])) == list(map(str, special))
        self._tokens = [convert(word) for word in words[len(special) * self._has_special :]]
        if len(set(self._tokens)) < len(self._tokens):
            raise InvalidArgumentError("its vocabulary has a token twice")

    @property
    def depth(self) -> int:
        return (self.pad_to_max_tokens and self.max_tokens) or self._first_token + len(self._tokens)

    def table(self) -> Tensor:
        if self._table is None:
            self._read_tokens()
            numbers = constant(np.arange(len(self._tokens)) + self._first_token, I64)
            tokens = constant(np.array(self._tokens, self._token_dtype) if self._tokens else [], self._token_dtype)
            keys, values = (numbers, tokens) if self.invert else (tokens, numbers)
            name = self.context.graph.unique_name(f"{self.path}/table")
            self._table = op(
                "HashTableV2",
                node_name=name,
                shared_name=name,
                key_dtype=keys.dtype,
                value_dtype=values.dtype,
                gives=[()],
            )
            self.context.table_initializers.append(
                emit("LookupTableImportV2", self._table, keys, values, gives=[])[0].name
            )
        return self._table

    def ids(self, x: Tensor) -> Tensor:
        x = cast(x, self._token_dtype)
        ids = op(
            "LookupTableFindV2", self.table(), x, constant(self._first_oov if self.num_oov_indices == 1 else -1, I64)
        )
        if self.mask_token is not None:
            ids = arrays.where(binary("Equal", x, self.mask_token), 0 if self.output_mode == "int" else self.depth, ids)
        if not self.num_oov_indices:
            message = constant("a value is not in the vocabulary, which has no index for unknown ones")
            return op(
                "Identity", ids, after=[emit("Assert", arrays.reduce("All", ids >= 0), [message], gives=[])[0].name]
            )
        if self.num_oov_indices == 1:
            return ids
        if x.dtype == STRING or self.oov_method == "farmhash":
            return arrays.where(ids < 0, hashed(x, self.num_oov_indices, self.salt) + self._first_oov, ids)
        return arrays.where(ids < 0, binary("FloorMod", x, self.num_oov_indices) + self._first_oov, ids)

    @property
    def count_dtype(self) -> DType:
        return self.dtype if self.context.is_keras2 else I64

    def weighted(self, counts: Tensor) -> Tensor:
        """Multiplies by each token's inverse document frequency, if the mode asks for it."""
        if self.output_mode not in ("tf_idf", "tf-idf"):
            return counts
        if self.idf_weights is None:
            return cast(counts, F32) * self.weight("idf_weights", [self.depth], F32, is_trainable=False)
        front = [] if self._has_special else [float(np.mean(self.idf_weights))] * self._first_token
        arrays.require_small(self.depth)
        weights = np.array(front + self.idf_weights)
        return cast(counts, F32) * constant(np.pad(weights, (0, self.depth - len(weights))), F32)

    def call(self, x: Tensor) -> Tensor:
        if not self.invert:
            ids = self.ids(x)
            return self.weighted(self.encode(ids, self.depth, self.count_dtype))
        tokens = op("LookupTableFindV2", self.table(), cast(x, I64), constant(self.oov_token, self._token_dtype))
        return tokens if self.mask_token is None else arrays.where(binary("Equal", x, 0), self.mask_token, tokens)
