"""Takes boxes from a tournament, best first, and compares each with a vector of the kept ones at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.services import Timeout
from tensorkiln.backends.cpu.kernels.tournament import ABSENT, Tournament
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.math.exponential import exp
from tensorkiln.dtypes import F32, I32, I64, DType
from tensorkiln.hlo.routines.suppression import Suppress, SuppressByClass
from tensorkiln.hlo.sizes import Dim, hint, minimum, round_up
from tensorkiln.support.target import Target

_STEPS_PER_CANDIDATE = 50
_LEAVES_PER_CANDIDATE = 256  # that can be built on in the time that it takes to pass over one


class _Box(NamedTuple):
    """One box, or one in each lane. Every `minimum` and `maximum` here has the operands that decide NaN as in C++."""

    top: k.Number
    left: k.Number
    bottom: k.Number
    right: k.Number
    area: k.Number

    @staticmethod
    def of(corners: k.Number) -> _Box:
        top, left = (k.minimum(corners[axis + 2], corners[axis]) for axis in range(2))
        bottom, right = (k.maximum(corners[axis + 2], corners[axis]) for axis in range(2))
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))

    def intersection_over_union(self, other: _Box) -> k.Number:
        height = k.minimum(other.bottom, self.bottom) - k.maximum(other.top, self.top)
        width = k.minimum(other.right, self.right) - k.maximum(other.left, self.left)
        shared = k.maximum(0, height) * k.maximum(0, width)
        return k.select((self.area <= 0) | (other.area <= 0), 0, shared / (self.area + other.area - shared))


class _Boxes:
    """An array in the thread's memory, in blocks that have a vector for each field."""

    def __init__(self, capacity: Dim, lanes: int) -> None:
        self._fields, self._lanes = k.thread_array(F32, capacity * len(_Box._fields)), lanes

    def __getitem__(self, first: k.Number) -> _Box:
        block = self._fields + first * len(_Box._fields)
        return _Box(*(block.load(field * self._lanes, self._lanes) for field in range(len(_Box._fields))))

    def __setitem__(self, at: k.Number, box: _Box) -> None:
        block, lane = self._fields + (at & -self._lanes) * len(box), at & (self._lanes - 1)
        for field, value in enumerate(box):
            block[field * self._lanes + lane] = value


def _newest_first(begin: k.Number, end: k.Number, lanes: int) -> Iterator[tuple[k.Number, k.Number]]:
    """Loops down over the aligned vectors that cover a range, each with the mask of its lanes that lie in it."""
    last = (end - 1) & -lanes
    for back in k.loop(0, end - (begin & -lanes), lanes):
        places = k.convert(last - back, I32) + k.lane_ids(lanes, I32)
        yield last - back, (places >= k.convert(begin, I32)) & (places < k.convert(end, I32))


def _enter(queue: Tournament, scores: k.Pointer, count: Dim, dtype: DType, min_score: k.Number, lanes: int) -> None:
    for start, width, mask in strips(count, lanes):
        score = storage.decode(scores.load(start.emit(), width, mask), dtype)
        queue.leaves[start.emit()] = k.select(score > min_score, score, ABSENT)


@kernel(Suppress)
def suppress(it: Suppress, target: Target) -> Kernel:
    dtype, total, lanes = it.operands[1].dtype, it.operands[1].size, target.vector_bytes // F32.itemsize

    def rounded(x: k.Number) -> k.Number:
        return storage.rounded(x, dtype)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        boxes, scores, limit, *thresholds, kept, kept_scores, kept_count = buffers[:9]
        max_overlap, min_score, sigma = (storage.decode(x[0], dtype) for x in thresholds)
        is_soft = sigma > 0
        scale, ceiling = k.select(is_soft, rounded(-0.5 / sigma), 0), k.select(is_soft, math.nan, max_overlap)
        queue, count, timeout = Tournament(total), k.Variable(0), Timeout()
        kept_boxes = None if it.has_overlaps else _Boxes(round_up(total, lanes), lanes)
        seen = k.thread_array(I32, total)  # for each box, how many of the kept ones its score allows for
        factors = k.stack_array(F32, lanes)

        def lower(score: k.NumberVariable, overlaps: k.Number, exists: k.Number) -> None:
            weights = rounded(exp(rounded(rounded(scale * overlaps) * overlaps)))
            factors[0] = weights = k.select(exists, k.select(is_soft | (overlaps <= ceiling), weights, 0), 1)
            with k.when(k.any_lane(weights.ne(1))):
                for back in k.loop(lanes):
                    score.value = rounded(score.value * factors[lanes - 1 - back])

        for array in (seen, kept, kept_scores):
            k.zero_bytes(array, total * array.dtype.itemsize)
        _enter(queue, scores, total, dtype, min_score, lanes)
        queue.build()
        with k.forever():
            k.leave_if((count.value >= k.convert(limit[0], I64)) | queue.best_score.value.eq(ABSENT))
            index = queue.best()
            original, oldest = queue.leaves[index], k.convert(seen[index], I64)
            score = k.Variable(original)
            timeout.spend(count.value - oldest + _STEPS_PER_CANDIDATE)
            if kept_boxes:
                box = _Box.of(storage.decode(boxes.load(index * 4, 4), dtype))
            for first, exists in _newest_first(oldest, count.value, lanes):
                if kept_boxes:
                    overlaps = rounded(box.intersection_over_union(kept_boxes[first]))
                    is_harmless = overlaps <= ceiling
                else:
                    row = boxes + index * total
                    overlaps = storage.decode(row.gather(kept.load(first, lanes, exists), exists), dtype)
                    is_harmless = (overlaps <= ceiling) & (overlaps > -math.inf)
                with k.when(k.any_lane(exists & ~is_harmless)):
                    is_suppressed = k.any_lane(exists & (overlaps > ceiling))
                    score.value = k.select(is_suppressed, ABSENT, score.value)
                    k.leave_if(is_suppressed)
                    lower(score, overlaps, exists)
                    k.leave_if(score.value <= min_score)
            seen[index] = k.convert(count.value, I32)
            is_kept = score.value.eq(original)
            queue.replace(index, k.select(~is_kept & (score.value > min_score), score.value, ABSENT))
            with k.when(is_kept):
                kept[count.value], kept_scores[count.value] = k.convert(index, I32), storage.encode(score.value, dtype)
                if kept_boxes:
                    kept_boxes[count.value] = box
                count.value += 1
        kept_count[0] = k.convert(count.value, I32)

    return Kernel([Phase(1, _STEPS_PER_CANDIDATE * hint(total), emit, total)])


