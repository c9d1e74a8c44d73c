"""Non-maximum suppression: going through boxes best first, and keeping those that overlap no kept one too much.

A box is any two opposite corners. Only scores above `min_score` count, and the first of equal ones is the better.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import F16, F32, I32, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, agree
from tensorkiln.hlo.types import TensorType, TupleType, Type


def _larger(a: Array, b: Array | float) -> Array:
    """Gives `a` if either is NaN, as C++ does."""
    return np.where(a < b, b, a)


def _smaller(a: Array, b: Array) -> Array:
    return np.where(b < a, b, a)


def _bounds(boxes: Array) -> Array:
    """Gives the low corner, the high corner and the area."""
    first, second = np.split(boxes.astype(F32), 2, axis=-1)
    low, high = _smaller(first, second), _larger(first, second)
    return np.concatenate([low, high, (high - low).prod(axis=-1, keepdims=True)], axis=-1)


def _intersections_over_unions(box: Array, others: Array) -> Array:
    shared = _larger(_smaller(box[2:4], others[:, 2:4]) - _larger(box[:2], others[:, :2]), 0).prod(axis=1)
    return np.where((box[4] <= 0) | (others[:, 4] <= 0), 0, shared / (box[4] + others[:, 4] - shared))


class Suppress(Routine):
    """Takes boxes [n, 4], scores [n], and the scalars `limit`, `max_overlap`, `min_score` and `sigma`.

    Gives the indices and the scores of the kept boxes, both with zeros up to n, and their number. If `sigma` is
    positive, an overlap lowers a score by a Gaussian instead. Otherwise one that is NaN makes the score zero.
    """

    has_overlaps: bool = False  # The matrix of overlaps stands in the place of the boxes.

    def infer(self) -> Type:
        dtype, count = self.operands[1].dtype, self.operands[1].size
        need(dtype in (F16, F32), "cannot suppress boxes of {}", dtype)
        boxes = dtype, (count, count if self.has_overlaps else 4)
        self.need_operands(boxes, (dtype, (count,)), (I32, ()), *[(dtype, ())] * 3)
        return TupleType((TensorType(I32, (count,)), TensorType(dtype, (count,)), TensorType(I32, ())))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        boxes, scores, limit, max_overlap, min_score, sigma = operands
        bounds = boxes if self.has_overlaps else _bounds(boxes)
        scale = -0.5 / sigma if sigma > 0 else np.zeros_like(sigma)
        kept, kept_scores, count = np.zeros(scores.shape, I32), np.zeros_like(scores), 0
        # With each box goes the number of kept ones that its score already allows for.
        queue = sorted((-scores[i], i, 0) for i in np.flatnonzero(scores > min_score).tolist())
        while queue and count < limit:
            negated, index, seen = heapq.heappop(queue)
            box, rivals, score = bounds[index], kept[seen:count][::-1], -negated
            overlaps = box[rivals] if self.has_overlaps else _intersections_over_unions(box, bounds[rivals])
            overlaps = overlaps.astype(scores.dtype)
            if not sigma > 0 and (overlaps > max_overlap).any():
                continue
            weights = np.exp((scale * overlaps * overlaps).astype(F32)).astype(scores.dtype)
            weights = np.where((sigma > 0) | (overlaps <= max_overlap), weights, 0)
            for weight in weights[weights != 1]:
                score *= weight
            if score == -negated:
                kept[count], kept_scores[count] = index, score
                count += 1
            elif score > min_score:
                heapq.heappush(queue, (-score, index, count))
        return kept, kept_scores, np.array(count, I32)


class SuppressByClass(Routine):
    """Takes boxes [images, n, 1 or classes, 4], scores [images, n, classes], `per_class`, `max_overlap`, `min_score`.

    Boxes compete only within a class. Gives the boxes, scores and classes of each image's best `most`, with zeros
    after them, and their number.
    """

    most: Dim

    def infer(self) -> Type:
        boxes, scores = self.operands[:2]
        need(boxes.rank == 4 and scores.rank == 3, "cannot suppress {} by {}", boxes.type, scores.type)
        (images, count, classes), variants = scores.shape, boxes.shape[2]
        need(agree((variants - 1) * (variants - classes), 0), "{} has no box for each of {}", boxes.type, scores.type)
        self.need_operands((F32, (images, count, variants, 4)), (F32, scores.shape), (I32, ()), (F32, ()), (F32, ()))
        each = TensorType(F32, (images, self.most))
        return TupleType((TensorType(F32, (*each.shape, 4)), each, each, TensorType(I32, (images,))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        boxes, scores, per_class, max_overlap, min_score = operands
        (images, _, classes), most = scores.shape, int(self.most)
        kept_boxes, counts = np.zeros((images, most, 4), F32), np.zeros(images, I32)
        kept_scores, kept_classes = np.zeros((images, most), F32), np.zeros((images, most), F32)
        for image in range(images):
            flat, bounds = scores[image].ravel(), _bounds(boxes[image])
            candidates = np.flatnonzero(flat > min_score)
            kept: defaultdict[int, list[int]] = defaultdict(list)
            for candidate in candidates[np.argsort(-flat[candidates], kind="stable")].tolist():
                if counts[image] == most:
                    break
                index, label = divmod(candidate, classes)
                variant, rivals, place = min(label, boxes.shape[2] - 1), kept[label], (image, counts[image])
                if len(rivals) >= per_class:
                    continue
                if not (
                    _intersections_over_unions(bounds[index, variant], bounds[rivals, variant]) > max_overlap
                ).any():
                    rivals.append(index)
                    kept_boxes[place], kept_scores[place] = boxes[image, index, variant], flat[candidate]
                    kept_classes[place] = label
                    counts[image] += 1
        return kept_boxes, kept_scores, kept_classes, counts
