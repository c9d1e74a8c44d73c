"""Turns a call of a Keras model, whose inputs and outputs may be lists or dicts, into a call of its signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.frontends.keras.layers.values import leaves, mapped
from tensorkiln.frontends.source import ModelCall


def _by_key(keys: object, given: object) -> dict[str, object]:
    flat = list(leaves(keys, str))
    if isinstance(given, Mapping):
        if isinstance(keys, dict) and given.keys() == keys.keys():
            return {key: x for name, inner in keys.items() for key, x in _by_key(inner, given[name]).items()}
        return dict(given)
    if len(flat) == 1:  # A list is then the tensor itself, unless it only wraps an array.
        is_wrapped = isinstance(given, list | tuple) and len(given) == 1 and hasattr(given[0], "shape")
        return {
            flat[0]: given[0] if isinstance(given, list | tuple) and is_wrapped and isinstance(keys, list) else given
        }
    parts = keys if isinstance(keys, list) else flat
    if not isinstance(given, list | tuple) or len(given) != len(parts):
        raise InvalidArgumentError(f"the model takes a list of {len(parts)} inputs, or a dict with the keys {flat}")
    return {key: x for inner, value in zip(parts, given) for key, x in _by_key(inner, value).items()}


def model_call(
    signature: str, inputs: object, outputs: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> ModelCall:
    if kwargs.get("training"):
        raise UnimplementedError("a Keras model runs only with training=False")
    if len(args) != 1 or kwargs.keys() - {"training"}:
        raise InvalidArgumentError("a Keras model takes one argument: an array, or a list or dict of arrays")
    return ModelCall(signature, _by_key(inputs, args[0]), lambda results: mapped(outputs, str, results.__getitem__))
