"""Builds a model's graph and its signature from the architecture."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.frontends.keras.emit.tensors import Tensor, building, op
from tensorkiln.frontends.keras.layers.base import Spec, make_layer
from tensorkiln.frontends.keras.layers.context import Context
from tensorkiln.frontends.keras.layers.models import Input, Model
from tensorkiln.frontends.keras.layers.values import leaves, mapped
from tensorkiln.frontends.source import NamedTensor, SignatureSpec
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.support.records import dataclass

# What the layers raise when options that are each of the right type make no sense together.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


@dataclass(frozen=True)
class Assembly:
    model: Model
    signature: SignatureSpec
    # The signature's keys, nested as the model's call takes and returns its tensors.
    inputs: object
    outputs: object


@contextmanager
def _naming_the_layer(context: Context) -> Iterator[None]:
    try:
        try:
            yield
        except OpError:
            raise
        except _MALFORMED as error:
            raise InvalidArgumentError(f"its options do not fit each other or its inputs ({error!r})") from None
    except OpError as error:
        if context.active:
            error.message = f"the {'layer' if context.active[1:] else 'model'} {context.active[-1]}: {error.message}"
        raise


def _refusal(context: Context) -> UnimplementedError:
    keras = "tf_keras" if context.is_keras2 else "keras"
    return UnimplementedError(
        f"these layers cannot run without Keras: {'; '.join(dict.fromkeys(context.refusals))}",
        hint=f"load the model in `{keras}`, write a SavedModel with `model.export(FOLDER)`, and load that folder",
    )


def _placeholder(declared: Input) -> Tensor:
    # Only layers that flatten take an input of unknown rank, and to them any rank is like 2.
    shape = declared.shape and tuple(-1 if size is None else size for size in declared.shape)
    known = (None, None) if declared.shape is None else declared.shape
    return op("Placeholder", node_name=declared.name, dtype=declared.dtype, shape=shape, gives=[known])


def _unique(names: list[str]) -> Iterator[str]:
    """Numbers the further outputs of one layer, as Keras 2 does."""
    taken, seen, counts = set(names), set(), Counter[str]()
    for name in names:
        key = name
        while key in seen or (key != name and key in taken):
            counts[name] += 1
            key = f"{name}_{counts[name]}"
        seen.add(key)
        yield key


def assemble(architecture: object, context: Context) -> Assembly:
    with _naming_the_layer(context), building(context.graph, ""):
        model = make_layer(Spec.parse(architecture), context, "", "")
        if context.refusals:
            raise _refusal(context)
        if not isinstance(model, Model):
            raise InvalidArgumentError(f"it describes a {model.spec.kind}, not a model")
        declared = model.inputs()
        fed = mapped(declared, Input, _placeholder)
        inputs = {
            given.name: NamedTensor(str(x.endpoint), TensorSpec(given.dtype, given.shape))
            for given, x in zip(leaves(declared, Input), leaves(fed, Tensor))
        }
        results = model(fed)
        tensors, names = list(leaves(results, Tensor)), model.output_names()
        keys = list(_unique(names if len(names) == len(tensors) else names[:1] * len(tensors)))
        if not keys:
            raise InvalidArgumentError("the model has no outputs")
        outputs = {
            key: NamedTensor(str(op("Identity", x, after=context.updates).endpoint), TensorSpec(x.dtype, x.shape))
            for key, x in zip(keys, tensors)
        }
        remaining = iter(keys)
        nests = mapped(declared, Input, lambda x: x.name), mapped(results, Tensor, lambda x: next(remaining))
        return Assembly(model, SignatureSpec(inputs, outputs, {}), *nests)
