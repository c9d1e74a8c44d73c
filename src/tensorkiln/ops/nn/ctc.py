"""The decoders and the loss of connectionist temporal classification."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I64
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, OpError
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.ctc import CtcBeamSearch, CtcBestPath, CtcLoss, CtcSparsePath
from tensorkiln.hlo.sizes import hint
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.nn.softmax import log_softmax, softmax
from tensorkiln.ops.operands import add_at, check_indices
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.tensors import sparse_arguments

op = Lowerings(__name__, cpu_only=True)

_INPUTS = ["inputs: T", "sequence_length: int32"]


def _check_none(is_bad: Value, *message: str | Value, error: type[OpError] = InvalidArgumentError) -> None:
    """Fails at the first true element of a vector. The vectors in the message show their elements there."""
    first = hlo.reduce_min(hlo.select(is_bad, hlo.iota(I64, is_bad.shape), is_bad.size))
    shown = (x if isinstance(x, str) else hlo.gather(x, [first]) for x in message)
    hlo.check(first >= is_bad.size, *shown, error=error)


def _check_inputs(logits: Value, lengths: Value, error: type[OpError] = FailedPreconditionError) -> None:
    require_rank("inputs", logits, 3)
    require(logits.size, f"inputs has shape {list(logits.shape)}, but must not be empty")
    require_rank("sequence_length", lengths, 1)
    steps, batch, _ = logits.shape
    if lengths.size != batch:
        raise error(f"sequence_length must hold {batch} lengths, but has {lengths.size}")
    message = "sequence_length[", hlo.iota(I64, [batch]), "] is ", lengths, f", but there are only {steps} steps"
    _check_none(hlo.convert(lengths, I64) > steps, *message, error=error)


def _sparse_paths(labels: Value, counts: Value, context: LoweringContext) -> list[list[Value]]:
    likely = hint(labels.shape[1] * labels.shape[2]) // 4
    return [
        CtcSparsePath((labels, counts, hlo.constant(path, I64)), context.late_size(total, likely)).unpack()
        for path, total in enumerate(hlo.unstack(hlo.reduce_sum(counts, [1])))
    ]


@op(
    "CTCGreedyDecoder",
    inputs=_INPUTS,
    outputs=[*sparse_arguments("decoded_", "int64"), "log_probability: T"],
    attrs={"merge_repeated": False, "blank_index": -1, "T": F32},
    T={F32, F64},
)
def greedy_decoder(
    logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int, context: LoweringContext
) -> tuple[Value, ...]:
    _check_inputs(logits, lengths)
    classes = logits.shape[2]
    require(-classes <= blank_index < classes, f"blank_index is {blank_index}, but there are {classes} classes")
    blank = blank_index + classes if blank_index < 0 else blank_index
    labels, counts, costs = CtcBestPath((logits, lengths), blank, merge_repeated).unpack()
    return *_sparse_paths(labels, counts, context)[0], costs


@op(
    "CTCBeamSearchDecoder",
    inputs=_INPUTS,
    outputs=[*sparse_arguments("decoded_", "int64", "top_paths"), "log_probability: T"],
    attrs={"merge_repeated": True, "T": F32},
    T={F32, F64},
)
def beam_search_decoder(
    logits: Value, lengths: Value, *, beam_width: int, top_paths: int, merge_repeated: bool, context: LoweringContext
) -> tuple[object, ...]:
    _check_inputs(logits, lengths)
    require(0 < top_paths <= beam_width, f"top_paths is {top_paths}, but must be from 1 to beam_width, {beam_width}")
    search = CtcBeamSearch((log_softmax(logits), lengths), beam_width, top_paths, merge_repeated)
    labels, counts, scores, found = search.unpack()
    message = f"top_paths is {top_paths}, but example ", hlo.iota(I64, found.shape), " has only ", found, " paths"
    _check_none(found < top_paths, *message)
    return *zip(*_sparse_paths(labels, counts, context)), scores


def _check_labels(rows: Value, columns: Value, values: Value, logits: Value) -> None:
    _, batch, classes = logits.shape
    check_indices(rows, batch, "a label's example")
    entries = hlo.iota(I64, rows.shape)
    last_row, last_column, last_value = (hlo.pad(x, -1, [1], [-1]) for x in (rows, columns, values))
    continues = hlo.equal(rows, last_row)
    is_misplaced = (rows < last_row) | (continues & (columns <= last_column)) | (columns < 0)
    _check_none(is_misplaced, "labels_indices[", entries, "] is negative, repeated or out of order")
    is_late = continues & (last_value >= classes - 1) & (values < classes - 1)
    message = "example ", rows, " has the label ", values, f", which is negative or follows a blank, {classes - 1}"
    _check_none((values < 0) | is_late, *message)


@op(
    "CTCLoss",
    inputs=["inputs: T", "labels_indices: int64", "labels_values: int32", "sequence_length: int32"],
    outputs=["loss: T", "gradient: T"],
    attrs={
        "preprocess_collapse_repeated": False,
        "ctc_merge_repeated": True,
        "ignore_longer_outputs_than_inputs": False,
        "T": F32,
    },
    T={F32, F64},
)
def loss(
    logits: Value,
    indices: Value,
    values: Value,
    lengths: Value,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
    context: LoweringContext,
) -> tuple[Value, ...]:
    _check_inputs(logits, lengths, InvalidArgumentError)
    require_rank("labels_values", values, 1)
    require_shape("labels_indices", indices, [values.size, 2])
    rows, columns = (hlo.index_axis(indices, 1, axis) for axis in range(2))
    _check_labels(rows, columns, values, logits)
    counts, steps = add_at(rows, hlo.full_like(rows, 1), lengths.shape), hlo.convert(lengths, I64)
    needed = 0 if ignore_longer_outputs_than_inputs else counts
    message = "example ", hlo.iota(I64, lengths.shape), " has ", counts, " labels and ", lengths, " steps"
    _check_none(hlo.equal(counts, 0) | (steps < needed), *message, ", but needs a label, and a step for each")
    longest = hlo.maximum(hlo.reduce_max(hlo.minimum(counts, steps)), 0)
    size = context.late_size(hlo.convert(longest, lengths.dtype), hint(logits.shape[0]) // 4)
    operands = softmax(logits), lengths, values, hlo.scan(counts, 0, hlo.add) - counts, counts
    return tuple(CtcLoss(operands, size, preprocess_collapse_repeated, ctc_merge_repeated).unpack())
