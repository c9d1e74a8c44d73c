"""SentencePiece, through its own library. A model's handle is a string that names it, so a program can carry one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from tensorkiln.dtypes import I32, I64, INDICES, STRING, Array, DType
from tensorkiln.errors import InternalError, InvalidArgumentError, OutOfRangeError
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import (
    Scalar,
    attribute_bytes,
    elements,
    require_below,
    require_splits,
    rows_of,
    scalar,
    splits_of,
    string,
    vector,
)
from tensorkiln.ops.libraries import library
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue
from tensorkiln.ops.shape_rules import ResultShape, Unknown, a_scalar
from tensorkiln.ops.tokenizers.spans import LIKELY_TOKENS
from tensorkiln.support import deadlines, memory
from tensorkiln.support.locks import cached_property

host_op = HostKernels(__name__)

_MODEL = Signature(inputs=["sp_handle: resource"], stateful=True)
_MARKS = Signature(inputs=["add_bos: bool", "add_eos: bool", "reverse: bool"], attrs={"Tsplits": I64}, Tsplits=INDICES)
_TOKENIZE = Signature(
    _MODEL,
    Signature(inputs=["input: string", "nbest_size: int32", "alpha: float32"]),
    _MARKS,
    outputs=["output_values: out_type", "output_splits: Tsplits"],
    attrs={"out_type": I32, "return_nbest": False},
    out_type={I32, STRING},
)
_STRINGS_AT_ONCE = 1024  # between checks of the limits


@contextmanager
def _as_op_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, OSError) as error:
        kind = {RuntimeError: InternalError, IndexError: OutOfRangeError}.get(type(error), InvalidArgumentError)
        raise kind(f"SentencePiece says: {error}") from None


class _Model:
    def __init__(self, serialized: bytes) -> None:
        require(serialized, "the attribute 'model' is empty")
        with _as_op_errors():
            self.processor = library("sentencepiece").SentencePieceProcessor(model_proto=serialized, num_threads=1)
        self.name = b"%d" % id(self)

    @cached_property
    def pieces(self) -> Array:
        with _as_op_errors():
            return vector(piece.encode() for piece in self.processor.IdToPiece(list(range(len(self.processor)))))

    def mark(self, name: str, number: int, dtype: DType) -> list[Scalar]:
        if number < 0:
            raise InternalError(f"the model has no piece for {name}")
        return [self.pieces[number] if dtype == STRING else number]


@host_op(
    "SentencepieceOp",
    outputs=["handle: resource"],
    attrs={"model": "", "container": "", "shared_name": "", "use_node_name_sharing": False},
    stateful=True,
)
def load(*, model: str, container: str, shared_name: str, context: HostContext) -> Array:
    key = (container, shared_name, "SentencePiece", "" if shared_name else model)
    loaded = context.resources.get(key, lambda: _Model(attribute_bytes(model)))
    context.resources.get(("", "SentencePiece", loaded.name), lambda: loaded)
    return string(loaded.name)


def _model(handle: HostValue, context: HostContext) -> _Model:
    name = handle.item() if isinstance(handle, np.ndarray) and handle.dtype == STRING and not handle.ndim else None
    if not isinstance(model := context.resources.items.get(("", "SentencePiece", name)), _Model):
        raise InvalidArgumentError("the handle refers to another kind of resource")
    return model


def _for_each(name: str, x: Array, count: int) -> list[Scalar]:
    require(x.shape in ((), (count,)), f"{name} must be a scalar or have shape [{count}], but has {list(x.shape)}")
    return elements(np.broadcast_to(x, count))


def _encoded(
    model: _Model, texts: list[bytes], sizes: Array, alphas: Array, form: object, lists_best: bool
) -> list[Scalar]:
    """Gives the library's result for each text, or for each of its best segmentations. `form` is its `return_type`."""
    processor = model.processor
    if lists_best:
        require((size := scalar("nbest_size", sizes)) >= 1, f"nbest_size is {size}, but must be positive")
    elif ((sizes == 0) | (sizes == 1)).all():
        return list(processor.Encode(texts, return_type=form)) if texts else []
    results = []
    for text, size, alpha in zip(
        texts, _for_each("nbest_size", sizes, len(texts)), _for_each("alpha", alphas, len(texts))
    ):
        deadlines.check()
        if not lists_best:
            results.append(
                processor.Encode(
                    text, enable_sampling=size not in (0, 1), nbest_size=size, alpha=alpha, return_type=form
                )
            )
        elif form == "offset_mapping":
            results += map(_as_mapping, processor.NBestEncode(text, nbest_size=size, return_type="proto").nbests)
        else:
            results += processor.NBestEncode(text, nbest_size=size, return_type=form)
    return results


def _as_mapping(message: Scalar) -> dict[str, list[Scalar]]:
    pieces = message.pieces
    return {
        "ids": [x.id for x in pieces],
        "pieces": [x.piece.encode() for x in pieces],
        "offsets": [(x.begin, x.end) for x in pieces],
    }


def _flattened(
    rows: Sequence[Sequence[Scalar]], before: list[Scalar], after: list[Scalar], reverse: bool, dtype: DType
) -> Array:
    if before or after:
        rows = [[*before, *row, *after] for row in rows]
    return vector(chain.from_iterable((row[::-1] for row in rows) if reverse else rows), dtype)