@kernel(SuppressByClass)
def suppress_by_class(it: SuppressByClass, target: Target) -> Kernel:
    """All classes of an image go through one queue, so the work ends as soon as enough boxes are found."""
    (images, anchors, classes), variants = it.operands[1].shape, it.operands[0].shape[2]
    total, lanes = anchors * classes, target.vector_bytes // F32.itemsize
    room = round_up(minimum(anchors, it.most), lanes)  # for each class

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        boxes, scores, limit, max_overlap, min_score, kept_corners, kept_scores, kept_classes, kept_counts = buffers[:9]
        per_class = k.maximum(k.convert(limit[0], I64), 0)
        queue, kept_boxes, timeout = Tournament(total), _Boxes(classes * room, lanes), Timeout()
        class_counts = k.thread_array(I64, classes)  # above the limit once a class has left the queue

        def consider(image: k.Number, candidate: k.Number, count: k.NumberVariable) -> k.Number:
            """Keeps the candidate if it can. Gives whether its class was full."""
            index = candidate // k.maximum(classes, 1)
            label = candidate - index * classes
            rivals = class_counts[label]
            timeout.spend(rivals + _STEPS_PER_CANDIDATE)
            with k.escapable() as reject, k.when(rivals < per_class):
                corners = boxes.load(((image * anchors + index) * variants + k.minimum(label, variants - 1)) * 4, 4)
                box = _Box.of(corners)
                for first, exists in _newest_first(k.constant(0), rivals, lanes):
                    overlaps = box.intersection_over_union(kept_boxes[label * room + first])
                    with k.when(k.any_lane(exists & (overlaps > max_overlap[0]))):
                        reject()
                kept_boxes[label * room + rivals], class_counts[label] = box, rivals + 1
                place = image * it.most + count.value
                kept_corners[place * 4], kept_scores[place] = corners, queue.leaves[candidate]
                kept_classes[place] = k.convert(label, F32)
                count.value += 1
            return rivals >= per_class

        def withdraw_full_classes() -> None:
            timeout.spend(total // lanes + classes)
            for label in k.loop(classes):
                with k.when(class_counts[label].eq(per_class)):
                    class_counts[label] = per_class + 1
                    for index in k.loop(anchors):
                        queue.leaves[index * classes + label] = ABSENT

        for image in k.loop(begin, end):
            for array, size in ((kept_corners, it.most * 4), (kept_scores, it.most), (kept_classes, it.most)):
                k.zero_bytes(array + image * size, size * F32.itemsize)
            k.zero_bytes(class_counts, classes * I64.itemsize)
            _enter(queue, scores + image * total, total, F32, min_score[0], lanes)
            count = k.Variable(0)
            with k.escapable() as finish, k.forever():
                queue.build()
                passed_over = k.Variable(0)
                with k.forever():
                    with k.when((count.value >= it.most) | queue.best_score.value.eq(ABSENT)):
                        finish()
                    candidate = queue.best()
                    passed_over.value += k.convert(consider(image, candidate, count), I64)
                    queue.replace(candidate, ABSENT)
                    k.leave_if(passed_over.value > total // _LEAVES_PER_CANDIDATE + classes)
                withdraw_full_classes()
            kept_counts[image] = k.convert(count.value, I32)

    cycles = hint(images) * (hint(total) / 2 + 400 * hint(minimum(total, it.most)))
    return Kernel([Phase(images, cycles, emit, images * total)])
