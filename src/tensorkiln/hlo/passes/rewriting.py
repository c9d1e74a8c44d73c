"""The driver of local rewrites."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from tensorkiln.hlo.ir import Computation, Get, Instruction, Value, current_origin, post_order
from tensorkiln.hlo.types import TupleType
from tensorkiln.support import deadlines
from tensorkiln.support.records import dataclass

# A replacement for an instruction with several results is a sequence of values. None leaves it as it is.
Replacement = Value | Sequence[Value] | None
Visitor = Callable[[Instruction], Replacement]
Transformation = Callable[[Computation], Computation]
Matched = TypeVar("Matched", bound=Instruction)


def map_nested(instruction: Instruction, transform: Transformation) -> Instruction:
    """`instruction` with each of its computations transformed."""
    old = instruction.computations
    new = [transform(computation) for computation in old]
    return instruction if new == [*old] else instruction.with_computations(new, instruction.operands)


class Rebuilder:
    """Maps the instructions of one graph to those of a new one, operands first."""

    def __init__(self, known: Iterable[tuple[Value, Value]] = ()) -> None:
        self.values: dict[Value, Value] = dict(known)
        self.tuples: dict[Value, Sequence[Value]] = {}

    def add(self, old: Instruction, visit: Visitor | None = None) -> None:
        """Copies `old` onto the new operands, and lets `visit` replace the copy."""
        if old in self.values:
            return
        deadlines.check()
        if isinstance(old, Get) and old.operands[0] in self.tuples:
            self.values[old] = self.tuples[old.operands[0]][old.index]
            return
        operands = tuple([self.values[operand] for operand in old.operands])
        new = old if operands == old.operands else old.with_operands(operands)
        replacement = None
        if visit:
            previous = current_origin.set(old.origin)
            try:
                replacement = visit(new)
            finally:
                current_origin.reset(previous)
        if replacement is None:
            self.values[old] = new
        else:
            self.set(old, replacement)

    def set(self, old: Instruction, new: Value | Sequence[Value]) -> None:
        if isinstance(new, Instruction):
            self.values[old] = new
        elif not isinstance(old.type, TupleType):
            self.values[old] = new[0]
        else:
            self.tuples[old] = new

    def finish(self, old: Computation) -> Computation:
        """The new form of `old`, which is `old` itself if nothing changed."""
        if all(self.values[value] is value for value in (*old.parameters, *old.roots)):
            return old
        parameters, results = ([self.values[value] for value in values] for values in (old.parameters, old.results))
        return Computation(parameters, results, old.token and self.values[old.token])


def rebuild(computation: Computation, visit: Visitor) -> Computation:
    """Offers each instruction to `visit`, with its operands already replaced. Nested computations are left."""
    rebuilder = Rebuilder()
    for instruction in computation.instructions:
        rebuilder.add(instruction, visit)
    return rebuilder.finish(computation)


def with_attributes_of(changed: Mapping[Instruction, Instruction], computation: Computation) -> Computation:
    """`computation` with some instructions replaced by others on the same operands."""
    if not changed:
        return computation
    rebuilder = Rebuilder()
    for old in computation.instructions:
        if old in changed:
            rebuilder.set(old, changed[old].with_operands([rebuilder.values[x] for x in old.operands]))
        else:
            rebuilder.add(old)
    return rebuilder.finish(computation)


def everywhere(transform: Transformation) -> Transformation:
    """Applies `transform` to a computation and to all those in it, innermost first."""

    def run(entry: Computation) -> Computation:
        done: dict[Computation, Computation] = {}

        def nested(computation: Computation) -> Computation:
            if computation not in done:
                changed = {
                    x: new
                    for x in computation.instructions
                    if x.computations and (new := map_nested(x, nested)) is not x
                }
                done[computation] = transform(with_attributes_of(changed, computation))
            return done[computation]

        return nested(entry)

    return run


def inline(computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    """The results of a computation without effects, as values computed from `arguments`."""
    rebuilder = Rebuilder(zip(computation.parameters, arguments, strict=True))
    for instruction in computation.instructions:
        rebuilder.add(instruction)
    return [rebuilder.values[result] for result in computation.results]


@dataclass(frozen=True)
class Rewrite:
    primitives: tuple[type[Instruction], ...]
    apply: Callable[..., Replacement]


def rewrite(*primitives: type[Matched]) -> Callable[[Callable[[Matched], Replacement]], Rewrite]:
    """Declares a function that returns a replacement for an instruction of one of these classes, or None."""
    return lambda function: Rewrite(primitives, function)


def until_unchanged(*rewrites: Rewrite) -> Transformation:
    """A pass that applies `rewrites` everywhere, also to what they produce. The first that matches wins."""
    table: dict[type[Instruction], list[Visitor]] = {}

    def rules_for(primitive: type[Instruction]) -> list[Visitor]:
        if primitive not in table:
            table[primitive] = [rule.apply for rule in rewrites if issubclass(primitive, rule.primitives)]
        return table[primitive]

    def transform(computation: Computation) -> Computation:
        settled: set[Value] = set()

        def visit(instruction: Instruction) -> Replacement:
            for apply in rules_for(type(instruction)):
                if (replacement := apply(instruction)) is not None:
                    return settle(replacement)
            settled.add(instruction)
            return instruction

        def settle(replacement: Value | Sequence[Value]) -> Replacement:
            roots = [replacement] if isinstance(replacement, Instruction) else replacement
            fresh = Rebuilder()
            for value in post_order(roots, lambda value: () if value in settled else value.operands):
                if value in settled:
                    fresh.set(value, value)
                else:
                    fresh.add(value, visit)
            if isinstance(replacement, Instruction):
                return fresh.tuples.get(replacement) or fresh.values[replacement]
            return [fresh.values[value] for value in replacement]

        return rebuild(computation, visit)

    return everywhere(transform)
