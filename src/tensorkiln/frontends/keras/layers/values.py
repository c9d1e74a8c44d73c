"""Checks the values in a file against the annotations of the options and parameters that take them."""

from __future__ import annotations

import inspect
import reprlib
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import NoneType, UnionType
from typing import Literal, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.frontends.keras.emit.tensors import Tensor, tensor

Leaf = TypeVar("Leaf")

_DTYPES = {dtypes.name(x): x for x in dtypes.ALL} | {"float": dtypes.F32, "half": dtypes.F16, "double": dtypes.F64}


class _Mismatch(Exception):
    pass


def _conformed(value: object, hint: object) -> object:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        for part in parts:
            with suppress(_Mismatch):
                return _conformed(value, part)
    elif origin is Literal:
        if (lowered := value.lower() if isinstance(value, str) else value) in parts:
            return lowered
    elif origin in (list, Sequence):
        if isinstance(value, list):
            return [_conformed(x, parts[0]) for x in value]
    elif hint is object or type(value) is (origin or hint) or (value is None and hint is NoneType):
        return value
    elif hint in (bool, int, float) and isinstance(value, int | float):
        if hint is float or (hint is int and float(value).is_integer()) or value in (0, 1):
            return typing.cast(type, hint)(value)
    elif hint is Tensor and isinstance(value, int | float | list) and not any(leaves(value, Tensor)):
        return tensor(value)
    raise _Mismatch


def conformed(value: object, hint: object, what: str) -> object:
    """Returns `value` as the type that `hint` asks for."""
    try:
        return _conformed(value, hint)
    except _Mismatch:
        shown = reprlib.repr(mapped(value, Tensor, lambda x: "<tensor>"))
        raise InvalidArgumentError(f"{what} cannot be {shown}") from None


_resolved_hints = cache(typing.get_type_hints)


def hints_of(owner: object) -> Mapping[str, object]:
    """Returns the annotations of a class or a function."""
    return _resolved_hints(owner)


def checked_call(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Calls a function with arguments from a file. One that the function does not take is an error."""
    plain = function.func if isinstance(function, partial) else getattr(function, "__func__", function)
    signature, hints = inspect.signature(function), hints_of(plain)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UnimplementedError(f"it is called in a way that is not supported: {error}") from None
    for name, value in bound.arguments.items():
        if hints.get(name, object) is not object and not str(signature.parameters[name]).startswith("*"):
            bound.arguments[name] = conformed(value, hints[name], f"the argument {name!r}")
    return function(*bound.args, **bound.kwargs)


def dtype_named(name: object) -> DType:
    if not isinstance(name, str) or name not in _DTYPES:
        raise UnimplementedError(f"the dtype {reprlib.repr(name)} is not supported")
    return _DTYPES[name]


def leaves(nest: object, kind: type[Leaf]) -> Iterator[Leaf]:
    """Yields the values of one type from nested lists, slices and dicts, the last in the order of their keys."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, dict):
        yield from leaves([nest[key] for key in sorted(nest)], kind)
    elif isinstance(nest, slice):
        yield from leaves([nest.start, nest.stop, nest.step], kind)
    elif isinstance(nest, list):
        for item in nest:
            yield from leaves(item, kind)


def mapped(nest: object, kind: type[Leaf], function: Callable[[Leaf], object]) -> object:
    """Copies a nest, with `function` applied to each value that `leaves` yields, in that order."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: mapped(nest[key], kind, function) for key in sorted(nest)}
    if isinstance(nest, slice):
        return slice(*(mapped(x, kind, function) for x in (nest.start, nest.stop, nest.step)))
    return [mapped(x, kind, function) for x in nest] if isinstance(nest, list) else nest
