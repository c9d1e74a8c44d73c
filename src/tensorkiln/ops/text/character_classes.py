"""Recognises patterns that are only classes of characters, which compile. RE2 still decides what is in a class."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import BOOL, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import code_points
from tensorkiln.hlo.routines.unicode import SURROGATES
from tensorkiln.ops.text.patterns import compiled

# One character or class, perhaps repeated, and what follows it.
_CHOICE = re.compile(
    r"""(?P<members>
            \[ \^?+ (?: (?<!-) \[:\^?[a-z]+:\] | \\[^QE] | \[(?!:) | [^\\\[\]] )++ \]
          | \\[pP] (?: \{\^?\w+\} | [A-Z] )
          | \\x (?: \{[0-9a-fA-F]+\} | [0-9a-fA-F]{2} )
          | \\[dswDSWafnrtv\W]
          | [^\\\[\](){}.^$|?*+]
        ) (?P<repeats> \+ )? (?: \|(?!\Z) | \Z )""",
    re.VERBOSE,
)
_MAX_CLASSES = 8


class Choice(NamedTuple):
    members: Array  # a bool for each code point
    repeats: bool


@cache
def all_characters() -> bytes:
    """Gives the UTF-8 of every code point in turn, with the surrogates as RE2 reads them."""
    text = np.arange(code_points.COUNT, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return text.encode(errors="surrogatepass")


def point_at(offset: int) -> int:
    """Gives the code point that starts at an offset in `all_characters`."""
    for size, first, start in (4, 0x10000, 0x2F780), (3, 0x800, 0xF80), (2, 0x80, 0x80):
        if offset >= start:
            return first + (offset - start) // size
    return offset


def members_of(pattern: str) -> Array:
    """Takes a pattern that matches one character."""
    members, runs = np.zeros(code_points.COUNT, BOOL), compiled(f"(?:{pattern})+".encode())
    for run in runs.finditer(all_characters()):
        members[point_at(run.start()) : point_at(run.end())] = True
    return members


@lru_cache(maxsize=16)
def as_choices(pattern: bytes) -> tuple[Choice, ...] | None:
    r"""Reads a pattern such as `\s+|\p{P}|[!-/]`, and joins neighbours that do not repeat.

    It leaves to RE2 a class that holds a surrogate or the last code point, since that may match malformed bytes too.
    """
    try:
        text, found = pattern.decode(), list[re.Match[str]]()
        while (start := found[-1].end() if found else 0) < len(text):
            if not (choice := _CHOICE.match(text, start)):
                return None
            found.append(choice)
        classes: list[tuple[str, bool]] = []
        for repeats, group in groupby(found, lambda choice: bool(choice["repeats"])):
            members = [choice["members"] for choice in group]
            classes += ((x, repeats) for x in (members if repeats else ["|".join(members)]))
        if len(classes) > _MAX_CLASSES:
            return None
        choices = tuple(Choice(members_of(members), repeats) for members, repeats in classes)
    except (UnicodeDecodeError, InvalidArgumentError):
        return None
    return (
        None if any(x.members[-1] or x.members[SURROGATES.start : SURROGATES.stop].any() for x in choices) else choices
    )
