"""Connectionist temporal classification: the loss, and two ways to decode.

The first operand is [steps, examples, classes], and the second holds each example's number of steps, which is clamped.
A decoder gives its paths as labels [paths, examples, steps] with zeros after them, and their counts [paths, examples].
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import F32, F64, I32, I64, Array, DType
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import Shape, TensorType, TupleType, Type

Labels = tuple[int, ...]


def _need_inputs(it: Routine, *others: tuple[DType, Shape]) -> None:
    x = it.operands[0]
    need(x.rank == 3 and x.dtype in (F32, F64), "{} cannot take {}", it.opcode, x.type)
    it.need_operands((x.dtype, x.shape), (I32, x.shape[1:2]), *others)


def _examples(inputs: Array, lengths: Array) -> list[Array]:
    return [inputs[: max(length, 0) if inputs.size else 0, i] for i, length in enumerate(lengths.tolist())]


def _merged(labels: Iterable[int], merges: bool) -> list[int]:
    return [label for label, _ in itertools.groupby(labels)] if merges else list(labels)


def _decoded_types(it: Routine, paths: int) -> tuple[TensorType, ...]:
    """Gives those of the labels, their counts, and the scores [examples, paths]."""
    _need_inputs(it)
    (steps, examples, _), dtype = it.operands[0].shape, it.operands[0].dtype
    labels, counts = TensorType(I32, (paths, examples, steps)), TensorType(I64, (paths, examples))
    return labels, counts, TensorType(dtype, (examples, paths))


def _zero_results(it: Routine) -> list[Array]:
    return [np.zeros([*map(int, x.shape)], x.dtype) for x in it.unpack()]


class CtcBestPath(Routine):
    """Takes each step's first largest logit. A NaN wins only as the first class. The score is minus their sum."""

    blank: Dim
    merges: bool

    def infer(self) -> Type:
        return TupleType(_decoded_types(self, 1))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        labels, counts, costs = _zero_results(self)
        for i, logits in enumerate(_examples(*operands)):
            if logits.size:
                best = np.where(np.isnan(logits[:, 0]), 0, np.fmax(logits, -np.inf).argmax(axis=1))
                path = [label for label in _merged(best.tolist(), self.merges) if label != self.blank]
                labels[0, i, : len(path)], counts[0, i] = path, len(path)
                costs[i] -= logits[np.arange(len(logits)), best].cumsum()[-1]
        return labels, counts, costs


