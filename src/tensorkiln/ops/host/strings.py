"""Joining, cutting and rewriting strings of bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln import memory
from tensorkiln.dtypes import I32, I64, INDICES, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.host.arrays import (
    as_sparse,
    count,
    each,
    elements,
    flatten_rows,
    raw,
    require_below,
    require_splits,
    rows_of,
    scalar,
    splits_of,
    vector,
)
from tensorkiln.ops.operands import distinct_axes
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import host_op

_UNARY: dict[str, Any] = {"inputs": ["input: string"], "outputs": ["output: string"]}
_SPARSE_TOKENS = ["indices: int64", "values: string", "shape: int64"]
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)


def _counts_characters(unit: str) -> bool:
    require_choice("unit", unit, ("BYTE", "UTF8_CHAR"))
    return unit == "UTF8_CHAR"


@host_op("StringLength", inputs=["input: string"], outputs=["output: int32"], attrs={"unit": "BYTE"})
def string_length(strings: Array, *, unit: str) -> Array:
    if _counts_characters(unit):
        return each(lambda text: len(text.translate(None, _CONTINUATION_BYTES)), strings, dtype=I32)
    return each(len, strings, dtype=I32)


@host_op("StringStrip", **_UNARY)
def string_strip(strings: Array) -> Array:
    return each(bytes.strip, strings)


def _register_case(name: str, of_ascii: Callable[[bytes], bytes], of_unicode: Callable[[str], str]) -> None:
    @host_op(name, attrs={"encoding": ""}, **_UNARY)
    def change_case(strings: Array, *, encoding: str) -> Array:
        require(encoding in ("", "utf-8"), f"encoding is {encoding!r}, but must be 'utf-8' or empty")
        if encoding:  # TensorFlow hands ICU a C string, which ends at the first NUL.
            return each(lambda text: of_unicode(text.partition(b"\0")[0].decode(errors="replace")).encode(), strings)
        return each(of_ascii, strings)


_register_case("StringLower", bytes.lower, str.lower)
_register_case("StringUpper", bytes.upper, str.upper)


@host_op("StringJoin", inputs=["inputs: N * string"], outputs=["output: string"], attrs={"separator": ""})
def string_join(inputs: list[Array], *, separator: str) -> Array:
    shapes = {x.shape for x in inputs if x.ndim}
    require(len(shapes) <= 1, f"the inputs that are not scalars must have one shape, but have {sorted(shapes)}")
    join = raw(separator).join
    return each(lambda *parts: join(parts), *np.broadcast_arrays(*inputs or [np.array(b"", STRING)]))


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
    joined = vector(map(raw(separator).join, rows.tolist())).reshape(shape)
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
    memory.require_array((segments, width), I64)
    places = (segment_ids.reshape(-1, 1).astype(I64) * width + np.arange(width)).ravel()
    splits = splits_of(np.bincount(places, minlength=segments * width))
    rows = rows_of(strings.ravel()[np.argsort(places, kind="stable")], splits)
    return vector(map(raw(separator).join, rows)).reshape(segments, *inner)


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

    return each(cut_characters if _counts_characters(unit) else cut_bytes, *arrays)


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
    if data_splits.size:
        require_splits("data_splits", data_splits, data.size)
    if not data.size or not data_splits.size:
        return vector([]), np.zeros(data_splits.shape, Tsplits)
    join, left, right = raw(separator).join, [raw(left_pad)], [raw(right_pad)]

    def ngrams_of(tokens: list[bytes]) -> list[bytes]:
        ngrams: list[bytes] = []
        for width in ngram_widths:
            padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            padded = left * padding + tokens + right * padding
            ngrams += (join(padded[start : start + width]) for start in range(len(padded) - width + 1))
        if preserve_short_sequences and tokens and not ngrams:
            require(pad_width >= 0, "pad_width must not be negative when short sequences are preserved")
            return [join(left * pad_width + tokens + right * pad_width)]
        return ngrams

    values, lengths = flatten_rows(list(map(ngrams_of, rows_of(data.ravel(), data_splits))), STRING)
    return values, splits_of(lengths, Tsplits)
