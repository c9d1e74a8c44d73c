"""Lowers a function once for many shapes of its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.bridge.lowering import Lowered, lower, shapes_of, string_user
from tensorkiln.errors import DeadlineExceededError
from tensorkiln.graph.nodes import Function
from tensorkiln.hlo import Opcode, Shape, TensorType
from tensorkiln.hlo.resizing.padding import PaddedComputation, pad_computation
from tensorkiln.hlo.sizes import Conditions, recording, symbol, value_of
from tensorkiln.ops.filters import OpFilter
from tensorkiln.ops.resources import Resources

# The symbol that stands for each open axis, by the argument's position and the axis. They are numbered from zero.
OpenAxes = dict[tuple[int, int], int]


@dataclass(frozen=True, eq=False)
class Template:
    """What lowering gives for all sizes that meet the conditions. With no `lowered`, each needs its own program."""

    shapes: list[Shape]  # of the arguments, with open sizes
    open_axes: OpenAxes
    conditions: Conditions
    lowered: Lowered | None
    padded: PaddedComputation | None  # by nothing: to the sizes that it was traced with

    @property
    def rows(self) -> int | None:
        """The symbol along which a call can be cut into several."""
        return min(self.padded.separable - self.conditions.equated, default=None) if self.padded else None

    def result_bytes(self, values: Sequence[int]) -> int:
        results = self.lowered.computation.results if self.lowered else ()
        return sum(value_of(x.type.nbytes, values) for x in results if isinstance(x.type, TensorType))

    def sizes_in(self, shapes: Sequence[Shape]) -> list[int]:
        return _values(self.open_axes, shapes)

    def values_for(self, shapes: Sequence[Shape]) -> list[int] | None:
        """What the symbols are for arguments of these shapes, if the template stands for such."""
        values = self.sizes_in(shapes)
        for position, (shape, own) in enumerate(zip(shapes, self.shapes)):
            for axis, (size, fixed) in enumerate(zip(shape, own)):
                number = self.open_axes.get((position, axis))
                if size != (fixed if number is None else values[number]):
                    return None
        return values if min(values) > 0 and self.conditions.hold_for(values) else None


def _values(open_axes: OpenAxes, shapes: Sequence[Shape]) -> list[int]:
    by_symbol = {number: shapes[position][axis] for (position, axis), number in open_axes.items()}
    return [by_symbol[number] for number in range(len(by_symbol))]


def lower_template(
    function: Function, arguments: Sequence[Any], open_axes: OpenAxes, resources: Resources, op_filter: OpFilter
) -> Template:
    """As `lower`, but it raises nothing: what goes wrong is for the program of the exact shapes to tell."""
    fixed = shapes_of(arguments)
    shapes: list[Any] = [
        tuple(symbol(open_axes[at, axis]) if (at, axis) in open_axes else size for axis, size in enumerate(shape))
        for at, shape in enumerate(fixed)
    ]
    conditions = Conditions(_values(open_axes, fixed))
    try:
        with recording(conditions):
            lowered = lower(function, arguments, resources, op_filter, shapes)
        if not (lowered.handles or string_user(lowered.computation) or _always_fails(lowered)):
            padded = pad_computation(lowered.computation, conditions.values)
            return Template(shapes, open_axes, conditions, lowered, padded)
    except DeadlineExceededError:
        raise
    except Exception:  # A lowering may hand a size to any library function, which may take only an int.
        pass
    return Template(shapes, open_axes, conditions, None, None)


def _always_fails(lowered: Lowered) -> bool:
    last = lowered.computation.token
    return last is not None and last.opcode is Opcode.CHECK and not last.operands[1].attrs.get("value", True)
