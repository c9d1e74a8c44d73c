"""Tables that hold one function for each opcode, filled by decorating the functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Rule = TypeVar("Rule")


def registrar(table: dict[Key, Rule]) -> Callable[..., Callable[[Rule], Rule]]:
    """A decorator `rule(*keys)` that enters a function in `table` under each of the keys."""

    def rule(*keys: Key) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            table.update(dict.fromkeys(keys, function))
            return function

        return register

    return rule
