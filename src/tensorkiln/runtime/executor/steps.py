"""A function as steps over numbered slots, and TensorFlow's rules for running them: frames, iterations, deadness."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from numpy import ndarray

from tensorkiln.dtypes import STRING
from tensorkiln.errors import InvalidArgumentError, OpError, ResourceExhaustedError
from tensorkiln.graph.frames import EXITS, MERGES, NEXT_ITERATIONS, PRIMITIVES, Frame, find_frames
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.graph.subgraphs import CONTROL
from tensorkiln.limits import MAX_DEPTH
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.memory import Budget
from tensorkiln.support.records import dataclass


class Dead(Enum):
    """The value of a tensor on the side that a Switch did not take, or that this iteration does not get."""

    DEAD = auto()


DEAD = Dead.DEAD
# A HostValue, DEAD or None. The graph's dtypes say which, and `validation` has checked those.
Slot: TypeAlias = Any


class Call(NamedTuple):
    """The limits of one call of a request."""

    deadline: float | None
    budget: Budget
    depth: int = 0

    def deeper(self) -> Call:
        if self.depth == MAX_DEPTH:
            raise ResourceExhaustedError(f"calls and loops may be nested at most {MAX_DEPTH} deep")
        return Call(self.deadline, self.budget, self.depth + 1)

    def check_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise timed_out()


# Takes a value for each input, and returns one for each output, or None if the node is dead.
Kernel = Callable[[list[Slot], Call], Sequence[Slot] | None]


@dataclass(eq=False, slots=True)
class _Step:
    node: Node
    kernel: Kernel
    inputs: list[int]
    guards: list[int]  # the slots of which one dead value makes the node dead
    outputs: list[tuple[int, int]]  # the port and slot of each output that is used
    finished: list[int] = field(default_factory=list)  # the slots that no later step reads

    def run(self, values: list[Slot], call: Call) -> None:
        results = None
        if not self.guards or all(values[slot] is not DEAD for slot in self.guards):
            try:
                results = self.kernel([values[slot] for slot in self.inputs], call)
                for x in results or ():
                    if type(x) is ndarray and (x.nbytes >= call.budget.least_counted or x.dtype is STRING):
                        call.budget.count(x)
            except OpError as error:
                raise error.blame(self.node) from error.__cause__
            except RecursionError:
                raise ResourceExhaustedError("calls and loops are nested too deeply", node=self.node) from None
            except (MemoryError, ValueError) as error:
                # NumPy raises ValueError for an array whose size in bytes overflows.
                if isinstance(error, ValueError) and not str(error).startswith("array is too big"):
                    raise
                raise ResourceExhaustedError("there is not enough memory", node=self.node) from None
        if results is not None:
            for port, slot in self.outputs:
                if port >= len(results):
                    raise InvalidArgumentError(f"has {len(results)} outputs, but output {port} is used", node=self.node)
                values[slot] = None if port == CONTROL else results[port]
        elif self.node.op not in EXITS:
            for _, slot in self.outputs:
                values[slot] = DEAD
        for slot in self.finished:
            values[slot] = None


@dataclass(eq=False)
class _Loop:
    """A frame. Its iterations run one after another in the same slots, so they take no more memory than one."""

    steps: list[_Step | _Loop] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)  # the outputs of Enters that every iteration gets
    starts: list[int] = field(default_factory=list)  # those that only the first gets
    exits: list[int] = field(default_factory=list)  # dead, unless some iteration gives them a value
    carried: list[tuple[int, int]] = field(default_factory=list)  # where NextIteration writes, and where that is read

    def run(self, values: list[Slot], call: Call) -> None:
        call = call.deeper()
        for slot in (*self.exits, *(slot for _, slot in self.carried)):
            values[slot] = DEAD
        while True:
            _run_steps(self.steps, values, call)
            for slot in self.starts:
                values[slot] = DEAD
            for written, read in self.carried:
                values[read], values[written] = values[written], None
            if all(values[read] is DEAD for _, read in self.carried):
                break
        for slot in self.constants:
            values[slot] = None


def _run_steps(steps: list[_Step | _Loop], values: list[Slot], call: Call) -> None:
    for step in steps:
        if call.deadline is not None:
            call.check_deadline()
        step.run(values, call)


def _flattened(steps: list[_Step | _Loop]) -> Iterator[_Step]:
    pending = steps[::-1]
    while pending:
        if isinstance(step := pending.pop(), _Loop):
            pending += reversed(step.steps)
        else:
            yield step


class Steps:
    """Runs one function. Several threads may use it at once."""

    def __init__(self, function: Function, kernel_of: Callable[[Node], Kernel]) -> None:
        self._function, self._kernel_of = function, kernel_of
        frames = find_frames(function)
        nodes = [x for frame in frames for x in (*frame.enters, *frame.steps) if isinstance(x, Node)]
        self._may_be_dead = any(node.op in PRIMITIVES for node in nodes)
        self._slots: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._count = 0
        self._arguments = [self._slot(Endpoint(name)) for name in function.arguments]
        self._results = list(map(self._slot, function.results))
        for node in nodes:
            for tensor in (*node.inputs, *self._controls(node)):
                self._slot(tensor)
        for name in function.arguments:
            if max(self._slots[name]):
                raise InvalidArgumentError(f"there is no tensor {name}:{max(self._slots[name])}")
        loops: dict[Frame, _Loop] = {}
        for frame in reversed(frames):
            loops[frame] = self._loop(frame, loops)
        self._steps = loops[frames[0]].steps
        del self._kernel_of  # which refers to the executor that owns this

    def __call__(self, arguments: Sequence[Slot], call: Call) -> list[Slot]:
        if len(arguments) != len(self._arguments):
            name, needed = self._function.name, len(self._arguments)
            raise InvalidArgumentError(f"passes {len(arguments)} arguments to {name!r}, which takes {needed}")
        values: list[Slot] = [None] * self._count
        for slot, argument in zip(self._arguments, arguments):
            values[slot] = argument
        call.check_deadline()
        _run_steps(self._steps, values, call)
        for slot, result in zip(self._results, self._function.results):
            if values[slot] is DEAD:
                message = f"output {result.port} is needed, but has no value: it lies in a branch that was not taken"
                raise InvalidArgumentError(message, node=self._function.nodes[result.node])
        return [values[slot] for slot in self._results]

    def walk(
        self, arguments: Sequence[Slot], visit: Callable[[Node, Kernel, list[Slot]], Sequence[Slot]]
    ) -> list[Slot]:
        """Calls `visit` in the place of each kernel, once, on every side of a branch. A value not given is None."""
        values: list[Slot] = [None] * self._count
        for slot, argument in zip(self._arguments, arguments):
            values[slot] = argument
        for step in _flattened(self._steps):
            results = visit(step.node, step.kernel, [values[slot] for slot in step.inputs])
            for port, slot in step.outputs:
                values[slot] = results[port] if 0 <= port < len(results) else None
        return [values[slot] for slot in self._results]

    def _new_slot(self) -> int:
        self._count += 1
        return self._count - 1

    def _slot(self, tensor: Endpoint) -> int:
        slots = self._slots[tensor.node]
        if tensor.port not in slots:
            slots[tensor.port] = self._new_slot()
        return slots[tensor.port]

    def _controls(self, node: Node) -> list[Endpoint]:
        return [Endpoint(name, CONTROL) for name in node.controls] if self._may_be_dead else []

    def _loop(self, frame: Frame, inner: dict[Frame, _Loop]) -> _Loop:
        loop = _Loop()
        for enter in frame.enters:
            (loop.constants if enter.attrs.get("is_constant") else loop.starts).extend(self._slots[enter.name].values())
        for step in frame.steps:
            if isinstance(step, Frame):
                loop.steps += [*map(self._step, step.enters), inner[step]]
            elif step.op != ARGUMENT:
                loop.steps.append(self._step(step, loop))
        lasting = {*self._results, *loop.constants}
        for later in reversed(loop.steps):
            if isinstance(later, _Step):
                later.finished = list(set(later.inputs) - lasting)
                lasting.update(later.inputs)
        return loop

    def _step(self, node: Node, loop: _Loop | None = None) -> _Step:
        inputs = list(map(self._slot, node.inputs))
        ignores_dead = node.op in MERGES or node.op == "ControlTrigger" or not self._may_be_dead
        guards = [] if ignores_dead else [*inputs, *map(self._slot, self._controls(node))]
        outputs = list(self._slots[node.name].items())
        if loop and node.op in EXITS:
            loop.exits += [slot for _, slot in outputs]
        elif loop and node.op in NEXT_ITERATIONS:
            read, outputs = outputs, [(port, self._new_slot()) for port, _ in outputs]
            loop.carried += [(written, slot) for (_, written), (_, slot) in zip(outputs, read)]
        return _Step(node, self._kernel_of(node), inputs, guards, outputs)
