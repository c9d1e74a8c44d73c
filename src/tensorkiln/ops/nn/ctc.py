"""The decoders and the loss of connectionist temporal classification."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import F32, F64, I64, Array
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, OpError
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, as_sparse, flatten_rows, require_below
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.sparse.tensors import sparse_arguments
from tensorkiln.support import memory

host_op = HostKernels(__name__)

Labels = tuple[int, ...]

_BEAM_BYTES = 400  # with its entries in the tables of one step, but without its labels
_INPUTS = ["inputs: T", "sequence_length: int32"]


def _require_inputs(logits: Array, lengths: Array, error: type[OpError] = FailedPreconditionError) -> None:
    require_rank("inputs", logits, 3)
    require(logits.size, f"inputs has shape {list(logits.shape)}, but must not be empty")
    require_rank("sequence_length", lengths, 1)
    steps, batch, _ = logits.shape
    if len(lengths) != batch or lengths.max() > steps:
        raise error(f"sequence_length must hold {batch} lengths of at most {steps}, but is {lengths}")


@host_op(
    "CTCGreedyDecoder",
    inputs=_INPUTS,
    outputs=[*sparse_arguments("decoded_", "int64"), "log_probability: T"],
    attrs={"merge_repeated": False, "blank_index": -1, "T": F32},
    T={F32, F64},
)
def greedy_decoder(logits: Array, lengths: Array, *, merge_repeated: bool, blank_index: int) -> tuple[Array, ...]:
    _require_inputs(logits, lengths)
    steps, _, classes = logits.shape
    require(-classes <= blank_index < classes, f"blank_index is {blank_index}, but there are {classes} classes")
    best, is_real = logits.argmax(axis=2).T, np.arange(steps) < lengths[:, None]
    emitted = is_real & (best != blank_index % classes)
    if merge_repeated:
        emitted &= np.diff(best, prepend=-1) != 0
    cost = -logits.max(axis=2).T.sum(axis=1, where=is_real, keepdims=True)
    return *as_sparse(best[emitted], emitted.sum(axis=1)), cost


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


def _advance_beam(beam: _Beam, parent: _Beam | None, step: Array, precedence: int) -> _Beam:
    """Advances a beam by one step without changing its labels."""
    in_blank, in_label = beam.total + step.item(-1), beam.ending_in_label
    if beam.labels:
        arriving = parent.extendable_score(beam.labels[-1]) if parent else -np.inf
        in_label = float(np.logaddexp(in_label, arriving)) + step.item(beam.labels[-1])
    return _Beam(float(np.logaddexp(in_blank, in_label)), precedence, beam.labels, in_blank, in_label)


def _next_beams(beams: list[_Beam], step: Array, width: int) -> list[_Beam]:
    """Lets each beam grow in turn, best first. The order matters, so this is not quite the best `width` of all."""
    known, precedences = {beam.labels: beam for beam in beams}, itertools.count(0, -1)
    heap = [_advance_beam(beam, known.get(beam.labels[:-1]), step, next(precedences)) for beam in beams]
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


def _beam_search(log_probabilities: Array, width: int) -> list[_Beam]:
    """Finds the likeliest labellings, best first. The last class is the blank."""
    beams = [_Beam(0, 0, (), 0, -np.inf)]
    for length, step in enumerate(log_probabilities, 1):
        memory.require((len(beams) + min(width, len(beams) * len(step))) * (_BEAM_BYTES + length * I64.itemsize))
        beams = _next_beams(beams, step, width)
    return beams


@host_op(
    "CTCBeamSearchDecoder",
    inputs=_INPUTS,
    outputs=[*sparse_arguments("decoded_", "int64", "top_paths"), "log_probability: T"],
    attrs={"merge_repeated": True, "T": F32},
    T={F32, F64},
)
def beam_search_decoder(
    logits: Array, lengths: Array, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> tuple[object, ...]:
    _require_inputs(logits, lengths)
    require(0 < top_paths <= beam_width, f"top_paths is {top_paths}, but must be from 1 to beam_width, {beam_width}")
    normalized = logits - np.logaddexp.reduce(logits.astype(F64), axis=2, keepdims=True)
    # Each path of each example ends as a sparse row.
    memory.require(top_paths * (3 * ARRAY_OVERHEAD + len(lengths) * _BEAM_BYTES))
    paths, scores = [], np.empty((len(lengths), top_paths), logits.dtype)
    for example, length in enumerate(lengths.clip(0)):
        beams = _beam_search(normalized[:length, example], beam_width)[:top_paths]
        require(len(beams) == top_paths, f"top_paths is {top_paths}, but there are only {len(beams)} paths")
        paths.append([[label for label, _ in groupby(x.labels)] if merge_repeated else x.labels for x in beams])
        scores[example] = [beam.total for beam in beams]
    return *zip(*(as_sparse(*flatten_rows(rows, I64)) for rows in zip(*paths))), scores


def _prefix_scores(emissions: Array, states: Array, blank: int, merge_repeated: bool) -> Array:
    """Computes the log probability of reaching each state at each step, less that step's own emission."""
    is_blank = states == blank
    may_stay = is_blank | merge_repeated
    may_skip = ~is_blank[2:] & ((states[2:] != states[:-2]) | (not merge_repeated))
    scores = np.full(emissions.shape, -np.inf)
    scores[0, :2] = 0
    for step in range(1, len(scores)):
        before, now = scores[step - 1] + emissions[step - 1], scores[step]
        now[may_stay] = before[may_stay]
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], np.where(may_skip, before[:-2], -np.inf))
    return scores


def _loss(logits: Array, labels: list[int], merge_repeated: bool) -> tuple[float, Array]:
    """Computes one example's loss and its gradient, by the forward-backward algorithm."""
    log_probabilities = logits - np.logaddexp.reduce(logits.astype(F64), axis=1, keepdims=True)
    blank = logits.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    memory.require_array((6, len(logits), len(states)), F64)  # the most such tables that are alive at once
    emissions = log_probabilities[:, states]
    after = _prefix_scores(emissions[::-1, ::-1], states[::-1], blank, merge_repeated)[::-1, ::-1]
    through = _prefix_scores(emissions, states, blank, merge_repeated) + emissions + after
    total, gradient = np.logaddexp.reduce(through[0]), np.exp(log_probabilities)
    if total > -np.inf:
        np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return -total, gradient


@host_op(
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
    logits: Array,
    indices: Array,
    values: Array,
    lengths: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    _require_inputs(logits, lengths, InvalidArgumentError)
    require_rank("labels_values", values, 1)
    require_shape("labels_indices", indices, [len(values), 2])
    require_below("the labels' rows", indices[:, 0], len(lengths))
    require((values >= 0).all(), "labels_values must not be negative")
    require((lengths >= 0).all(), "sequence_length must not be negative")
    blank = logits.shape[2] - 1
    losses, gradients = np.zeros(lengths.shape, logits.dtype), np.zeros_like(logits)
    for example, length in enumerate(lengths.tolist()):
        labels = values[indices[:, 0] == example].tolist()
        require(labels, f"example {example} has no labels")
        if preprocess_collapse_repeated:
            labels = [label for label, _ in groupby(labels)]
        while labels and labels[-1] >= blank:
            labels.pop()
        require(max(labels, default=-1) < blank, f"example {example} has a label after a blank, which is {blank}")
        fits = len(labels) <= length
        require(fits or ignore_longer_outputs_than_inputs, f"example {example} has more labels than its {length} steps")
        if length and fits:
            losses[example], gradients[:length, example] = _loss(logits[:length, example], labels, ctc_merge_repeated)
    return losses, gradients
