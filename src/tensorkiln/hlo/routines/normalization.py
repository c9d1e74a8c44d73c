"""Unicode's normal forms, by Python's tables. Malformed bytes pass through."""

from __future__ import annotations

import re
import unicodedata
from itertools import groupby

import numpy as np

from tensorkiln.dtypes import STRING, Array
from tensorkiln.hlo.routines.strings import OfEachString
from tensorkiln.support import memory

# The default ignorable code points, which folding drops.
_IGNORABLE = re.compile(
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f"
    "\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_MAX_GROWTH = 11  # of a string's bytes


def decomposed(text: str, is_compatible: bool, folds: bool) -> str:
    """Takes one character, or several with a NUL between them."""
    text = unicodedata.normalize("NFKD" if is_compatible else "NFD", text)
    return _IGNORABLE.sub("", unicodedata.normalize("NFKD", text.casefold())) if folds else text


def normalized(text: str, is_compatible: bool, composes: bool, folds: bool = False) -> str:
    parts = "".join(decomposed(character, is_compatible, folds) for character in text)
    # Python's own ordering takes quadratic time for a long run of marks.
    runs = groupby(parts, lambda character: unicodedata.combining(character) > 0)
    ordered = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", ordered) if composes else ordered


class Normalize(OfEachString):
    """Gives NFD, NFC, NFKD or NFKC. With all three attributes set, it gives NFKC_Casefold."""

    is_compatible: bool
    composes: bool
    folds: bool

    def evaluate(self, *operands: Array) -> Array:
        def change(text: bytes) -> bytes:
            if text.isascii():
                return text.lower() if self.folds else text
            result = normalized(text.decode(errors="surrogateescape"), self.is_compatible, self.composes, self.folds)
            return result.encode(errors="surrogateescape")

        memory.require_strings(operands[0].size, _MAX_GROWTH * sum(map(len, operands[0].flat)))
        return np.fromiter(map(change, operands[0].flat), STRING).reshape(self.shape)
