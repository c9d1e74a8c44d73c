"""Finds sizes to trace a function with when there is no call to take them from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.bridge.guards import AxisSize, Guards
from tensorkiln.bridge.lowered import Lowered, Refusal
from tensorkiln.dtypes import STRING, Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo.sizes import Kind, atoms_in, value_of
from tensorkiln.limits import MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.ops.resources import HostValue, Resource

_MAX_CORRECTIONS = 8


class Trial(NamedTuple):
    """The values to trace open sizes with: one for a first axis, and one for any other."""

    first: int
    other: int

    def size(self, axis: int) -> int:
        return self.other if axis else self.first


_LONG = 480 * 64
TRIALS = (
    # Large enough for deep networks and divisible by their strides, and then ever smaller for the sake of tables.
    *(Trial(size, size) for size in (480, 96, 32, 8)),
    # A sound has thousands of samples.
    *(Trial(8, _LONG), Trial(_LONG, 8)),
    Trial(1, 1),
)


class Declared(NamedTuple):
    """What is known of a tensor that no call has brought."""

    dtype: DType
    shape: tuple[int | None, ...]  # None for a size that is still to be chosen
    guessed: frozenset[int] = frozenset()  # the axes whose sizes follow from a trial
    contents: Array | None = None
    is_exact: bool = False  # whether real calls have these very contents

    def is_open(self, axis: int) -> bool:
        return self.shape[axis] is None or axis in self.guessed


def lower_declared(
    declared: Sequence[Declared | Resource], trial: Trial, lower: Callable[[Sequence[HostValue]], Lowered | Refusal]
) -> tuple[Lowered | Refusal, Sequence[HostValue]]:
    """Lowers for a trial's sizes, except where the function needs others. It gives the arguments' stand-ins too.

    The result holds for all sizes that meet its guards, as if a call had brought them.
    """
    chosen: dict[AxisSize, int] = {}
    while True:
        arguments = stand_ins(declared, trial, chosen)
        lowered = lower(arguments)
        if isinstance(lowered, Refusal) or lowered.failure is None or len(chosen) == _MAX_CORRECTIONS:
            return lowered, arguments
        free = open_axes(declared) - chosen.keys()
        if not (correction := _correction(lowered.guards, arguments, free)):
            return lowered, arguments
        chosen |= correction


def open_axes(declared: Sequence[Declared | Resource]) -> set[AxisSize]:
    tensors = ((position, x) for position, x in enumerate(declared) if isinstance(x, Declared))
    return {AxisSize(position, axis) for position, x in tensors for axis in range(len(x.shape)) if x.is_open(axis)}


def stand_ins(
    declared: Sequence[Declared | Resource], trial: Trial, chosen: Mapping[AxisSize, int] | None = None
) -> list[HostValue]:
    """Makes arguments that take no memory. Raises ResourceExhaustedError for one that no call could bring."""

    def made(position: int, x: Declared) -> Array:
        sizes = (trial.size(axis) if size is None else size for axis, size in enumerate(x.shape))
        shape = tuple((chosen or {}).get(AxisSize(position, axis), size) for axis, size in enumerate(sizes))
        return x.contents if x.contents is not None and x.contents.shape == shape else stand_in(x.dtype, shape)

    return [x if isinstance(x, Resource) else made(position, x) for position, x in enumerate(declared)]


def stand_in(dtype: DType, shape: tuple[int, ...]) -> Array:
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        limits = f"{MAX_RANK} axes and {MAX_TENSOR_BYTES >> 30} GiB"
        raise ResourceExhaustedError(f"the shape {list(shape)} passes a tensor's limits of {limits}")
    return np.broadcast_to(np.array(b"", object) if dtype == STRING else np.ones((), dtype), shape)


def _correction(guards: Guards, arguments: Sequence[HostValue], free: set[AxisSize]) -> dict[AxisSize, int]:
    """Solves the last equality that did not hold for the size of one free axis, in which it must be linear."""
    if (values := guards.sizes_for(arguments)) is None:
        return {}
    unmet = [x.size for x in guards.conditions if x.is_equality and not x.outcome]
    # A broadcast ends by asking whether either size is 1, which is the less likely way to meet it.
    for size in sorted(unmet[-3:], key=lambda size: abs(value_of(size, [1] * len(values))) == 0):
        for number in sorted((x.number for x in atoms_in(size) if x.kind is Kind.SYMBOL), reverse=True):
            at_zero, at_one = (value_of(size, [*values[:number], n, *values[number + 1 :]]) for n in (0, 1))
            solution, rest = divmod(at_zero, at_zero - at_one) if at_zero != at_one else (0, 1)
            if solution > 0 and not rest and isinstance(source := guards.symbols[number], AxisSize) and source in free:
                return {source: solution}
    return {}
