"""Dots and convolutions in the form that a backend has chosen for them."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple, Self

from tensorkiln.dtypes import DType
from tensorkiln.hlo.ir import Computation, Instruction, need
from tensorkiln.hlo.primitives import Window, spread
from tensorkiln.hlo.sizes import Dim, agree, product
from tensorkiln.hlo.types import Axes, Shape, TensorType, Type, shapes_agree


class Layout(NamedTuple):
    """Where the elements of a tensor of this shape lie in an operand, whose own shape says nothing.

    With a `panel`, the last axis is cut into panels of that many elements, which lie `panel_stride` apart. The last
    panel is filled up with zeros.
    """

    shape: Shape
    strides: Shape
    offset: Dim = 0
    panel: int = 0
    panel_stride: Dim = 0

    @classmethod
    def dense(cls, shape: Shape) -> Self:
        return cls(shape, tuple(product(shape[axis + 1 :]) for axis in range(len(shape))))

    @classmethod
    def packed(cls, shape: Shape, panel: int, panels: Dim) -> Self:
        """Describes [..., depth, columns] stored as [..., panels, depth, panel]."""
        *batch, depth, _ = shape
        *strides, between, down, along = cls.dense((*batch, panels, depth, panel)).strides
        return cls(shape, (*strides, down, along), 0, panel, between)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, self.dense(self.shape).strides)
        return not self.panel and self.offset == 0 and all(size == 1 or found == dense for size, found, dense in steps)


class Algorithm(StrEnum):
    TILED = "tiled"  # tiles of totals, with vectors along the columns
    NARROW = "narrow"  # vectors along the depth, for too few columns to fill one
    DEPTHWISE = "depthwise"  # vectors along the groups, each of which has one channel


class Product(Instruction):
    """Has loops of its own, which read its operands from memory. Elementwise work that follows is done in them."""

    @property
    def multiplications(self) -> Dim:
        return 0


class Contraction(Product):
    """Multiplies a batch of [rows, depth] matrices by [depth, columns] ones.

    With a `window` it is a convolution: the left side is the image, a row is a pixel of the result, the batch is the
    groups, and the depth is the window by a group's channels. The right side is then [groups, *depth, columns], with
    any number of axes for the depth. The left side and the result have the accumulator's dtype.

    On the CPU the right side may be narrower. Each element is converted as it is read, and then goes through `steps`:
    elementwise functions, whose second operands are the rows of a third operand and vary only with the column.
    If `paired`, an element of either side is two integers of half its width, and two elements give their dot product.
    """

    algorithm: Algorithm
    left: Layout
    right: Layout
    accumulator: DType
    window: Window | None = None
    input_dilation: Axes = ()  # of the image, if it has any; only a GPU's kernels take it
    steps: tuple[str, ...] = ()
    paired: bool = False

    @property
    def image_gaps(self) -> Axes:
        """Counts the zeros between two pixels of the image, along each axis."""
        return tuple(step - 1 for step in self.input_dilation) or (0,) * (len(self.left.shape) - 2)

    @property
    def batch(self) -> Dim:
        return self.right.shape[0] if self.window else product(self.right.shape[:-2])

    @property
    def rows(self) -> Dim:
        return product(self.shape[:-1]) if self.window else self.shape[-2]

    @property
    def depth(self) -> Dim:
        return product(self.right.shape[1:-1]) if self.window else self.right.shape[-2]

    @property
    def columns(self) -> Dim:
        return self.right.shape[-1]

    @property
    def multiplications(self) -> Dim:
        return self.size * self.depth * (1 + self.paired)

    def infer(self) -> Type:
        a, b = self.left.shape, self.right.shape
        if self.window:
            fits = len(b) >= 3 and agree(a[-1] * product(self.window.sizes), product(b[:-1]))
            shape = (a[0], *self.window.positions(tuple(map(spread, a[1:-1], self.image_gaps))), b[0] * b[-1])
        else:
            fits, shape = shapes_agree(a[:-2], b[:-2]) and agree(a[-1], b[-2]), (*a[:-1], b[-1])
        left, right, *terms = (x.dtype for x in self.operands)
        fits = fits and [left, *terms] == [self.accumulator] * (1 + bool(self.steps))
        need(fits and (right == left or right.itemsize < left.itemsize), "cannot contract {} with {}", a, b)
        return TensorType(self.accumulator, shape)


def product_in(body: Computation) -> Product | None:
    """Finds the one product that a fusion may have."""
    return next((x for x in body.instructions if isinstance(x, Product)), None)
