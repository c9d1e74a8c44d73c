"""WordPiece with a vocabulary in a lookup table."""

from __future__ import annotations

from functools import partial

from tensorkiln import hlo
from tensorkiln.dtypes import I64, STRING
from tensorkiln.errors import FailedPreconditionError
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.word_pieces import FindWordPieces
from tensorkiln.hlo.tracing import perform
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import attribute_bytes
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.symbolic import TableHandle
from tensorkiln.ops.tokenizers.spans import find_spans, flat

op = Lowerings(__name__, cpu_only=True)


def spelled(parts: Value, is_unknown: Value, unknown: bytes | None, continues: Value, prefix: bytes) -> Value:
    """Writes pieces as a vocabulary does."""
    if unknown is not None:
        parts = hlo.select(is_unknown, hlo.constant(unknown), parts)
    return hlo.select(continues, hlo.constant(prefix), hlo.constant(b"")) + parts


@op(
    "WordpieceTokenizeWithOffsets",
    inputs=["input_values: string", "vocab_lookup_table: resource"],
    outputs=["output_values: string", "output_row_lengths: int64", "start_values: int64", "limit_values: int64"],
    attrs={"max_chars_per_token": 0, "split_unknown_characters": False, "output_row_partition_type": "row_lengths"},
    stateful=True,
)
def word_pieces(
    strings: Value,
    vocabulary: TableHandle,
    *,
    suffix_indicator: str,
    max_bytes_per_word: int,
    max_chars_per_token: int,
    use_unknown_token: bool,
    unknown_token: str,
    split_unknown_characters: bool,
    output_row_partition_type: str,
    context: LoweringContext,
) -> list[Value]:
    require_choice("output_row_partition_type", output_row_partition_type, ("row_lengths", "row_splits"))
    table = vocabulary.table
    table.require_dtypes(STRING, I64)
    require(table.key.width == table.value.width == 1, "the vocabulary must map one string to one number")
    if (cell := vocabulary.cell(False)) is None:
        raise FailedPreconditionError("the table is not initialized", hint="run its initializer first")
    words, prefix, unknown = flat(strings), attribute_bytes(suffix_indicator), attribute_bytes(unknown_token)

    def run(operands: tuple[Value, ...], count: Dim | None) -> list[Value]:
        routine = partial(
            FindWordPieces,
            count=count,
            prefix=prefix,
            max_word_bytes=max_bytes_per_word,
            max_characters=max_chars_per_token,
            splits_unknown=split_unknown_characters,
        )
        return perform(routine, *operands)

    spans = find_spans(context, run, cell, words, likely=2 * words.size)
    (starts, stops, is_unknown), rows = spans.fields, spans.rows
    pieces = spelled(spans.cut(words), is_unknown > 0, unknown if use_unknown_token else None, starts > 0, prefix)
    if use_unknown_token:
        # For a word that is too long, TF-Text gives the length of the unknown token.
        stops = hlo.select(stops > max_bytes_per_word, len(unknown), stops)
    return [
        pieces,
        rows.splits if output_row_partition_type == "row_splits" else rows.ends - rows.starts,
        starts,
        stops,
    ]
