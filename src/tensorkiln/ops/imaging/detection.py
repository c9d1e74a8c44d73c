"""Non-maximum suppression."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from tensorkiln.dtypes import F16, F32, I32, Array
from tensorkiln.ops.host_arrays import count, scalar, vector
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.support import memory

host_op = HostKernels(__name__)

# A matrix that says whether each of some candidates is too like each of some others.
Conflicts = Callable[[Array, Array], Array]

_BLOCK = 128  # candidates compared at once
_TYPES = {F16, F32}
_INPUTS = ["boxes: T", "scores: T", "max_output_size: int32"]
_THRESHOLDS = ["iou_threshold: T_threshold", "score_threshold: T_threshold"]
_SELECTED = ["selected_indices: int32"]
_DEFAULTS = {"T": F32, "T_threshold": F32}


def _overlaps(a: Array, b: Array) -> Array:
    """Computes the intersection over union of each box of `a` with each of `b`. A box is any two opposite corners."""

    def bounds(boxes: Array) -> tuple[Array, Array, Array]:
        corners = boxes.T.astype(F32)
        low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
        return low, high, (high - low).prod(axis=0)

    (a_low, a_high, a_area), (b_low, b_high, b_area) = bounds(a), bounds(b)
    sides = np.minimum(a_high[:, :, None], b_high[:, None]) - np.maximum(a_low[:, :, None], b_low[:, None])
    shared = np.maximum(sides, 0).prod(axis=0)
    return np.divide(shared, a_area[:, None] + b_area - shared, out=np.zeros_like(shared), where=shared > 0)


def _greedy_suppress(scores: Array, threshold: float, conflicts: Conflicts) -> Iterator[int]:
    """Yields the candidates, best first, that conflict with no better survivor. The work is done lazily."""
    candidates = np.flatnonzero(scores > threshold)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    kept: list[int] = []
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        block = block[~conflicts(block, np.array(kept, int)).any(axis=1)]
        is_suppressed = np.zeros(len(block), bool)
        for place, (candidate, rivals) in enumerate(zip(block.tolist(), conflicts(block, block).T)):
            if not is_suppressed[place]:
                is_suppressed |= rivals
                kept.append(candidate)
                yield candidate


def _soft_suppress(boxes: Array, scores: Array, threshold: float, sigma: float) -> Iterator[tuple[int, float]]:
    """Yields boxes and scores by soft suppression: each chosen box lowers the scores of those that overlap it."""
    candidates, scale = np.arange(len(scores)), scores.dtype.type(-0.5 / sigma)
    while (alive := scores > threshold).any():
        candidates, scores = candidates[alive], scores[alive]
        best = scores.argmax()
        yield candidates[best], scores[best]
        overlap = _overlaps(boxes[candidates[best], None], boxes[candidates])[0].astype(scores.dtype)
        scores = scores * np.exp(scale * overlap * overlap)
        scores[best] = np.nan


def _iou_threshold(threshold: Array) -> float:
    value = scalar("iou_threshold", threshold)
    require(0 <= value <= 1, f"iou_threshold is {value}, but must be in [0, 1]")
    return value


def _require_boxes(boxes: Array, scores: Array) -> None:
    require_rank("scores", scores, 1)
    require_shape("boxes", boxes, [len(scores), 4])


def _padded(values: Array, size: int) -> Array:
    return np.pad(values, (0, size - len(values)))


@host_op("NonMaxSuppressionV2", inputs=[*_INPUTS, _THRESHOLDS[0]], outputs=_SELECTED, attrs=_DEFAULTS, T=_TYPES)
@host_op("NonMaxSuppressionV3", inputs=[*_INPUTS, *_THRESHOLDS], outputs=_SELECTED, attrs=_DEFAULTS, T=_TYPES)
def suppress(boxes: Array, scores: Array, limit: Array, iou: Array, min_score: Array | None = None) -> Array:
    _require_boxes(boxes, scores)
    most = scores.dtype.type(_iou_threshold(iou))
    threshold = np.finfo(scores.dtype).min if min_score is None else scalar("score_threshold", min_score)
    survivors = _greedy_suppress(
        scores, threshold, lambda a, b: _overlaps(boxes[a], boxes[b]).astype(scores.dtype) > most
    )
    return vector(islice(survivors, count("max_output_size", limit)), I32)


@host_op(
    "NonMaxSuppression",
    inputs=["boxes: float32", "scores: float32", "max_output_size: int32"],
    outputs=_SELECTED,
    attrs={"iou_threshold": 0.5},
)
def suppress_v1(boxes: Array, scores: Array, limit: Array, *, iou_threshold: float) -> Array:
    return suppress(boxes, scores, limit, np.array(iou_threshold))


@host_op(
    "NonMaxSuppressionV4",
    inputs=[*_INPUTS, *_THRESHOLDS],
    outputs=[*_SELECTED, "valid_outputs: int32"],
    attrs={**_DEFAULTS, "pad_to_max_output_size": False},
    T=_TYPES,
)
def suppress_v4(
    boxes: Array, scores: Array, limit: Array, iou: Array, min_score: Array, *, pad_to_max_output_size: bool
) -> tuple[Array, Array]:
    selected = suppress(boxes, scores, limit, iou, min_score)
    size = limit.item() if pad_to_max_output_size else len(selected)
    memory.require_array([size], I32)
    return _padded(selected, size), np.array(len(selected), I32)


@host_op(
    "NonMaxSuppressionV5",
    inputs=[*_INPUTS, "iou_threshold: T", "score_threshold: T", "soft_nms_sigma: T"],
    outputs=[*_SELECTED, "selected_scores: T", "valid_outputs: int32"],
    attrs={"T": F32, "pad_to_max_output_size": False},
    T=_TYPES,
)
def suppress_v5(
    boxes: Array,
    scores: Array,
    limit: Array,
    iou: Array,
    min_score: Array,
    sigma: Array,
    *,
    pad_to_max_output_size: bool,
) -> tuple[Array, Array, Array]:
    require(scalar("soft_nms_sigma", sigma) >= 0, "soft_nms_sigma must not be negative")
    if sigma > 0:
        _require_boxes(boxes, scores)
        _iou_threshold(iou)
        softened = _soft_suppress(boxes, scores, scalar("score_threshold", min_score), sigma.item())
        chosen = list(islice(softened, count("max_output_size", limit)))
        selected, scores = vector((index for index, _ in chosen), I32), vector((s for _, s in chosen), scores.dtype)
    else:
        selected = suppress(boxes, scores, limit, iou, min_score)
        scores = scores[selected]
    size = limit.item() if pad_to_max_output_size else len(selected)
    memory.require(size * (I32.itemsize + scores.itemsize))
    return _padded(selected, size), _padded(scores, size), np.array(len(selected), I32)


@host_op(
    "NonMaxSuppressionWithOverlaps",
    inputs=[
        "overlaps: float32",
        "scores: float32",
        "max_output_size: int32",
        "overlap_threshold: float32",
        "score_threshold: float32",
    ],
    outputs=_SELECTED,
)
def suppress_with_overlaps(overlaps: Array, scores: Array, limit: Array, max_overlap: Array, min_score: Array) -> Array:
    require_rank("scores", scores, 1)
    require_shape("overlaps", overlaps, [len(scores)] * 2)
    most = scalar("overlap_threshold", max_overlap)
    survivors = _greedy_suppress(
        scores, scalar("score_threshold", min_score), lambda a, b: overlaps[np.ix_(a, b)] > most
    )
    return vector(islice(survivors, count("max_output_size", limit)), I32)


def _detections(boxes: Array, scores: Array, per_class: int, iou: float, min_score: float) -> Iterator[int]:
    """Yields one image's detections, best first, as indices into its flattened scores.

    All classes go through one pass, so that the work stops as soon as enough detections are found.
    """
    classes, found = scores.shape[1], Counter[int]()

    def conflicts(a: Array, b: Array) -> Array:
        (a_box, a_class), (b_box, b_class) = np.divmod(a, classes), np.divmod(b, classes)
        return (a_class[:, None] == b_class) & (_overlaps(boxes[a_box, a_class], boxes[b_box, b_class]) > iou)

    for detection in _greedy_suppress(scores.ravel(), min_score, conflicts):
        found[detection % classes] += 1
        if found[detection % classes] <= per_class:
            yield detection


@host_op(
    "CombinedNonMaxSuppression",
    inputs=[
        "boxes: float32",
        "scores: float32",
        "max_output_size_per_class: int32",
        "max_total_size: int32",
        "iou_threshold: float32",
        "score_threshold: float32",
    ],
    outputs=["nmsed_boxes: float32", "nmsed_scores: float32", "nmsed_classes: float32", "valid_detections: int32"],
    attrs={"pad_per_class": False, "clip_boxes": True},
)
def combined_suppress(
    boxes: Array,
    scores: Array,
    max_per_class: Array,
    max_total: Array,
    iou: Array,
    min_score: Array,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> tuple[Array, Array, Array, Array]:
    require_rank("scores", scores, 3)
    batch, anchors, classes = scores.shape
    require_shape("boxes", boxes, [batch, anchors, 1 if boxes.shape[2:3] == (1,) else classes, 4])
    per_class, total = scalar("max_output_size_per_class", max_per_class), scalar("max_total_size", max_total)
    require(per_class > 0 and total > 0, "max_output_size_per_class and max_total_size must be positive")
    thresholds = _iou_threshold(iou), scalar("score_threshold", min_score)
    size = min(total, per_class * classes) if pad_per_class else total
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    memory.require_array((batch, 6 * size + 1), F32)
    out_boxes, valid = np.zeros((batch, size, 4), F32), np.zeros(batch, I32)
    out_scores, out_classes = np.zeros((batch, size), F32), np.zeros((batch, size), F32)
    for image in range(batch if scores.size else 0):
        detections = _detections(boxes[image], scores[image], per_class, *thresholds)
        box, label = np.divmod(vector(islice(detections, min(size, per_class * classes)), I32), classes)
        valid[image] = found = len(box)
        out_boxes[image, :found], out_scores[image, :found] = boxes[image, box, label], scores[image, box, label]
        out_classes[image, :found] = label
    return out_boxes.clip(0, 1, out=out_boxes) if clip_boxes else out_boxes, out_scores, out_classes, valid
