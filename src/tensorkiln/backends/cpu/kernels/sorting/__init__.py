"""Kernels for sort and top-k, which work along the last axis and are stable.

Where the order is that of one operand's values, each key becomes an integer ordinal (`keys`), and ordinals are sorted
by counting (`items`): those of whole rows (`radix`), or only the few that can be among the top k (`threshold`).
Any other comparator gets a merge sort (`merge`).
"""

from __future__ import annotations

from tensorkiln.backends.cpu.kernels.kernel import Kernel, one_if_above, one_of
from tensorkiln.backends.cpu.kernels.sorting import merge, radix, threshold
from tensorkiln.backends.cpu.kernels.sorting.keys import KeyedSort
from tensorkiln.codegen.ordering import plain_order
from tensorkiln.hlo import Computation, Instruction
from tensorkiln.hlo.primitives import MAX_SORTED_LENGTH, Sort, TopK
from tensorkiln.hlo.sizes import at_most
from tensorkiln.support.target import Target


def sort_kernel(sort: Sort, target: Target) -> Kernel:
    order = plain_order(sort.comparator)
    if order is None or at_most(MAX_SORTED_LENGTH + 1, sort.operands[0].shape[-1]):
        return merge.kernel(sort)
    key, descending = order
    return radix.kernel(KeyedSort(sort, key, descending, target))


def top_k_kernel(top_k: TopK, target: Target) -> Kernel:
    sort = KeyedSort(top_k, 0, True, target)
    least = threshold.least_length(sort)
    if least is None or at_most(sort.length, least - 1):
        return radix.kernel(sort)
    if at_most(least, sort.length):
        return threshold.kernel(sort)
    is_long = one_if_above(sort.length, least - 1)
    return one_of(radix.kernel(sort.only_if(1 - is_long), least), threshold.kernel(sort.only_if(is_long)))
