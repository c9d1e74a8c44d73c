"""Joining, cutting and rewriting strings of bytes."""

from __future__ import annotations

import math

from tensorkiln import hlo
from tensorkiln.dtypes import I32, I64, INDICES, Array
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.base64 import DecodeBase64, EncodeBase64
from tensorkiln.hlo.routines.casing import ChangeCase
from tensorkiln.hlo.routines.strings import JoinSegments, JoinStrings, MeasureStrings, StripStrings, Substrings
from tensorkiln.ops.element_checks import check_elements
from tensorkiln.ops.host_arrays import attribute_bytes, elements
from tensorkiln.ops.operands import check_indices, distinct_axes, size_scalar, valid_shape
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__, cpu_only=True)

_UNARY = Signature(inputs=["input: string"], outputs=["output: string"])
_MAX_JOINED_INLINE = 8


def _counts_characters(unit: str) -> bool:
    require_choice("unit", unit, ("BYTE", "UTF8_CHAR"))
    return unit == "UTF8_CHAR"


@op("StringLength", inputs=["input: string"], outputs=["output: int32"], attrs={"unit": "BYTE"})
def string_length(strings: Value, *, unit: str) -> Value:
    return MeasureStrings((strings,), _counts_characters(unit))


@op("StringStrip", _UNARY)
def string_strip(strings: Value) -> Value:
    return StripStrings((strings,))


def _register_case(name: str, to_upper: bool) -> None:
    @op(name, _UNARY, attrs={"encoding": ""})
    def change_case(strings: Value, *, encoding: str) -> Value:
        require(encoding in ("", "utf-8"), f"encoding is {encoding!r}, but must be 'utf-8' or empty")
        return ChangeCase((strings,), to_upper, bool(encoding))


_register_case("StringLower", to_upper=False)
_register_case("StringUpper", to_upper=True)


@op("EncodeBase64", _UNARY, attrs={"pad": False})
def encode_base64(strings: Value, *, pad: bool) -> Value:
    return EncodeBase64((strings,), pad)


@op("DecodeBase64", _UNARY)
def decode_base64(strings: Value) -> Value:
    decoded, is_valid = DecodeBase64((strings,)).unpack()
    check_elements(is_valid, "found a string that is not web-safe base64, ", strings, ",")
    return decoded


def _join_along(strings: Value, axes: list[int], separator: bytes) -> Value:
    """Joins along `axes`, of which the last varies fastest."""
    kept = [axis for axis in range(strings.rank) if axis not in axes]
    shape = [strings.shape[axis] for axis in kept]
    rows, length = math.prod(shape), math.prod(strings.shape[axis] for axis in axes)
    pieces = hlo.reshape(hlo.transpose(strings, kept + axes), [rows * length, 1])
    ids = hlo.reshape(hlo.iota(I64, [rows, length]), [rows * length])
    return hlo.reshape(JoinSegments((pieces, ids), rows, separator, True), shape)


@op("StringJoin", inputs=["inputs: N * string"], outputs=["output: string"], attrs={"separator": ""})
def string_join(inputs: list[Value], *, separator: str) -> Value:
    shape = next((x.shape for x in inputs if x.rank), ())
    for x in inputs:
        require_shape("each input that is no scalar", x, shape if x.rank else ())
    if len(inputs) > _MAX_JOINED_INLINE:  # JoinStrings has code for each operand.
        return _join_along(hlo.stack([hlo.broadcast_to(x, shape) for x in inputs]), [0], attribute_bytes(separator))
    return JoinStrings(tuple(inputs), attribute_bytes(separator)) if inputs else hlo.constant(b"")


@op(
    "ReduceJoin",
    inputs=["inputs: string", "reduction_indices: int32"],
    outputs=["output: string"],
    attrs={"keep_dims": False, "separator": ""},
    constants=["reduction_indices"],
)
def reduce_join(strings: Value, reduction_indices: Array, *, keep_dims: bool, separator: str) -> Value:
    axes = distinct_axes(elements(reduction_indices), strings.rank)[::-1]  # The first axis given varies fastest.
    joined = _join_along(strings, axes, attribute_bytes(separator))
    return (
        hlo.reshape(joined, [1 if i in axes else size for i, size in enumerate(strings.shape)]) if keep_dims else joined
    )


@op(
    "UnsortedSegmentJoin",
    inputs=["inputs: string", "segment_ids: Tindices", "num_segments: Tnumsegments"],
    outputs=["output: string"],
    attrs={"separator": "", "Tnumsegments": I32},
    constants=["num_segments"],
    sizes=["num_segments"],
)
def unsorted_segment_join(strings: Value, segment_ids: Value, num_segments: Array, *, separator: str) -> Value:
    require_rank("num_segments", num_segments, 0)
    require_shape("segment_ids", segment_ids, strings.shape[: segment_ids.rank])
    segments, inner = size_scalar("num_segments", num_segments), strings.shape[segment_ids.rank :]
    shape = valid_shape("the result's shape", [segments, *inner])
    check_indices(segment_ids, segments, "segment id")
    ids = hlo.reshape(hlo.convert(segment_ids, I64), [segment_ids.size])
    gap = attribute_bytes(separator).partition(b"\0")[0]  # TensorFlow appends it as a C string.
    joined = JoinSegments((hlo.reshape(strings, [ids.size, math.prod(inner)]), ids), segments, gap, False)
    return hlo.reshape(joined, shape)


@op(
    "Substr",
    inputs=["input: string", "pos: T", "len: T"],
    outputs=["output: string"],
    attrs={"unit": "BYTE"},
    T=INDICES,
)
def substr(strings: Value, positions: Value, lengths: Value, *, unit: str) -> Value:
    require_shape("len", lengths, positions.shape)
    shape = hlo.broadcast_shapes(strings.shape, positions.shape)
    operands = strings, hlo.convert(positions, I64), hlo.convert(lengths, I64)
    strings, positions, lengths = (hlo.broadcast_to(x, shape) for x in operands)
    parts, exists = Substrings((strings, positions, lengths), _counts_characters(unit)).unpack()
    check_elements(exists, "pos ", positions, " is out of range for the string ", strings)
    return parts
