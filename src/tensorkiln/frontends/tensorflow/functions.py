"""Finds the functions in a TF2 SavedModel's object graph, by the attributes that lead to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tensorkiln.errors import DataLossError
from tensorkiln.formats.messages import Message
from tensorkiln.frontends.functions import Parameters, SavedFunction, Slot, Trace, leaves
from tensorkiln.frontends.source import NamedTensor, SignatureSpec
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.frontends.tensorflow.objects import ObjectGraph
from tensorkiln.frontends.tensorflow.structures import NestReader, read_parameters
from tensorkiln.limits import MAX_DEPTH
from tensorkiln.support import files
from tensorkiln.support.locks import cached_property

_FUNCTIONS = ("function", "bare_concrete_function")


class SavedFunctions(Mapping[str, SavedFunction]):
    """Lists each function under its shortest path, but finds it by any. An object stands for its `__call__`."""

    def __init__(self, objects: ObjectGraph, path: Path) -> None:
        self._objects, self._path = objects, path
        self._read: dict[int, SavedFunction] = {}

    @cached_property
    def _listed(self) -> dict[str, int]:
        listed: dict[str, int] = {}
        pending, seen = [("", 0, 0)], {0}
        with files.decoding(self._path):
            for prefix, parent, depth in pending:
                for name, child in self._objects.children(parent).items():
                    kind = self._objects.kind(child)
                    if kind in _FUNCTIONS:
                        listed.setdefault(prefix + name, child)
                    elif kind == "user_object" and child not in seen and (parent, name) != (0, "signatures"):
                        seen.add(child)
                        pending += [(f"{prefix}{name}.", child, depth + 1)] * (depth < MAX_DEPTH)
        return listed

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(path) is not None

    def __getitem__(self, path: str) -> SavedFunction:
        if (found := self._find(path)) is None:
            raise KeyError(path)
        if found not in self._read:
            with files.decoding(self._path):
                self._read.setdefault(found, self._function(self._objects[found]))
        return self._read[found]

    def _find(self, path: str) -> int | None:
        with files.decoding(self._path):
            found: int | None = 0
            for name in path.split("."):
                found = None if found is None else self._objects.children(found).get(name)
            if found is not None and self._objects.kind(found) == "user_object":
                found = self._objects.children(found).get("__call__")
            if found is not None and self._objects.kind(found) in _FUNCTIONS:
                return found
        return self._listed.get(path)  # A dict's key may hold a dot.

    def _function(self, saved: Message) -> SavedFunction:
        if saved.HasField("function"):
            parameters = read_parameters(saved.function.function_spec)
            names = saved.function.concrete_functions
            return SavedFunction(parameters, [self._trace(x, self._arguments(x, parameters)) for x in names])
        bare = saved.bare_concrete_function
        if bare.HasField("function_spec"):
            parameters = read_parameters(bare.function_spec)
            arguments = self._arguments(bare.concrete_function_name, parameters)
        else:
            parameters = Parameters(list(bare.argument_keywords))
            arguments = {name: Slot(at, TensorSpec(None, None)) for at, name in enumerate(parameters.positional)}
        # The constants that it was traced with may be left out.
        fixed = {name: value for name, value in arguments.items() if not _slots(value)}
        parameters = replace(parameters, defaults={**parameters.defaults, **fixed})
        return SavedFunction(parameters, [self._trace(bare.concrete_function_name, arguments)])

    def _arguments(self, name: str, parameters: Parameters) -> dict[str, object]:
        match NestReader().read(self._objects.concrete(name).canonicalized_input_signature):
            case [[*args], dict() as kwargs]:
                # Old Keras traced its functions with more arguments than they declare.
                return replace(parameters, rest=parameters.rest or "args", takes_other_keywords=True).bind(args, kwargs)
        raise DataLossError(f"the arguments of the function {name!r} are malformed")

    def _trace(self, name: str, arguments: Mapping[str, object]) -> Trace:
        results = NestReader().read(self._objects.concrete(name).output_signature)
        inputs = _keyed((path, NamedTensor(f"{name}/{x.position}:0", x.spec)) for path, x in _slots(arguments))
        outputs = _keyed(
            (_output_path(*path), NamedTensor(f"{name}:{x.position}", x.spec)) for path, x in _slots(results)
        )
        return Trace(arguments, results, SignatureSpec(inputs, outputs, {}, call=name))


def _slots(nest: object) -> list[tuple[tuple[str, ...], Slot]]:
    slots = [(path, leaf) for path, leaf in leaves(nest) if isinstance(leaf, Slot)]
    return sorted(slots, key=lambda item: item[1].position)


def _output_path(first: str = "0", *rest: str) -> tuple[str, ...]:
    """Names a result as a signature would."""
    return f"output_{first}" if first.isdecimal() else first, *rest


def _keyed(tensors: Iterable[tuple[tuple[str, ...], NamedTensor]]) -> dict[str, NamedTensor]:
    keyed: dict[str, NamedTensor] = {}
    for path, tensor in tensors:
        key = ".".join(path)
        while key in keyed:
            key += "_"
        keyed[key] = tensor
    return keyed
