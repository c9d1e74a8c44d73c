"""Strings to and from Unicode code points."""

from __future__ import annotations

import codecs
from itertools import pairwise

import numpy as np

from tensorkiln.dtypes import I32, I64, INDICES, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.host_arrays import elements, require_splits, row_ids, splits_of, vector
from tensorkiln.ops.preconditions import require, require_choice, require_rank
from tensorkiln.ops.registry import HostKernels, Signature

host_op = HostKernels(__name__)

_LAST_CONTROL, _LAST_CODE_POINT, _SURROGATES = 0x1F, 0x10FFFF, range(0xD800, 0xE000)
_BYTE_ORDER_MARKS = {
    "utf-16": (codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE),
    "utf-32": (codecs.BOM_UTF32_BE, codecs.BOM_UTF32_LE),
}
_ON_ERROR = {"errors": "replace", "replacement_char": 0xFFFD}
_DECODING = {**_ON_ERROR, "replace_control_characters": False}
_DECODE = Signature(inputs=["input: string"], attrs={**_DECODING, "Tsplits": I64}, Tsplits=INDICES)


def _mark_malformed(error: UnicodeError) -> tuple[str, int]:
    """Stands for n malformed bytes with the nth surrogate, which no well-formed text holds."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(_SURROGATES[error.end - error.start]), error.end


codecs.register_error("tensorkiln.mark", _mark_malformed)


def _is_surrogate(points: Array) -> Array:
    return (points >= _SURROGATES.start) & (points < _SURROGATES.stop)


def _characters(strings: Array, encoding: str) -> list[str]:
    try:
        codec = codecs.lookup(encoding).name
        # Without a byte order mark, ICU reads these as big-endian, and Python in the machine's order.
        unmarked = f"{codec}-be" if codec in _BYTE_ORDER_MARKS else codec
        marks = _BYTE_ORDER_MARKS.get(codec, ())
        return [
            text.decode(codec if text.startswith(marks) else unmarked, "tensorkiln.mark") for text in elements(strings)
        ]
    except (LookupError, ValueError):
        raise InvalidArgumentError(f"cannot decode the encoding {encoding!r}") from None


def _repair(points: Array, malformed: Array, unwanted: Array, errors: str, replacement: int) -> tuple[Array, Array]:
    """Replaces or drops the unwanted code points. Returns those that stay, and where they were."""
    require_choice("errors", errors, ("strict", "replace", "ignore"))
    require(0 <= replacement <= _LAST_CODE_POINT, f"replacement_char {replacement} is not a code point")
    require(errors != "strict" or not malformed.any(), "the input is not well-formed Unicode")
    kept = np.flatnonzero(~unwanted) if errors == "ignore" else np.arange(len(points))
    return np.where(unwanted, replacement, points)[kept].astype(I32), kept


def _decode(texts: list[str], errors: str, replacement: int, replace_controls: bool) -> tuple[Array, Array, Array]:
    """Returns the row splits, the code points, and the place of each among the characters of all the texts."""
    points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
    malformed = _is_surrogate(points)
    unwanted = malformed | (replace_controls & (points <= _LAST_CONTROL))
    points, kept = _repair(points, malformed, unwanted, errors, replacement)
    return np.searchsorted(kept, splits_of(list(map(len, texts)))), points, kept


def _encode(points: Array, splits: Array, encoding: str) -> Array:
    require_choice("output_encoding", encoding, ("UTF-8", "UTF-16-BE", "UTF-32-BE"))
    text, bounds = points.astype("<i4").tobytes().decode("utf-32-le", "replace"), splits.tolist()
    return vector(text[start:stop].encode(encoding) for start, stop in pairwise(bounds))


@host_op("UnicodeDecode", _DECODE, outputs=["row_splits: Tsplits", "char_values: int32"])
def unicode_decode(
    strings: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType,
) -> tuple[Array, Array]:
    texts = _characters(strings, input_encoding)
    splits, points, _ = _decode(texts, errors, replacement_char, replace_control_characters)
    return splits.astype(Tsplits), points


@host_op(
    "UnicodeDecodeWithOffsets",
    _DECODE,
    outputs=["row_splits: Tsplits", "char_values: int32", "char_to_byte_starts: int64"],
)
def unicode_decode_with_offsets(
    strings: Array,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType,
) -> tuple[Array, Array, Array]:
    texts = _characters(strings, input_encoding)
    splits, points, kept = _decode(texts, errors, replacement_char, replace_control_characters)
    characters, mark = "".join(texts), len("".encode(input_encoding))
    sizes = {
        c: _SURROGATES.index(ord(c)) if ord(c) in _SURROGATES else len(c.encode(input_encoding, "replace")) - mark
        for c in set(characters)
    }
    starts = splits_of(vector(map(sizes.get, characters), I64))
    text_starts = starts[splits_of(list(map(len, texts)))]
    return splits.astype(Tsplits), points, starts[kept] - text_starts[row_ids(np.diff(splits))]


@host_op(
    "UnicodeEncode",
    inputs=["input_values: int32", "input_splits: Tsplits"],
    outputs=["output: string"],
    attrs={**_ON_ERROR, "Tsplits": I64},
    Tsplits=INDICES,
)
def unicode_encode(points: Array, splits: Array, *, errors: str, output_encoding: str, replacement_char: int) -> Array:
    require_rank("input_values", points, 1)
    require_splits("input_splits", splits, len(points))
    malformed = (points < 0) | (points > _LAST_CODE_POINT) | _is_surrogate(points)
    points, kept = _repair(points, malformed, malformed, errors, replacement_char)
    return _encode(points, np.searchsorted(kept, splits), output_encoding)


@host_op("UnicodeTranscode", inputs=["input: string"], outputs=["output: string"], attrs=_DECODING)
def unicode_transcode(
    strings: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    texts = _characters(strings, input_encoding)
    splits, points, _ = _decode(texts, errors, replacement_char, replace_control_characters)
    return _encode(points, splits, output_encoding).reshape(strings.shape)
