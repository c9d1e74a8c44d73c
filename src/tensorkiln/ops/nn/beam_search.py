"""The end of a beam search, from tf.contrib.seq2seq and TensorFlow Addons."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Value
from tensorkiln.ops.element_checks import check_values, is_below
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_GATHER_TREE = Signature(
    inputs=["step_ids: T", "parent_ids: T", "max_sequence_lengths: int32", "end_token: T"],
    outputs=["beams: T"],
    T={I32},
)


@op("GatherTree", _GATHER_TREE)
@op("Addons>GatherTree", _GATHER_TREE)
def gather_tree(ids: Value, parents: Value, lengths: Value, end: Value) -> Value:
    """Follows each beam's parents back from its last step. From its first `end` on, a beam holds only that."""
    require_rank("step_ids", ids, 3)
    steps, batch, width = ids.shape
    require_shape("parent_ids", parents, ids.shape)
    require_shape("max_sequence_lengths", lengths, [batch])
    require_rank("end_token", end, 0)
    rows, lengths = hlo.iota(I32, (batch, width)), hlo.expand_dims(lengths, 1)

    def step_back(done: Value, beam: Value, path: Value) -> list[Value]:
        t = hlo.as_value(steps - 1, I32) - done
        parent = hlo.gather(parents, [t, rows, beam])
        return [hlo.select(t < lengths, parent, beam), hlo.scatter(path, [t], beam)]

    _, path = hlo.for_loop(
        hlo.as_value(steps, I32), step_back, [hlo.iota(I32, rows.shape, 1), hlo.zeros(ids.shape, I32)]
    )
    check_values(is_below(path, width), "the parent at ", path, f"which is not in [0, {width})")
    times = hlo.iota(I32, ids.shape)
    tokens = hlo.select(times < lengths, hlo.gather(ids, [times, rows, path]), end)
    first_end = hlo.reduce_min(hlo.select(hlo.equal(tokens, end), times, steps), [0])
    return hlo.select(times < first_end, tokens, end)
