"""What generated code knows of CPython's and NumPy's C interfaces. Both keep these layouts from release to release."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64

IS_FREE_THREADED = "t" in sys.abiflags
OBJECT = k.pointer_to(I64)
TYPE = object.__basicsize__ // 8 - 1  # the last word of an object's header
CONTIGUOUS_AND_ALIGNED = 0x101  # in an array's flags
METH_O, METH_FASTCALL = 0x08, 0x80


class ArrayField(IntEnum):
    """The words of a NumPy array."""

    DATA = TYPE + 1
    RANK = auto()
    SHAPE = auto()
    STRIDES = auto()
    BASE = auto()
    DTYPE = auto()
    FLAGS = auto()


def array_int(array: k.Pointer, field: ArrayField) -> k.Number:
    """A field that is a C int."""
    return k.convert((array + int(field)).cast(I32)[0], I64)


def release(x: k.Pointer) -> None:
    k.call("Py_DecRef", x)


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Method(ctypes.Structure):
    """A PyMethodDef, which must outlive the functions that are made from it."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))

    def bound_to(self, owner: object) -> Callable[..., Any]:
        function: Callable[..., Any] = _new_function(ctypes.addressof(self), owner, None)
        return function
