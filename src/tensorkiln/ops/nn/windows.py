"""The geometry of a window that slides over an image, which convolution, pooling and patch extraction share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tensorkiln import dtypes, hlo
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Axes, Dim, Operand, Shape, Value
from tensorkiln.hlo.primitives import Padding, spread
from tensorkiln.hlo.sizes import at_most, ceil_divide, identical, maximum, minimum, natural
from tensorkiln.ops.preconditions import require, require_choice, require_rank
from tensorkiln.support.records import dataclass

Item = TypeVar("Item")

_CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
_CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


def is_channels_first(data_format: str) -> bool:
    require_choice("data_format", data_format, _CHANNELS_LAST + _CHANNELS_FIRST)
    return data_format in _CHANNELS_FIRST


@dataclass(frozen=True)
class ImageLayout:
    """Translates between an op's data format and the order that HLO uses: batch, space, channels."""

    data_format: str
    rank: int

    @property
    def channel_axis(self) -> int:
        return 1 if is_channels_first(self.data_format) else self.rank - 1

    def to_channels_last(self, name: str, x: Value) -> Value:
        require_rank(name, x, self.rank)
        return hlo.move_axis(x, self.channel_axis, self.rank - 1)

    def restore(self, x: Value) -> Value:
        return hlo.move_axis(x, self.rank - 1, self.channel_axis)

    def reorder(self, name: str, items: Sequence[Item]) -> tuple[Item, ...]:
        """Moves the channels' item last, in a sequence with one item for each axis."""
        require(len(items) == self.rank, f"{name} must have {self.rank} entries, but is {list(items)}")
        axis = self.channel_axis
        return (*items[:axis], *items[axis + 1 :], items[axis])

    def spatial(self, name: str, items: Sequence[int]) -> Axes:
        batch, *spatial, channels = self.reorder(name, items)
        if (batch, channels) != (1, 1):
            raise UnimplementedError(f"{name} must be 1 for the batch and the channels, but is {list(items)}")
        return tuple(spatial)

    def padding(self, padding: str, explicit: Sequence[int] = ()) -> str | list[tuple[int, int]]:
        """Returns SAME, VALID, or the amounts before and after each spatial axis."""
        require_choice("padding", padding, ("SAME", "VALID", "EXPLICIT"))
        if padding != "EXPLICIT":
            require(not explicit, f"explicit_paddings must be empty when padding is {padding}")
            return padding
        valid = len(explicit) == 2 * self.rank and min(explicit) >= 0
        require(valid, f"explicit_paddings must be {2 * self.rank} sizes, but is {list(explicit)}")
        batch, *spatial, channels = self.reorder("explicit_paddings", list(zip(explicit[::2], explicit[1::2])))
        require(batch == channels == (0, 0), f"explicit_paddings {list(explicit)} pads the batch or the channels")
        return spatial


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each axis that the window slides along."""

    input: Shape
    sizes: Shape
    strides: Axes
    dilation: Axes
    padding: Padding
    output: Shape
    is_same: bool

    @classmethod
    def over(
        cls,
        input: Shape,
        sizes: Shape,
        strides: Axes,
        padding: str | Sequence[tuple[int, int]],
        dilation: Axes | None = None,
    ) -> Window:
        dilation = dilation or (1,) * len(input)
        for name, entries in (("the window", sizes), ("the strides", strides), ("the dilations", dilation)):
            require(all(entry > 0 for entry in entries), f"{name} must be positive, but found {list(entries)}")
        spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilation)]
        amounts: Padding
        if not isinstance(padding, str):
            amounts = tuple(padding)
        else:
            amounts = tuple(
                _same_padding(*axis) if padding == "SAME" else (0, 0) for axis in zip(input, spans, strides)
            )
        slack = [size + sum(pair) - span for size, pair, span in zip(input, amounts, spans)]
        # TensorFlow rounds towards zero, so it allows a window that is a little too large.
        fits = padding == "SAME" or all(room > -2 * stride for room, stride in zip(slack, strides))
        require(fits, f"a window that spans {spans} is too large for an input of size {list(input)}")
        output = tuple(natural(room // stride + 1) for room, stride in zip(slack, strides))
        return cls(input, sizes, strides, dilation, amounts, output, padding == "SAME")

    def centred(self, x: Value, first_axis: int) -> Value:
        """Shifts `x` towards its start by half of what SAME windows leave over, which long strides make two or more.

        TensorFlow does so in three dimensions only, and not in the gradients.
        """
        shifts: list[Dim] = [0] * x.rank
        for axis, (taps, gap, stride) in enumerate(zip(self.sizes, self.dilation, self.strides)):
            if self.is_same and not at_most(stride, (taps - 1) * gap + 2):
                shifts[first_axis + axis] = natural(-self.used_padding()[axis][1]) // 2
        return hlo.pad(x, hlo.zeros((), x.dtype), [-shift for shift in shifts], shifts)

    def transposed_padding(self) -> list[tuple[Dim, Dim]]:
        """Returns the padding of the stride-spread output under which the mirrored window gives the input's size."""
        amounts = []
        for axis, (before, _) in enumerate(self.padding):
            length = spread(self.output[axis], self.strides[axis] - 1)
            amounts.append(((self.sizes[axis] - 1) * self.dilation[axis] - before, self.input[axis] + before - length))
        return amounts

    def used_padding(self) -> list[tuple[Dim, Dim]]:
        """Returns the padding that ends exactly where the last window does. It is negative where input is left over."""
        return [
            (before, (count - 1) * stride + (taps - 1) * gap + 1 - size - before)
            for (before, _), count, stride, taps, gap, size in zip(
                self.padding, self.output, self.strides, self.sizes, self.dilation, self.input
            )
        ]

    def padded_positions(self) -> list[Value]:
        """Returns, for each axis, where in the padded input each element [*output, *sizes] of the windows lies."""
        shape, count = self.output + self.sizes, len(self.sizes)
        return [
            hlo.iota(dtypes.I32, shape, axis) * stride + hlo.iota(dtypes.I32, shape, count + axis) * gap
            for axis, (stride, gap) in enumerate(zip(self.strides, self.dilation))
        ]

    def covering(self, axes: Sequence[int]) -> Value:
        """Numbers, in row-major order along `axes`, the windows that hold each element: [*windows, *input].

        An element that fewer windows hold has -1 for the others. There must be no dilation.
        """
        counts = [minimum(ceil_divide(self.sizes[axis], self.strides[axis]), self.output[axis]) for axis in axes]
        shape = (*counts, *(self.input[axis] for axis in axes))
        number, holds = hlo.zeros(shape, dtypes.I64), hlo.full(shape, True, dtypes.BOOL)
        for place, (axis, count) in enumerate(zip(axes, counts)):
            stride, output = self.strides[axis], self.output[axis]
            at = hlo.iota(dtypes.I64, shape, len(counts) + place) + self.padding[axis][0]
            window = hlo.minimum(at / stride, output - 1) - (count - 1) + hlo.iota(dtypes.I64, shape, place)
            number, holds = number * output + window, holds & (window >= 0) & (at - window * stride < self.sizes[axis])
        return hlo.select(holds, number, -1)

    def taps(self, x: Value, fill: Operand) -> Value:
        """Gathers every window of x [batch, *input, channels], as [batch, *output, *sizes, channels]."""
        low, high = zip((0, 0), *self.padding, (0, 0))
        return hlo.gather(hlo.pad(x, fill, low, [maximum(amount, 0) for amount in high]), self.padded_positions(), 1)


def _same_padding(size: Dim, span: Dim, stride: int) -> tuple[Dim, Dim]:
    """Finds the padding under which there are exactly ceil(size / stride) windows, in a form that shows as much."""
    if identical(span, 1):
        return 0, 0
    total = (ceil_divide(size, stride) - 1) * stride + span - size
    total = max(total, 0) if isinstance(total, int) else total  # An open one may crop what no window reaches.
    before = (total if at_most(stride, span) else natural(total)) // 2
    return before, total - before
