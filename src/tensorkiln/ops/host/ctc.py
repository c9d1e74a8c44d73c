"""Decoders for connectionist temporal classification."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from tensorkiln.dtypes import F32, F64, I64, Array
from tensorkiln.ops.host.arrays import as_sparse, flatten_rows, require_below
from tensorkiln.ops.host.sparse import sparse_arguments
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import host_op

Labels = tuple[int, ...]

_INPUTS = ["inputs: T", "sequence_length: int32"]


def _require_inputs(logits: Array, lengths: Array) -> None:
    require_rank("inputs", logits, 3)
    require(logits.size, f"inputs has shape {list(logits.shape)}, but must not be empty")
    require_shape("sequence_length", lengths, logits.shape[1:2])
    require_below("sequence_length", lengths.clip(0), len(logits) + 1)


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
