"""Tensors that are stored larger than they are, and the ways to keep what lies in the padding out of the answers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Operand, TensorType, Value
from tensorkiln.hlo.sizes import Extent, Size, is_fixed, symbols_in, value_of
from tensorkiln.hlo.types import replaced

# The sizes of the axes that were merged into one, each of which is padded at its end. None if the tensor does not
# vary along the axis, so that any layout will do.
Layout: TypeAlias = tuple[Extent, ...] | None


class NotResizableError(UnimplementedError):
    """The computation needs a program for each shape."""


def layout_of(*factors: Extent) -> tuple[Extent, ...]:
    merged: list[Extent] = []
    for factor in factors:
        if merged and is_fixed(merged[-1], factor):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged)


@dataclass(frozen=True)
class Padded:
    """A tensor, or a list or ref of such tensors. The padding holds anything at all."""

    value: Value
    shape: tuple[Extent, ...]  # the true one
    layouts: tuple[Layout, ...]

    @classmethod
    def plain(cls, value: Value, shape: Sequence[Extent]) -> Padded:
        return cls(value, tuple(shape), tuple(map(layout_of, shape)))

    def with_axis(self, axis: int, value: Value, size: Extent) -> Padded:
        return Padded(value, replaced(self.shape, axis, size), replaced(self.layouts, axis, layout_of(size)))

    def is_interleaved(self, axis: int) -> bool:
        """Whether padding lies between the true elements."""
        return not is_fixed(*(self.layouts[axis] or ())[1:])


class Padder:
    """Builds instructions for sizes up to `capacities`, which has an entry for each symbol."""

    def __init__(self, capacities: Sequence[int]) -> None:
        self._capacities = capacities
        self.parameters: dict[Size, Value] = {}  # the true sizes that are needed at run time
        self.extents: set[Size] = set()  # those of all axes
        self.mixed: set[int] = set()  # the symbols along whose axes a position matters, or reads another

    def capacity(self, size: Extent) -> int:
        return value_of(size, self._capacities)

    def stored_shape(self, shape: Sequence[Extent]) -> tuple[int, ...]:
        self.extents.update(size for size in shape if isinstance(size, Size))
        stored = tuple(map(self.capacity, shape))
        if not all(0 <= size <= dtypes.highest(I32) for size in stored):
            raise NotResizableError(f"cannot pad to shape {list(stored)}")
        return stored

    def mix(self, *sizes: Extent) -> None:
        self.mixed |= symbols_in(*sizes)

    def true(self, size: Extent, dtype: DType = I32) -> Value:
        if is_fixed(size):
            return hlo.constant(size, dtype)
        self.mix(size)
        if size not in self.parameters:
            self.parameters[size] = hlo.parameter(TensorType(I64))
        return hlo.convert(self.parameters[size], dtype)

    def positions(self, size: Extent) -> Value:
        self.mix(size)
        return hlo.iota(I32, [self.capacity(size)])

    def ordered(self, x: Padded, *axes: int) -> Padded:
        """`x` with the true elements first along `axes`, for an instruction that tells their positions apart."""
        for axis in axes:
            size, value = x.shape[axis], x.value
            self.mix(size)
            if x.is_interleaved(axis):
                rest, source, stride = self.positions(size), hlo.constant(0, I32), 1
                for factor in reversed(x.layouts[axis] or ()):
                    source += hlo.remainder(rest, self.true(factor)) * stride
                    rest, stride = rest / self.true(factor), stride * self.capacity(factor)
                value = hlo.gather(value, [source], axis)
            x = x.with_axis(axis, value, size)
        return x

    def plain(self, x: Padded) -> Value:
        """`x` in the layout of parameters, results, loop state and list elements."""
        return self.ordered(x, *filter(x.is_interleaved, range(len(x.shape)))).value

    def aligned(self, xs: Sequence[Padded], axes: Iterable[int]) -> list[Padded]:
        """`xs` with one layout along each of `axes`."""
        for axis in axes:
            layouts = {x.layouts[axis] for x in xs} - {None}
            if len(layouts) > 1:
                xs = [self.ordered(x, axis) for x in xs]
            elif any(x.layouts[axis] is None for x in xs) and layouts:
                xs = [replace(x, layouts=replaced(x.layouts, axis, *layouts)) for x in xs]
        return list(xs)

    def masked(self, x: Padded, axes: Iterable[int], fill: Operand) -> Padded:
        """`x`, ordered along `axes`, with `fill` in their padding."""
        for axis in axes:
            x, size = self.ordered(x, axis), x.shape[axis]
            if not is_fixed(size):
                x = replace(x, value=where(self.positions(size) < self.true(size), axis, x.value, fill))
        return x

    def taken(self, x: Padded, axis: int, positions: Value, size: Extent) -> Padded:
        """The `size` elements at a vector of positions along `axis`."""
        x = self.ordered(x, axis)
        return x.with_axis(axis, hlo.gather(x.value, [positions], axis), size)

    def reversed(self, x: Padded, axis: int) -> Padded:
        size = x.shape[axis]
        if is_fixed(size):
            return replace(x, value=hlo.reverse(x.value, [axis]))
        return self.taken(x, axis, self.true(size - 1) - self.positions(size), size)

    def edged(self, x: Padded, axis: int, edges: Sequence[Extent], fill: Operand) -> tuple[Padded, tuple[int, int]]:
        """Prepares to put `fill` before and after `x`. Also gives the fixed amounts that are left to put."""
        size, (low, high) = x.shape[axis], edges
        self.mix(low, high)
        if is_fixed(low):
            return self.masked(x, [axis], fill), (low, self.capacity(high))
        sources = self.positions(low + size + high) - self.true(low)
        x = self.taken(x, axis, sources, low + size + high)
        return replace(x, value=where((sources >= 0) & (sources < self.true(size)), axis, x.value, fill)), (0, 0)

    def rearranged(self, x: Padded, shape: Sequence[Extent]) -> Value:
        """`x`, whose last axis is split into `shape`, however that relates to its layout."""
        axis = len(x.shape) - 1
        x, stored = self.ordered(x, axis), self.stored_shape(shape)
        self.mix(*shape)
        if is_fixed(*shape[1:]) and math.prod(stored) == x.value.shape[axis]:
            return hlo.reshape(x.value, x.value.shape[:axis] + stored)
        sources = hlo.zeros(stored, I32)
        for inner in range(len(shape)):
            sources += hlo.iota(I32, stored, inner) * self.true(math.prod(shape[inner + 1 :]))
        return hlo.gather(x.value, [sources], axis)


def where(condition: Value, axis: int, then: Value, otherwise: Operand) -> Value:
    """Selects by a vector that runs along `axis`."""
    return hlo.select(hlo.broadcast(condition, then.shape, [axis]), then, otherwise)
