"""Runs every kind of GPU kernel once, against the evaluator. gpu/test_races.py runs this program under Oclgrind.

Oclgrind interprets each thread, so the tensors are small, and the thresholds that choose a kernel are lowered to match.
"""

import operator
from contextlib import ExitStack
from unittest import mock

import numpy as np

from support.backend_testing import assert_compiles_right, traced
from support.gpu_testing import (
    SAME,
    argmax,
    by_magnitude,
    convolve,
    nested,
    opencl,
    push_then_pop,
    random_bits,
    scatter,
    softmax,
)
from tensorkiln import dtypes, hlo
from tensorkiln.backends.gpu import execution, launches, single_group
from tensorkiln.backends.gpu.kernels import fusions, matmul, reductions, scan, sorting

# Every phase is a launch of its own, and the host runs the loops and branches.
APART = [(module, "SMALL_OPERATIONS", 0) for module in (single_group, matmul, reductions)]
LOWERED = [
    *((module, "ENOUGH_THREADS", 512) for module in (launches, fusions, reductions, scan)),
    (matmul, "_BLOCK_DEPTH", 16),
    (matmul, "_LEAST_SPLIT_DEPTH", 32),
    (execution, "_FIRST_HEAP_BYTES", 512),
    (single_group, "_OPERATIONS_BETWEEN_POLLS", 2000),
    (sorting, "_MAX_TILE", 256),
]


def checked_updates(ref, x):
    def step(i, y):
        new = hlo.reverse(hlo.load(ref), [0]) + y
        hlo.check(hlo.reduce_max(new) < 1e9, "too large at ", i)
        hlo.store(ref, new)
        return hlo.reverse(new, [0])

    return hlo.for_loop(9, step, [x])


def lists(x):
    return push_then_pop(x, hlo.convert(hlo.reduce_max(x) > -9, dtypes.I32) * 5)


def branches(x):
    return nested(x, hlo.convert(hlo.reduce_max(x), dtypes.I32))


def halved(x):
    return hlo.while_loop(lambda y: hlo.reduce_max(y) > 0.1, lambda y: y * 0.5, [abs(x) + 1])


# These run both apart and in the kernel that small work shares.
SMALL = {
    "elements": (lambda a, b: hlo.maximum(a, b) - 1, "f32[32,64]", "f32[64]"),
    "concatenate": (lambda x, y: hlo.concatenate([hlo.transpose(x, [1, 0]), y], 0), "s8[15,20]", "s8[3,15]"),
    "gather": (lambda table, at: hlo.gather(table, [at]), "weight f32[50,3]", "s32[100]"),
    "update": (lambda x, y, i: hlo.dynamic_update_slice(x + 1, y, [i, 1]), "f32[19,20]", "f32[15,17]", "s32[]"),
    "pool": (lambda x: hlo.reduce_window([x], [-9], hlo.maximum, [3, 3], [2, 2], SAME), "f32[21,30]"),
    "random bits": (random_bits("philox", dtypes.U32, 301), "u64[3]"),
    "softmax": (softmax, "f32[5,40]"),
    "scan": (lambda x: hlo.scan(x, 1, hlo.add, True), "s32[2,301,3]"),
    "scatter in turn": (scatter(hlo.add), "f32[50,40]", "s32[20]", "f32[20,40]"),
    "scatter atomically": (scatter(hlo.add), "s32[50,3]", "s32[200]", "s32[200,3]"),
    "thin product": (hlo.dot, "f32[1,40]", "weight f32[40,30]"),
    "depthwise": (convolve(padding=SAME, groups=5), "f32[1,6,7,5]", "weight f32[3,3,1,5]", "f32[5]"),
    "loops and branches": (branches, "f32[70]"),
    "loop on data": (halved, "f32[70]"),
    "lists": (lists, "f32[70]"),
    "checks and stores": (checked_updates, "ref f32[70]", "f32[70]"),
}
IN_GROUPS = {
    "sum in two phases": (hlo.reduce_sum, "f32[9001]"),
    "column sums": (lambda x: hlo.reduce_sum(x, [0]), "f64[300,5]"),
    "argmax": (argmax, "f32[3,500]"),
    "split depth": (lambda a, b: hlo.dot(a, b) + 1, "f32[9,100]", "f32[100,10]"),
    "transposed product": (lambda a, b: hlo.dot(*map(hlo.swap_last_axes, (a, b))), "f64[20,35]", "f64[33,20]"),
    "convolution": (convolve(padding=SAME), "f32[1,6,7,3]", "weight f32[3,3,3,8]", "f32[8]"),
    "scatter by sorting": (scatter(hlo.add), "f32[50,2]", "s32[300]", "f32[300,2]"),
    "short sorts": (lambda x, y: hlo.sort([x, y], lambda a, b, *_: a > b), "s8[7,13]", "f64[7,13]"),
    "merges": (lambda x: hlo.sort([x], operator.lt), "f64[600]"),
    "comparator": (lambda x: hlo.sort([x], by_magnitude), "s32[300]"),
    "top-k": (lambda x: hlo.top_k(x, 19), "f32[300]"),
}
CASES = {
    **{f"{name}, together": (case, []) for name, case in SMALL.items()},
    **{name: (case, APART) for name, case in (SMALL | IN_GROUPS).items()},
    **{
        f"tile {tile.rows}x{tile.columns}": (
            (hlo.dot, f"f32[{tile.rows - 1},17]", f"f32[17,{tile.columns - 1}]"),
            [*APART, (matmul, "_TILES", [tile])],
        )
        for tile in matmul._TILES
    },
}


def run(name):
    case, settings = CASES[name]
    print(f"{name} on {opencl().driver.description}", flush=True)
    with ExitStack() as stack, np.errstate(all="ignore"):
        for setting in (*LOWERED, *settings):
            stack.enter_context(mock.patch.object(*setting))
        assert_compiles_right(traced(*case), tolerance=1e-5, backend=opencl())


if __name__ == "__main__":
    for name in CASES:
        run(name)
