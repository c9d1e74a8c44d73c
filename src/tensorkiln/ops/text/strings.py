"""Joining, cutting and rewriting strings of bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I32, I64, INDICES, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.host_arrays import (
    as_sparse,
    attribute_bytes,
    count,
    elements,
    flatten_rows,
    map_elements,
    require_below,
    require_splits,
    require_strings,
    rows_of,
    scalar,
    splits_of,
    total_length,
    vector,
)
from tensorkiln.ops.operands import distinct_axes
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Signature

host_op = HostKernels(__name__)

_UNARY = Signature(inputs=["input: string"], outputs=["output: string"])
_SPARSE_TOKENS = ["indices: int64", "values: string", "shape: int64"]
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_MAX_CHARACTER = 4  # in bytes
_MAX_INT32 = int(dtypes.highest(I32))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)


def _counts_characters(unit: str) -> bool:
    require_choice("unit", unit, ("BYTE", "UTF8_CHAR"))
    return unit == "UTF8_CHAR"


@host_op("StringLength", inputs=["input: string"], outputs=["output: int32"], attrs={"unit": "BYTE"})
def string_length(strings: Array, *, unit: str) -> Array:
    if _counts_characters(unit):
        return map_elements(lambda text: len(text.translate(None, _CONTINUATION_BYTES)), strings, dtype=I32)
    return map_elements(len, strings, dtype=I32)


@host_op("StringStrip", _UNARY)
def string_strip(strings: Array) -> Array:
    return map_elements(bytes.strip, strings)


def _register_case(name: str, of_ascii: Callable[[bytes], bytes], of_unicode: Callable[[str], str]) -> None:
    @host_op(name, _UNARY, attrs={"encoding": ""})
    def change_case(strings: Array, *, encoding: str) -> Array:
        require(encoding in ("", "utf-8"), f"encoding is {encoding!r}, but must be 'utf-8' or empty")
        if encoding:  # TensorFlow hands ICU a C string, which ends at the first NUL.
            return map_elements(
                lambda text: of_unicode(text.partition(b"\0")[0].decode(errors="replace")).encode(), strings
            )
        return map_elements(of_ascii, strings)


_register_case("StringLower", bytes.lower, str.lower)
_register_case("StringUpper", bytes.upper, str.upper)


@host_op("StringJoin", inputs=["inputs: N * string"], outputs=["output: string"], attrs={"separator": ""})
def string_join(inputs: list[Array], *, separator: str) -> Array:
    shapes = {x.shape for x in inputs if x.ndim}
    require(len(shapes) <= 1, f"the inputs that are not scalars must have one shape, but have {sorted(shapes)}")
    join, parts = attribute_bytes(separator).join, np.broadcast_arrays(*inputs or [np.array(b"", STRING)])
    size = parts[0].size
    text_bytes = sum(total_length(x) * (1 if x.ndim else size) for x in inputs)
    require_strings(
        size, text_bytes + size * (len(parts) * STRING.itemsize + (len(parts) - 1) * len(attribute_bytes(separator)))
    )
    return map_elements(lambda *texts: join(texts), *parts)


def _require_joined(strings: Array, results: int, separator: str) -> None:
    separators = (strings.size - min(results, 1)) * len(attribute_bytes(separator)) if strings.size else 0
    require_strings(2 * results, total_length(strings) + separators)  # Each result starts as a list.


@host_op(
    "ReduceJoin",
    inputs=["inputs: string", "reduction_indices: int32"],
    outputs=["output: string"],
    attrs={"keep_dims": False, "separator": ""},
)
def reduce_join(strings: Array, reduction_indices: Array, *, keep_dims: bool, separator: str) -> Array:
    axes = distinct_axes(elements(reduction_indices), strings.ndim)[::-1]  # The first axis given varies fastest.
    kept = [axis for axis in range(strings.ndim) if axis not in axes]
    shape = [strings.shape[axis] for axis in kept]
    rows = strings.transpose(kept + axes).reshape(math.prod(shape), math.prod(strings.shape[axis] for axis in axes))
    _require_joined(rows, len(rows), separator)
    joined = vector(map(attribute_bytes(separator).join, rows.tolist())).reshape(shape)
    return np.expand_dims(joined, axes) if keep_dims else joined


@host_op(
    "UnsortedSegmentJoin",
    inputs=["inputs: string", "segment_ids: Tindices", "num_segments: Tnumsegments"],
    outputs=["output: string"],
    attrs={"separator": "", "Tnumsegments": I32},
)
def unsorted_segment_join(strings: Array, segment_ids: Array, num_segments: Array, *, separator: str) -> Array:
    segments, inner = count("num_segments", num_segments), strings.shape[segment_ids.ndim :]
    require_shape("segment_ids", segment_ids, strings.shape[: segment_ids.ndim])
    require_below("segment_ids", segment_ids, segments)
    width = math.prod(inner)
    _require_joined(strings, segments * width, separator)
    if not segments:
        return np.empty((0, *inner), STRING)
    places = (segment_ids.reshape(-1, 1).astype(I64) * width + np.arange(width)).ravel()
    splits = splits_of(np.bincount(places, minlength=segments * width))
    rows = rows_of(strings.ravel()[np.argsort(places, kind="stable")], splits)
    return vector(map(attribute_bytes(separator).join, rows)).reshape(segments, *inner)


def _tokens(strings: Array, split: Callable[[bytes], Sequence[bytes]]) -> tuple[Array, Array, Array]:
    require_rank("input", strings, 1)
    return as_sparse(*flatten_rows(list(map(split, strings.tolist())), STRING))


@host_op(
    "StringSplit", inputs=["input: string", "delimiter: string"], outputs=_SPARSE_TOKENS, attrs={"skip_empty": True}
)
def string_split(strings: Array, delimiter: Array, *, skip_empty: bool) -> tuple[Array, Array, Array]:
    delimiters = scalar("delimiter", delimiter)
    if not delimiters:
        return _tokens(strings, re.compile(b".", re.DOTALL).findall)
    if skip_empty:
        return _tokens(strings, re.compile(b"[^%s]+" % re.escape(delimiters)).findall)
    pattern = re.compile(b"[%s]" % re.escape(delimiters))
    return _tokens(strings, lambda text: pattern.split(text) if text else [])


@host_op("StringSplitV2", inputs=["input: string", "sep: string"], outputs=_SPARSE_TOKENS, attrs={"maxsplit": -1})
def string_split_v2(strings: Array, sep: Array, *, maxsplit: int) -> tuple[Array, Array, Array]:
    separator = scalar("sep", sep) or None

    def split(text: bytes) -> list[bytes]:
        tokens = text.split(separator, maxsplit) if maxsplit else [text]
        # Unlike Python, TensorFlow keeps what is left after the last allowed split even if it is empty.
        return [*tokens, b""] if separator is None and len(tokens) == maxsplit else tokens

    return _tokens(strings, split)


@host_op(
    "Substr",
    inputs=["input: string", "pos: T", "len: T"],
    outputs=["output: string"],
    attrs={"unit": "BYTE"},
    T=INDICES,
)
def substr(strings: Array, positions: Array, lengths: Array, *, unit: str) -> Array:
    require_shape("len", lengths, positions.shape)
    try:
        arrays = np.broadcast_arrays(strings, positions, lengths)
    except ValueError:
        raise InvalidArgumentError(f"shapes {list(strings.shape)} and {list(positions.shape)} do not match") from None

    def start_of(text: bytes, size: int, position: int) -> int:
        if abs(position) > size:
            raise InvalidArgumentError(f"pos {position} is out of range for {text[:100]!r}")
        return position + size if position < 0 else position

    def cut_bytes(text: bytes, position: int, length: int) -> bytes:
        start = start_of(text, len(text), position)
        return text[start:] if length < 0 else text[start : start + length]

    def cut_characters(text: bytes, position: int, length: int) -> bytes:
        characters = _CHARACTER.findall(text)
        start = start_of(text, len(characters), position)
        return b"".join(characters[start : start + max(length, 0)])

    by_character, (texts, _, spans) = _counts_characters(unit), arrays
    if texts.size > strings.size:
        require_strings(2 * texts.size, 0)  # Each position and length also becomes an object.
        sizes = map_elements(len, strings, dtype=I64)
        longest = np.minimum(spans, sizes) * (_MAX_CHARACTER if by_character else 1)
        require_strings(2 * texts.size, int(np.where(spans < 0, sizes, np.minimum(longest, sizes)).sum()))
    return map_elements(cut_characters if by_character else cut_bytes, *arrays)


@host_op(
    "StringNGrams",
    inputs=["data: string", "data_splits: Tsplits"],
    outputs=["ngrams: string", "ngrams_splits: Tsplits"],
    attrs={"Tsplits": I64},
    Tsplits=INDICES,
)
def string_ngrams(
    data: Array,
    data_splits: Array,
    *,
    separator: str,
    ngram_widths: list[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
    Tsplits: DType,
) -> tuple[Array, Array]:
    require(all(width > 0 for width in ngram_widths), f"ngram_widths are {ngram_widths}, but must be positive")
    require(max([pad_width, *ngram_widths]) <= _MAX_INT32, "ngram_widths and pad_width must fit in an int32")
    if data_splits.size:
        require_splits("data_splits", data_splits, data.size)
    if not data.size or not data_splits.size:
        return vector([]), np.zeros(data_splits.shape, Tsplits)
    gap, left, right = attribute_bytes(separator), attribute_bytes(left_pad), attribute_bytes(right_pad)
    paddings = [width - 1 if pad_width < 0 else min(pad_width, width - 1) for width in ngram_widths]
    row_lengths = np.diff(data_splits).astype(I64)
    fits = not paddings or max(paddings) <= _MAX_INT32 // 2 - row_lengths.max()
    require(fits, f"a padding of {max(paddings, default=0)} tokens overflows the number of n-grams")
    token_bytes = np.diff(splits_of(vector(map(len, data.flat), I64))[data_splits])

    def cost(counts: Array, width: int | Array, padding: int) -> Array:
        """Returns the number of some n-grams, and a bound on their bytes.

        Each token lies in at most `width` of them.
        """
        repeats = np.minimum(counts, width).astype(float)
        pads = np.minimum(repeats, (padding + 1) / 2) * padding
        joints = counts * (width - 1.0) * len(gap)
        return np.array([counts.sum(dtype=float), (repeats * token_bytes + pads * len(left + right) + joints).sum()])

    needed, is_short = np.zeros(2), (row_lengths > 0) & preserve_short_sequences
    for width, padding in zip(ngram_widths, paddings):
        counts = (row_lengths + (2 * padding - width + 1)).clip(0)
        needed += cost(counts, width, padding)
        is_short &= counts == 0
    require(pad_width >= 0 or not is_short.any(), "pad_width must not be negative when short sequences are preserved")
    needed += cost(is_short, row_lengths + 2 * max(pad_width, 0), max(pad_width, 0))
    require_strings(int(needed[0]), int(needed[1] + needed[1] / max(needed[0], 1)))  # One is copied as it is made.

    def ngram(tokens: list[bytes], start: int, stop: int) -> bytes:
        """Places before and after `tokens` are padding."""
        if start >= 0 and stop <= len(tokens):
            return gap.join(tokens[start:stop])
        before, after = max(-start, 0), max(stop - len(tokens), 0)
        if not tokens:
            return gap.join([(left + gap) * (before - 1) + left, right + (gap + right) * (after - 1)])
        return b"".join([(left + gap) * before, gap.join(tokens[max(start, 0) : stop]), (gap + right) * after])

    def ngrams_of(tokens: list[bytes]) -> list[bytes]:
        ngrams = [
            ngram(tokens, start, start + width)
            for width, padding in zip(ngram_widths, paddings)
            for start in range(-padding, len(tokens) + padding - width + 1)
        ]
        if preserve_short_sequences and tokens and not ngrams:
            return [ngram(tokens, -pad_width, len(tokens) + pad_width)]
        return ngrams

    values, lengths = flatten_rows(list(map(ngrams_of, rows_of(data.ravel(), data_splits))), STRING)
    return values, splits_of(lengths, Tsplits)
