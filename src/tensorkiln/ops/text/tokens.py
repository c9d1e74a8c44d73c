"""Splitting strings into tokens, and n-grams of those."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, INDICES
from tensorkiln.hlo import Value, sizes
from tensorkiln.hlo.routines.tokens import CountTokens, Delimiter, NGrams, SplitStrings
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import attribute_bytes
from tensorkiln.ops.operands import check_unless_empty, unless_empty
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.rows import Partition

op = Lowerings(__name__, cpu_only=True)

_SPARSE_TOKENS = ["indices: int64", "values: string", "shape: int64"]
_LIKELY_TOKENS = 32  # in a row
_MAX_INT32 = int(dtypes.highest(I32))


def _split(context: LoweringContext, strings: Value, by: Value, meaning: Delimiter, most: int = -1) -> list[Value]:
    require_rank("input", strings, 1)
    require_rank("the delimiter", by, 0)
    rows = Partition.of_lengths(CountTokens((strings, by), meaning, most))
    count = rows.count(context, strings.size * _LIKELY_TOKENS)
    tokens = SplitStrings((strings, by, rows.splits), meaning, most, count)
    return [hlo.stack(rows.places(count), 1), tokens, hlo.constant([strings.size, rows.width(context)], I64)]


@op("StringSplit", inputs=["input: string", "delimiter: string"], outputs=_SPARSE_TOKENS, attrs={"skip_empty": True})
def string_split(strings: Value, delimiter: Value, *, skip_empty: bool, context: LoweringContext) -> list[Value]:
    return _split(context, strings, delimiter, Delimiter.RUNS if skip_empty else Delimiter.BYTES)


@op("StringSplitV2", inputs=["input: string", "sep: string"], outputs=_SPARSE_TOKENS, attrs={"maxsplit": -1})
def string_split_v2(strings: Value, sep: Value, *, maxsplit: int, context: LoweringContext) -> list[Value]:
    return _split(context, strings, sep, Delimiter.WHOLE, max(maxsplit, -1))


@op(
    "StringNGrams",
    inputs=["data: string", "data_splits: Tsplits"],
    outputs=["ngrams: string", "ngrams_splits: Tsplits"],
    attrs={"Tsplits": I64},
    Tsplits=INDICES,
)
def string_ngrams(
    data: Value,
    data_splits: Value,
    *,
    separator: str,
    ngram_widths: list[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
    context: LoweringContext,
) -> tuple[Value, Value]:
    require(all(width > 0 for width in ngram_widths), f"ngram_widths are {ngram_widths}, but must be positive")
    require(max([pad_width, *ngram_widths]) <= _MAX_INT32, "ngram_widths and pad_width must fit in an int32")
    require_rank("data_splits", data_splits, 1)
    # No splits at all stand for no rows.
    rows = Partition.checked("data_splits", hlo.pad(data_splits, 0, [0], [sizes.natural(1 - data_splits.size)]))
    message = "data_splits ends with ", rows.total, f", but there are {data.size} values"
    check_unless_empty(data_splits.size, hlo.equal(rows.total, data.size), *message)
    lengths = rows.ends - rows.starts
    paddings = [width - 1 if pad_width < 0 else min(pad_width, width - 1) for width in ngram_widths]
    if paddings:
        fits = hlo.reduce_max(lengths) <= _MAX_INT32 // 2 - max(paddings)
        check_unless_empty(data.size, fits, f"a padding of {max(paddings)} tokens overflows the number of n-grams")
    extras = np.array([2 * padding - width + 1 for width, padding in zip(ngram_widths, paddings)], I64)
    counts = hlo.reduce_sum(hlo.maximum(hlo.expand_dims(lengths, 1) + extras, 0), [1])
    if preserve_short_sequences:
        is_short = (lengths > 0) & hlo.equal(counts, 0)
        if pad_width < 0:
            hlo.check(~hlo.reduce_any(is_short), "pad_width must not be negative when short sequences are preserved")
        counts += hlo.convert(is_short, I64)
    result = Partition.of_lengths(unless_empty(data.size, counts, 0))
    ngrams = NGrams(
        (hlo.reshape(data, [data.size]), rows.splits, result.splits),
        tuple(ngram_widths),
        tuple(paddings),
        max(pad_width, 0),
        attribute_bytes(separator),
        attribute_bytes(left_pad),
        attribute_bytes(right_pad),
        result.count(context, data.size * len(ngram_widths)),
    )
    return ngrams, hlo.convert(hlo.slice_axis(result.splits, 0, 0, data_splits.size), data_splits.dtype)
