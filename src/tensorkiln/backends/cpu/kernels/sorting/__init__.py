"""Kernels for sort and top-k, which work along the last axis and are stable.

Where the order is that of one operand's values, each key becomes an integer ordinal (`keys`), and ordinals are sorted
by counting (`items`): those of whole rows (`radix`), or only the few that can be among the top k (`threshold`).
Any other comparator gets a merge sort (`merge`).
"""

from __future__ import annotations

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.sorting import merge, radix, threshold
from tensorkiln.backends.cpu.kernels.sorting.keys import MAX_LENGTH, KeyedSort
from tensorkiln.codegen.ordering import plain_order
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.support.target import Target


def sort_kernel(sort: Instruction, target: Target) -> Kernel:
    order = plain_order(sort.comparator)
    if order is None or sort.operands[0].shape[-1] > MAX_LENGTH:
        return merge.kernel(sort)
    key, descending = order
    return radix.kernel(KeyedSort(sort, key, descending, target))


def top_k_kernel(top_k: Instruction, target: Target) -> Kernel:
    sort = KeyedSort(top_k, 0, True, target)
    return threshold.kernel(sort) if threshold.suits(sort) else radix.kernel(sort)
