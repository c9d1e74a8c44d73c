"""The fast BERT normaliser and WordPiece tokenizer, whose models are FlatBuffers that hold a trie."""

from __future__ import annotations

from enum import IntEnum, auto
from functools import cache

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I64, U8
from tensorkiln.errors import FailedPreconditionError
from tensorkiln.formats.flat_buffers import RootTable
from tensorkiln.hlo import Dim, Value, code_points
from tensorkiln.hlo.code_points import CodePointTable
from tensorkiln.hlo.routines.strings import JoinSegments
from tensorkiln.hlo.routines.tries import Boundary, MatchWordPieces, RewriteCharacters, Section, TraceRewriting
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.element_checks import check_below
from tensorkiln.ops.host_arrays import vector
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.rows import Partition
from tensorkiln.ops.text.character_classes import members_of
from tensorkiln.ops.tokenizers.spans import LIKELY_TOKENS, find_spans
from tensorkiln.ops.tokenizers.splitting import WHITE_SPACE
from tensorkiln.ops.tokenizers.word_pieces import spelled

op = Lowerings(__name__, cpu_only=True)

# BERT counts ASCII's symbols and the Chinese characters as punctuation.
_PUNCTUATION = (
    r"[[:punct:]\p{P}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)
_LIKELY_BYTES = 128  # in a string


class _Normalizer(IntEnum):
    TRIE = 1
    VALUE_OF_NUL = auto()
    POOL = auto()


class _Tokenizer(IntEnum):
    TRIE = 0
    FAILURES = auto()
    POPS = auto()
    CONTINUING_ROOT = auto()
    MAX_WORD_BYTES = auto()
    PREFIX = auto()
    UNKNOWN = auto()
    UNKNOWN_ID = auto()
    PREFIX_PIECES = auto()
    PUNCTUATION_LINK = auto()
    FINDS_WORDS = auto()
    CAN_DETOKENIZE = auto()
    PIECES = auto()
    CONTINUES = auto()


def _read(name: str, model: Value, context: TracingContext) -> tuple[RootTable, Value]:
    """Also gives the bytes with a fixed size."""
    require_rank(name, model, 1)
    data = context.constant(model).tobytes()
    return RootTable(data, name), hlo.reshape(model, [len(data)])


@op(
    "FastBertNormalize",
    inputs=["input_values: string", "fast_bert_normalizer_model: uint8"],
    outputs=["output_values: string", "output_offsets: int64", "output_row_splits: int64"],
    attrs={"get_offsets": False},
)
def normalize(strings: Value, model: Value, *, get_offsets: bool, context: TracingContext) -> list[Value]:
    require_rank("input_values", strings, 1)
    table, data = _read("fast_bert_normalizer_model", model, context)
    trie, pool = Section(*table.vector(_Normalizer.TRIE, 4)), Section(*table.vector(_Normalizer.POOL, 1))
    layout = trie, pool, table.scalar(_Normalizer.VALUE_OF_NUL, "I")
    rewritten = RewriteCharacters((strings, data), *layout)
    if not get_offsets:
        return [rewritten, hlo.zeros([0], I64), hlo.zeros([strings.size + 1], I64)]
    spans = find_spans(
        context,
        lambda xs, count: TraceRewriting(xs, *layout, count=count).unpack(),
        strings,
        data,
        likely=strings.size * _LIKELY_BYTES,
    )
    return [rewritten, *spans.fields, spans.rows.splits]


@cache
def _boundaries() -> CodePointTable:
    table = members_of(_PUNCTUATION).view(U8) * np.uint8(Boundary.PUNCTUATION)
    table[WHITE_SPACE] = Boundary.SPACE
    return code_points.packed(table)


@op(
    "FastWordpieceTokenizeWithOffsets",
    inputs=["input_values: string", "wp_model: uint8"],
    outputs=[
        "output_subwords: string",
        "output_ids: int64",
        "output_row_splits: int64",
        "start_values: int64",
        "end_values: int64",
    ],
)
def tokenize(strings: Value, model: Value, *, context: TracingContext) -> list[Value]:
    require_rank("input_values", strings, 1)
    table, data = _read("wp_model", model, context)
    prefix, unknown_id = table.string(_Tokenizer.PREFIX), table.scalar(_Tokenizer.UNKNOWN_ID, "i")
    failures, nodes = table.vector(_Tokenizer.FAILURES, 8)
    prefix_pieces = Section(*table.vector(_Tokenizer.PREFIX_PIECES, 4))
    require(prefix_pieces.size <= max(len(prefix), 1), "wp_model is damaged: its suffix indicator has too many pieces")

    def run(operands: tuple[Value, ...], count: Dim | None) -> list[Value]:
        return MatchWordPieces(
            operands,
            count=count,
            units=Section(*table.vector(_Tokenizer.TRIE, 4)),
            failures=Section(failures, 2 * nodes),
            pops=Section(*table.vector(_Tokenizer.POPS, 4)),
            prefix_pieces=prefix_pieces,
            prefix_bytes=len(prefix),
            continuing_root=table.scalar(_Tokenizer.CONTINUING_ROOT, "I"),
            punctuation_link=table.scalar(_Tokenizer.PUNCTUATION_LINK, "I"),
            unknown_id=unknown_id,
            max_word_bytes=table.scalar(_Tokenizer.MAX_WORD_BYTES, "i"),
            boundaries=_boundaries() if table.scalar(_Tokenizer.FINDS_WORDS, "B") else b"",
        ).unpack()

    spans = find_spans(context, run, strings, data, likely=strings.size * LIKELY_TOKENS)
    starts, stops, ids, continues = spans.fields
    unknown = table.string(_Tokenizer.UNKNOWN)
    pieces = spelled(spans.cut(strings), hlo.equal(ids, unknown_id), unknown, continues > 0, prefix)
    return [pieces, ids, spans.rows.splits, starts, stops]


@op(
    "TFText>FastWordpieceDetokenize",
    inputs=["input_values: int32", "input_row_splits: int64", "wp_model: uint8"],
    outputs=["output_words: string"],
)
def detokenize(ids: Value, splits: Value, model: Value, *, context: TracingContext) -> Value:
    require_rank("input_values", ids, 1)
    table, _ = _read("wp_model", model, context)
    if not table.scalar(_Tokenizer.CAN_DETOKENIZE, "B"):
        raise FailedPreconditionError("wp_model was built without support_detokenization")
    vocabulary, flags = vector(table.strings(_Tokenizer.PIECES)), np.frombuffer(table.string(_Tokenizer.CONTINUES), U8)
    require(0 < len(vocabulary) == len(flags), "wp_model is damaged: its vocabulary is incomplete")
    sentences = Partition.checked("input_row_splits", splits)
    sentences.check_total("input_row_splits", ids.size)
    check_below("input_values", ids, len(vocabulary))
    rows, columns = sentences.places(ids.size)
    # What comes before a piece, by whether it continues a word and whether it starts a sentence.
    gaps = hlo.constant(vector([b" ", b"", b"", table.string(_Tokenizer.PREFIX)]))
    case = 2 * hlo.convert(hlo.gather(hlo.constant(flags != 0), [ids]), I64) + hlo.convert(hlo.equal(columns, 0), I64)
    pieces = hlo.gather(gaps, [case]) + hlo.gather(hlo.constant(vocabulary), [ids])
    return hlo.reshape(
        JoinSegments((hlo.expand_dims(pieces, 1), rows), sentences.height, b"", True), [sentences.height]
    )
