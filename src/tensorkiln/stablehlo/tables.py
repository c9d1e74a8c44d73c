"""The strings, attributes and types of a bytecode file. Each entry is decoded once, when it is first used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.limits import MAX_MODULE_ITEMS, MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.stablehlo.cursor import Cursor, entry
from tensorkiln.stablehlo.module import Attribute, Mark, Tensor, Tuple, Type, Unsupported, damaged, require_depth

# VHLO's codes of types. An element type is read as a scalar tensor.
_DTYPES = {
    **{0: dtypes.BOOL, 2: dtypes.BF16, 3: dtypes.F16, 4: dtypes.F32, 5: dtypes.F64, 9: dtypes.I64},
    **{11: dtypes.I8, 12: dtypes.I16, 13: dtypes.I32, 14: dtypes.I64},
    **{16: dtypes.U8, 17: dtypes.U16, 18: dtypes.U32, 19: dtypes.U64},
}
_UNSUPPORTED = {
    **dict.fromkeys([6, 7, 27, 28, 29, 35, 36, 40], "float8"),
    **dict.fromkeys([24, 30], "quantized"),
    **{10: "int4", 15: "uint4", 31: "int2", 32: "uint2", 34: "tf32", 37: "float4", 38: "float6", 39: "float6"},
}
_COMPLEX, _RANKED, _RANKED_WITH_BOUNDS, _TOKEN, _TUPLE, _UNRANKED = 1, 20, 21, 22, 23, 25
_COMPLEX_OF = {dtypes.F32: dtypes.C64, dtypes.F64: dtypes.C128}
_OPEN_SIZE = -(1 << 63)

# The codes of attributes, by dialect.
_KINDS = {
    "builtin": {0: "array", 1: "dictionary", 2: "string"},
    "vhlo": {1: "array", 2: "boolean", 6: "dictionary", 8: "number", 9: "number", 14: "string", 15: "tensor"},
}
_ENUMERATIONS = {
    3: ("EQ", "NE", "GE", "GT", "LE", "LT"),
    4: ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"),
    7: ("FFT", "IFFT", "RFFT", "IRFFT"),
    12: ("DEFAULT", "THREE_FRY", "PHILOX"),
    13: ("", "UNIFORM", "NORMAL"),
    16: ("", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"),
}


class Strings:
    def __init__(self, section: Cursor) -> None:
        lengths = [section.number() for _ in section.items()]
        self._parts = [section.take(length)[:-1] for length in reversed(lengths)]
        self._decoded: dict[int, str] = {}

    def __getitem__(self, index: int) -> str:
        if index not in self._decoded:
            self._decoded[index] = str(entry(self._parts, index), "utf-8", "replace")
        return self._decoded[index]


class _Entry(NamedTuple):
    dialect: str | None  # None if it is stored as text
    content: Cursor


def _require_few(count: int, what: str) -> None:
    if count > MAX_MODULE_ITEMS:
        raise ResourceExhaustedError(f"its StableHLO module has {what} of over {MAX_MODULE_ITEMS} items")


class Tables:
    def __init__(self, strings: Strings, dialects: Sequence[str], offsets: Cursor, contents: Cursor) -> None:
        attribute_count, type_count = offsets.number(), offsets.number()
        entries = []
        while offsets.remaining:
            dialect = entry(dialects, offsets.number())
            for _ in offsets.items():
                length, is_encoded = offsets.flagged()
                entries.append(_Entry(dialect if is_encoded else None, contents.part(length)))
        if len(entries) != attribute_count + type_count:
            raise damaged(f"it has {len(entries)} attributes and types, but announces {attribute_count + type_count}")
        self._strings = strings
        self._attribute_entries, self._type_entries = entries[:attribute_count], entries[attribute_count:]
        self._attributes: dict[int, Attribute] = {}
        self._types: dict[int, Type] = {}

    def type(self, index: int, level: int = 0) -> Type:
        if index not in self._types:
            require_depth(level)
            dialect, content = entry(self._type_entries, index)
            self._types[index] = self._read_type(content.copy(), level + 1) if dialect == "vhlo" else Mark.FOREIGN
        return self._types[index]

    def attribute(self, index: int, level: int = 0) -> Attribute:
        if index not in self._attributes:
            require_depth(level)
            dialect, content = entry(self._attribute_entries, index)
            is_known = dialect is not None and dialect in _KINDS
            self._attributes[index] = (
                self._read_attribute(str(dialect), content.copy(), level + 1) if is_known else None
            )
        return self._attributes[index]

    def _read_type(self, at: Cursor, level: int) -> Type:
        code = at.number()
        if code in _DTYPES:
            return Tensor(_DTYPES[code], ())
        if code == _TOKEN:
            return Mark.TOKEN
        if code == _TUPLE:
            elements = tuple(self.type(at.number(), level) for _ in at.items())
            inner = [x for x in elements if isinstance(x, Tuple)]
            count, depth = len(elements) + sum(x.count for x in inner), 1 + max((x.depth for x in inner), default=0)
            _require_few(count, "a tuple")
            require_depth(depth)
            return Tuple(elements, count, depth)
        if code not in (_COMPLEX, _RANKED, _RANKED_WITH_BOUNDS, _UNRANKED):
            return Unsupported(_UNSUPPORTED.get(code, f"number {code}"))
        if code == _RANKED_WITH_BOUNDS:
            at.number()
        shape = _read_shape(at) if code in (_RANKED, _RANKED_WITH_BOUNDS) else None
        element = self.type(at.number(), level)
        if not isinstance(element, Tensor):
            return element if isinstance(element, Unsupported) else Unsupported("tensor of what is no number")
        if code != _COMPLEX:
            return Tensor(element.dtype, shape)
        dtype = _COMPLEX_OF.get(element.dtype)
        return Unsupported(f"complex {element.dtype}") if dtype is None else Tensor(dtype, ())

    def _read_attribute(self, dialect: str, at: Cursor, level: int) -> Attribute:
        code = at.number()
        if dialect == "vhlo" and code in _ENUMERATIONS:
            return entry(_ENUMERATIONS[code], at.number())
        match _KINDS[dialect].get(code):
            case "string":
                return self._strings[at.number()]
            case "boolean":
                return bool(at.number())
            case "array":
                return tuple(self.attribute(at.number(), level) for _ in at.items())
            case "dictionary":
                _require_few(len(items := at.items()), "a dictionary")
                pairs = [(self.attribute(at.number(), level), self.attribute(at.number(), level)) for _ in items]
                return {name: value for name, value in pairs if isinstance(name, str)}
            case "number" if isinstance(type := self.type(at.number()), Tensor):
                return _read_number(at, type)
            case "tensor" if isinstance(type := self.type(at.number()), Tensor):
                return _as_array(at.take(at.number()), type)
        return None


def _read_shape(at: Cursor) -> tuple[int | None, ...]:
    if len(axes := at.items()) > MAX_RANK:
        raise ResourceExhaustedError(
            f"its StableHLO module has {len(axes)} axes in a tensor, but the limit is {MAX_RANK}"
        )
    sizes = [at.signed() for _ in axes]
    if any(_OPEN_SIZE < size < 0 for size in sizes):
        raise damaged(f"a tensor has the shape {sizes}")
    # Those of an empty tensor count too, since NumPy multiplies them.
    if math.prod(size for size in sizes if size > 0) > MAX_TENSOR_BYTES:
        limit = MAX_TENSOR_BYTES >> 30
        raise ResourceExhaustedError(f"its StableHLO module has the shape {sizes}, but a tensor's limit is {limit} GiB")
    return tuple(None if size < 0 else size for size in sizes)


def _read_number(at: Cursor, type: Tensor) -> int | float:
    if type.dtype not in dtypes.REALS:
        raise damaged(f"a number has the type {type.dtype}")
    width = type.dtype.itemsize
    bits = (at.byte() if width == 1 else at.signed()) % (1 << 8 * width)
    (number,) = np.frombuffer(bits.to_bytes(width, "little"), type.dtype)
    return int(number) if type.dtype in dtypes.INTEGERS else float(number)


def _as_array(data: memoryview, type: Tensor) -> Array:
    """Decodes a dense tensor. One element may stand for all, and then takes no more memory."""
    shape = tuple(size for size in type.shape or () if size is not None)
    count, dtype = math.prod(shape), type.dtype
    if shape != type.shape:
        raise damaged("a constant has no fixed shape")
    if dtype == dtypes.BOOL and count > 1 and len(data) == (count + 7) // 8:
        data = np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little").data
    if len(data) not in (dtype.itemsize, count * dtype.itemsize):
        raise damaged(f"a constant of {count} {dtypes.name(dtype)} values has {len(data)} bytes")
    flat = np.frombuffer(data, np.uint8) != 0 if dtype == dtypes.BOOL else np.frombuffer(data, dtype)
    flat = np.require(flat, requirements=["A"])
    return np.broadcast_to(flat.reshape(shape if flat.size == count else ()), shape)
