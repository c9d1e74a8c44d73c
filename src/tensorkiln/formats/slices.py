"""Locates and joins the parts of a partitioned variable. TensorFlow has three notations for where a part lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.formats.messages import Message
from tensorkiln.formats.tensors import Shape
from tensorkiln.support.buffers import aligned_empty

Region = tuple[slice, ...]
Extents = Sequence[tuple[int, int]]  # a start and a length on each axis
_WHOLE_AXIS = (0, -1)


class Sliced(NamedTuple):
    """Parts of a tensor, each with its region."""

    shape: Shape
    parts: Sequence[tuple[Region, Array]]


def as_sliced(value: Array | Sliced) -> Sliced:
    if isinstance(value, Sliced):
        return value
    return Sliced(value.shape, [(tuple(slice(0, size) for size in value.shape), value)])


def slice_fields(region: Region) -> dict[str, list[dict[str, int]]]:
    return {"extent": [{"start": axis.start, "length": axis.stop - axis.start} for axis in region]}


def extents_of(proto: Message) -> Extents:
    return [(extent.start, extent.length) if extent.HasField("length") else _WHOLE_AXIS for extent in proto.extent]


def region_of(extents: Extents, shape: Shape) -> Region:
    region = tuple(
        slice(start, size if length == -1 else start + length) for (start, length), size in zip(extents, shape)
    )
    if len(extents) != len(shape) or not all(0 <= s.start <= s.stop <= size for s, size in zip(region, shape)):
        raise InvalidArgumentError(f"the slice {list(extents)} does not lie in a tensor of shape {shape}")
    return region


def shape_of(region: Region) -> Shape:
    return tuple(axis.stop - axis.start for axis in region)


def parse_spec(spec: bytes) -> tuple[Shape, Region]:
    """Reads a saver's "6 4 2,2:-": rows 2 and 3 of a tensor of shape (6, 4)."""
    try:
        *sizes, axes = spec.split()
        shape = tuple(map(int, sizes))
        pairs = [_WHOLE_AXIS if axis == b"-" else axis.split(b",") for axis in axes.split(b":")]
        return shape, region_of([(int(start), int(length)) for start, length in pairs], shape)
    except ValueError:
        raise InvalidArgumentError(f"{spec!r} is not a shape and a slice") from None


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Makes the key of a part in a V2 checkpoint's index, in TensorFlow's order-preserving code."""
    escaped = b"\0\xff".join(piece.replace(b"\xff", b"\xff\0") for piece in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(number) for extent in extents for number in extent)


def _ordered(number: int) -> bytes:
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    marker = ((1 << size) - 1) << 7 * size  # as many leading ones as there are bytes
    return ((number % (1 << 8 * size)) ^ marker).to_bytes(size, "big")


def cut(name: str, sliced: Sliced, region: Region) -> Array:
    """Gives one region of a tensor, which the parts must cover."""

    def within(outer: Region, inner: Region) -> Region:
        return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner))

    pieces = []
    for stored, part in sliced.parts:
        common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(stored, region))
        if all(axis.start <= axis.stop for axis in common):
            pieces.append((within(region, common), part[within(stored, common) or ...]))
    return assemble(name, shape_of(region), pieces)


def assemble(name: str, shape: Shape, parts: Sequence[tuple[Region, Array]]) -> Array:
    """Joins parts, which must cover each element once, into the whole tensor."""
    if not parts or sum(part.size for _, part in parts) != math.prod(shape):
        raise InvalidArgumentError(f"the slices of {name!r} do not add up to a tensor of shape {shape}")
    whole, covered = aligned_empty(shape, parts[0][1].dtype), np.zeros(shape, bool)
    for region, part in parts:
        if part.shape != shape_of(region) or part.dtype != whole.dtype:
            raise InvalidArgumentError(
                f"a part of {name!r} has shape {part.shape}, but its slice has {shape_of(region)}"
            )
        whole[region or ...], covered[region] = part, True
    if not covered.all():
        raise InvalidArgumentError(f"the slices of {name!r} overlap")
    return whole
