"""Compiles sizes to Python functions, for those that every call of a new shape must evaluate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, cast

from tensorkiln.hlo.sizes import Atom, Condition, Dim, Kind, Size

# Takes the symbols' values.
SizeFunction: TypeAlias = Callable[[Sequence[int]], tuple[int, ...]]
Predicate: TypeAlias = Callable[[Sequence[int]], bool]

_FORMULAS = {
    Kind.QUOTIENT: "({0} if {0} > 0 else 0) // ({1} if {1} > 0 else 1)",
    Kind.MINIMUM: "{0} if {0} < {1} else {1}",
    Kind.EXCESS: "{0} if {0} > 0 else 0",
}


class _Body:
    """Straight-line code that computes each atom once. All its text is our own, or an int."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._atoms: dict[Atom, str] = {}

    def size(self, size: Dim) -> str:
        if not isinstance(size, Size):
            return f"{size:d}"
        terms = ["*".join([f"{factor:d}", *map(self._atom, monomial)]) for monomial, factor in size.terms]
        return self._named("+".join(terms))

    def function(self, result: str) -> object:
        scope: dict[str, object] = {}
        exec("\n ".join(["def evaluate(values):", *self._lines, f"return {result}"]), {}, scope)
        return scope["evaluate"]

    def _atom(self, atom: Atom) -> str:
        assert not atom.is_late
        if atom not in self._atoms:
            operands = [self.size(x) for x in atom.operands]
            formula = _FORMULAS[atom.kind].format(*operands) if operands else f"values[{atom.number:d}]"
            self._atoms[atom] = self._named(formula)
        return self._atoms[atom]

    def _named(self, expression: str) -> str:
        name = f"x{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name


def size_function(sizes: Iterable[Dim]) -> SizeFunction:
    body = _Body()
    return cast(SizeFunction, body.function(f"({''.join(f'{body.size(x)},' for x in sizes)})"))


def predicate(conditions: Iterable[Condition]) -> Predicate:
    """Makes a function that tells whether all the conditions hold."""
    body = _Body()
    tests = [f"{body.size(x.size)} {x.relation} 0" for x in conditions]
    return cast(Predicate, body.function(" and ".join(["True", *tests])))
