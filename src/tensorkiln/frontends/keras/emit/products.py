"""Multiplies matrices and contracts tensors."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Tensor, op, promoted


def matmul(x: object, y: object, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    left, right = promoted([x, y])
    if right.rank == 1:
        return arrays.squeeze(matmul(left, arrays.expand_dims(right, 1)), -1)
    if left.rank == 1:
        return arrays.squeeze(matmul(arrays.expand_dims(left, 0), right), -2)
    if left.rank == right.rank == 2:
        return op("MatMul", left, right, transpose_a=transpose_a, transpose_b=transpose_b)
    return op("BatchMatMulV2", left, right, adj_x=transpose_a, adj_y=transpose_b)


def einsum(equation: str, *values: object) -> Tensor:
    """Contracts any number of operands, two at a time from the left."""
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    labels, operands = given.split(","), promoted(values)
    if not arrow:
        result = "." * ("." in given) + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    while len(operands) > 2:
        kept = "".join(x for x in dict.fromkeys(labels[0] + labels[1]) if x in "".join([result, *labels[2:]]))
        operands[:2] = [einsum(f"{labels[0]},{labels[1]}->{kept}", *operands[:2])]
        labels[:2] = [kept]
    return op("Einsum", operands, equation=f"{','.join(labels)}->{result}".replace(".", "..."))


def tensordot(x: object, y: object, axes: int | Sequence[int | Sequence[int]], batch_dims: int = 0) -> Tensor:
    """Sums over pairs of axes. The first `batch_dims` axes of both operands belong together."""
    left, right = promoted([x, y])
    first, second = (range(left.rank - axes, left.rank), range(axes)) if isinstance(axes, int) else axes
    summed = dict(zip(arrays.axes_of(right, second), arrays.axes_of(left, first), strict=True))
    paired = summed | {axis: axis for axis in range(batch_dims)}
    left_labels = [chr(ord("a") + axis) for axis in range(left.rank)]
    right_labels = [left_labels[paired[axis]] if axis in paired else chr(ord("A") + axis) for axis in range(right.rank)]
    result = [label for axis, label in enumerate(left_labels) if axis not in summed.values()]
    result += [label for axis, label in enumerate(right_labels) if axis not in paired]
    return einsum(f"{''.join(left_labels)},{''.join(right_labels)}->{''.join(result)}", left, right)
