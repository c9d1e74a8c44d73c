"""TextVectorization, which standardizes and splits strings before it looks their tokens up."""

from __future__ import annotations

from tensorkiln.dtypes import F32, I64
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, constant, emit, indices, op, tensor
from tensorkiln.frontends.keras.layers.base import register
from tensorkiln.frontends.keras.layers.preprocessing.lookup import Lookup, Token

_PUNCTUATION = "[[:punct:]]"  # of ASCII
_STANDARDIZERS = (None, "lower", "strip_punctuation", "lower_and_strip_punctuation")


@register()
class TextVectorization(Lookup):
    standardize: object = "lower_and_strip_punctuation"
    split: object = "whitespace"
    ngrams: int | list[int] | None = None
    output_sequence_length: int | None = None
    ragged: bool = False
    mask_token: Token | None = ""

    def prepare(self) -> None:
        super().prepare()
        if self.standardize not in _STANDARDIZERS or self.split not in (None, "whitespace", "character"):
            self.refuse("holds Python code")
        if self.ragged:
            self.refuse("is ragged")

    def input_rank(self) -> int:
        return 1

    def call(self, x: Tensor) -> Tensor:
        if "lower" in str(self.standardize):
            x = op("StringLower", x)
        if "punctuation" in str(self.standardize):
            x = op("StaticRegexReplace", x, pattern=_PUNCTUATION, rewrite="")
        if self.split is None and self.ngrams is None:
            return self._from_tokens(x)
        if self.split is not None and x.rank > 1:
            x = arrays.squeeze(x, -1)
        leading = arrays.sizes(x)[: -1 if self.split is None else None]
        tokens, splits = self._joined(*self._tokens_of(x))
        ids, rows = self.ids(tokens), x.shape[0] if len(leading) == 1 else None
        if self.output_mode == "int":
            shape, length = constant([-1, self.output_sequence_length or -1], I64), self.output_sequence_length
            y = op(
                "RaggedTensorToTensor",
                shape,
                ids,
                constant(0, I64),
                [splits],
                row_partition_types=["ROW_SPLITS"],
                gives=[(rows, length)],
            )
        else:
            counts = op(
                "RaggedBincount",
                splits,
                ids,
                constant(self.depth, I64),
                constant([], F32),
                binary_output=self.is_binary,
                gives=[(rows, self.depth)],
            )
            y = self.weighted(cast(counts, self.count_dtype))
        return arrays.reshape(y, [*leading, arrays.size(y, 1)])

    def _from_tokens(self, x: Tensor) -> Tensor:
        y = super().call(x)
        if self.output_mode != "int" or (length := self.output_sequence_length) is None:
            return y
        y = y[..., :length]
        return arrays.known_as(arrays.pad_axis(y, -1, 0, length - arrays.size(y, -1)), (*y.shape[:-1], length))

    def _tokens_of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all the tokens, and where each text's start."""
        texts = arrays.reshape(x, [-1])
        if self.split is None:
            return texts, cast(arrays.arange(0, arrays.size(texts, 0) + 1, arrays.size(x, -1)), I64)
        if self.split == "character":
            _, (splits, codes) = emit("UnicodeDecode", texts, input_encoding="UTF-8", gives=[(None,), (None,)])
            each = cast(arrays.arange(arrays.size(codes, 0) + 1), I64)
            return op("UnicodeEncode", codes, each, output_encoding="UTF-8", gives=[(None,)]), splits
        _, (places, tokens, _) = emit("StringSplitV2", texts, constant(""), gives=[(None, 2), (None,), (2,)])
        rows = tensor(arrays.size(texts, 0), I64)
        lengths = op("DenseBincount", places[:, 0], rows, constant([], I64), gives=[texts.shape])
        return tokens, arrays.pad_axis(op("Cumsum", lengths, indices(0)), 0, 1, 0)

    def _joined(self, tokens: Tensor, splits: Tensor) -> list[Tensor]:
        """Replaces the tokens by their n-grams."""
        if self.ngrams is None:
            return [tokens, splits]
        arrays.require_small(self.ngrams if isinstance(self.ngrams, int) else 0)
        widths = list(range(1, self.ngrams + 1)) if isinstance(self.ngrams, int) else self.ngrams
        return emit(
            "StringNGrams",
            tokens,
            splits,
            separator=" ",
            ngram_widths=widths,
            left_pad="",
            right_pad="",
            pad_width=0,
            preserve_short_sequences=False,
            gives=[(None,), splits.shape],
        )[1]
