"""Unicode's normal forms and case folding, and the maps from a normal form back to its source."""

from __future__ import annotations

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import I64, INDICES, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.normalization import Normalize, decomposed, normalized
from tensorkiln.ops.host_arrays import elements, require_splits, rows_of, variants, vector
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.resources import HostValue
from tensorkiln.support import deadlines, memory
from tensorkiln.support.records import dataclass

op, host_op = Lowerings(__name__, cpu_only=True), HostKernels(__name__)

_STRINGS = Signature(inputs=["input: string"], outputs=["output: string"])


class _Form(NamedTuple):
    is_compatible: bool
    composes: bool

    @classmethod
    def named(cls, name: str) -> _Form:
        require_choice("normalization_form", name := name.upper(), ("NFC", "NFD", "NFKC", "NFKD"))
        return cls("K" in name, name.endswith("C"))


@op("CaseFoldUTF8", _STRINGS)
def case_fold(strings: Value) -> Value:
    return Normalize((strings,), is_compatible=True, composes=True, folds=True)


@op("NormalizeUTF8", _STRINGS)
def normalize(strings: Value, *, normalization_form: str) -> Value:
    form = _Form.named(normalization_form)
    return Normalize((strings,), form.is_compatible, form.composes, folds=False)


@cache
def _bases() -> frozenset[str]:
    """Finds the characters that compose with a following one."""
    pairs = (unicodedata.decomposition(x) for x in map(chr, range(0x20000)) if unicodedata.is_normalized("NFC", x))
    hangul = map(chr, [*range(0x1100, 0x1113), *range(0x1161, 0x1176)])
    return frozenset(hangul) | {chr(int(pair.split()[0], 16)) for pair in pairs if pair and pair[0] != "<"}


def _segments(form: _Form, text: str) -> Iterator[str]:
    """Cuts text into the shortest parts that normalise apart from each other."""
    start = 0
    for at in range(1, len(text)):
        last, first = (decomposed(x, form.is_compatible, False) for x in text[at - 1 : at + 1])
        if unicodedata.combining(first[0]):
            is_apart = not (unicodedata.combining(last[-1]) or (form.composes and last[-1] in _bases()))
        else:
            before, after = normalized(text[start:at], *form), normalized(text[at], *form)
            is_apart = normalized(before[-1] + after, *form) == before[-1] + after
        if is_apart:
            deadlines.check()
            yield text[start:at]
            start = at
    yield text[start:]


@dataclass(frozen=True)
class _OffsetMap:
    """Where each segment starts in the source and in the result, and then their lengths."""

    text: bytes  # the result
    sources: list[int]
    results: list[int]
    is_changed: list[bool]

    @classmethod
    def of(cls, form: _Form, text: bytes) -> _OffsetMap:
        if text.isascii():
            return cls(text, [0, len(text)], [0, len(text)], [False])
        memory.require_strings(4 * len(text), 0)
        segments = list(_segments(form, text.decode(errors="surrogateescape")))
        changed = [normalized(part, *form) for part in segments]
        old, new = ([part.encode(errors="surrogateescape") for part in parts] for parts in (segments, changed))
        sources, results = (list(accumulate(map(len, parts), initial=0)) for parts in (old, new))
        return cls(b"".join(new), sources, results, [a != b for a, b in zip(old, new)])

    def source_of(self, offset: int) -> int:
        """An offset inside a changed segment maps to that segment's end."""
        segment = bisect_right(self.results, max(offset, 0)) - 1
        if segment == len(self.is_changed) or offset <= self.results[segment]:
            return self.sources[segment]
        if self.is_changed[segment]:
            return self.sources[segment + 1]
        return self.sources[segment] + offset - self.results[segment]


@host_op("NormalizeUTF8WithOffsetsMap", _STRINGS, outputs=["offsets_map: variant"])
def normalize_with_map(strings: Array, *, normalization_form: str) -> tuple[Array, Array]:
    form = _Form.named(normalization_form)
    maps = [_OffsetMap.of(form, text) for text in strings.flat]
    return vector(x.text for x in maps).reshape(strings.shape), variants(maps).reshape(strings.shape)


@host_op(
    "FindSourceOffsets",
    inputs=["offsets_map: variant", "input_offsets_values: int64", "input_offsets_splits: Tsplits"],
    outputs=["output_offsets_values: int64"],
    attrs={"Tsplits": I64},
    Tsplits=INDICES,
)
def find_source_offsets(offsets_map: HostValue, offsets: Array, splits: Array) -> Array:
    maps = elements(offsets_map["variant"]) if isinstance(offsets_map, np.ndarray) else None
    if maps is None or not all(isinstance(x, _OffsetMap) for x in maps):
        raise InvalidArgumentError("offsets_map does not come from NormalizeUTF8WithOffsetsMap")
    require_splits("input_offsets_splits", splits, offsets.size)
    rows = list(filter(None, rows_of(offsets.ravel(), splits)))
    require(len(rows) == len(maps), f"there are {len(maps)} maps, but {len(rows)} rows that have offsets")
    return vector((map.source_of(offset) for map, row in zip(maps, rows) for offset in row), I64)
