"""Lower and upper case."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import STRING, Array
from tensorkiln.hlo.routines.strings import OfEachString


class ChangeCase(OfEachString):
    """Changes the ASCII letters, or with `is_utf8` all, by Unicode's rules for no language.

    Such text ends at its first NUL, and malformed bytes in it become U+FFFD.
    """

    to_upper: bool
    is_utf8: bool

    def evaluate(self, *operands: Array) -> Array:
        def of_utf8(text: bytes) -> bytes:
            characters = text.partition(b"\0")[0].decode(errors="replace")
            return (characters.upper() if self.to_upper else characters.lower()).encode()

        change = of_utf8 if self.is_utf8 else bytes.upper if self.to_upper else bytes.lower
        return np.fromiter(map(change, operands[0].flat), STRING).reshape(self.shape)
