"""Dataclasses whose methods are compiled when they are first called.

The standard decorator compiles up to six methods for each class. That would be a fifth of a warm start, which calls
few of them.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

__all__ = ["dataclass"]

# The standard decorator's option that asks for each method.
_OPTIONS = {"__init__": "init", "__eq__": "eq", "__hash__": "unsafe_hash", "__repr__": "repr"}


def _compiled_on_first_call(cls: type, name: str) -> Callable[..., object]:
    def first_call(this: object, /, *given: object, **named: object) -> object:
        specs = [(x.name, x.type, copy.copy(x)) for x in dataclasses.fields(cls)]
        namespace = {key: getattr(cls, key) for key in ("__doc__", "__post_init__") if hasattr(cls, key)}
        options = {option: key == name for key, option in _OPTIONS.items()}
        twin = dataclasses.make_dataclass(cls.__name__, specs, namespace=namespace, **options)  # type: ignore[arg-type]
        method = vars(twin)[name]
        setattr(cls, name, method)
        return method(this, *given, **named)

    return first_call


def _dataclass(
    cls: type | None = None, /, *, frozen: bool = False, eq: bool = True, repr: bool = True, slots: bool = False
) -> object:
    """Does what `dataclasses.dataclass` does, except that only the type checker refuses writes to a frozen class."""
    if cls is None:
        return partial(_dataclass, frozen=frozen, eq=eq, repr=repr, slots=slots)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or the standard decorator would work out a signature
    cls = dataclasses.dataclass(cls, init=False, eq=False, repr=False, slots=slots)
    for name, is_wanted in {"__init__": True, "__eq__": eq, "__hash__": eq, "__repr__": repr}.items():
        if is_wanted and vars(cls).get(name) is None:
            setattr(cls, name, _compiled_on_first_call(cls, name) if frozen or name != "__hash__" else None)
    return cls


if TYPE_CHECKING:
    from dataclasses import dataclass
else:
    dataclass = _dataclass
