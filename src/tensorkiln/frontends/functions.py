"""Describes a model's functions, whose arguments and results are nests of tensors and Python's constants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.source import SignatureSpec
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.support.records import dataclass


class SparseTensor(NamedTuple):
    indices: object
    values: object
    dense_shape: object


class Components(tuple[object, ...]):
    """The tensors that make up a ragged or other composite tensor."""

    __slots__ = ()


@dataclass(frozen=True)
class Slot:
    """Stands in a nest for a tensor, which is at `position` among a trace's inputs or among its outputs."""

    position: int
    spec: TensorSpec

    def __repr__(self) -> str:
        return str(self.spec)


def field_names(nest: object) -> Sequence[str] | None:
    return getattr(nest, "_fields", None) if isinstance(nest, tuple) else None


def children(nest: object) -> Mapping[str, object] | None:
    """Names the items of a dict, a list or a tuple. Returns None for anything else."""
    if isinstance(nest, Mapping):
        return nest
    if isinstance(nest, list | tuple):
        return dict(zip(field_names(nest) or map(str, range(len(nest))), nest))
    return None


def leaves(nest: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yields each leaf of a nest with the names that lead to it."""
    if (items := children(nest)) is None:
        yield path, nest
    else:
        for name, item in items.items():
            yield from leaves(item, (*path, name))


@dataclass(frozen=True)
class Parameters:
    """Those of a Python function. Unlike `inspect.Signature`'s, their names may be any text."""

    positional: Sequence[str]
    keyword_only: Sequence[str] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)
    rest: str | None = None  # the name of *args
    takes_other_keywords: bool = False

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Names the arguments of a call, and adds the defaults."""
        bound = dict(zip(self.positional, args))
        if extra := tuple(args[len(self.positional) :]):
            if self.rest is None:
                raise InvalidArgumentError(f"takes {len(self.positional)} positional arguments, but got {len(args)}")
            bound[self.rest] = extra
        for name, value in kwargs.items():
            if name in bound:
                raise InvalidArgumentError(f"got the argument {name!r} twice")
            if not (name in self.positional or name in self.keyword_only or self.takes_other_keywords):
                raise InvalidArgumentError(f"has no argument {name!r}")
            bound[name] = value
        return bound | {name: value for name, value in self.defaults.items() if name not in bound}


@dataclass(frozen=True, eq=False)
class Trace:
    """A concrete function: the graph for one choice of constants, dtypes and shapes."""

    arguments: Mapping[str, object]  # nests of slots and constants, by name
    results: object  # a nest
    signature: SignatureSpec  # the same tensors, in the order of their positions

    @property
    def arguments_text(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())


class SavedFunction(NamedTuple):
    parameters: Parameters
    traces: Sequence[Trace]
