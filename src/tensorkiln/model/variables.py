"""A model's variables, by the names that its checkpoint has for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.dtypes import Array
from tensorkiln.errors import NotFoundError, nearest
from tensorkiln.formats import slices
from tensorkiln.graph.nodes import VARIABLES
from tensorkiln.model.inputs import TensorSpec, convert, declared_spec
from tensorkiln.model.requests import Requests
from tensorkiln.model.saver import Binding, Entry
from tensorkiln.model.source import Source
from tensorkiln.ops.resources import resource_name
from tensorkiln.support.buffers import aligned_copy
from tensorkiln.support.locks import cached_property


class NotFoundKeyError(NotFoundError, KeyError):
    """A mapping has no such key."""


def by_name(source: Source, bindings: Iterable[Binding]) -> dict[str, list[Binding]]:
    """The parts of each variable in the graph. One that is not partitioned is its own only part."""
    parts: dict[str, list[Binding]] = {}
    seen = set()
    unsaved = (Binding(node, Entry(resource_name(node))) for node in source.nodes_of(VARIABLES))
    for binding in (*bindings, *unsaved):
        identity = binding.variable.attrs.get("container"), resource_name(binding.variable)
        if identity not in seen:
            seen.add(identity)
            # Variables of one name in different containers are told apart by their nodes' names.
            is_taken = binding.entry.key in parts and binding.entry.region is None
            parts.setdefault(binding.variable.name if is_taken else binding.entry.key, []).append(binding)
    return parts


def spec_of(parts: list[Binding]) -> TensorSpec:
    variable, entry, checks_shape = parts[0]
    declared = declared_spec(variable)
    return TensorSpec(declared.dtype, entry.whole_shape or (declared.shape if checks_shape else None))


class Variables(Mapping[str, Array]):
    """Reading gives a copy, and assigning takes one. A variable is listed once it has a value."""

    def __init__(self, requests: Requests, bindings: list[Binding]) -> None:
        self._requests, self._bindings = requests, bindings

    @cached_property
    def _parts(self) -> dict[str, list[Binding]]:
        return by_name(self._requests.source, self._bindings)

    def _values(self, name: str) -> list[Tensor]:
        """The value of each part, or none at all."""
        resources = self._requests.session.resources
        values = [resources.variable(part.variable).value for part in self._parts.get(name, ())]
        present = [value for value in values if value is not None]
        return present if len(present) == len(values) else []

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._values(name))

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._parts)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Array:
        with self._requests.session.resources.lock:
            if not (values := self._values(name)):
                raise self._missing(name)
            entries = [part.entry for part in self._parts[name]]
            return joined(list(zip(entries, map(on_host, values))))

    def __setitem__(self, name: str, value: Any) -> None:
        resources = self._requests.session.resources
        if name not in self._parts:
            raise self._missing(name)
        array = convert(value, spec_of(self._parts[name]), f"the variable {name!r}")
        with resources.lock:
            for variable, entry, _ in self._parts[name]:
                resources.variable(variable).assign(aligned_copy(array[entry.region or ...]))

    def _missing(self, name: str) -> NotFoundKeyError:
        if name in self._parts:
            return NotFoundKeyError(f"the variable {name!r} has no value yet")
        return NotFoundKeyError(f"the model has no variable {name!r}", hint=nearest(str(name), self._parts))

    def __repr__(self) -> str:
        return f"<variables {list(self)}>"


def joined(parts: list[tuple[Entry, Array]]) -> Array:
    """A new array with the whole value of a checkpoint's tensor."""
    entry, value = parts[0]
    if entry.whole_shape is None:
        return value.copy()
    return slices.assemble(entry.key, entry.whole_shape, [(entry.region or (), value) for entry, value in parts])
