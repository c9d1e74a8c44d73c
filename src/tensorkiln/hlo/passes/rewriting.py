"""The driver of local rewrites, and the expanders built on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.hlo.ir import Computation, Instruction, Value, current_origin, post_order
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.support import deadlines

# A replacement for an instruction with several results is a sequence of values. None leaves it as it is.
Replacement = Value | Sequence[Value] | None
Visitor = Callable[[Instruction], Replacement]
Transformation = Callable[[Computation], Computation]


def map_nested(instruction: Instruction, transform: Transformation) -> Instruction:
    """`instruction` with each of its computations transformed."""
    if instruction.opcode is Opcode.CONDITIONAL:
        branches = tuple(map(transform, instruction.branches))
        return instruction if branches == instruction.branches else instruction.replace(branches=branches)
    changed = {
        name: new
        for name, old in instruction.attrs.items()
        if isinstance(old, Computation) and (new := transform(old)) is not old
    }
    return instruction.replace(**changed) if changed else instruction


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
        if old.opcode is Opcode.GET and old.operands[0] in self.tuples:
            self.values[old] = self.tuples[old.operands[0]][old.index]
            return
        operands = tuple([self.values[operand] for operand in old.operands])
        new = old if operands == old.operands else old.replace(operands)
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
        elif len(new) == 1 and new[0].type == old.type:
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
            rebuilder.set(old, changed[old].replace([rebuilder.values[x] for x in old.operands]))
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
                    x: new for x in computation.instructions if x.attrs and (new := map_nested(x, nested)) is not x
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
    opcodes: tuple[Opcode, ...]
    apply: Visitor


def rewrite(*opcodes: Opcode) -> Callable[[Visitor], Rewrite]:
    """Declares a function that returns a replacement for an instruction with one of `opcodes`, or None."""
    return lambda function: Rewrite(opcodes, function)


def until_unchanged(*rewrites: Rewrite) -> Transformation:
    """A pass that applies `rewrites` everywhere, also to what they produce. The first that matches wins."""
    table: dict[Opcode, list[Visitor]] = {}
    for rule in rewrites:
        for opcode in rule.opcodes:
            table.setdefault(opcode, []).append(rule.apply)

    def transform(computation: Computation) -> Computation:
        settled: set[Value] = set()

        def visit(instruction: Instruction) -> Replacement:
            for apply in table.get(instruction.opcode, ()):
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


class Expander(ABC):
    """A pass that spares the backends some instructions, by replacing each with simpler ones."""

    @abstractmethod
    def matches(self, instruction: Instruction) -> bool: ...

    @abstractmethod
    def expand(self, instruction: Instruction) -> Value | Sequence[Value]: ...

    def __call__(self, entry: Computation) -> Computation:
        def visit(instruction: Instruction) -> Replacement:
            return self.expand(instruction) if self.matches(instruction) else None

        return everywhere(lambda computation: rebuild(computation, visit))(entry)
