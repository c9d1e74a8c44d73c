"""Regular expressions. Matching takes linear time, as in TensorFlow.

Most constant patterns compile to automata, and one class of characters to a plain loop. The others run on RE2.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from tensorkiln.dtypes import BOOL, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value, code_points
from tensorkiln.hlo.routines.automata import MatchAutomaton, ReplaceMatches
from tensorkiln.hlo.routines.replacing import WIDE_CHARACTER, CharacterClass, ReplaceCharacters
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import attribute_bytes, map_elements, scalar
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.shape_rules import like_first
from tensorkiln.ops.symbolic import NeedsHostError
from tensorkiln.ops.text import automata
from tensorkiln.ops.text.character_classes import as_choices
from tensorkiln.ops.text.patterns import Regex, compiled
from tensorkiln.support import memory

op = Lowerings(__name__, cpu_only=True)
host_op = HostKernels(__name__)

_Compiled = Callable[[Value], Value]

_MAX_COPIES = 8  # of the match in a compiled rewrite
_REWRITE_PIECE = re.compile(rb"\\(\d)|\\(\\)|([^\\]+)|\\")
# What RE2 steps over after an empty match. Unlike its classes, it takes no overlong form and nothing past U+10FFFF.
_CHARACTER = re.compile(rb"(?!\xe0[\x80-\x9f]|\xf0[\x80-\x8f]|\xf4[\x90-\xbf])(?:%b)" % WIDE_CHARACTER)
# One character or class, perhaps repeated, that makes no difference among the characters beyond ASCII.
_SIMPLE_PATTERN = re.compile(
    rb"""(?: \[ \^?+ (?: (?<!-) \[:\^?[a-z]+:\] | \\[dswDSWafnrtv\W] | \[(?!:) | [^\\\[\]] )++ \]
           | \\[dswDSWafnrtv\W]
           | [^\\\[\](){}.^$|?*+]
         ) (?P<repeats> \+ )?""",
    re.VERBOSE,
)


def _full_match(strings: Array, pattern: bytes) -> Array:
    matches = compiled(pattern).fullmatch
    return map_elements(lambda text: matches(text) is not None, strings, dtype=BOOL)


def _matches(regex: Regex, text: bytes) -> Iterator[re.Match[bytes]]:
    """Yields the matches that RE2's GlobalReplace replaces.

    Unlike Python, it skips an empty one that touches the one before.
    """
    start, last_end = 0, -1
    while start <= len(text) and (match := regex.search(text, start)):
        if match.end() == last_end:
            character = _CHARACTER.match(text, start)
            start = character.end() if character else start + 1
        else:
            start = last_end = match.end()
            yield match


def _as_unicode_class(pattern: bytes) -> CharacterClass | None:
    if len(choices := as_choices(pattern) or ()) != 1:
        return None
    members, repeats = choices[0]
    wide = code_points.packed(members) if members[128:].any() else b""
    return CharacterClass(bytes(code for code in range(128) if members[code]), False, repeats, wide)


@lru_cache(maxsize=256)
def _as_class(pattern: bytes) -> CharacterClass | None:
    """Recognises what text models strip punctuation and white space with. RE2 still decides what is in the class."""
    if not (pattern.isascii() and (simple := _SIMPLE_PATTERN.fullmatch(pattern))):
        return _as_unicode_class(pattern)
    try:
        matches = compiled(pattern).fullmatch
    except InvalidArgumentError:
        return None
    members = bytes(code for code in range(128) if matches(bytes([code])))
    return CharacterClass(members, bool(matches("é".encode())), bool(simple["repeats"]))


def _parse_rewrite(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Returns the text and the group numbers up to the first bad escape, and whether there is none."""
    pieces: list[bytes | int] = []
    for group, backslash, text in _REWRITE_PIECE.findall(rewrite):
        if not (group or backslash or text):
            return pieces, False
        pieces.append(int(group) if group else backslash or text)
    return pieces, True


def _replace(strings: Array, pattern: bytes, rewrite: bytes, everywhere: bool) -> Array:
    regex = compiled(pattern)
    pieces, is_valid = _parse_rewrite(rewrite)
    if any(isinstance(piece, int) and piece > regex.groups for piece in pieces) or not (is_valid or everywhere):
        return strings  # TensorFlow ignores RE2's refusal.
    if b"\\" not in rewrite and (characters := _as_class(pattern)):
        # Python's engine replaces without calling back for each match.
        if len(rewrite) > 1:
            memory.require(sum(characters.replace(text, b"", everywhere)[1] for text in strings.flat) * len(rewrite))
        return map_elements(lambda text: characters.replace(text, rewrite, everywhere)[0], strings)

    budget, written = memory.budget(), 0

    def replace(text: bytes) -> bytes:
        nonlocal written
        result, end = io.BytesIO(), 0
        for match in islice(_matches(regex, text), None if everywhere else 1):
            result.write(text[end : match.start()])
            for piece in pieces:
                part = match.group(piece) or b"" if isinstance(piece, int) else piece
                budget.require(written := written + len(part))
                result.write(part)
            end = match.end()
        result.write(text[end:])
        return result.getvalue()

    return map_elements(replace, strings)


@host_op("RegexFullMatch", inputs=["input: string", "pattern: string"], outputs=["output: bool"])
def regex_full_match(strings: Array, pattern: Array) -> Array:
    return _full_match(strings, scalar("pattern", pattern))


@host_op("StaticRegexFullMatch", inputs=["input: string"], outputs=["output: bool"])
def static_regex_full_match(strings: Array, *, pattern: str) -> Array:
    return _full_match(strings, attribute_bytes(pattern))


@host_op(
    "RegexReplace",
    inputs=["input: string", "pattern: string", "rewrite: string"],
    outputs=["output: string"],
    attrs={"replace_global": True},
)
def regex_replace(strings: Array, pattern: Array, rewrite: Array, *, replace_global: bool) -> Array:
    return _replace(strings, scalar("pattern", pattern), scalar("rewrite", rewrite), replace_global)


@host_op("StaticRegexReplace", inputs=["input: string"], outputs=["output: string"], attrs={"replace_global": True})
def static_regex_replace(strings: Array, *, pattern: str, rewrite: str, replace_global: bool) -> Array:
    return _replace(strings, attribute_bytes(pattern), attribute_bytes(rewrite), replace_global)


def _known_text(text: Value, context: LoweringContext) -> bytes:
    known = context.known(text)
    if known is None or known.ndim:
        raise NeedsHostError("a pattern or rewrite that is not one constant runs in Python")
    return bytes(known.item())


def _compiled_match(pattern: bytes) -> _Compiled | None:
    automaton = automata.for_full_match(pattern)
    return automaton and (lambda strings: MatchAutomaton((strings,), automaton))


def _compiled_replace(pattern: bytes, rewrite: bytes, everywhere: bool) -> _Compiled | None:
    if b"\\" not in rewrite and (characters := _as_class(pattern)):
        return lambda strings: ReplaceCharacters((strings,), characters, rewrite, everywhere)
    (pieces, is_valid), search = _parse_rewrite(rewrite), automata.for_search(pattern)
    groups = [piece for piece in pieces if isinstance(piece, int)]
    if not (search and is_valid and max(groups, default=0) <= search.is_one_group and len(groups) <= _MAX_COPIES):
        return None
    around = [b""]
    for piece in pieces:
        if isinstance(piece, int):
            around.append(b"")
        else:
            around[-1] += piece
    return lambda strings: ReplaceMatches((strings,), search.forwards, search.backwards, tuple(around), everywhere)


def _lower(lowering: _Compiled | None, strings: Value) -> Value:
    if not lowering:
        raise NeedsHostError("this pattern runs in Python")
    return lowering(strings)


@op("RegexFullMatch")
def lower_full_match(strings: Value, pattern: Value, *, context: LoweringContext) -> Value:
    return _lower(_compiled_match(_known_text(pattern, context)), strings)


@op("StaticRegexFullMatch")
def lower_static_full_match(strings: Value, *, pattern: str) -> Value:
    return _lower(_compiled_match(attribute_bytes(pattern)), strings)


@op("RegexReplace")
def lower_replace(
    strings: Value, pattern: Value, rewrite: Value, *, replace_global: bool, context: LoweringContext
) -> Value:
    texts = _known_text(pattern, context), _known_text(rewrite, context)
    return _lower(_compiled_replace(*texts, replace_global), strings)


@op("StaticRegexReplace")
def lower_static_replace(strings: Value, *, pattern: str, rewrite: str, replace_global: bool) -> Value:
    return _lower(_compiled_replace(attribute_bytes(pattern), attribute_bytes(rewrite), replace_global), strings)


def _match_needs_re2(attrs: Attrs) -> bool:
    return not _compiled_match(attribute_bytes(attrs.get("pattern", "")))


def _replace_needs_re2(attrs: Attrs) -> bool:
    pattern, rewrite = (attribute_bytes(attrs.get(name, "")) for name in ("pattern", "rewrite"))
    return not _compiled_replace(pattern, rewrite, everywhere=True)


host_op.shapes("StaticRegexFullMatch", when=_match_needs_re2)(like_first)
host_op.shapes("StaticRegexReplace", when=_replace_needs_re2)(like_first)
host_op.shapes("RegexFullMatch", "RegexReplace")(like_first)
