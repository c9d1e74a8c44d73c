"""Finds sizes to trace a function with when there is no call to take them from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.bridge.guards import AxisSize, Guards
from tensorkiln.bridge.lowering import Lowered, Refusal
from tensorkiln.dtypes import STRING, DType
from tensorkiln.hlo.sizes import Kind, atoms_in, value_of
from tensorkiln.ops.resources import HostValue, Variable

# Large enough for deep networks and divisible by their strides, and then ever smaller for the sake of tables.
_TRIAL_SIZES = (480, 96, 32, 8, 1)
_MAX_CORRECTIONS = 8


class Declared(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...]


def lower_declared(
    declared: Sequence[Declared | Variable], lower: Callable[[Sequence[HostValue]], Lowered | Refusal]
) -> tuple[Lowered | Refusal, Sequence[HostValue]]:
    """Lowers for the first trial sizes that suit the function, and gives the stand-ins for its arguments too.

    The result holds for all sizes that meet its guards, as if a call had brought them. If none suit, it fails.
    """
    first = None
    for size in _TRIAL_SIZES:
        chosen: dict[AxisSize, int] = {}
        for _ in range(_MAX_CORRECTIONS):
            arguments = list(_stand_ins(declared, size, chosen))
            lowered = lower(arguments)
            if isinstance(lowered, Refusal) or lowered.failure is None:
                return lowered, arguments
            first = first or (lowered, arguments)
            if not (correction := _correction(lowered.guards, arguments)) or correction.keys() & chosen:
                break
            chosen |= correction
        if not lowered.guards.symbols:
            break
    assert first
    return first


def _stand_ins(declared: Sequence[Declared | Variable], size: int, chosen: dict[AxisSize, int]) -> Iterator[HostValue]:
    for position, x in enumerate(declared):
        if isinstance(x, Variable):
            yield x
        else:
            shape = [chosen.get(AxisSize(position, axis), size) if n is None else n for axis, n in enumerate(x.shape)]
            yield np.broadcast_to(np.array(b"", object) if x.dtype == STRING else np.ones((), x.dtype), shape)


def _correction(guards: Guards, arguments: Sequence[HostValue]) -> dict[AxisSize, int]:
    """Solves the last equality that did not hold for the size of one axis, in which it must be linear."""
    values = guards.sizes_for(arguments) or ()
    unmet = [x.size for x in guards.conditions if x.is_equality and not x.outcome]
    # A broadcast ends by asking whether either size is 1, which is the less likely way to meet it.
    for size in sorted(unmet[-3:], key=lambda size: abs(value_of(size, [1] * len(values))) == 0):
        for number in sorted((x.number for x in atoms_in(size) if x.kind is Kind.SYMBOL), reverse=True):
            at_zero, at_one = (value_of(size, [*values[:number], n, *values[number + 1 :]]) for n in (0, 1))
            solution, rest = divmod(at_zero, at_zero - at_one) if at_zero != at_one else (0, 1)
            if solution > 0 and not rest and isinstance(source := guards.symbols[number], AxisSize):
                return {source: solution}
    return {}
