"""Parses how a functional model calls its layers, which Keras 2 and Keras 3 record differently."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from tensorkiln.frontends.keras.files.config import Reference
from tensorkiln.frontends.keras.layers.values import mapped


class Call(NamedTuple):
    args: list[object]
    kwargs: dict[str, object]

    @property
    def nest(self) -> object:
        return [self.args, self.kwargs]

    def mapped(self, function: Callable[[Reference], object]) -> Call:
        args = [mapped(x, Reference, function) for x in self.args]
        return Call(args, {name: mapped(x, Reference, function) for name, x in self.kwargs.items()})


def parse_references(value: object, layers: Container[str]) -> object:
    """Replaces each [layer, call, output] in a nest."""
    if (reference := Reference.parse(value)) and reference.layer in layers:
        return reference
    if isinstance(value, dict):
        return {key: parse_references(x, layers) for key, x in value.items()}
    if isinstance(value, slice):
        return slice(*(parse_references(x, layers) for x in (value.start, value.stop, value.step)))
    return [parse_references(x, layers) for x in value] if isinstance(value, list) else value


def parse_call(node: object, layers: Container[str]) -> Call:
    match node:
        case {"args": list(args), "kwargs": dict(keywords)}:
            return Call(args, keywords)
    kwargs: dict[str, object] = {}

    def first_argument(value: object) -> object:
        """Parses Keras 2's form: the first argument, with all the others attached to each of its tensors."""
        match value:
            case [str(layer), int(call), output, *rest] if len(rest) <= 1:
                if rest and isinstance(others := rest[0], dict):
                    kwargs.update({name: parse_references(x, layers) for name, x in others.items()})
                return output if layer == "_CONSTANT_VALUE" else Reference.parse([layer, call, output])
            case dict():
                return {key: first_argument(x) for key, x in value.items()}
            case list():
                return list(map(first_argument, value))
        return value

    return Call([first_argument(node)], kwargs)
