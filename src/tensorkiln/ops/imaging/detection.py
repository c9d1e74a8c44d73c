"""Non-maximum suppression."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, I32, I64
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.suppression import Suppress, SuppressByClass
from tensorkiln.hlo.sizes import minimum
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import lowest_finite
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)

_LIKELY_KEPT = 100
_TYPES = {F16, F32}
_INPUTS = ["boxes: T", "scores: T", "max_output_size: int32"]
_THRESHOLDS = ["iou_threshold: T_threshold", "score_threshold: T_threshold"]
_SELECTED = ["selected_indices: int32"]
_DEFAULTS = {"T": F32, "T_threshold": F32}


def _require_scalars(**inputs: Value) -> None:
    for name, x in inputs.items():
        require_rank(name, x, 0)


def _check_iou(iou: Value) -> None:
    hlo.check((iou >= 0) & (iou <= 1), "iou_threshold is ", iou, ", but must be in [0, 1]")


def _selection(it: Suppress, is_padded: bool, context: LoweringContext) -> tuple[Value, Value, Value]:
    """Gives the indices and the scores at their length, and their number."""
    (indices, scores, count), limit = it.unpack(), it.operands[2]
    hlo.check(limit >= 0, "max_output_size is ", limit, ", but must not be negative")
    size = context.late_size(hlo.maximum(limit, 0) if is_padded else count, minimum(indices.size, _LIKELY_KEPT))
    places = hlo.iota(I32, [size])
    indices, scores = (hlo.select(places < count, hlo.gather(x, [places]), 0) for x in (indices, scores))
    return indices, scores, count


@op(
    "NonMaxSuppressionV5",
    inputs=[*_INPUTS, "iou_threshold: T", "score_threshold: T", "soft_nms_sigma: T"],
    outputs=[*_SELECTED, "selected_scores: T", "valid_outputs: int32"],
    attrs={"T": F32, "pad_to_max_output_size": False},
    T=_TYPES,
)
def suppress_v5(
    boxes: Value,
    scores: Value,
    limit: Value,
    iou: Value,
    min_score: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool,
    context: LoweringContext,
) -> tuple[Value, Value, Value]:
    require_rank("scores", scores, 1)
    require_shape("boxes", boxes, [scores.size, 4])
    _require_scalars(max_output_size=limit, iou_threshold=iou, score_threshold=min_score, soft_nms_sigma=sigma)
    iou, min_score = hlo.convert(iou, scores.dtype), hlo.convert(min_score, scores.dtype)
    _check_iou(iou)
    hlo.check(sigma >= 0, "soft_nms_sigma is ", sigma, ", but must not be negative")
    return _selection(Suppress((boxes, scores, limit, iou, min_score, sigma)), pad_to_max_output_size, context)


@op(
    "NonMaxSuppressionV4",
    inputs=[*_INPUTS, *_THRESHOLDS],
    outputs=[*_SELECTED, "valid_outputs: int32"],
    attrs={**_DEFAULTS, "pad_to_max_output_size": False},
    T=_TYPES,
)
def suppress_v4(
    boxes: Value,
    scores: Value,
    limit: Value,
    iou: Value,
    min_score: Value,
    *,
    pad_to_max_output_size: bool,
    context: LoweringContext,
) -> tuple[Value, Value]:
    inputs = boxes, scores, limit, iou, min_score, hlo.zeros((), scores.dtype)
    indices, _, count = suppress_v5(*inputs, pad_to_max_output_size=pad_to_max_output_size, context=context)
    return indices, count


@op("NonMaxSuppressionV3", inputs=[*_INPUTS, *_THRESHOLDS], outputs=_SELECTED, attrs=_DEFAULTS, T=_TYPES)
def suppress_v3(
    boxes: Value, scores: Value, limit: Value, iou: Value, min_score: Value, *, context: LoweringContext
) -> Value:
    return suppress_v4(boxes, scores, limit, iou, min_score, pad_to_max_output_size=False, context=context)[0]


@op("NonMaxSuppressionV2", inputs=[*_INPUTS, _THRESHOLDS[0]], outputs=_SELECTED, attrs=_DEFAULTS, T=_TYPES)
def suppress_v2(boxes: Value, scores: Value, limit: Value, iou: Value, *, context: LoweringContext) -> Value:
    lowest = hlo.constant(lowest_finite(scores.dtype), scores.dtype)
    return suppress_v3(boxes, scores, limit, iou, lowest, context=context)


@op(
    "NonMaxSuppression",
    inputs=["boxes: float32", "scores: float32", "max_output_size: int32"],
    outputs=_SELECTED,
    attrs={"iou_threshold": 0.5},
)
def suppress_v1(boxes: Value, scores: Value, limit: Value, *, iou_threshold: float, context: LoweringContext) -> Value:
    return suppress_v2(boxes, scores, limit, hlo.constant(iou_threshold, F32), context=context)


@op(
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
def suppress_with_overlaps(
    overlaps: Value, scores: Value, limit: Value, max_overlap: Value, min_score: Value, *, context: LoweringContext
) -> Value:
    require_rank("scores", scores, 1)
    require_shape("overlaps", overlaps, [scores.size] * 2)
    _require_scalars(max_output_size=limit, overlap_threshold=max_overlap, score_threshold=min_score)
    it = Suppress((overlaps, scores, limit, max_overlap, min_score, hlo.zeros((), F32)), has_overlaps=True)
    return _selection(it, False, context)[0]


@op(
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
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    iou: Value,
    min_score: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
    context: LoweringContext,
) -> tuple[Value, ...]:
    require_rank("boxes", boxes, 4)
    require_rank("scores", scores, 3)
    (batch, anchors, classes), variants = scores.shape, boxes.shape[2]
    require_shape("boxes", boxes, [batch, anchors, variants, 4])
    # As a product, so that one program serves both cases.
    require((variants - 1) * (variants - classes) == 0, f"axis 2 of boxes is {variants}, but must be 1 or {classes}")
    _require_scalars(
        max_output_size_per_class=per_class, max_total_size=total, iou_threshold=iou, score_threshold=min_score
    )
    hlo.check(per_class > 0, "max_output_size_per_class is ", per_class, ", but must be positive")
    hlo.check(total > 0, "max_total_size is ", total, ", but must be positive")
    _check_iou(iou)
    if pad_per_class:
        total = hlo.convert(hlo.minimum(hlo.convert(total, I64), hlo.convert(per_class, I64) * classes), I32)
    most = context.late_size(hlo.maximum(total, 0), _LIKELY_KEPT)
    kept, *others = SuppressByClass((boxes, scores, per_class, iou, min_score), most).unpack()
    return hlo.clamp(kept, 0, 1) if clip_boxes else kept, *others
