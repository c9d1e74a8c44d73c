"""Trims the segments of each example to a total length, by taking a token from each in turn."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import ALL, I64, INDICES
from tensorkiln.hlo import Value
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require_one_element, require_one_shape, require_rank
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.sparse.rows import Partition

op = Lowerings(__name__, cpu_only=True)

_SEGMENTS = Signature(
    inputs=["max_sequence_length: int32", "input_values: N * T", "input_row_splits: N * Tsplits"],
    T=ALL,
    Tsplits=INDICES,
)


def _kept_lengths(limit: Value, values: list[Value], splits: list[Value]) -> list[tuple[Partition, Value]]:
    """Gives each segment's rows, and how many tokens stay in each."""
    require_one_element("max_sequence_length", limit)
    require_one_shape(splits)
    segments = [Partition.checked("input_row_splits", x) for x in splits]
    for segment, x in zip(segments, values):
        require_rank("each of input_values", x, 1)
        segment.check_total("input_row_splits", x.size)
    total = hlo.maximum(hlo.convert(hlo.reshape(limit, ()), I64), 0)
    lengths = hlo.stack([x.ends - x.starts for x in segments])
    # If those shorter than one segment stay whole, the others share the rest. The largest such share is the true one.
    others = hlo.expand_dims(lengths, 1)
    is_shorter = hlo.convert(others < lengths, I64)
    shares = (total - hlo.reduce_sum(is_shorter * others, [0])) / (len(segments) - hlo.reduce_sum(is_shorter, [0]))
    rounds = hlo.reduce_max(shares, [0])
    kept, has_more = hlo.minimum(lengths, rounds), lengths > rounds
    gets_one = has_more & (hlo.scan(hlo.convert(has_more, I64), 0, hlo.add) <= total - hlo.reduce_sum(kept, [0]))
    return list(zip(segments, hlo.unstack(kept + hlo.convert(gets_one, I64))))


@op("TFText>RoundRobinTrim", _SEGMENTS, outputs=["values: N * T", "row_splits: N * Tsplits"])
def trim(limit: Value, values: list[Value], splits: list[Value], *, context: LoweringContext) -> list[list[Value]]:
    trimmed, new_splits = [], []
    for x, (segment, lengths) in zip(values, _kept_lengths(limit, values, splits)):
        result = Partition.of_lengths(lengths)
        rows, columns = result.places(result.count(context, x.size))
        trimmed.append(hlo.gather(x, [hlo.gather(segment.splits, [rows]) + columns]))
        new_splits.append(hlo.convert(result.splits, splits[0].dtype))
    return [trimmed, new_splits]


@op("TFText>RoundRobinGenerateMasks", _SEGMENTS, outputs=["masks: N * bool"])
def masks(limit: Value, values: list[Value], splits: list[Value]) -> list[Value]:
    results = []
    for x, (segment, lengths) in zip(values, _kept_lengths(limit, values, splits)):
        rows, columns = segment.places(x.size)
        results.append(columns < hlo.gather(lengths, [rows]))
    return results
