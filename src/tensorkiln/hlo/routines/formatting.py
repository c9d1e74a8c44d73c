"""Numbers as text."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import F32, F64, I64, STRING, U64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support import memory

FLAGS = ("", *" +-0#")
_CONVERSIONS = {I64: "d", U64: "u", F32: "efg", F64: "efg", STRING: "s"}


class FormatValues(Routine):
    """Formats each element as C's printf does in the "C" locale."""

    flag: str
    width: int
    precision: int  # of floats
    conversion: str

    def infer(self) -> Type:
        (x,) = self.operands
        valid = self.conversion in tuple(_CONVERSIONS.get(x.dtype, "")) and self.flag in FLAGS
        need(valid and min(self.width, self.precision) >= 0, "cannot format {} as {}", x.type, self.template)
        return TensorType(STRING, x.shape)

    @property
    def template(self) -> str:
        return f"%{self.flag}{self.width or ''}{f'.{self.precision}' * (self.conversion in 'efg')}{self.conversion}"

    @property
    def plus(self) -> str:
        """What stands in the place of a minus sign."""
        return self.flag if self.flag in "+ " and self.conversion not in "us" else ""

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        longest = max(self.width, self.precision)
        memory.require_strings(x.size, (x.size + 3) * longest if x.size else 0)  # Formatting one takes three copies.
        is_signless = self.flag in "+ " and not self.plus
        template = (self.template.replace(self.flag, "", 1) if is_signless else self.template).encode()

        def format_one(value: float | bytes) -> bytes:
            if isinstance(value, bytes) or math.isfinite(value):
                return template % value
            # Python would drop a NaN's sign, and pad with zeros.
            text = f"{'-' if math.copysign(1, value) < 0 else self.plus}{abs(value)}".encode()
            return text.ljust(self.width) if self.flag == "-" else text.rjust(self.width)

        return np.fromiter(map(format_one, x.ravel().tolist()), STRING).reshape(x.shape)
