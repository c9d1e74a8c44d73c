"""Which instructions share memory with their operands, and an order that lets them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Effect, Get, Load, Reshape, post_order
from tensorkiln.hlo.passes.patterns import read_in_order, without_reshapes
from tensorkiln.hlo.primitives import Update
from tensorkiln.hlo.structure import Fusion, ListResize, ListSet, Store, While, stages

# How many instructions may be moved ahead of an update to spare it a copy.
_MAX_MOVED = 64


def is_update(it: Instruction) -> bool:
    """Whether `it` changes a part of its first operand, which must be in its output buffer when it starts."""
    if isinstance(it, Fusion):
        return isinstance(it.body.results[0], Update)
    return isinstance(it, ListSet | ListResize)


def overwritable_operands(it: Instruction, result: Value) -> set[int]:
    """The operands whose memory `result` may take, as each of their elements is read before its place is written."""
    if not isinstance(it, Fusion):
        return set()
    return {i for i in read_in_order(it.body) if it.operands[i].nbytes == result.nbytes}


def _producer(x: Value) -> Instruction:
    x = without_reshapes(x)
    return x.operands[0] if isinstance(x, Get) and isinstance(x.operands[0], Fusion) else x


def running_order(computation: Computation, successors: Sequence[tuple[Value, Value]] = ()) -> list[Instruction]:
    """An order in which the readers of a value come, where they can, before whatever overwrites it.

    `successors` pairs each result of a loop's body with the parameter whose buffer it should take.
    """
    users, stage, order = computation.users, stages(computation), []
    done: set[Value] = set()
    loads: defaultdict[Value, list[Value]] = defaultdict(list)  # by ref, since the last store to it
    replaced: defaultdict[Value, list[Value]] = defaultdict(list)
    for result, parameter in successors:
        replaced[_producer(result)].append(parameter)
    stored_in: defaultdict[Value, list[Value]] = defaultdict(list)
    for store in (x for x in users if isinstance(x, Store)):
        stored_in[_producer(store.operands[2])].append(store.operands[1])

    def emit(x: Instruction) -> None:
        if x in done:
            return
        done.add(x)
        order.append(x)
        if isinstance(x, Load):
            loads[x.operands[1]].append(x)
        # These cost nothing, and a load must not be left behind its token.
        for user in users[x]:
            if isinstance(user, Get | Load) and done.issuperset(user.operands):
                emit(user)

    def overwritten(x: Instruction) -> Iterator[Value]:
        yield from replaced.get(x, ())
        if is_update(x):
            yield without_reshapes(x.operands[0])
        for ref in stored_in.get(x, ()):
            yield from loads[ref]
        if isinstance(x, Store):
            yield from loads.pop(x.operands[1], ())
        if isinstance(x, While):
            yield from x.arguments[: x.state_count]

    def readers(x: Value) -> Iterator[Instruction]:
        for user in users[x]:
            yield from readers(user) if isinstance(user, Reshape) else (user,)

    def pull_ahead(reader: Instruction, of: Instruction) -> None:
        visited: list[Value] = []

        def inputs(x: Value) -> Sequence[Value]:
            visited.append(x)
            return () if len(visited) > _MAX_MOVED else [y for y in x.operands if y not in done]

        needed = post_order([reader], inputs)
        if len(visited) <= _MAX_MOVED and not any(x is of or isinstance(x, Effect) for x in needed):
            for x in needed:
                emit(x)

    for x in computation.instructions:
        if x not in done:
            for reader in [reader for value in overwritten(x) for reader in readers(value) if reader not in done]:
                if stage[reader] <= stage[x]:
                    pull_ahead(reader, x)
            emit(x)
    return order
