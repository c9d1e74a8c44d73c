"""Exposes a model's variables by the names that its checkpoint has for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.dtypes import Array
from tensorkiln.errors import NotFoundError, nearest
from tensorkiln.formats import slices
from tensorkiln.frontends.state import NamedVariable
from tensorkiln.model.inputs import convert
from tensorkiln.model.loading import LoadedModel
from tensorkiln.support.buffers import aligned_copy


class NotFoundKeyError(NotFoundError, KeyError):
    """A mapping has no such key."""


class Variables(Mapping[str, Array]):
    """A model's variables by name. Reading and assigning both copy. A variable is listed once it has a value."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded

    @property
    def _named(self) -> Mapping[str, NamedVariable]:
        return self._loaded.source.variables

    def _values(self, name: str) -> list[Tensor]:
        """Returns the value of each part, or an empty list unless every part has one."""
        resources = self._loaded.session.resources
        parts = self._named[name].parts if name in self._named else ()
        values = [resources.variable(part.node).value for part in parts]
        present = [value for value in values if value is not None]
        return present if len(present) == len(values) else []

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._values(name))

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._named)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Array:
        with self._loaded.session.resources.lock:
            if not (values := self._values(name)):
                raise self._missing(name)
            variable = self._named[name]
            if variable.whole_shape is None:
                return on_host(values[0]).copy()
            parts = [(part.region or (), on_host(value)) for part, value in zip(variable.parts, values)]
            return slices.assemble(name, variable.whole_shape, parts)

    def __setitem__(self, name: str, value: object) -> None:
        resources = self._loaded.session.resources
        if name not in self._named:
            raise self._missing(name)
        array = convert(value, self._named[name].spec, f"the variable {name!r}")
        with resources.lock:
            for node, region in self._named[name].parts:
                resources.variable(node).assign(aligned_copy(array[region or ...]))

    def _missing(self, name: str) -> NotFoundKeyError:
        if name in self._named:
            return NotFoundKeyError(f"the variable {name!r} has no value yet")
        return NotFoundKeyError(f"the model has no variable {name!r}", hint=nearest(str(name), self._named))

    def __repr__(self) -> str:
        return f"<variables {list(self)}>"
