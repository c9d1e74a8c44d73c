"""Tables that hold a function for each primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., object])


class Rules(dict[Key, Callable[..., Result]], Generic[Key, Result]):
    """Decorating a function with `table.rule(*keys)` enters it. A class without a rule has that of its base."""

    def rule(self, *keys: Key) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            self.update(dict.fromkeys(keys, function))  # type: ignore[arg-type]
            return function

        return register

    def __missing__(self, key: Key) -> Callable[..., Result]:
        if not isinstance(key, type) or key is object:
            raise KeyError(key)
        return self[key.__mro__[1]]  # type: ignore[index]
