"""Strings to and from Unicode code points. Only the host decodes other encodings than UTF-8."""

from __future__ import annotations

import codecs
import re

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I64, INDICES, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines import unicode
from tensorkiln.hlo.routines.unicode import DROP, LAST_CODE_POINT, REPLACEMENT_CHARACTER, SURROGATES
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_elements
from tensorkiln.ops.host_arrays import elements
from tensorkiln.ops.preconditions import require, require_choice, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.ops.sparse.rows import Partition

op, host_op = Lowerings(__name__, cpu_only=True), HostKernels(__name__)

_BYTE_ORDER_MARKS = {
    "utf-16": (codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE),
    "utf-32": (codecs.BOM_UTF32_BE, codecs.BOM_UTF32_LE),
}
_ON_ERROR = {"errors": "replace", "replacement_char": REPLACEMENT_CHARACTER}
_DECODING = {**_ON_ERROR, "replace_control_characters": False}
_DECODE = Signature(inputs=["input: string"], attrs={**_DECODING, "Tsplits": I64}, Tsplits=INDICES)
_DECODED = ["row_splits: Tsplits", "char_values: int32", "char_to_byte_starts: int64"]
_LIKELY_CHARACTERS = 64  # in a string


def _is_other_encoding(attrs: Attrs) -> bool:
    return not re.fullmatch("(?i)utf[-_]?8", str(attrs.get("input_encoding")))


def _replacement(errors: str, replacement_char: int) -> int:
    require_choice("errors", errors, ("strict", "replace", "ignore"))
    require(0 <= replacement_char <= LAST_CODE_POINT, f"replacement_char {replacement_char} is not a code point")
    return DROP if errors == "ignore" else replacement_char


def _replacement_in(encoding: str, replacement: int) -> int:
    require_choice("output_encoding", encoding, unicode.OUTPUT_ENCODINGS)
    return REPLACEMENT_CHARACTER if encoding == "UTF-8" and replacement in SURROGATES else replacement


def _decode(
    context: LoweringContext, strings: Value, errors: str, replacement: int, controls: bool, strict_controls: bool
) -> tuple[Value, Value, Value]:
    """Gives row splits, code points and offsets. `controls` replaces those, and `strict_controls` makes them errors."""
    texts, is_strict = hlo.reshape(strings, [strings.size]), errors == "strict"
    counts, is_clean = unicode.CountCodePoints(
        (texts,), replacement, strict_controls if is_strict else controls
    ).unpack()
    if is_strict:
        check_elements(is_clean, "found a string that is not well-formed UTF-8, ", texts, ",")
    rows = Partition.of_lengths(counts)
    count = rows.count(context, texts.size * _LIKELY_CHARACTERS)
    points, offsets = unicode.DecodeUtf8((texts, rows.splits), replacement, controls, count).unpack()
    return rows.splits, points, offsets


def _decode_on_host(
    strings: Array, encoding: str, errors: str, replacement: int, controls: bool, strict_controls: bool
) -> unicode.Decoded:
    try:
        codec = codecs.lookup(encoding).name
        # Without a byte order mark, ICU reads these as big-endian, and Python in the machine's order.
        unmarked = f"{codec}-be" if codec in _BYTE_ORDER_MARKS else codec
        marks = _BYTE_ORDER_MARKS.get(codec, ())
        texts = [
            x.decode(codec if x.startswith(marks) else unmarked, unicode.MARK_MALFORMED) for x in elements(strings)
        ]
        decoded = unicode.code_points(texts, codec, replacement, controls)
    except (LookupError, ValueError):
        raise InvalidArgumentError(f"cannot decode the encoding {encoding!r}") from None
    if errors == "strict":
        checked = decoded if controls == strict_controls else unicode.code_points(texts, codec, DROP, strict_controls)
        for index in np.flatnonzero(~checked.is_clean):
            raise InvalidArgumentError(f"found a string that is not well-formed {encoding} at index {index}")
    return decoded


def _register_decode(name: str, outputs: int) -> None:
    @op(name, _DECODE, outputs=_DECODED[:outputs])
    def decode(
        strings: Value,
        *,
        errors: str,
        replacement_char: int,
        replace_control_characters: bool,
        Tsplits: DType,
        context: LoweringContext,
    ) -> list[Value]:
        replacement = _replacement(errors, replacement_char)
        splits, *rest = _decode(context, strings, errors, replacement, replace_control_characters, False)
        return [hlo.convert(splits, Tsplits), *rest][:outputs]

    @host_op(name)
    def decode_on_host(
        strings: Array,
        *,
        input_encoding: str,
        errors: str,
        replacement_char: int,
        replace_control_characters: bool,
        Tsplits: DType,
    ) -> list[Array]:
        replacement = _replacement(errors, replacement_char)
        decoded = _decode_on_host(strings, input_encoding, errors, replacement, replace_control_characters, False)
        return [decoded.splits.astype(Tsplits), decoded.points, decoded.offsets][:outputs]

    @host_op.shapes(name, when=_is_other_encoding)
    def decoded_shapes(strings: Value) -> list[ResultShape]:
        count = Unknown(strings.size * _LIKELY_CHARACTERS)
        shapes: list[ResultShape] = [[strings.size + 1], [count], [count]]
        return shapes[:outputs]


_register_decode("UnicodeDecode", 2)
_register_decode("UnicodeDecodeWithOffsets", 3)


@op(
    "UnicodeEncode",
    inputs=["input_values: int32", "input_splits: Tsplits"],
    outputs=["output: string"],
    attrs={**_ON_ERROR, "Tsplits": I64},
    Tsplits=INDICES,
)
def unicode_encode(points: Value, splits: Value, *, errors: str, output_encoding: str, replacement_char: int) -> Value:
    require_rank("input_values", points, 1)
    rows = Partition.checked("input_splits", splits)
    rows.check_total("input_splits", points.size)
    if errors == "strict":
        is_valid = (points >= 0) & (points < SURROGATES.start) | (points >= SURROGATES.stop) & (
            points <= LAST_CODE_POINT
        )
        check_elements(is_valid, "found a number that is no Unicode character, ", points, ",")
    replacement = _replacement_in(output_encoding, _replacement(errors, replacement_char))
    return unicode.EncodeCodePoints((points, rows.splits), output_encoding, replacement)


@op("UnicodeTranscode", inputs=["input: string"], outputs=["output: string"], attrs=_DECODING)
def unicode_transcode(
    strings: Value,
    *,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    context: LoweringContext,
) -> Value:
    replacement = _replacement_in(output_encoding, _replacement(errors, replacement_char))
    controls = replace_control_characters
    splits, points, _ = _decode(context, strings, errors, replacement, controls, controls)
    return hlo.reshape(unicode.EncodeCodePoints((points, splits), output_encoding, replacement), strings.shape)


@host_op("UnicodeTranscode")
def transcode_on_host(
    strings: Array,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    replacement = _replacement_in(output_encoding, _replacement(errors, replacement_char))
    controls = replace_control_characters
    decoded = _decode_on_host(strings, input_encoding, errors, replacement, controls, controls)
    return unicode.encoded(decoded.points, decoded.splits, output_encoding, replacement).reshape(strings.shape)


@host_op.shapes("UnicodeTranscode", when=_is_other_encoding)
def transcoded_shape(strings: Value) -> ResultShape:
    return strings.shape
