"""Slices, with their gradient and update. Offsets that do not affect the shape may be run-time values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I64, INDICES, Array
from tensorkiln.hlo import Dim, Operand, Shape, Value
from tensorkiln.hlo.primitives import Concatenate, spread
from tensorkiln.hlo.sizes import as_dim, at_most, ceil_divide, identical, is_fixed, is_late, minimum, natural
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.operands import int_vector, shape_from, size_vector
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

MASKS = {"begin_mask": 0, "end_mask": 0, "ellipsis_mask": 0, "new_axis_mask": 0, "shrink_axis_mask": 0}
BOUNDS = ["begin: Index", "end: Index", "strides: Index"]

# One end of a range: known, computed at run time, or left out.
Bound = Dim | Value | None
# A bound or a step as large as this means "to the end", whatever the size.
_ENDLESS = 2**31 - 1


def _entries(vector: Value, context: TracingContext) -> list[Dim | Value]:
    """Returns each entry as a size if it is known, else as a scalar.

    A vector is often packed from some of each kind.
    """
    if (known := context.known(vector, may_be_open=True)) is not None:
        return [*known.tolist()]
    if isinstance(vector, Concatenate):
        return [entry for piece in vector.operands for entry in _entries(piece, context)]
    return list(hlo.unstack(vector))


def _constant_entry(entry: Dim | Value, context: TracingContext) -> Dim:
    return as_dim(context.constant(entry, may_be_open=True).item()) if isinstance(entry, Value) else entry


def _constant_start(start: Dim | Value, context: TracingContext) -> Dim:
    if isinstance(start, Value) and context.comes_from_data(start):
        hlo.check(start >= 0, "begin must not be negative, but holds ", start)
        return context.late_size(hlo.maximum(start, 0), 1)
    return _constant_entry(start, context)


def _has_late_sign(bound: Bound, context: TracingContext) -> bool:
    """Tells whether only the data can say from which end a bound counts."""
    if isinstance(bound, Value):
        return context.comes_from_data(bound)
    return bound is not None and is_late(bound) and not (at_most(0, bound) or at_most(bound, -1))


def _require_within(offset: Dim | Value, low: Dim, high: Dim, what: str, complaint: str) -> None:
    if not isinstance(offset, Value):
        require(low <= offset <= high, f"{what} {offset} {complaint}")
    else:
        hlo.check((offset >= low) & (offset <= high), f"{what} ", offset, f" {complaint}")


@op(
    "Slice",
    inputs=["input: T", "begin: Index", "size: Index"],
    outputs=["output: T"],
    constants=["size"],
    sizes=["size"],
    host_memory=["begin"],
    Index=INDICES,
)
def slice_(x: Value, begin: Value, size: Array, *, context: TracingContext) -> Value:
    require_shape("begin", begin, [x.rank])
    runs = []
    given = zip(_entries(begin, context), size_vector("size", size, x.rank), x.shape)
    for axis, (start, length, whole) in enumerate(given):
        if length == -1:
            start = _constant_start(start, context)
            _require_within(start, 0, whole, f"begin[{axis}] is", f"but must be in [0, {whole}]")
            length = whole - start
        require(0 <= length <= whole, f"size[{axis}] is {length}, but must be in [0, {whole}]")
        _require_within(start, 0, whole - length, f"begin[{axis}] is", f"but must be in [0, {whole - length}]")
        runs.append(_AxisRange.starting(start, length))
    return _read(x, runs)


class _AxisRange(NamedTuple):
    """The positions that a slice takes from one axis. With open sizes, an empty one may start past its stop."""

    start: Dim
    stop: Dim
    step: int = 1
    offset: Value | None = None  # the start, if that comes at run time; `start` is then 0

    @classmethod
    def starting(cls, start: Dim | Value, span: Dim, step: int = 1) -> _AxisRange:
        step = 1 if at_most(span, 1) else step
        return cls(0, span, step, start) if isinstance(start, Value) else cls(start, start + span, step)

    @classmethod
    def between(cls, begin: Dim | None, end: Dim | None, step: int, size: Dim) -> _AxisRange:
        """Returns the range of Python's `[begin:end:step]`, for a positive step."""
        if is_fixed(begin, end, size):
            positions = range(size)[begin:end:step]
            return cls.starting(positions[0], spread(len(positions), step - 1), step) if positions else cls(0, 0)

        def clamped(distance: Dim) -> Dim:
            return size if at_most(_ENDLESS, distance) and size <= distance else minimum(natural(distance), size)

        # These forms keep the length simple: min(n, 3) for [-3:], and max(n - 1, 0) for both [1:] and [:-1].
        begin = 0 if begin is None else begin
        start = size - clamped(-begin) if begin < 0 else begin if at_most(begin, _ENDLESS - 1) else clamped(begin)
        if end is None:
            stop = size
        elif end < 0:
            stop = natural(size - clamped(-end))
        elif not is_fixed(begin) and at_most(0, begin) and at_most(begin, end):
            stop = start + minimum(natural(end - begin), natural(size - begin))
        else:
            stop = clamped(end)
        if step >= _ENDLESS and size <= step:
            stop, step = minimum(stop, start + 1), 1
        return cls(0, 0) if at_most(stop, start) else cls(start, stop, step)

    @classmethod
    def at(cls, index: Dim | Value, size: Dim, axis: int) -> _AxisRange:
        _require_within(index, -size, size - 1, "slice index", f"of dimension {axis} out of bounds")
        if not isinstance(index, Value):
            return cls.starting(index + size if index < 0 else index, 1)
        require(size, f"cannot index dimension {axis}, which is empty")
        return cls.starting(hlo.select(index < 0, index + size, index), 1)

    @classmethod
    def counted(
        cls, begin: Bound, end: Bound, step: int, size: Dim, length: Dim | None, context: TracingContext
    ) -> _AxisRange:
        """Returns a range whose bounds come at run time, and which must have `length` positions if that is given."""

        def position(bound: Bound, default: Dim) -> Value:
            if bound is None:
                return hlo.constant(default, I64)
            given = hlo.convert(hlo.as_value(bound, I64), I64)
            return hlo.clamp(hlo.select(given < 0, given + size, given), 0, size)

        first, stop = position(begin, 0), position(end, size)
        count = hlo.select(stop > first, (stop - first - 1) / step + 1, 0)
        if length is None:
            length = context.late_size(count, size)
        else:
            hlo.check(hlo.equal(count, length), "a range has ", count, f" elements, but must have {length}")
        span = spread(length, step - 1)
        require(span <= size, f"{length} elements, {step} apart, do not fit in {size}")
        return cls.starting(first, span, step)

    @property
    def first(self) -> Operand:
        return self.start if self.offset is None else self.offset

    @property
    def span(self) -> Dim:
        return natural(self.stop - self.start)

    @property
    def length(self) -> Dim:
        return natural(ceil_divide(self.stop - self.start, self.step))


