"""A program as a backend runs it: launches, loops, branches and checks over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from enum import Enum, auto
from typing import TypeAlias, cast

from tensorkiln.dtypes import Array
from tensorkiln.hlo import Instruction, Origin
from tensorkiln.hlo.sizes import Dim, is_late
from tensorkiln.hlo.structure import Check
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support.records import dataclass


class Space(Enum):
    ARGUMENT = auto()  # `index` counts the parameters that are no weights
    RESULT = auto()
    WEIGHT = auto()  # `index` counts the weight parameters and then the constants
    TEMPORARY = auto()  # one that grows is only a header; its contents lie outside the arena


@dataclass(eq=False)
class Buffer:
    type: Type  # of a tensor or a list; values of other shapes and the same size may pass through it
    space: Space = Space.TEMPORARY
    index: int = 0

    @property
    def nbytes(self) -> Dim:
        """Counts the bytes of a tensor."""
        return cast(TensorType, self.type).nbytes

    @property
    def grows(self) -> bool:
        """Tells whether its size is unknown when the program starts."""
        return not isinstance(self.type, TensorType) or is_late(*self.type.shape)


@dataclass(eq=False)
class Launch:
    """One kernel, list operation or host call. What updates in place finds the old value in its output."""

    instruction: Instruction
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]


@dataclass(eq=False)
class Copy:
    """It may also put a tensor in a box, or take it out."""

    source: Buffer
    destination: Buffer
    may_spoil_source: bool = False
    origin: Origin | None = None


@dataclass(eq=False)
class Assertion:
    instruction: Check
    holds: Buffer
    shown: Sequence[Buffer]


@dataclass(eq=False)
class Loop:
    test: Sequence[Step]
    holds: Buffer
    body: Sequence[Step]
    # All that one iteration hands to the next: the state and the refs, each with the type of what it then holds.
    carried: Sequence[tuple[Buffer, Type]] = ()


@dataclass(eq=False)
class Branch:
    index: Buffer
    branches: Sequence[Sequence[Step]]


@dataclass(eq=False)
class Definition:
    """Gives the late symbols with these numbers their values."""

    numbers: Sequence[int]
    values: Sequence[Buffer]


Step: TypeAlias = Launch | Copy | Assertion | Loop | Branch | Definition


@dataclass
class Schedule:
    steps: list[Step] = field(default_factory=list)
    results: list[Buffer] = field(default_factory=list)
    constants: list[Array] = field(default_factory=list)


def nested_steps(step: Step) -> Sequence[Sequence[Step]]:
    return (step.test, step.body) if isinstance(step, Loop) else step.branches if isinstance(step, Branch) else ()


def buffers_of(step: Step) -> Sequence[Buffer]:
    """The buffers that the step itself touches."""
    match step:
        case Launch():
            return (*step.inputs, *step.outputs)
        case Copy():
            return (step.source, step.destination)
        case Assertion():
            return (step.holds, *step.shown)
        case Definition():
            return step.values
    return (step.holds if isinstance(step, Loop) else step.index,)


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for nested in nested_steps(step):
            yield from walk(nested)


def to_text(schedule: Schedule) -> str:
    numbers: dict[Buffer, int] = {}

    def name(buffer: Buffer) -> str:
        index = numbers.setdefault(buffer, len(numbers)) if buffer.space is Space.TEMPORARY else buffer.index
        return f"{buffer.space.name[0].lower()}{index}"

    def lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
        for step in steps:
            line = f"{indent}{type(step).__name__.lower()} {', '.join(map(name, buffers_of(step)))}"
            if isinstance(step, Launch | Assertion):
                it = step.instruction
                line += f"  # {it.type} {it.opcode}" + (f" from {it.origin.name!r}" if it.origin else "")
            yield line
            for number, nested in enumerate(nested_steps(step)):
                yield f"{indent}  {('test', 'body')[number] if isinstance(step, Loop) else number}:"
                yield from lines(nested, indent + "    ")

    return "".join(f"{line}\n" for line in lines(schedule.steps, ""))
