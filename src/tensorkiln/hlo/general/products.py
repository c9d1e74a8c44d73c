"""General dot products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.general.axes import inverse, need_permutation, other_axes
from tensorkiln.hlo.ir import Convert, Parameter, View, need

# One name for each axis of a tensor.
Labels = Sequence[Hashable]
# Axes of the left side, and those of the right that go with them.
AxisPairs = tuple[Sequence[int], Sequence[int]]


def arranged(x: Value, labels: Labels, order: Labels) -> Value:
    return hlo.transpose(x, map(labels.index, order))


def contract(left: Value, left_labels: Labels, right: Value, right_labels: Labels, result_labels: Labels) -> Value:
    """Computes the general dot product. It sums over the labels that both sides have and the result lacks.

    No tensor has a label twice, a label has one size, and a label of one side alone is in the result.
    """
    sizes = dict(zip([*left_labels, *right_labels], left.shape + right.shape))
    batch = [label for label in result_labels if label in left_labels and label in right_labels]
    summed = [label for label in left_labels if label not in result_labels]
    rows = [label for label in left_labels if label not in right_labels]
    columns = [label for label in right_labels if label not in left_labels]

    def matrices(x: Value, labels: Labels, *groups: Labels) -> Value:
        merged = [math.prod(sizes[label] for label in group) for group in groups]
        x = arranged(x, labels, [*batch, *groups[0], *groups[1]])
        return hlo.reshape(x, [*x.shape[: len(batch)], *merged])

    left, right = matrices(left, left_labels, rows, summed), matrices(right, right_labels, summed, columns)
    labels = [*batch, *rows, *columns]
    product = hlo.dot(left, right) if summed else left * right
    return arranged(hlo.reshape(product, [sizes[label] for label in labels]), labels, result_labels)


def _in_result_type(lhs: Value, rhs: Value, dtype: DType) -> list[Value]:
    """Converts both sides to a type that holds them and the result."""
    types = {dtypes.I32 if x == dtypes.BOOL else x for x in (lhs.dtype, rhs.dtype, dtype)}
    if len(types) > 1:
        types = {np.result_type(*(dtypes.F32 if x in dtypes.NARROW_FLOATS else x for x in types))}
    return [hlo.convert(x, *types) for x in (lhs, rhs)]


def _is_weight(x: Value) -> bool:
    while isinstance(x, View | Convert):
        (x,) = x.operands
    return isinstance(x, Parameter) and x.weight


def _is_backwards(lhs: Value, rhs: Value, summed: AxisPairs) -> bool:
    """Tells whether the right side makes the better left one. JAX's einsum often hands them over that way round."""
    has_rows = [x.rank - 1 in axes for x, axes in zip((lhs, rhs), summed)]
    return has_rows[1] and not _is_weight(rhs) and (_is_weight(lhs) or not has_rows[0])


def dot_general(lhs: Value, rhs: Value, batch: AxisPairs, summed: AxisPairs, dtype: DType) -> Value:
    """Gives the batch axes, then the other axes of the left side, and then those of the right."""
    left, right = [*batch[0], *summed[0]], [*batch[1], *summed[1]]
    rows, columns = other_axes("lhs's dimensions", left, lhs.rank), other_axes("rhs's dimensions", right, rhs.rank)
    fits = [lhs.shape[axis] for axis in left] == [rhs.shape[axis] for axis in right] and len(batch[0]) == len(batch[1])
    need(fits, "cannot pair axes {} of shape {} with axes {} of shape {}", left, lhs.shape, right, rhs.shape)
    labels = [left[right.index(axis)] if axis in right else lhs.rank + axis for axis in range(rhs.rank)]
    result = [*batch[0], *rows, *(lhs.rank + axis for axis in columns)]
    sides: list[tuple[Value, Labels]] = list(zip(_in_result_type(lhs, rhs, dtype), [range(lhs.rank), labels]))
    first, second = reversed(sides) if _is_backwards(lhs, rhs, summed) else sides
    return hlo.convert(contract(*first, *second, result), dtype)


class GeneralConvolution(NamedTuple):
    """A convolution's geometry. The first three list each tensor's axes in the order of `hlo.convolution`."""

    input_axes: Sequence[int]
    kernel_axes: Sequence[int]
    output_axes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[Sequence[Dim]]
    input_dilation: Sequence[int]
    dilation: Sequence[int]
    feature_groups: int
    batch_groups: int

    def apply(self, lhs: Value, rhs: Value, dtype: DType) -> Value:
        need_permutation("the output's dimensions", self.output_axes, lhs.rank)
        need(lhs.rank >= 2, "cannot convolve {}", lhs.type)
        need(1 in (self.feature_groups, self.batch_groups), "cannot have both feature groups and batch groups")
        lhs, rhs = _in_result_type(lhs, rhs, dtype)
        x, kernel = hlo.transpose(lhs, self.input_axes), hlo.transpose(rhs, self.kernel_axes)
        result = self._convolve(x if self.batch_groups == 1 else self._batch_groups_as_features(x), kernel)
        return hlo.convert(hlo.transpose(result, inverse(self.output_axes)), dtype)

    def _batch_groups_as_features(self, x: Value) -> Value:
        (batch, *space, features), groups = x.shape, self.batch_groups
        need(groups > 0 and batch % groups == 0, "cannot split a batch of {} into {} groups", batch, groups)
        grouped = hlo.move_axis(hlo.reshape(x, [groups, batch // groups, *space, features]), 0, x.rank - 1)
        return hlo.reshape(grouped, [batch // groups, *space, groups * features])

    def _convolve(self, x: Value, kernel: Value) -> Value:
        if x.dtype in COMPLEX:
            pairs = itertools.product([hlo.real(x), hlo.imag(x)], [hlo.real(kernel), hlo.imag(kernel)])
            real_real, real_imag, imag_real, imag_imag = itertools.starmap(self._convolve, pairs)
            return hlo.make_complex(real_real - imag_imag, real_imag + imag_real)
        groups = self.feature_groups * self.batch_groups
        if x.rank == 2:
            return hlo.index_axis(
                hlo.convolution(hlo.expand_dims(x, 1), hlo.expand_dims(kernel, 0), groups=groups), 1, 0
            )
        dilations = self.dilation or None, self.input_dilation or None
        return hlo.convolution(x, kernel, self.strides, self.padding, *dilations, groups)