def _are_static(runs: Sequence[_AxisRange]) -> bool:
    return all(run.offset is None for run in runs)


def _read(x: Value, runs: Sequence[_AxisRange]) -> Value:
    steps = [run.step for run in runs]
    if _are_static(runs):
        return hlo.slice(x, [run.start for run in runs], [run.stop for run in runs], steps)
    block = hlo.dynamic_slice(x, [run.first for run in runs], [run.span for run in runs])
    return hlo.slice(block, [0] * x.rank, block.shape, steps)


@dataclass(frozen=True)
class StridedSlice:
    """The part of a tensor that a Python index expression selects."""

    runs: list[_AxisRange]  # one for each axis of the tensor, once that has been reversed along `reversed_axes`
    reversed_axes: list[int]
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
        reversed_axes: list[int] = []
        sizes: list[Dim] = []
        for entry, step in enumerate(steps):
            axis = len(runs)
            if entry in ellipses:
                runs += [_AxisRange(0, size) for size in shape[axis : axis + skipped]]
                sizes += shape[axis : axis + skipped]
            elif entry in new_axes:
                sizes.append(1)
            elif entry in indexed:
                require(step > 0, f"strides[{entry}] is {step}, but must be positive for a single index")
                index = starts[entry]
                index = hlo.as_value(index, I64) if _has_late_sign(index, context) else index
                runs.append(_AxisRange.at(index, shape[axis], axis))
            else:
                require(step, f"strides[{entry}] must not be zero")
                bounds = [None if entry in open_begin else starts[entry], None if entry in open_end else stops[entry]]
                if step < 0:  # x[i:j:-1] is x[::-1][-1 - i : -1 - j]
                    reversed_axes.append(axis)
                    bounds, step = [None if bound is None else -1 - bound for bound in bounds], -step
                length = expected[len(sizes)] if len(sizes) < len(expected) else None
                is_counted = length is not None and any(isinstance(bound, Value) for bound in bounds)
                if is_counted or any(_has_late_sign(bound, context) for bound in bounds):
                    runs.append(_AxisRange.counted(bounds[0], bounds[1], step, shape[axis], length, context))
                else:
                    start, stop = (None if bound is None else _constant_entry(bound, context) for bound in bounds)
                    runs.append(_AxisRange.between(start, stop, step, shape[axis]))
                sizes.append(runs[-1].length)
        rest = shape[len(runs) :]
        return cls([*runs, *(_AxisRange(0, size) for size in rest)], reversed_axes, (*sizes, *rest))

    @property
    def _starts(self) -> list[Operand]:
        return [run.first for run in self.runs]

    def _flip(self, x: Value) -> Value:
        return hlo.reverse(x, self.reversed_axes)

    def _spread(self, part: Value) -> Value:
        """Spreads `part` over the block that it covers, with zeros where the steps skip."""
        part = hlo.reshape(part, [run.length for run in self.runs])
        after = [run.span - spread(run.length, run.step - 1) for run in self.runs]
        return hlo.pad(part, hlo.zeros((), part.dtype), [0] * part.rank, after, [run.step - 1 for run in self.runs])

    def read(self, x: Value) -> Value:
        return hlo.reshape(_read(self._flip(x), self.runs), self.shape)

    def write(self, x: Value, value: Value) -> Value:
        """Returns `x` with the part replaced by `value`, which is broadcast."""
        excess = max(value.rank - len(self.shape), 0)
        if all(size == 1 for size in value.shape[:excess]):
            value = hlo.reshape(value, value.shape[excess:])
        x, block = self._flip(x), self._spread(hlo.broadcast_to(value, self.shape))
        if any(run.step > 1 for run in self.runs):
            covered = _read(x, [run._replace(step=1) for run in self.runs])
            block = hlo.select(self._spread(hlo.full(self.shape, True, dtypes.BOOL)), block, covered)
        is_whole = identical(block.shape, x.shape)
        return self._flip(block if is_whole else hlo.dynamic_update_slice(x, block, self._starts))

    def pad_with_zeros(self, part: Value, shape: Shape) -> Value:
        block = self._spread(part)
        if not _are_static(self.runs):
            return self._flip(hlo.dynamic_update_slice(hlo.zeros(shape, part.dtype), block, self._starts))
        after = [size - run.start - run.span for size, run in zip(shape, self.runs)]
        return self._flip(hlo.pad(block, hlo.zeros((), part.dtype), [run.start for run in self.runs], after))


_SLICED = Signature(outputs=["output: T"], attrs=MASKS, host_memory=["begin", "end"])


@op("StridedSlice", _SLICED, inputs=["input: T", *BOUNDS], constants=["strides"])
def strided_slice(x: Value, begin: Value, end: Value, strides: Array, *, context: TracingContext) -> Value:
    return StridedSlice.of(x.shape, begin, end, strides, context).read(x)


@op(
    "StridedSliceGrad",
    _SLICED,
    inputs=["shape: Index", *BOUNDS, "dy: T"],
    constants=["shape", "strides"],
    sizes=["shape"],
)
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