def _tokenized(
    model: _Model,
    strings: Array,
    sampling: Sequence[Array],
    marks: Sequence[Array],
    dtype: DType,
    lists_best: bool,
    has_offsets: bool,
) -> list[Array]:
    """Gives the tokens, their number in each row, and perhaps their starts and limits."""
    add_bos, add_eos, reverse = map(scalar, ("add_bos", "add_eos", "reverse"), marks)
    before = model.mark("add_bos", model.processor.bos_id(), dtype) if add_bos else []
    after = model.mark("add_eos", model.processor.eos_id(), dtype) if add_eos else []
    form = "offset_mapping" if has_offsets else bytes if dtype == STRING else int
    parts, count, flat = [], 0, strings.ravel()
    for start in range(0, max(flat.size, 1), _STRINGS_AT_ONCE):
        deadlines.check()
        batch = slice(start, start + _STRINGS_AT_ONCE)
        texts, (sizes, alphas) = flat[batch].tolist(), (x[batch] if x.ndim else x for x in sampling)
        with _as_op_errors():
            results = _encoded(model, texts, sizes, alphas, form, lists_best)
        rows = [x["pieces" if dtype == STRING else "ids"] for x in results] if has_offsets else results
        lengths = vector(map(len, rows), I64) + len(before + after)
        memory.require_strings(count := count + int(lengths.sum()), 0)
        parts.append([_flattened(rows, before, after, reverse, dtype), lengths])
        if has_offsets:
            pairs = _flattened([x["offsets"] for x in results], [(0, 0)] * add_bos, [(0, 0)] * add_eos, reverse, STRING)
            parts[-1] += list(vector(chain.from_iterable(pairs), I64).reshape(-1, 2).T)
    return list(map(np.concatenate, zip(*parts)))


@host_op("SentencepieceTokenizeOp", _TOKENIZE)
@host_op(
    "SentencepieceTokenizeWithOffsetsOp",
    _TOKENIZE,
    outputs=["output_offset_starts: int64", "output_offset_limits: int64"],
)
def tokenize(
    handle: HostValue,
    strings: Array,
    *options: Array,
    out_type: DType,
    Tsplits: DType,
    return_nbest: bool,
    context: HostContext,
) -> list[Array]:
    model, has_offsets = _model(handle, context), "Offsets" in context.node.op
    tokens, lengths, *offsets = _tokenized(
        model, strings, options[:2], options[2:], out_type, return_nbest, has_offsets
    )
    return [tokens, splits_of(lengths, Tsplits), *offsets]


@host_op(
    "SentencepieceDetokenizeOp",
    _MODEL,
    Signature(inputs=["input_values: T", "input_splits: Tsplits"]),
    _MARKS,
    outputs=["output: string"],
    attrs={"T": I32},
    T={I32, STRING},
)
def detokenize(
    handle: HostValue,
    tokens: Array,
    splits: Array,
    add_bos: Array,
    add_eos: Array,
    reverse: Array,
    *,
    context: HostContext,
) -> Array:
    processor, step = _model(handle, context).processor, -1 if scalar("reverse", reverse) else 1
    require_splits("input_splits", splits, tokens.size)
    rows = [row[::step] for row in rows_of(tokens.ravel(), splits)]
    with _as_op_errors():
        return vector(processor.Decode(rows, return_type=bytes) if rows else ())


@host_op("SentencepieceVocabSizeOp", _MODEL, outputs=["vocab_size: int32"])
def vocabulary_size(handle: HostValue, *, context: HostContext) -> Array:
    return np.array(len(_model(handle, context).processor), I32)


@host_op("SentencepieceIdToStringOp", _MODEL, inputs=["input: int32"], outputs=["values: string"])
def pieces_of(handle: HostValue, ids: Array, *, context: HostContext) -> Array:
    pieces = _model(handle, context).pieces
    require_below("input", ids, len(pieces))
    return pieces[ids.ravel()].reshape(ids.shape)


@host_op("SentencepieceStringToIdOp", _MODEL, inputs=["input: string"], outputs=["values: int32"])
def ids_of(handle: HostValue, pieces: Array, *, context: HostContext) -> Array:
    processor = _model(handle, context).processor
    return vector(processor.PieceToId(elements(pieces)), I32).reshape(pieces.shape)


def _token_shapes(handle: Value, strings: Value, *options: Value, return_nbest: bool) -> list[ResultShape]:
    return [[Unknown(strings.size * LIKELY_TOKENS)], [Unknown(strings.size) if return_nbest else strings.size + 1]]


def _offset_shapes(handle: Value, strings: Value, *options: Value, return_nbest: bool) -> list[ResultShape]:
    tokens, splits = _token_shapes(handle, strings, return_nbest=return_nbest)
    return [tokens, splits, tokens, tokens]


def _sentence_shape(handle: Value, tokens: Value, splits: Value, *marks: Value) -> ResultShape:
    return [natural(splits.size - 1)]


def _like_second(handle: Value, x: Value) -> ResultShape:
    return x.shape


_rule = partial(host_op.shapes, is_repeatable=True, names_resource=True)
_rule("SentencepieceOp", "SentencepieceVocabSizeOp")(a_scalar)
_rule("SentencepieceTokenizeOp")(_token_shapes)
_rule("SentencepieceTokenizeWithOffsetsOp")(_offset_shapes)
_rule("SentencepieceDetokenizeOp")(_sentence_shape)
_rule("SentencepieceIdToStringOp", "SentencepieceStringToIdOp")(_like_second)
host_op.needs("sentencepiece", "SentencepieceOp")
