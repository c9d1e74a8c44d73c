"""Element types. Every layer uses NumPy's dtypes; this module names them and groups them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)
STRING: DType = np.dtype(object)  # the elements are bytes
# No array has these dtypes. They stand for TensorFlow's handle types in attributes and signatures.
RESOURCE: DType = np.dtype([("resource", object)])
VARIANT: DType = np.dtype([("variant", object)])

SIGNED = frozenset({I8, I16, I32, I64})
UNSIGNED = frozenset({U8, U16, U32, U64})
INTEGERS = SIGNED | UNSIGNED
INDICES = frozenset({I32, I64})
NARROW_FLOATS = frozenset({F16, BF16})
FLOATS = NARROW_FLOATS | {F32, F64}
COMPLEX = frozenset({C64, C128})
INEXACT = FLOATS | COMPLEX
REALS = INTEGERS | FLOATS
NUMBERS = REALS | COMPLEX
PLAIN = NUMBERS | {BOOL}
ALL = PLAIN | {STRING}


def name(dtype: DType) -> str:
    """TensorFlow's name for `dtype`."""
    return "string" if dtype == STRING else dtype.names[0] if dtype.names else dtype.name


def unsigned(dtype: DType) -> DType:
    """The unsigned integer type of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def signed(dtype: DType) -> DType:
    """The signed integer type of the same size."""
    return np.dtype(f"i{dtype.itemsize}")


def real_part(dtype: DType) -> DType:
    """The type of a complex type's parts; any other type is returned as it is."""
    return {C64: F32, C128: F64}.get(dtype, dtype)


def finfo(dtype: DType) -> Any:
    """As `np.finfo`, which does not know bfloat16."""
    return ml_dtypes.finfo(dtype)


def lowest(dtype: DType) -> Any:
    """The identity of maximum."""
    return False if dtype == BOOL else np.iinfo(dtype).min if dtype in INTEGERS else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of minimum."""
    return True if dtype == BOOL else np.iinfo(dtype).max if dtype in INTEGERS else np.inf


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"", object) if dtype == STRING else np.zeros(shape, dtype)
