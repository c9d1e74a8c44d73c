"""The decoders and the loss of connectionist temporal classification."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from tensorkiln.dtypes import F32, F64, I64, Array
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, OpError
from tensorkiln.ops.host.arrays import as_sparse, flatten_rows, require_below
from tensorkiln.ops.host.sparse import sparse_arguments
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import host_op

Labels = tuple[int, ...]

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


def _beam_search(log_probabilities: Array, width: int) -> tuple[list[Labels], Array]:
    """The likeliest labellings, best first, with their log probabilities. The last class is the blank."""
    beams: list[Labels] = [()]
    ending_in_blank, ending_in_label = np.zeros(1), np.full(1, -np.inf)
    for step in log_probabilities:
        total, places = np.logaddexp(ending_in_blank, ending_in_label), {beam: n for n, beam in enumerate(beams)}
        grown, repeated = total[:, None] + step[:-1], np.full(len(beams), -np.inf)
        for beam, place in places.items():
            if beam:  # The same label again makes a new one only after a blank.
                grown[place, beam[-1]] = ending_in_blank[place] + step[beam[-1]]
                repeated[place] = ending_in_label[place] + step[beam[-1]]
        for beam, place in places.items():
            if beam and (parent := places.get(beam[:-1])) is not None:
                repeated[place] = np.logaddexp(repeated[place], grown[parent, beam[-1]])
                grown[parent, beam[-1]] = -np.inf
        ending_in_blank = np.concatenate([total + step[-1], np.full(grown.size, -np.inf)])
        ending_in_label = np.concatenate([repeated, grown.ravel()])
        scores = np.logaddexp(ending_in_blank, ending_in_label)
        best = np.argsort(-scores, kind="stable")[:width]
        best = best[(best < len(beams)) | (scores[best] > -np.inf)]
        growth = (divmod(choice - len(beams), len(step) - 1 or 1) for choice in best.tolist())
        beams = [beams[n] if parent < 0 else (*beams[parent], label) for n, (parent, label) in zip(best, growth)]
        ending_in_blank, ending_in_label = ending_in_blank[best], ending_in_label[best]
    return beams, np.logaddexp(ending_in_blank, ending_in_label)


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
    paths, scores = [], np.empty((len(lengths), top_paths), logits.dtype)
    for example, length in enumerate(lengths.clip(0)):
        beams, found = _beam_search(normalized[:length, example], beam_width)
        require(len(beams) >= top_paths, f"top_paths is {top_paths}, but there are only {len(beams)} paths")
        paths.append([[label for label, _ in groupby(beam)] if merge_repeated else beam for beam in beams[:top_paths]])
        scores[example] = found[:top_paths]
    return *zip(*(as_sparse(*flatten_rows(rows, I64)) for rows in zip(*paths))), scores


def _prefix_scores(emissions: Array, states: Array, blank: int, merge_repeated: bool) -> Array:
    """The log probability of reaching each state at each step, less that step's own emission."""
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
    """One example's loss and its gradient, by the forward-backward algorithm."""
    log_probabilities = logits - np.logaddexp.reduce(logits.astype(F64), axis=1, keepdims=True)
    blank = logits.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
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
