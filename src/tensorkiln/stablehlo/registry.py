"""The rules that say what each op, custom call and composite means as HLO."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import numpy as np

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.ir import Function, need
from tensorkiln.limits import MAX_RANK
from tensorkiln.stablehlo.module import Attribute, Mark, Operation

# What a value of the module is while it is lowered: a tensor, the token, or a tuple.
Datum: TypeAlias = "Value | Mark | tuple[Datum, ...]"
Ints: TypeAlias = tuple[int, ...]
Lowering = TypeVar("Lowering", bound=Callable[..., object])

_CLASSES = {"bool": bool, "int": int, "float": float, "str": str, "Array": np.ndarray}
_POSITIONAL = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def _converted(name: str, value: Attribute, annotation: str) -> object:
    if annotation in _CLASSES and type(value) is _CLASSES[annotation]:
        return value
    if annotation == "Ints" and isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        need(value.size <= 2 * MAX_RANK, "the attribute {!r} is too long", name)
        return tuple(map(int, value.flat))
    raise InvalidArgumentError(f"the attribute {name!r} is missing, or of the wrong kind")


class Rule:
    """A function that takes the operands by position, and the attributes and the `site` by keyword.

    Its annotations say what is checked: an operand must be a tensor unless it is a `Datum`, and an attribute must be
    of its class. It returns the one result, or a list.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        parameters = [] if isinstance(function, Function) else inspect.signature(function).parameters.values()
        operands = [x for x in parameters if x.kind in _POSITIONAL]
        self._is_variadic = any(x.kind is x.VAR_POSITIONAL for x in operands)
        self._arity = function.arity if isinstance(function, Function) else len(operands) - self._is_variadic
        self._takes_any = any(x.annotation == "Datum" for x in operands)
        self._keywords = [x for x in parameters if x.kind is x.KEYWORD_ONLY]

    def __call__(self, operation: Operation, operands: Sequence[Datum], site: object) -> list[Datum]:
        count, attributes = len(operands), operation.attributes
        fits = count >= self._arity if self._is_variadic else count == self._arity
        need(fits, "there are {} operands, but it needs {}", count, self._arity)
        need(self._takes_any or all(isinstance(x, Value) for x in operands), "the operands must be tensors")
        keywords = {
            x.name: site if x.name == "site" else _converted(x.name, attributes.get(x.name), x.annotation)
            for x in self._keywords
            if x.name in attributes or x.default is x.empty
        }
        returned = self._function(*operands, **keywords)
        return returned if isinstance(returned, list) else [cast("Datum", returned)]


_RULES: dict[tuple[str, str], Rule] = {}


def _registrar(keys: Sequence[tuple[str, str]]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        _RULES.update(dict.fromkeys(keys, Rule(function)))
        return function

    return register


def rule(*names: str) -> Callable[[Lowering], Lowering]:
    return _registrar([(name, "") for name in names])


def custom_call(*targets: str) -> Callable[[Lowering], Lowering]:
    return _registrar([("custom_call", target) for target in targets])


def composite(*names: str) -> Callable[[Lowering], Lowering]:
    """Registers what takes the place of a composite's decomposition."""
    return _registrar([("composite", name) for name in names])


def is_decomposed(operation: Operation) -> bool:
    return operation.name == "composite" and (operation.name, operation.target) not in _RULES


def rule_for(operation: Operation) -> Rule | None:
    return _RULES.get(("call", "") if is_decomposed(operation) else (operation.name, operation.target))
