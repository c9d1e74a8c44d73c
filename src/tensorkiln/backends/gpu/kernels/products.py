"""Dots and convolutions, seen as batches of matrix products. A convolution's left side is never stored."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.backends.gpu.kernels.fusions import Fusion
from tensorkiln.backends.gpu.kernels.phases import Matrix, Target
from tensorkiln.backends.gpu.kernels.reductions import Reduction, Values
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition, Elements, both, locate
from tensorkiln.codegen.indexing import Index, Position, ravel, unravel
from tensorkiln.codegen.products import fused, product_in, strided, widened
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.rewriting import rebuild


@in_every_region
def lower_products(computation: Computation) -> Computation:
    """Makes each product a fusion of its own, which takes in the transposes and slices of its operands."""

    def visit(it: Instruction) -> Value | None:
        if it.opcode not in (Opcode.DOT, Opcode.CONVOLUTION):
            return None
        operands = [strided(widened(x))[0] for x in it.operands]
        return hlo.convert(fused("tiled", operands, lambda *sides: it.replace(sides)), it.dtype)

    return rebuild(computation, visit)


class Product(ABC):
    """The product in a fusion: `batches` times, [rows, depth] by [depth, columns]."""

    batches: int
    rows: int
    depth: int
    columns: int
    # Whether each side's elements are adjacent in memory along the depth.
    is_left_deep: bool = True
    is_right_deep: bool = False

    def __init__(self, body: Computation, target: Target) -> None:
        self.body, self.target, self.fusion = body, target, product_in(body)
        (self.root,) = self.fusion.body.results
        self.dtype = self.root.dtype
        self.zero = k.constant(0, self.dtype)

    @abstractmethod
    def left(self, read: Elements, batch: Index, row: Index, step: Index) -> k.Number: ...

    @abstractmethod
    def right(self, read: Elements, batch: Index, step: Index, column: Index) -> k.Number: ...

    @abstractmethod
    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        """Where an element goes in the result."""

    @abstractmethod
    def position(self, offset: Index) -> Position:
        """The inverse of `offset`."""

    def operands(self, fusion: Fusion) -> Elements:
        pointers = [fusion.address(x, (indexing.ZERO,) * x.rank) for x in self.fusion.operands]
        return Elements(dict(zip(self.fusion.body.parameters, pointers)))

    def finish(self, fusion: Fusion, elements: Sequence[tuple[Index, k.Number]]) -> None:
        """Does the elementwise work that follows, and stores its results."""
        fusion.write((offset, fusion.results_at(offset, {self.fusion: value})) for offset, value in elements)

    def as_reduction(self) -> Reduction:
        """One sum for each element, which suits a product that is small, or too thin for tiles."""

        def add(fusion: Fusion, totals: Values, output: Index, step: Index) -> Values:
            read, (batch, row, column) = self.operands(fusion), self.position(output)
            return [k.fma(self.left(read, batch, row, step), self.right(read, batch, step, column), totals[0])]

        is_deep = self.is_left_deep if self.rows > self.columns else self.is_right_deep
        return Reduction(
            self.body,
            self.target,
            outputs=self.root.size,
            count=self.depth,
            run=self.depth if is_deep else 1,
            operations=2,
            dtypes=[self.dtype],
            identities=lambda fusion: [self.zero],
            add=add,
            combine=lambda a, b: [a[0] + b[0]],
            finish=lambda fusion, output, totals: self.finish(fusion, [(output, totals[0])]),
        )


class Dot(Product):
    def __init__(self, body: Computation, target: Target) -> None:
        super().__init__(body, target)
        left, right = self.root.operands
        *self._batch_shape, self.rows, self.depth = left.shape
        self.batches, self.columns = math.prod(self._batch_shape), right.shape[-1]
        self.is_left_deep, self.is_right_deep = strided(left)[1][-1] == 1, strided(right)[1][-2] == 1

    def left(self, read: Elements, batch: Index, row: Index, step: Index) -> k.Number:
        return read(self.root.operands[0], (*unravel(batch, self._batch_shape), row, step))

    def right(self, read: Elements, batch: Index, step: Index, column: Index) -> k.Number:
        return read(self.root.operands[1], (*unravel(batch, self._batch_shape), step, column))

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return ravel((batch, row, column), (self.batches, self.rows, self.columns))

    def position(self, offset: Index) -> Position:
        return unravel(offset, (self.batches, self.rows, self.columns))

    def matrix(self, side: int) -> Matrix | None:
        """An operand in the terms of BLAS, if it has such a layout."""
        x = self.root.operands[side]
        sizes = (self.batches, *x.shape[-2:])
        batch, row, column = counters = [indexing.symbol(k.constant(0), size) for size in sizes]
        stored, offset = locate(x, (*unravel(batch, self._batch_shape), row, column))
        between, down, along = (sum(offset.terms.get(atom, 0) for atom in counter.terms) for counter in counters)
        if len(list(offset.nested())) > 1 or between < 0:
            return None
        buffer = self.body.parameters.index(self.fusion.operands[self.fusion.body.parameters.index(stored)])
        if along == 1 and down >= sizes[2]:
            return Matrix(buffer, offset.offset, False, down, between)
        return Matrix(buffer, offset.offset, True, along, between) if down == 1 and along >= sizes[1] else None


class Convolution(Product):
    """A batch is a group of channels, a row is a pixel of the result, and the depth is the window by the channels."""

    def __init__(self, body: Computation, target: Target) -> None:
        super().__init__(body, target)
        *self._steps, outputs = self.root.operands[1].shape
        self.batches, self.columns = self.root.groups, outputs // self.root.groups
        self.rows, self.depth = self.root.size // outputs, math.prod(self._steps)
        self.is_left_deep = self.batches == 1 or self._steps[-1] > 1

    def left(self, read: Elements, batch: Index, row: Index, step: Index) -> k.Number:
        it, x = self.root, self.root.operands[0]
        (image, *pixel), (*taps, channel) = unravel(row, it.shape[:-1]), unravel(step, self._steps)
        valid: Condition = True
        source = []
        for axis, size in enumerate(x.shape[1:-1]):
            index = pixel[axis] * it.strides[axis] + taps[axis] * it.dilation[axis] - it.padding[axis][0]
            gap = it.input_dilation[axis]
            valid = both(valid, read.inside(index, 0, (size - 1) * gap + 1))
            valid = both(valid, read.inside(index % gap, 0, 1)) if gap > 1 else valid
            source.append(index // gap)
        position = (image, *source, batch * self._steps[-1] + channel)
        return read.guarded(valid, 1, lambda: [read(x, position)], [self.zero])[0]

    def right(self, read: Elements, batch: Index, step: Index, column: Index) -> k.Number:
        return read(self.root.operands[1], (*unravel(step, self._steps), batch * self.columns + column))

    def offset(self, batch: Index, row: Index, column: Index) -> Index:
        return ravel((row, batch, column), (self.rows, self.batches, self.columns))

    def position(self, offset: Index) -> Position:
        row, batch, column = unravel(offset, (self.rows, self.batches, self.columns))
        return batch, row, column


def product_of(body: Computation, target: Target) -> Product:
    return (Dot if product_in(body).body.results[0].opcode is Opcode.DOT else Convolution)(body, target)
