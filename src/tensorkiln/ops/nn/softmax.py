"""Softmax, and the losses and metrics of a classifier."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import FLOATS, INDICES
from tensorkiln.hlo import Value
from tensorkiln.ops.operands import check_indices, widen, widened
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _along_rows(per_row: Value, rows: Value) -> Value:
    return hlo.broadcast(per_row, rows.shape, range(per_row.rank))


def _softmax_terms(logits: Value) -> tuple[Value, Value, Value]:
    """Computes the logits less each row's largest, their exponentials, and each row's sum of those."""
    require_min_rank("logits", logits, 1)
    logits, last = widen(logits), [logits.rank - 1]
    shifted = logits - _along_rows(hlo.reduce_max(logits, last), logits)
    weights = hlo.exp(shifted)
    return shifted, weights, hlo.reduce_sum(weights, last)


@op("Softmax", inputs=["logits: T"], outputs=["softmax: T"], T=FLOATS)
def softmax(logits: Value) -> Value:
    _, weights, total = _softmax_terms(logits)
    return hlo.convert(weights * _along_rows(1 / total, weights), logits.dtype)


@op("LogSoftmax", inputs=["logits: T"], outputs=["logsoftmax: T"], T=FLOATS)
def log_softmax(logits: Value) -> Value:
    shifted, _, total = _softmax_terms(logits)
    return hlo.convert(shifted - _along_rows(hlo.log(total), shifted), logits.dtype)


_LOSS = ["loss: T", "backprop: T"]


@op("SoftmaxCrossEntropyWithLogits", inputs=["features: T", "labels: T"], outputs=_LOSS, T=FLOATS)
def softmax_cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    logits, labels = hlo.unify(logits, labels)
    require_rank("the broadcast of logits and labels", logits, 2)
    shifted, weights, total = _softmax_terms(logits)
    loss = hlo.reduce_sum(widen(labels) * (_along_rows(hlo.log(total), shifted) - shifted), [1])
    backprop = weights / _along_rows(total, weights) - widen(labels)
    return hlo.convert(loss, logits.dtype), hlo.convert(backprop, logits.dtype)


def _pick_from_rows(rows: Value, columns: Value) -> Value:
    return hlo.gather(rows, [hlo.iota(columns.dtype, columns.shape), columns])


@op(
    "SparseSoftmaxCrossEntropyWithLogits",
    inputs=["features: T", "labels: Tlabels"],
    outputs=_LOSS,
    attrs={"Tlabels": dtypes.I64},
    T=FLOATS,
    Tlabels=INDICES,
)
def sparse_softmax_cross_entropy(logits: Value, labels: Value) -> tuple[Value, Value]:
    require_rank("logits", logits, 2)
    require_shape("labels", labels, logits.shape[:1])
    require(logits.shape[1], f"needs at least one class, but the logits have shape {list(logits.shape)}")
    check_indices(labels, logits.shape[1], "label")
    logits, dtype = widen(logits), logits.dtype
    largest = hlo.reduce_max(logits, [1])
    weights = hlo.exp(logits - _along_rows(largest, logits))
    total = hlo.reduce_sum(weights, [1])
    # Picked before it is shifted, so that the shifted logits need no memory.
    loss = hlo.log(total) - (_pick_from_rows(logits, labels) - largest)
    is_label = hlo.equal(hlo.iota(labels.dtype, logits.shape, 1), _along_rows(labels, logits))
    backprop = weights / _along_rows(total, weights) - hlo.convert(is_label, weights.dtype)
    return hlo.convert(loss, dtype), hlo.convert(backprop, dtype)


@op("L2Loss", inputs=["t: T"], outputs=["output: T"], T=FLOATS)
@widened
def l2_loss(x: Value) -> Value:
    return hlo.reduce_sum(x * x) * 0.5


_PREDICTIONS = ["predictions: float32", "targets: T"]


@op("InTopKV2", inputs=[*_PREDICTIONS, "k: T"], outputs=["precision: bool"], attrs={"T": dtypes.I32}, T=INDICES)
def in_top_k_v2(predictions: Value, targets: Value, k: Value) -> Value:
    require_rank("predictions", predictions, 2)
    require_shape("targets", targets, predictions.shape[:1])
    require_rank("k", k, 0)
    better = predictions > _along_rows(_pick_from_rows(predictions, targets), predictions)
    is_valid = (targets >= 0) & (targets < predictions.shape[1]) & hlo.reduce_all(hlo.is_finite(predictions), [1])
    return is_valid & (hlo.reduce_sum(hlo.convert(better, k.dtype), [1]) < k)


@op("InTopK", inputs=_PREDICTIONS, outputs=["precision: bool"], attrs={"T": dtypes.I32}, T=INDICES)
def in_top_k(predictions: Value, targets: Value, *, k: int) -> Value:
    return in_top_k_v2(predictions, targets, hlo.constant(k, dtypes.I64))