class CtcBeamSearch(Routine):
    """Takes log probabilities, whose last class is the blank. A fourth result counts each example's final beams."""

    width: int
    paths: int
    merges: bool

    def infer(self) -> Type:
        need(0 < self.paths <= self.width, "cannot take {} paths from {} beams", self.paths, self.width)
        return TupleType((*_decoded_types(self, self.paths), TensorType(I64, self.operands[1].shape)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        labels, counts, scores, found = _zero_results(self)
        for i, steps in enumerate(_examples(*operands)):
            beams = [_Beam(0, 0, (), 0, -np.inf)]
            for step in steps.astype(F64):
                beams = _next_beams(beams, step, self.width)
            found[i] = len(beams)
            for rank, beam in enumerate(beams[: self.paths]):
                path = _merged(beam.labels, self.merges)
                labels[rank, i, : len(path)], counts[rank, i], scores[i, rank] = path, len(path), beam.total
        return labels, counts, scores, found


class CtcSparsePath(Routine):
    """Takes a decoder's labels and counts, and a path's number. Gives its sparse indices, values and shape."""

    total: Dim

    def infer(self) -> Type:
        shape = self.operands[0].shape
        need(len(shape) == 3, "{} cannot take {}", self.opcode, self.operands[0].type)
        self.need_operands((I32, shape), (I64, shape[:2]), (I64, ()))
        return TupleType((TensorType(I64, (self.total, 2)), TensorType(I64, (self.total,)), TensorType(I64, (2,))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        labels, counts, path = operands
        indices, values, shape = _zero_results(self)
        shape[0] = labels.shape[1]
        if 0 <= path < len(labels):
            exists = np.arange(labels.shape[2]) < counts[path, :, None]
            found = np.argwhere(exists)[: len(values)]
            indices[: len(found)], values[: len(found)] = found, labels[path][tuple(found.T)]
            shape[1] = exists.sum(axis=1).max(initial=0)
        return indices, values, shape


class CtcLoss(Routine):
    """Takes probabilities, lengths, all the labels, and where each example's labels start and how many they are.

    Gives the losses, and their gradients by the logits. The last class is the blank, and labels that name no other are
    dropped. An example gives zeros if it has no steps, or more labels than steps or than `longest`.
    """

    longest: Dim
    collapses: bool  # repeated labels, beforehand
    merges: bool  # repeated classes along a path

    def infer(self) -> Type:
        x, lengths, labels = self.operands[:3]
        _need_inputs(self, (I32, (labels.size,)), (I64, lengths.shape), (I64, lengths.shape))
        return TupleType((TensorType(x.dtype, lengths.shape), x.tensor))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        probabilities, lengths, values, starts, counts = operands
        losses, gradients = _zero_results(self)
        for i, steps in enumerate(_examples(probabilities, lengths)):
            given = values[max(starts[i], 0) :][: max(counts[i], 0)].tolist()
            if len(steps) and len(given) <= min(len(steps), int(self.longest)):
                labels = [x for x in _merged(given, self.collapses) if 0 <= x < steps.shape[1] - 1]
                losses[i], gradients[: len(steps), i] = _loss(steps.astype(F64), labels, self.merges)
        return losses, gradients


class _Beam(NamedTuple):
    """A labelling, and the log probabilities of the paths that give it. Of two that tie, the later is less."""

    total: float
    precedence: int
    labels: Labels
    ending_in_blank: float
    ending_in_label: float

    def extendable_score(self, label: int) -> float:
        """Returns the score of the paths that `label` can extend. A repeated label needs a blank between."""
        return self.ending_in_blank if self.labels[-1:] == (label,) else self.total


def _log_sum(a: float, b: float) -> float:
    """Rounds what the smaller term adds to f32, so that ties do not hang on the last bits of `exp` and `log`."""
    smaller, larger = sorted((a, b))
    return larger if smaller == -math.inf else larger + float(np.float32(math.log(1 + math.exp(smaller - larger))))


def _advance_beam(beam: _Beam, parent: _Beam | None, step: Array, precedence: int) -> _Beam:
    """Advances a beam by one step without changing its labels."""
    in_blank, in_label = beam.total + step.item(-1), beam.ending_in_label
    if beam.labels:
        arriving = parent.extendable_score(beam.labels[-1]) if parent else -np.inf
        in_label = _log_sum(in_label, arriving) + step.item(beam.labels[-1])
    return _Beam(_log_sum(in_blank, in_label), precedence, beam.labels, in_blank, in_label)


def _next_beams(beams: list[_Beam], step: Array, width: int) -> list[_Beam]:
    """Lets each beam grow in turn, best first. The order matters, so this is not quite the best `width` of all."""
    known, precedences = {beam.labels: beam for beam in beams}, itertools.count(0, -1)
    heap = [_advance_beam(beam, known.get(beam.labels[:-1]), step, next(precedences)) for beam in beams]
    if np.isnan(step[-1]) or np.isnan(beams[0].total):  # Then all are NaN.
        return heap
    heapq.heapify(heap)
    children: defaultdict[Labels, set[int]] = defaultdict(set)
    for labels in filter(None, known):
        children[labels[:-1]].add(labels[-1])
    evicted: set[Labels] = set()
    forgotten: set[Labels] = set()

    def threshold() -> float:
        return heap[0].total if len(heap) == width else -np.inf

    for beam in beams:
        if beam.labels in forgotten or not beam.total > threshold():
            continue
        existing = children[beam.labels]
        for label in sorted(existing.union(np.flatnonzero(beam.total + step[:-1] > threshold()).tolist())):
            labels, score = (*beam.labels, label), beam.extendable_score(label) + step.item(label)
            if label in existing:
                if labels in evicted:  # TensorFlow forgets a beam that has lost its place when its parent gets to it.
                    forgotten.add(labels)
            elif score > threshold():
                heapq.heappush(heap, _Beam(score, next(precedences), labels, -np.inf, score))
                if len(heap) > width and (worst := heapq.heappop(heap).labels) in known:
                    evicted.add(worst)
    return sorted(heap, reverse=True)


def _prefix_scores(emissions: Array, states: Array, blank: int, merges: bool) -> Array:
    """Computes the log probability of reaching each state at each step, less that step's own emission."""
    is_blank = states == blank
    may_stay = is_blank | merges
    may_skip = ~is_blank[2:] & ((states[2:] != states[:-2]) | (not merges))
    scores = np.full(emissions.shape, -np.inf)
    scores[0, :2] = 0
    for step in range(1, len(scores)):
        before, now = scores[step - 1] + emissions[step - 1], scores[step]
        now[may_stay] = before[may_stay]
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], np.where(may_skip, before[:-2], -np.inf))
    return scores


def _loss(probabilities: Array, labels: list[int], merges: bool) -> tuple[float, Array]:
    """Computes one example's loss and its gradient, by the forward-backward algorithm."""
    blank = probabilities.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    emissions = np.log(probabilities[:, states])
    after = _prefix_scores(emissions[::-1, ::-1], states[::-1], blank, merges)[::-1, ::-1]
    through = _prefix_scores(emissions, states, blank, merges) + emissions + after
    total, occupancy = np.logaddexp.reduce(through[0]), np.zeros_like(probabilities)
    if total > -np.inf:
        np.add.at(occupancy.T, states, np.exp(through - total).T)
    return -total, probabilities - (total if np.isnan(total) else occupancy)
