"""Replaces the characters of a class, as a regular expression such as `[!?]` or `[^a-z]+` would."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import Type

# A character beyond ASCII, as RE2 has it: some overlong forms and the surrogates count too.
WIDE_CHARACTER = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"


class CharacterClass(NamedTuple):
    members: bytes  # those in ASCII
    has_wide: bool  # whether it holds all other characters, or none
    repeats: bool  # whether a run of them is one match

    def regex(self) -> re.Pattern[bytes]:
        choices = [b"[%s]" % re.escape(self.members)] * bool(self.members) + [WIDE_CHARACTER] * self.has_wide
        return re.compile(b"(?:%s)%s" % (b"|".join(choices) or b"(?!)", b"++" * self.repeats))


class ReplaceCharacters(Routine):
    characters: CharacterClass
    replacement: bytes
    everywhere: bool  # or only the first match in each string

    def infer(self) -> Type:
        need(self.operands[0].dtype == STRING, "cannot replace characters in {}", self.operands[0].type)
        return self.operands[0].type

    def evaluate(self, *operands: Array) -> Array:
        regex, literal = self.characters.regex(), self.replacement.replace(b"\\", rb"\\")
        replaced = (regex.sub(literal, text, count=0 if self.everywhere else 1) for text in operands[0].flat)
        return np.fromiter(replaced, STRING).reshape(self.shape)
