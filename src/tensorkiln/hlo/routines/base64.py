"""Base64 in its web-safe alphabet, which ends with `-` and `_`."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import BOOL, STRING, Array
from tensorkiln.hlo.routines.strings import OfEachString
from tensorkiln.hlo.types import TensorType, TupleType, Type

_WELL_FORMED = re.compile(rb"(?:[\w-]{4})*+(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")


class EncodeBase64(OfEachString):
    pads: bool

    def evaluate(self, *operands: Array) -> Array:
        dropped = b"" if self.pads else b"="
        texts = (base64.urlsafe_b64encode(x).rstrip(dropped) for x in operands[0].flat)
        return np.fromiter(texts, STRING).reshape(self.shape)


class DecodeBase64(OfEachString):
    """Also tells whether each string is well formed, with or without its padding. The others give an empty one."""

    def infer(self) -> Type:
        return TupleType((super().infer(), TensorType(BOOL, self.operands[0].shape)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        (strings,) = operands
        flags = [bool(_WELL_FORMED.fullmatch(x)) for x in strings.flat]
        decoded = (base64.urlsafe_b64decode(x + b"==") if flag else b"" for x, flag in zip(strings.flat, flags))
        return np.fromiter(decoded, STRING).reshape(strings.shape), np.array(flags, BOOL).reshape(strings.shape)
