"""Reads the common part of RE2's syntax as a tree over bytes. RE2 still decides what is in a class."""

from __future__ import annotations

import re
from collections import defaultdict
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.text.character_classes import members_of
from tensorkiln.ops.text.patterns import compiled
from tensorkiln.support.records import dataclass

_FLAGS = re.compile(r"(?:\(\?[ims]+\))?")
_TOKEN = re.compile(
    r"""(?P<character>
            \[ \^?+ \]?+ (?: (?<!-) \[:\^?[a-z]+:\] | \\[^QE] | \[(?!:) | [^\\\[\]] )*+ \]
          | \\[pP] (?: \{\^?\w+\} | [A-Z] )
          | \\x (?: \{[0-9a-fA-F]+\} | [0-9a-fA-F]{2} )
          | \\[dswDSWafnrtv_\W]
          | [^\\\[(){^$|?*+] )
      | (?P<assertion> [$^] | \\[AzbB] )
      | (?P<open> \( (?: \?: | \?P?<\w+> | (?!\?) ) )
      | (?P<repeat> [?*+] | \{ (?P<least> 0|[1-9][0-9]{0,3} ) (?: , (?P<most> 0|[1-9][0-9]{0,3}| ) )? \} )
        (?P<lazy> \? )?
      | [|)]""",
    re.VERBOSE,
)
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_MAX_DEPTH, _MAX_LENGTH, _MAX_SCANNED_CLASSES = 16, 4096, 32


class TooHardError(Exception):
    """The pattern is left to RE2."""


class Assertion(Enum):
    TEXT_START = auto()
    TEXT_END = auto()
    LINE_START = auto()
    LINE_END = auto()
    BOUNDARY = auto()
    NO_BOUNDARY = auto()


@dataclass(frozen=True)
class Series:
    parts: tuple[Tree, ...]


@dataclass(frozen=True)
class Choices:
    parts: tuple[Tree, ...]  # the preferred one first


@dataclass(frozen=True)
class Repeat:
    part: Tree
    least: int
    most: int | None
    is_lazy: bool


# A set stands for any one of its bytes.
Tree: TypeAlias = frozenset[int] | Assertion | Series | Choices | Repeat

_TAIL = frozenset(range(0x80, 0xC0))
# For a class with every character beyond ASCII, RE2 takes some overlong forms too.
_ANY_WIDE = tuple(
    Series((frozenset(leads), *[_TAIL] * tails))
    for tails, leads in enumerate([range(0xC2, 0xE0), range(0xE0, 0xF0), range(0xF0, 0xF5)], 1)
)


def may_be_empty(tree: Tree) -> bool:
    match tree:
        case Series(parts):
            return all(map(may_be_empty, parts))
        case Choices(parts):
            return any(map(may_be_empty, parts))
        case Repeat(part, least):
            return not least or may_be_empty(part)
    return isinstance(tree, Assertion)


def _encodings(members: bytes, first_byte: int, block: int) -> Tree:
    """Spells the members in UTF-8. Each byte from `first_byte` on stands for a block of them."""
    leads = defaultdict[bytes, list[int]](list)
    for byte, start in enumerate(range(0, len(members), block), first_byte):
        if 1 in (part := members[start : start + block].ljust(block, b"\0")):
            leads[part].append(byte)
    if block == 1:
        return frozenset(leads[b"\1"])
    return Choices(tuple(Series((frozenset(x), _encodings(part, 0x80, block // 64))) for part, x in leads.items()))


@lru_cache(maxsize=256)
def _scanned_class(pattern: str, has_choices: bool) -> Tree:
    members = members_of(pattern).tobytes()
    narrow = _encodings(members[:0x80], 0, 1)
    if 0 not in members[0x80:]:
        return Choices((narrow, *_ANY_WIDE))
    if members[-1] and has_choices:
        raise TooHardError  # RE2 may join it with others into a class that takes overlong forms.
    spans = (0x80, 0x800, 0xC0, 1 << 6), (0x800, 0x10000, 0xE0, 1 << 12), (0x10000, None, 0xF0, 1 << 18)
    wide = (_encodings(bytes(start) + members[start:stop], lead, block) for start, stop, lead, block in spans)
    return Choices((narrow, *wide))


@lru_cache(maxsize=256)
def _ascii_class(pattern: str) -> Tree:
    """Takes one that makes no difference among the characters beyond ASCII."""
    matches = compiled(pattern.encode()).fullmatch
    narrow = frozenset(code for code in range(128) if matches(bytes([code])))
    return Choices((narrow, *_ANY_WIDE)) if matches("é".encode()) else narrow


class Parsed(NamedTuple):
    tree: Tree
    is_one_group: bool  # whether the first group is the whole match


class _Parser:
    def __init__(self, text: str) -> None:
        flags = _FLAGS.match(text)
        assert flags
        self._text, self._flags, self._at = text, flags[0], flags.end()
        self._scanned, self._is_one_group = set[str](), False

    def parse(self) -> Parsed:
        return Parsed(self._choices(0), self._is_one_group)

    def _choices(self, depth: int) -> Tree:
        choices: list[list[Tree]] = [[]]
        while self._at < len(self._text):
            if depth > _MAX_DEPTH or not (token := _TOKEN.match(self._text, self._at)):
                raise TooHardError
            self._at, parts = token.end(), choices[-1]
            if token["character"]:
                parts.append(self._character(token[0]))
            elif token["assertion"]:
                parts.append(self._assertion(token[0]))
            elif token["open"]:
                parts.append(self._choices(depth + 1))
                self._is_one_group = token[0] != "(?:" and (token.start(), self._at) == (0, len(self._text))
            elif token["repeat"]:
                # RE2 has its own order of preference among rounds that match nothing.
                if not parts or may_be_empty(parts[-1]):
                    raise TooHardError
                parts.append(Repeat(parts.pop(), *self._counts(token), bool(token["lazy"])))
            elif token[0] == "|":
                choices.append([])
            else:
                break
        return Choices(tuple(Series(tuple(parts)) for parts in choices))

    @staticmethod
    def _counts(token: re.Match[str]) -> tuple[int, int | None]:
        if token["least"] is None:
            return _COUNTS[token["repeat"]]
        return int(token["least"]), None if token["most"] == "" else int(token["most"] or token["least"])

    def _assertion(self, text: str) -> Assertion:
        if text in "^$" and "m" in self._flags:
            return Assertion.LINE_START if text == "^" else Assertion.LINE_END
        if text in (r"\b", r"\B"):
            return Assertion.BOUNDARY if text == r"\b" else Assertion.NO_BOUNDARY
        return Assertion.TEXT_START if text in ("^", r"\A") else Assertion.TEXT_END

    def _character(self, text: str) -> Tree:
        if "i" not in self._flags:
            if len(text) == 1 and text != ".":
                return Series(tuple(frozenset([byte]) for byte in text.encode()))
            if text.isascii() and not re.search(r"\\[pPx0-7]", text):
                return _ascii_class(self._flags + text)
        self._scanned.add(text)
        if len(self._scanned) > _MAX_SCANNED_CLASSES:
            raise TooHardError
        return _scanned_class(self._flags + text, "|" in self._text)


def parse(pattern: bytes) -> Parsed:
    if len(pattern) > _MAX_LENGTH:
        raise TooHardError
    try:
        compiled(pattern)
        return _Parser(pattern.decode()).parse()
    except (UnicodeDecodeError, InvalidArgumentError):
        raise TooHardError from None
