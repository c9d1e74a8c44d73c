"""Merges two lists of rows, with no branch on their values."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines.merging import MergeRows
from tensorkiln.hlo.sizes import Dim, hint
from tensorkiln.support.target import Target

_CYCLES_PER_ROW = 12


def _order(a: k.Pointer, b: k.Pointer, width: Dim) -> k.Number:
    """Gives a number with the sign of the first difference. Each column outweighs all those after it."""
    order = k.Variable(0)
    for column in k.loop(width):
        sign = k.convert(a[column] > b[column], I64) - k.convert(a[column] < b[column], I64)
        order.value = 2 * k.maximum(k.minimum(order.value, 1), -1) + sign
    return order.value


@kernel(MergeRows)
def merge_rows(it: MergeRows, target: Target) -> Kernel:
    (a_count, width), (b_count, _) = (x.shape for x in it.operands)
    length = a_count + b_count

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        a, b, from_a, from_b, steps = buffers[:5]
        i, j, step = k.Variable(0), k.Variable(0), k.Variable(0)

        def take(takes_a: k.Number, takes_b: k.Number) -> None:
            for taken, row, takes in (from_a, i, k.convert(takes_a, I64)), (from_b, j, k.convert(takes_b, I64)):
                taken[step.value], row.value = row.value | (takes - 1), row.value + takes
            step.value = step.value + 1

        with k.forever():
            k.leave_if((i.value >= a_count) | (j.value >= b_count))
            order = _order(a + i.value * width, b + j.value * width, width)
            take(order <= 0, order >= 0)
        steps[0] = step.value + (k.as_number(length) - i.value - j.value)
        for _ in k.loop(step.value, length):
            take(i.value < a_count, j.value < b_count)

    return Kernel([Phase(1, _CYCLES_PER_ROW * hint(length), emit, length)])
