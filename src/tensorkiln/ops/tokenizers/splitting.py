"""Splits text at white space, where the script changes, or by a regular expression."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, I64, INDICES, U8, Array
from tensorkiln.hlo import Value, code_points
from tensorkiln.hlo.code_points import CodePointTable
from tensorkiln.hlo.routines.spans import MAX_CLASSES, SplitOnBitmap, SplitOnClasses
from tensorkiln.ops.array.masks import true_positions
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import elements, scalar, splits_of, vector
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.ops.sparse.rows import Partition, count_rows
from tensorkiln.ops.symbolic import NeedsHostError
from tensorkiln.ops.text.character_classes import Choice, as_choices
from tensorkiln.ops.text.patterns import Regex, compiled
from tensorkiln.ops.text.scripts import look_up, unicode_script
from tensorkiln.ops.tokenizers.spans import LIKELY_TOKENS, find_spans, flat
from tensorkiln.support import deadlines, memory

op, host_op = Lowerings(__name__, cpu_only=True), HostKernels(__name__)

WHITE_SPACE = [
    *range(0x9, 0xE),
    0x20,
    0x85,
    0xA0,
    0x1680,
    *range(0x2000, 0x200B),
    0x2028,
    0x2029,
    0x202F,
    0x205F,
    0x3000,
]

_OF_CODE_POINTS = Signature(
    inputs=["input_values: int32", "input_splits: Tsplits"],
    outputs=[
        "output_values: int32",
        "output_values_inner_splits: Tsplits",
        "output_offset_starts: int64",
        "output_offset_limits: int64",
        "output_outer_splits: Tsplits",
    ],
    attrs={"Tsplits": I64},
    Tsplits=INDICES,
)


@op(
    "TFText>WhitespaceTokenizeWithOffsetsV2",
    inputs=["input_values: string", "input_config: string"],
    outputs=[
        "output_tokens: string",
        "output_row_splits: int64",
        "output_start_offsets: int32",
        "output_end_offsets: int32",
    ],
)
def split_at_white_space(strings: Value, bitmap: Value, *, context: LoweringContext) -> list[Value]:
    require_rank("input_values", strings, 1)
    require_rank("input_config", bitmap, 0)
    spans = find_spans(
        context,
        lambda xs, count: SplitOnBitmap(xs, count=count).unpack(),
        strings,
        bitmap,
        likely=strings.size * LIKELY_TOKENS,
    )
    return [spans.cut(strings), spans.rows.splits, *(hlo.convert(x, I32) for x in spans.fields)]


@cache
def _white_space() -> CodePointTable:
    table = np.zeros(code_points.COUNT, U8)
    table[WHITE_SPACE] = 1
    return code_points.packed(table)


def _differs_from_previous(x: Value) -> Value:
    positions = hlo.iota(I64, x.shape)
    return hlo.equal(positions, 0) | hlo.not_equal(x, hlo.gather(x, [positions - 1]))


def _runs(context: LoweringContext, points: Value, splits: Value, kinds: Value, is_kept: Value) -> list[Value]:
    """Makes a token of the kept characters in each run of one kind."""
    require_rank("input_values", points, 1)
    strings = Partition.checked("input_splits", splits)
    strings.check_total("input_splits", points.size)
    rows, columns = strings.places(points.size)
    runs = hlo.scan(hlo.convert(hlo.equal(columns, 0) | _differs_from_previous(kinds), I64), 0, hlo.add)
    kept = true_positions(is_kept, context)
    firsts = true_positions(_differs_from_previous(hlo.gather(runs, [kept])), context)
    tokens = Partition(hlo.pad(firsts, hlo.constant(kept.size, I64), [0], [1]))
    starts, lasts = (hlo.gather(kept, [x]) for x in (firsts, tokens.ends - 1))
    outer = Partition.of_lengths(count_rows(hlo.gather(rows, [starts]), strings.height)[0])
    offsets = hlo.gather(columns, [starts]), hlo.gather(columns, [lasts]) + 1
    return [
        hlo.gather(points, [kept]),
        hlo.convert(tokens.splits, splits.dtype),
        *offsets,
        hlo.convert(outer.splits, splits.dtype),
    ]


@op("WhitespaceTokenizeWithOffsets", _OF_CODE_POINTS)
def split_code_points_at_white_space(points: Value, splits: Value, *, context: LoweringContext) -> list[Value]:
    is_space = look_up(_white_space(), points, 0)
    return _runs(context, points, splits, is_space, hlo.equal(is_space, 0))


@op("UnicodeScriptTokenizeWithOffsets", _OF_CODE_POINTS, attrs={"keep_whitespace": False})
def split_by_script(points: Value, splits: Value, *, keep_whitespace: bool, context: LoweringContext) -> list[Value]:
    scripts, is_space = unicode_script(points), look_up(_white_space(), points, 0)
    kinds = 2 * scripts + is_space if keep_whitespace else scripts
    return _runs(context, points, splits, kinds, is_space <= int(keep_whitespace))


def _grouped_choices(pattern: Array | None) -> tuple[Choice, ...]:
    text = b"" if pattern is None or pattern.ndim else pattern.item()
    choices = as_choices(text[1:-1]) if text.startswith(b"(") and text.endswith(b")") else None
    if choices is None or len(choices) > MAX_CLASSES:
        raise NeedsHostError("only a constant pattern of classes of characters compiles")
    return choices


@op(
    "RegexSplitWithOffsets",
    inputs=["input: string", "delim_regex_pattern: string", "keep_delim_regex_pattern: string"],
    outputs=["tokens: string", "begin_offsets: int64", "end_offsets: int64", "row_splits: int64"],
)
def split_on_classes(strings: Value, pattern: Value, kept_pattern: Value, *, context: LoweringContext) -> list[Value]:
    delimiters, kept = (_grouped_choices(context.known(x)) for x in (pattern, kept_pattern))
    if not delimiters:
        raise NeedsHostError("an empty pattern does not compile")
    table, repeats = np.zeros(code_points.COUNT, U8), 0
    for bit, choice in chain(enumerate(delimiters), enumerate(kept, MAX_CLASSES)):
        table |= choice.members.view(U8) << bit
        repeats |= choice.repeats << bit
    classes, texts = code_points.packed(table), flat(strings)
    spans = find_spans(
        context,
        lambda xs, count: SplitOnClasses(xs, classes, repeats, count=count).unpack(),
        texts,
        likely=texts.size * LIKELY_TOKENS,
    )
    return [spans.cut(texts), *spans.fields, spans.rows.splits]


def _between_matches(text: bytes, delimiter: Regex, kept: Regex | None) -> Iterator[tuple[int, int]]:
    # Each search sees only what is left, so that `^` matches after a delimiter too.
    at, whole = 0, memoryview(text := text.partition(b"\0")[0])
    while at < len(text) and (match := delimiter.search(whole[at:])):
        deadlines.check()
        require(match.end(), "delim_regex_pattern matches where there is no text, so splitting would never end")
        start, stop = (at + max(x, 0) for x in match.span(1))
        if start > at:
            yield at, start
        if kept and kept.fullmatch(text[start:stop]):
            yield start, stop
        at += match.end()
    if at < len(text):
        yield at, len(text)


@host_op("RegexSplitWithOffsets")
def split_on_matches(strings: Array, pattern: Array, kept_pattern: Array) -> list[Array]:
    delimiter, kept = compiled(scalar("delim_regex_pattern", pattern)), scalar("keep_delim_regex_pattern", kept_pattern)
    require(delimiter.groups, "delim_regex_pattern must have a group")
    rows, count, texts, kept = [], 0, elements(strings), compiled(kept) if kept else None
    for text in texts:
        rows.append(np.fromiter(chain.from_iterable(_between_matches(text, delimiter, kept)), I64).reshape(-1, 2))
        memory.require_strings(count := count + len(rows[-1]), 0)
    tokens = vector(text[start:stop] for text, row in zip(texts, rows) for start, stop in row.tolist())
    return [tokens, *np.concatenate([np.zeros((0, 2), I64), *rows]).T, splits_of(list(map(len, rows)))]


@host_op.shapes("RegexSplitWithOffsets")
def split_shapes(strings: Value, *patterns: Value) -> list[ResultShape]:
    tokens = [Unknown(strings.size * LIKELY_TOKENS)]
    return [tokens, tokens, tokens, [strings.size + 1]]
