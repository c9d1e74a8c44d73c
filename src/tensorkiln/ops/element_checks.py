"""Run-time checks of a tensor's elements, whose errors say which element is bad."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I64, U64
from tensorkiln.hlo import Dim, Operand, Value
from tensorkiln.ops.operands import flat_positions

Message = Sequence[str | Value]


def check_each(holds: Value, message: Callable[[Value], Message]) -> None:
    """Fails at run time unless a whole vector is true. `message` gets the first position where it is not."""
    positions = flat_positions(holds.shape)
    none = dtypes.highest(positions.dtype)
    first = hlo.reduce_min(hlo.select(holds, none, positions))
    hlo.check(hlo.equal(first, none), *message(hlo.convert(first, I64)))


def check_elements(holds: Value, *message: str | Value) -> None:
    """As `check_each`, for any rank. The message shows that element of each of its tensors, and then the flat index."""

    def complaint(i: Value) -> Message:
        shown = (x if isinstance(x, str) else hlo.gather(hlo.reshape(x, [holds.size]), [i]) for x in message)
        return *shown, " at index ", i

    check_each(hlo.reshape(holds, [holds.size]), complaint)


def listed(numbers: Sequence[Value]) -> Message:
    """Shows scalars as a list in a message."""
    return ["[", *[piece for x in numbers for piece in (", ", x)][1:], "]"]


def is_below(x: Value, limit: Operand) -> Value:
    """Tells where `x` is in [0, limit), for a limit that is not negative."""
    return hlo.bitcast(hlo.convert(x, I64), U64) < hlo.convert(hlo.as_value(limit, I64), U64)


def check_values(holds: Value, name: str, x: Value, complaint: str) -> None:
    """Fails at run time unless all of `holds` is true, with an error such as "name[2, 0] is 7, complaint"."""

    def message(i: Value) -> Message:
        place = [hlo.remainder(i / math.prod(x.shape[axis + 1 :]), size) for axis, size in enumerate(x.shape)]
        value = hlo.gather(hlo.reshape(x, [x.size]), [i])
        return name, *listed([i] if x.rank == 1 else place), " is ", value, f", {complaint}"

    check_each(hlo.reshape(holds, [x.size]), message)


def check_below(name: str, x: Value, limit: Dim) -> None:
    """Checks that each element is in [0, limit)."""
    check_values(is_below(x, limit), name, x, f"which is not in [0, {limit})")
