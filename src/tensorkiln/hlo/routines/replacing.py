"""Replaces the characters of a class, as a regular expression such as `[!?]` or `[^a-z]+` would."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import STRING, Array
from tensorkiln.hlo import code_points
from tensorkiln.hlo.code_points import CodePointTable
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import Type

# A character beyond ASCII, as RE2 has it: some overlong forms and the surrogates count too.
WIDE_CHARACTER = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"


class CharacterClass(NamedTuple):
    members: bytes  # those in ASCII
    has_wide: bool  # whether it holds all other characters, or none
    repeats: bool  # whether a run of them is one match
    some_wide: CodePointTable = b""  # if it holds only some of the others

    def replace(self, text: bytes, replacement: bytes, everywhere: bool) -> tuple[bytes, int]:
        """Also gives the number of matches."""
        literal, count = replacement.replace(b"\\", rb"\\"), 0 if everywhere else 1
        if not self.some_wide:
            return _of_bytes(self).subn(literal, text, count)
        decoded, literal_text = (x.decode(errors="surrogateescape") for x in (text, literal))
        result, matches = _of_characters(self).subn(literal_text, decoded, count)
        return result.encode(errors="surrogateescape"), matches


@lru_cache(maxsize=256)
def _of_bytes(it: CharacterClass) -> re.Pattern[bytes]:
    choices = [b"[%s]" % re.escape(it.members)] * bool(it.members) + [WIDE_CHARACTER] * it.has_wide
    return re.compile(b"(?:%s)%s" % (b"|".join(choices) or b"(?!)", b"++" * it.repeats))


@lru_cache(maxsize=256)
def _of_characters(it: CharacterClass) -> re.Pattern[str]:
    runs = re.finditer(b"\1+", code_points.unpacked(it.some_wide))
    ranges = "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs)
    return re.compile(f"[{re.escape(it.members.decode())}{ranges}]{'+' * it.repeats}")


class ReplaceCharacters(Routine):
    characters: CharacterClass
    replacement: bytes
    everywhere: bool  # or only the first match in each string

    def infer(self) -> Type:
        need(self.operands[0].dtype == STRING, "cannot replace characters in {}", self.operands[0].type)
        return self.operands[0].type

    def evaluate(self, *operands: Array) -> Array:
        replaced = (self.characters.replace(x, self.replacement, self.everywhere)[0] for x in operands[0].flat)
        return np.fromiter(replaced, STRING).reshape(self.shape)
