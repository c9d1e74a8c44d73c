"""A model's named entry points."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, cast

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, nearest
from tensorkiln.frontends.source import SignatureSpec, Source
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.graph.pruning import prune
from tensorkiln.model.arguments import checked_option
from tensorkiln.model.loading import LoadedModel
from tensorkiln.model.requests import CheckedRequest, PreparedRequest, only_op_errors
from tensorkiln.model.variables import NotFoundKeyError

if TYPE_CHECKING:
    from tensorkiln.runtime.precompiling import Deferred

# The ops that have a value of their own when they are not fed.
OPTIONAL_INPUTS = ("PlaceholderWithDefault", "Const")


class Signature:
    """A named entry point. Call it with its inputs, as keywords or as one mapping. It returns its outputs by key."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def __init__(self, name: str, definition: SignatureSpec, loaded: LoadedModel) -> None:
        # What its requests are cached under. The traces of one function share a name.
        self._owner = name if definition.call is None else object()
        self.inputs = MappingProxyType({key: tensor.spec for key, tensor in definition.inputs.items()})
        self.outputs = MappingProxyType({key: tensor.spec for key, tensor in definition.outputs.items()})
        self._name, self._definition, self._loaded = name, definition, loaded
        self._cache, self._shortcuts, self._keys = loaded.cache, loaded.shortcuts, tuple(definition.outputs)

    def __call__(self, inputs: Mapping[str, object] | None = None, /, **keywords: object) -> dict[str, Array]:
        if inputs is None:
            inputs = keywords
        elif keywords:
            inputs = {**self._mapping(inputs), **keywords}
        shortcut = self._shortcuts.get(self._owner)
        return (shortcut and shortcut(inputs)) or self._run(inputs, None)

    def run(self, inputs: Mapping[str, object], timeout: float | None = None) -> dict[str, Array]:
        """Calls the signature, and raises DeadlineExceededError after `timeout` seconds."""
        shortcut = self._shortcuts.get(self._owner) if timeout is None else None
        return (shortcut and shortcut(inputs)) or self._run(inputs, timeout)

    def compile(self, shapes: Mapping[str, Sequence[int | None]] | None = None) -> None:
        """Compiles for the declared shapes, so that the first call need not. It runs nothing.

        `shapes` gives the rank of each input for which the file has none, as in `{"x": [None, 128]}`.
        """
        precompile(self, {} if shapes is None else shapes, for_this_process=True)

    def _run(self, inputs: Mapping[str, object], timeout: float | None) -> dict[str, Array]:
        if type(inputs) is not dict:
            inputs = self._mapping(inputs)
        request = self._cache.get((self._owner, *inputs)) or self._prepare(inputs)
        results = dict(zip(self._keys, request(inputs, timeout)))
        self._loaded.note_long_call(self._owner, request, inputs, self._keys)
        return results

    def _mapping(self, inputs: object) -> Mapping[str, object]:
        if not isinstance(inputs, Mapping):
            raise InvalidArgumentError(
                f"the signature {self._name!r} takes its inputs by key, not as a {type(inputs).__name__}",
                hint=f"its keys are {list(self.inputs)}",
            )
        return inputs

    def _require_known(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self.inputs:
                message = f"the signature {self._name!r} has no input {key!r}"
                raise InvalidArgumentError(message, hint=nearest(str(key), self.inputs))

    def _prepare(self, inputs: Mapping[str, object]) -> PreparedRequest:
        definition = self._definition
        self._require_known(inputs)
        if defaults := {key: value for key, value in definition.defaults.items() if key not in inputs}:
            complete = self._cache.get((self._owner, *inputs, *defaults)) or self._prepare({**inputs, **defaults})
            return lambda values, timeout: complete({**values, **defaults}, timeout)
        with only_op_errors():
            source = self._loaded.source.including(definition)
            if missing := missing_inputs(source, definition, inputs):
                raise InvalidArgumentError(
                    f"the signature {self._name!r} needs the input {describe_inputs(definition, missing)}"
                )
        fetches = [tensor.name for tensor in definition.outputs.values()]
        return self._loaded.add(self._owner, {key: definition.inputs[key] for key in inputs}, fetches, definition)

    def __reduce__(self) -> tuple[object, ...]:
        return _signature_of, (self._loaded, self._name)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k!r}: {x}" for k, x in side.items()) for side in (self.inputs, self.outputs))
        return f"<Signature {self._name!r}: ({inputs}) -> ({outputs})>"


def precompile(signature: Signature, shapes: Mapping[str, object], *, for_this_process: bool) -> list[Deferred]:
    """Compiles the call with every input, and the one without those that may be left out."""
    from tensorkiln.model.given_shapes import checked_shape, described  # Most processes never need them.

    signature._require_known(checked_option("shapes", shapes, Mapping, "a mapping from keys to shapes"))
    given = {key: checked_shape(key, shape) for key, shape in shapes.items()}
    definition, source = signature._definition, signature._loaded.source

    def request_for(keys: Iterable[str]) -> CheckedRequest:
        return cast(CheckedRequest, signature._prepare(dict.fromkeys(keys)))

    with only_op_errors():
        required = {
            *missing_inputs(source.including(definition), definition, definition.defaults),
            *definition.defaults,
        }
    feeds = {}
    for key, spec in request_for(definition.inputs).specs.items():
        shape = given.get(key)
        if shape is None and spec.shape is None:
            shape = np.shape(definition.defaults[key]) if key in definition.defaults else signature.inputs[key].shape
        if key in required or shape is not None or spec.shape is not None:
            feeds[key] = described(key, spec, shape)
    calls = dict.fromkeys([frozenset(feeds), frozenset(required)])
    return list(dict.fromkeys(x for keys in calls for x in request_for(keys).precompile(feeds, for_this_process)))


def _signature_of(loaded: LoadedModel, name: str) -> Signature:
    return Signature(name, loaded.source.signatures[name], loaded)


class Signatures(Mapping[str, Signature]):
    def __init__(self, loaded: LoadedModel) -> None:
        self._signatures = {name: _signature_of(loaded, name) for name in loaded.source.signatures}

    def __getitem__(self, name: str) -> Signature:
        try:
            return self._signatures[name]
        except KeyError:
            raise no_such_signature(name, self) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._signatures)

    def __len__(self) -> int:
        return len(self._signatures)

    def __repr__(self) -> str:
        return repr(self._signatures)


def no_such_signature(name: str, known: Collection[str]) -> NotFoundKeyError:
    hint = f"it has {list(known)}" if known else "it has none, so fetch its tensors by name"
    return NotFoundKeyError(f"the model has no signature {name!r}", hint=hint)


def missing_inputs(source: Source, definition: SignatureSpec, given: Collection[str]) -> list[str]:
    """Lists the keys of the inputs that the outputs need and that are not `given`."""
    absent = {key: source.node(x.name) for key, x in definition.inputs.items() if key not in given}
    if not absent:
        return []
    fed = [source.tensor(x.name) for key, x in definition.inputs.items() if key in given]
    needed = prune(source.graph, fed, [source.tensor(x.name) for x in definition.outputs.values()]).nodes
    return [key for key, x in absent.items() if x.name in needed and x.op not in OPTIONAL_INPUTS]


def describe_inputs(definition: SignatureSpec, keys: Iterable[str]) -> str:
    return ", ".join(f"{key!r} ({definition.inputs[key].spec})" for key in keys)
