"""Slices, with their gradient and update. Offsets that do not affect the shape may be run-time values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I64, INDICES, Array
from tensorkiln.hlo import Operand, Shape, Value
from tensorkiln.hlo.primitives import Concatenate
from tensorkiln.hlo.sizes import identical, is_fixed
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.operands import int_vector, shape_from
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

MASKS = {"begin_mask": 0, "end_mask": 0, "ellipsis_mask": 0, "new_axis_mask": 0, "shrink_axis_mask": 0}
BOUNDS = ["begin: Index", "end: Index", "strides: Index"]

# One end of a range: known, computed at run time, or left open.
Bound = int | Value | None


def _entries(vector: Value, context: TracingContext) -> list[int | Value]:
    """Returns each entry as an int if it is known, else as a scalar.

    A vector is often packed from some of each kind.
    """
    if (known := context.known(vector)) is not None:
        return known.tolist()
    if isinstance(vector, Concatenate):
        return [entry for piece in vector.operands for entry in _entries(piece, context)]
    return list(hlo.unstack(vector))


def _constant_entry(entry: int | Value, context: TracingContext) -> int:
    return context.constant(entry).item() if isinstance(entry, Value) else entry


def _require_within(offset: int | Value, low: int, high: int, what: str, complaint: str) -> None:
    if not isinstance(offset, Value):
        require(low <= offset <= high, f"{what} {offset} {complaint}")
    else:
        hlo.check((offset >= low) & (offset <= high), f"{what} ", offset, f" {complaint}")


def _block(x: Value, starts: list[Operand], sizes: list[int]) -> Value:
    if not any(isinstance(start, Value) for start in starts):
        return hlo.slice(x, starts, [start + size for start, size in zip(starts, sizes)])
    return hlo.dynamic_slice(x, starts, sizes)


@op(
    "Slice",
    inputs=["input: T", "begin: Index", "size: Index"],
    outputs=["output: T"],
    constants=["size"],
    host_memory=["begin"],
    Index=INDICES,
)
def slice_(x: Value, begin: Value, size: Array, *, context: TracingContext) -> Value:
    require_shape("begin", begin, [x.rank])
    starts, sizes = _entries(begin, context), int_vector("size", size, x.rank)
    for axis, whole in enumerate(x.shape):
        if sizes[axis] == -1:
            start = starts[axis] = _constant_entry(starts[axis], context)
            sizes[axis] = min(max(whole - start, 0), whole)
        require(0 <= sizes[axis] <= whole, f"size[{axis}] is {sizes[axis]}, but must be in [0, {whole}]")
        last = whole - sizes[axis]
        _require_within(starts[axis], 0, last, f"begin[{axis}] is", f"but must be in [0, {last}]")
    return _block(x, starts, sizes)


class _AxisRange(NamedTuple):
    """The positions that a slice takes from one axis, in increasing order."""

    start: Operand
    length: int
    step: int = 1
    is_reversed: bool = False

    @classmethod
    def of(cls, positions: range) -> _AxisRange:
        if len(positions) < 2:
            return cls(positions[0] if positions else 0, len(positions))
        return cls(min(positions[0], positions[-1]), len(positions), abs(positions.step), positions.step < 0)

    @classmethod
    def between(cls, begin: int | None, end: int | None, step: int, size: int) -> _AxisRange:
        """Returns the range of Python's `[begin:end:step]`. It does not fix open sizes, as a `range` would."""
        if is_fixed(begin, end, size):
            return cls.of(range(size)[begin:end:step])
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(bound: int | None, default: int) -> int:
            return default if bound is None else max(bound + size, low) if bound < 0 else min(bound, high)

        first, stop = position(begin, low if step > 0 else high), position(end, high if step > 0 else low)
        length = -((first - stop) // step)
        if length <= 0:
            return cls(0, 0)
        return cls(first if step > 0 else first + (length - 1) * step, length, abs(step), step < 0)

    @classmethod
    def at(cls, index: int | Value, size: int, axis: int) -> _AxisRange:
        _require_within(index, -size, size - 1, "slice index", f"of dimension {axis} out of bounds")
        if not isinstance(index, Value):
            return cls(index + size if index < 0 else index, 1)
        require(size, f"cannot index dimension {axis}, which is empty")
        return cls(hlo.select(index < 0, index + size, index), 1)

    @classmethod
    def counted(cls, begin: Bound, end: Bound, step: int, size: int, length: int) -> _AxisRange:
        """Returns a range whose bounds come at run time, and which must have `length` positions."""
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(bound: Bound, default: int) -> Value:
            if bound is None:
                return hlo.constant(default, I64)
            given = hlo.convert(hlo.as_value(bound, I64), I64)
            return hlo.clamp(hlo.select(given < 0, given + size, given), low, high)

        first, stop = position(begin, low if step > 0 else high), position(end, high if step > 0 else low)
        distance = stop - first if step > 0 else first - stop
        count = hlo.select(distance > 0, (distance - 1) / abs(step) + 1, 0)
        hlo.check(hlo.equal(count, length), "a range has ", count, f" elements, but must have {length}")
        run = cls.of(range(0, length * step, step))
        require(run.span <= size, f"{length} elements, {step} apart, do not fit in {size}")
        return run._replace(start=first + run.start)

    @property
    def span(self) -> int:
        return (self.length - 1) * self.step + 1 if self.length else 0


@dataclass(frozen=True)
class StridedSlice:
    """The part of a tensor that a Python index expression selects."""

    runs: list[_AxisRange]  # one for each axis of the tensor
    shape: Shape  # of the part

    @classmethod
    def of(
        cls, shape: Shape, begin: Value, end: Value, strides: Array, context: TracingContext, expected: Shape = ()
    ) -> StridedSlice:
        """Reads the inputs `BOUNDS`, of which `strides` is a constant, and the node's attributes `MASKS`.

        If the part's shape is `expected`, the bounds of its ranges need not be known at compile time.
        """
        steps = int_vector("strides", strides)
        require_shape("begin", begin, strides.shape)
        require_shape("end", end, strides.shape)
        open_begin, open_end, ellipses, new_axes, indexed = (
            {entry for entry in range(len(steps)) if context.node.attrs[mask] >> entry & 1} for mask in MASKS
        )
        require(context.node.attrs["ellipsis_mask"].bit_count() <= 1, "an index may have only one ellipsis")
        skipped = len(shape) - len(steps) + len(ellipses | new_axes)
        require(skipped >= 0, f"there are too many indices for shape {list(shape)}")
        starts, stops = _entries(begin, context), _entries(end, context)
        runs: list[_AxisRange] = []
        sizes: list[int] = []
        for entry, step in enumerate(steps):
            axis = len(runs)
            if entry in ellipses:
                runs += [_AxisRange(0, size) for size in shape[axis : axis + skipped]]
                sizes += shape[axis : axis + skipped]
            elif entry in new_axes:
                sizes.append(1)
            elif entry in indexed:
                require(step > 0, f"strides[{entry}] is {step}, but must be positive for a single index")
                runs.append(_AxisRange.at(starts[entry], shape[axis], axis))
            else:
                require(step, f"strides[{entry}] must not be zero")
                bounds = None if entry in open_begin else starts[entry], None if entry in open_end else stops[entry]
                if len(sizes) < len(expected) and any(isinstance(bound, Value) for bound in bounds):
                    runs.append(_AxisRange.counted(*bounds, step, shape[axis], expected[len(sizes)]))
                else:
                    start, stop = (None if bound is None else _constant_entry(bound, context) for bound in bounds)
                    runs.append(_AxisRange.between(start, stop, step, shape[axis]))
                sizes.append(runs[-1].length)
        rest = shape[len(runs) :]
        return cls([*runs, *(_AxisRange(0, size) for size in rest)], (*sizes, *rest))

    @property
    def _starts(self) -> list[Operand]:
        return [run.start for run in self.runs]

    @property
    def _is_static(self) -> bool:
        return not any(isinstance(start, Value) for start in self._starts)

    def _flip(self, x: Value) -> Value:
        return hlo.reverse(x, [axis for axis, run in enumerate(self.runs) if run.is_reversed])

    def _covered(self, x: Value) -> Value:
        return _block(x, self._starts, [run.span for run in self.runs])

    def _spread(self, part: Value) -> Value:
        """Spreads `part` over the block that it covers, with zeros where the steps skip."""
        part = self._flip(hlo.reshape(part, [run.length for run in self.runs]))
        none = [0] * part.rank
        return hlo.pad(part, hlo.zeros((), part.dtype), none, none, [run.step - 1 for run in self.runs])

    def read(self, x: Value) -> Value:
        block = self._covered(x)
        part = hlo.slice(block, [0] * x.rank, block.shape, [run.step for run in self.runs])
        return hlo.reshape(self._flip(part), self.shape)

    def write(self, x: Value, value: Value) -> Value:
        """Returns `x` with the part replaced by `value`, which is broadcast."""
        excess = max(value.rank - len(self.shape), 0)
        if set(value.shape[:excess]) == {1}:
            value = hlo.reshape(value, value.shape[excess:])
        block = self._spread(hlo.broadcast_to(value, self.shape))
        if any(run.step > 1 for run in self.runs):
            block = hlo.select(self._spread(hlo.full(self.shape, True, dtypes.BOOL)), block, self._covered(x))
        return block if identical(block.shape, x.shape) else hlo.dynamic_update_slice(x, block, self._starts)

    def pad_with_zeros(self, part: Value, shape: Shape) -> Value:
        block = self._spread(part)
        if not self._is_static:
            return hlo.dynamic_update_slice(hlo.zeros(shape, part.dtype), block, self._starts)
        after = [size - run.start - run.span for size, run in zip(shape, self.runs)]
        return hlo.pad(block, hlo.zeros((), part.dtype), self._starts, after)


_SLICED = Signature(outputs=["output: T"], attrs=MASKS, host_memory=["begin", "end"])


@op("StridedSlice", _SLICED, inputs=["input: T", *BOUNDS], constants=["strides"])
def strided_slice(x: Value, begin: Value, end: Value, strides: Array, *, context: TracingContext) -> Value:
    return StridedSlice.of(x.shape, begin, end, strides, context).read(x)


@op("StridedSliceGrad", _SLICED, inputs=["shape: Index", *BOUNDS, "dy: T"], constants=["shape", "strides"])
def strided_slice_grad(
    sizes: Array, begin: Value, end: Value, strides: Array, dy: Value, *, context: TracingContext
) -> Value:
    shape = shape_from("shape", sizes)
    part = StridedSlice.of(shape, begin, end, strides, context, dy.shape)
    require_shape("dy", dy, part.shape)
    return part.pad_with_zeros(dy, shape)


@op("TensorStridedSliceUpdate", _SLICED, inputs=["input: T", *BOUNDS, "value: T"], constants=["strides"])
def tensor_strided_slice_update(
    x: Value, begin: Value, end: Value, strides: Array, value: Value, *, context: TracingContext
) -> Value:
    return StridedSlice.of(x.shape, begin, end, strides, context).write(x, value)
