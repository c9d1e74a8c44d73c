"""Reads a contraction's operands as batches of matrices. A convolution's left side is never stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln.backends.gpu.kernels.fusions import FusionElements
from tensorkiln.backends.gpu.kernels.phases import Capabilities, Matrix
from tensorkiln.backends.gpu.kernels.reductions import Accumulation, Values
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition, both, locate
from tensorkiln.codegen.indexing import Index, Position, unravel
from tensorkiln.codegen.products import offset_in, result_position
from tensorkiln.hlo import Computation
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.primitives import Window, spread
from tensorkiln.hlo.sizes import fixed_shape

LEFT, RIGHT = range(2)


class FusedContraction(ABC):
    """The contraction in a fusion's body: `batches` times, [rows, depth] by [depth, columns]."""

    # Whether each side's elements are adjacent in memory along the depth.
    is_left_deep: bool
    is_right_deep: bool

    def __init__(self, body: Computation, it: Contraction, capabilities: Capabilities) -> None:
        self.body, self.it, self.capabilities = body, it, capabilities
        self.batches, self.rows, self.depth, self.columns = fixed_shape([it.batch, it.rows, it.depth, it.columns])
        self.size = self.batches * self.rows * self.columns
        self.dtype, self.zero = it.dtype, k.constant(0, it.dtype)
        self._layouts = it.left, it.right
        # For each side, the body's parameter that holds it, and where it starts there.
        self._sources = [locate(x, (indexing.ZERO,) * x.rank) for x in it.operands]

    @abstractmethod
    def left(self, fusion: FusionElements, batch: Index, row: Index, step: Index) -> k.Number: ...

    @abstractmethod
    def right(self, fusion: FusionElements, batch: Index, step: Index, column: Index) -> k.Number: ...

    def _load(self, fusion: FusionElements, side: int, position: Position) -> k.Number:
        parameter, first = self._sources[side]
        return fusion.load(fusion.buffers[parameter], first + offset_in(self._layouts[side], position), parameter.size)

    def finish(self, fusion: FusionElements, elements: Sequence[tuple[Index, k.Number]]) -> None:
        """Does the elementwise work that follows, and stores its results."""
        fusion.write((offset, fusion.results_at(offset, {self.it: value})) for offset, value in elements)

    def as_accumulation(self) -> Accumulation:
        """Makes one sum for each element, which suits a product that is small, or too thin for tiles."""

        def add(fusion: FusionElements, totals: Values, output: Index, step: Index) -> Values:
            batch, row, column = result_position(self.it, output)
            return [k.fma(self.left(fusion, batch, row, step), self.right(fusion, batch, step, column), totals[0])]

        is_deep = self.is_left_deep if self.rows > self.columns else self.is_right_deep
        return Accumulation(
            self.body,
            self.capabilities,
            outputs=self.size,
            count=self.depth,
            run=self.depth if is_deep else 1,
            operations=2,
            dtypes=[self.dtype],
            identities=lambda fusion: [self.zero],
            add=add,
            combine=lambda a, b: [a[0] + b[0]],
            finish=lambda fusion, output, totals: self.finish(fusion, [(output, totals[0])]),
        )


class FusedDot(FusedContraction):
    def __init__(self, body: Computation, it: Contraction, capabilities: Capabilities) -> None:
        super().__init__(body, it, capabilities)
        self.is_left_deep, self.is_right_deep = it.left.strides[-1] == 1, it.right.strides[-2] == 1

    def left(self, fusion: FusionElements, batch: Index, row: Index, step: Index) -> k.Number:
        return self._load(fusion, LEFT, (*unravel(batch, self.it.shape[:-2]), row, step))

    def right(self, fusion: FusionElements, batch: Index, step: Index, column: Index) -> k.Number:
        return self._load(fusion, RIGHT, (*unravel(batch, self.it.shape[:-2]), step, column))

    def matrix(self, side: int) -> Matrix | None:
        """Describes an operand in the terms of BLAS, if it has such a layout."""
        layout, (parameter, first) = self._layouts[side], self._sources[side]
        sizes = (self.batches, *layout.shape[-2:])
        batch, row, column = counters = [indexing.symbol(k.constant(0), size) for size in sizes]
        offset = first + offset_in(layout, (*unravel(batch, layout.shape[:-2]), row, column))
        strides = (sum(offset.terms.get(atom, 0) for atom in counter.terms) for counter in counters)
        start, between, down, along = fixed_shape([offset.offset, *strides])
        if len(list(offset.nested())) > 1 or between < 0:
            return None
        buffer = self.body.parameters.index(parameter)
        if along == 1 and down >= sizes[2]:
            return Matrix(buffer, start, False, down, between)
        return Matrix(buffer, start, True, along, between) if down == 1 and along >= sizes[1] else None


class FusedConvolution(FusedContraction):
    """A batch is a group of channels, a row is a pixel of the result, and the depth is the window by the channels."""

    def __init__(self, body: Computation, it: Contraction, window: Window, capabilities: Capabilities) -> None:
        super().__init__(body, it, capabilities)
        self._window, self._channels = window, it.left.shape[-1] // it.batch
        self.is_left_deep, self.is_right_deep = self.batches == 1 or self._channels > 1, False

    def left(self, fusion: FusionElements, batch: Index, row: Index, step: Index) -> k.Number:
        it, window = self.it, self._window
        (image, *pixel), (*taps, channel) = unravel(row, it.shape[:-1]), unravel(step, (*window.sizes, self._channels))
        valid: Condition = True
        source = []
        for axis, (size, gap) in enumerate(zip(it.left.shape[1:-1], it.image_gaps)):
            index = pixel[axis] * window.strides[axis] + taps[axis] * window.dilation[axis] - window.padding[axis][0]
            valid = both(valid, fusion.inside(index, 0, spread(size, gap)))
            valid = both(valid, fusion.inside(index % (gap + 1), 0, 1)) if gap else valid
            source.append(index // (gap + 1))
        position = (image, *source, batch * self._channels + channel)
        return fusion.guarded(valid, 1, lambda: [self._load(fusion, LEFT, position)], [self.zero])[0]

    def right(self, fusion: FusionElements, batch: Index, step: Index, column: Index) -> k.Number:
        return self._load(fusion, RIGHT, (batch, *unravel(step, self.it.right.shape[1:-1]), column))


def fused_contraction(body: Computation, it: Contraction, capabilities: Capabilities) -> FusedContraction:
    return FusedConvolution(body, it, it.window, capabilities) if it.window else FusedDot(body, it, capabilities)
