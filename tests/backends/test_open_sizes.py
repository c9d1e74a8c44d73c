"""Each kind of kernel, compiled once and run at many sizes between guard pages, on one thread and on several."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from support.backend_testing import assert_arrays_near, bound, traced
from support.hlo_testing import random_arguments

from fuzz.checked_backend import CheckedBackend, Settings
from tensorkiln import dtypes, hlo
from tensorkiln.hlo.sizes import minimum, natural
from tensorkiln.hlo.specialization import specialize

SAME = [(1, 1), (1, 1)]
# Around the widths of vectors and tiles.
LENGTHS = [(n,) for n in (*range(10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 131, 1000)]
PAIRS = [*itertools.product((0, 1, 2, 8, 19), repeat=2), (3, 131), (131, 3), (16, 64), (67, 35), (300, 257)]
TRIPLES = [*itertools.product((0, 1, 5), repeat=3), (2, 8, 16), (3, 17, 33), (9, 31, 2), (2, 70, 41)]
IMAGES = [*itertools.product((0, 1, 2), (0, 1, 6), (0, 1, 5)), (1, 2, 13), (3, 9, 8), (1, 17, 31), (2, 28, 26)]
# Around the blocks of long sums.
DEPTHS = [(n,) for n in (0, 1, 3, 4, 5, 31, 383, 384, 385, 388, 768, 771, 2000)]
# Around the lengths at which a sort changes its method.
ROWS = [
    (0, 5),
    (2, 0),
    (1, 1),
    (3, 2),
    (2, 17),
    (9, 128),
    (2, 129),
    (3, 700),
    (2, 6144),
    (1, 6145),
    (2, 12288),
    (2, 12289),
    (1, 70001),
]


class Case(NamedTuple):
    computation: hlo.Computation
    sizes: list
    kernel: str | None  # one that it must get
    has_tiny_caches: bool


def case(function, types, sizes, kernel=None, has_tiny_caches=False):
    types = [text.replace("weight:", "weight ").replace("ref:", "ref ") for text in types.split()]
    return Case(traced(function, *types), sizes, kernel, has_tiny_caches)


def flat(x):
    return hlo.reshape(x, [x.size])


def shifted(x, axis, by):
    edges = [by * (i == axis) for i in range(x.rank)]
    return hlo.pad(x, 7, edges, [-edge for edge in edges])


def softmax(x):
    def spread(y):
        return hlo.broadcast(y, x.shape, range(x.rank - 1))

    raised = hlo.exp(x - spread(hlo.reduce_max(x, [x.rank - 1])))
    return raised / spread(hlo.reduce_sum(raised, [x.rank - 1]))


def argmax(x):
    def better(a, i, b, j):
        is_first = (a > b) | (hlo.equal(a, b) & (i < j))
        return hlo.select(is_first, a, b), hlo.select(is_first, i, j)

    return hlo.reduce([x, hlo.iota(dtypes.I32, x.shape, 1)], [-np.inf, 0], [1], better)


def accumulate(total, x, w):
    hlo.store(total, hlo.tanh(hlo.load(total) + hlo.dot(x, w)))
    return []


def same_padding(x, taps, stride):
    totals = [natural(taps - 1 - (size - 1) % stride) for size in x.shape[1:3]]
    return [(total // 2, total - total // 2) for total in totals]


def strided(x, w, groups=1):
    return hlo.convolution(x, w, [2, 2], same_padding(x, w.shape[0], 2), groups=groups)


def filter_gradient(x, dy):
    return hlo.convolution(hlo.transpose(x, [3, 1, 2, 0]), hlo.transpose(dy, [1, 2, 0, 3]), padding=SAME)


def depthwise_gradient(x, dy, taps, stride=1, gap=1):
    """Takes the gradient of the filter as the op does, with padding that gives the filter `taps`."""
    channels, spans = x.shape[-1], [(n - 1) * stride + (count - 1) * gap + 1 for n, count in zip(dy.shape[1:], taps)]
    images = hlo.reshape(hlo.move_axis(x, 0, x.rank - 1), [1, *x.shape[1:-1], channels * x.shape[0]])
    padding = [(2, span - size - 2) for span, size in zip(spans, x.shape[1:])]
    steps, gaps = [gap] * len(taps), [stride] * len(taps)
    return hlo.convolution(images, hlo.move_axis(dy, 0, len(taps)), steps, padding, gaps, groups=channels)


def column_sums(x, y):
    centred = x - hlo.broadcast(hlo.reduce_max(x, [0]), x.shape, [1])
    return centred * y, hlo.reduce_sum(y, [0]), hlo.reduce_sum(y * x, [0]), hlo.reduce_sum(abs(y), [0]), -centred


def separable(x, expanding, filter, projecting):
    wide = hlo.maximum(hlo.convolution(x, expanding), -1)
    return x + hlo.convolution(hlo.convolution(wide, filter, padding=SAME, groups=20), projecting)


def recurrence(xs, w):
    def step(i, state, written):
        state = hlo.tanh(hlo.dot(state, w) / 4 + hlo.list_get(rows, i))
        return state, hlo.list_set(written, i, state)

    rows, count = hlo.list_from_tensor(xs), hlo.constant(xs.shape[0], dtypes.I32)
    start = hlo.zeros(xs.shape[1:], xs.dtype)
    state, written = hlo.for_loop(count, step, [start, hlo.list_new(start.type, count)])
    return state, hlo.list_to_tensor(written, xs.shape[0])


def windows(x, starts, length):
    """The starts are wild, in or near the rows, and near the highest integer."""
    grid = (x.shape[0], length)
    counter, rows = hlo.iota(starts.dtype, grid, 1), hlo.iota(dtypes.I32, grid)
    choices = [starts, starts & 7, (starts & 63) - 20, np.iinfo(starts.dtype).max - (starts & 31)]
    return [hlo.gather(x, [rows, hlo.broadcast(first, grid, [0]) + counter]) for first in choices]


def masked_scatter(x, lengths, y):
    """Drops runs of updates of all lengths, at the start of a line and at its end."""
    steps, length = hlo.iota(dtypes.I32, y.shape, 1), hlo.broadcast(lengths & 63, y.shape, [0])
    is_kept = hlo.equal(hlo.remainder(steps, length + 1), length) | (steps < length - 40)
    return hlo.scatter(x, [hlo.select(is_kept, steps & 7, -1), steps & 3], y, lambda old, new: old * 3 + new)


def blocks_to_batch(x):
    padded = hlo.pad(x, 7, [0, 1, 1, 0], [0, 1, 1, 0])
    return hlo.transpose(hlo.reshape(padded, [x.shape[0], 3, 2, 3, 2, x.shape[3]]), [2, 4, 0, 1, 3, 5])


def sorted_with_positions(x):
    return hlo.sort([x, hlo.iota(dtypes.I32, x.shape, 1)], lambda a, b, i, j: a > b)


CASES = {
    "elementwise": case(lambda x, y: hlo.exp(x) * y, "f32[n0] f32[n0]", [*LENGTHS, (100_003,)]),
    "narrow dtypes": case(
        lambda x, y, p: hlo.select(p, x, hlo.convert(y, x.dtype)), "f16[n0] s8[n0] pred[n0]", LENGTHS
    ),
    "broadcasts": case(lambda x, a, b: x * a + hlo.broadcast(b, x.shape, [0]), "f64[n0,n1] f64[n1] f64[n0]", PAIRS),
    "several results": case(lambda x, y: [x + y, (x + y) * x], "f32[n0,n1] f32[n0,n1]", PAIRS),
    "sizes as values": case(
        lambda x: x * hlo.constant(x.size, x.dtype) + hlo.iota(x.dtype, x.shape, 1), "s32[n0,n1]", PAIRS
    ),
    "channels": case(lambda x, scale: x * scale, "f32[n0,n1,3] f32[3]", PAIRS),
    "stack": case(lambda x, y: hlo.stack([x, y, x + y], 1), "f32[n0] f32[n0]", LENGTHS),
    "pairs and one more": case(
        lambda x, y, z: hlo.concatenate([flat(hlo.stack([x, x], 1)), y], 0) + z, "f32[n0] f32[1] f32[2*n0+1]", LENGTHS
    ),
    "repeats and one more": case(
        lambda x, z: hlo.pad(flat(hlo.broadcast(x, [x.size, 3], [0])), 1, [0], [2]) + z, "f32[n0] f32[3*n0+2]", LENGTHS
    ),
    "complex": case(lambda x, y: x * y, "c64[n0] c64[n0]", LENGTHS),
    "transpose": case(lambda x: hlo.transpose(x, [1, 0]), "f32[n0,n1]", PAIRS),
    "transpose of a batch": case(lambda x: hlo.transpose(x, [2, 0, 1]) + 1, "s32[n0,n1,n2]", TRIPLES),
    "transpose, flattened and shifted": case(
        lambda x: shifted(flat(hlo.transpose(x, [1, 0])), 0, -1), "f32[n0,n1]", PAIRS
    ),
    "transpose beside a shift": case(
        lambda x, y: hlo.transpose(x, [1, 0]) + shifted(y, 0, -1), "f32[n0,n1] f32[n1,n0]", PAIRS
    ),
    "short rows moved apart": case(lambda x: hlo.transpose(x, [1, 0, 2]) + 1, "f32[n0_100,n1,19]", PAIRS),
    "pad": case(lambda x: hlo.pad(x, 5, [1, 2], [0, -x.shape[1] % 8]), "f32[n0,n1]", PAIRS),
    "padded pixels": case(lambda x: hlo.pad(x, 5, [1, 2, 0], [0, 3, 0]), "f32[n0,n1,3]", PAIRS),
    "spread pixels": case(lambda x: hlo.pad(x, 5, [0, -1, 0], [0, 2, 0], [0, 1, 0]), "u8[n0,n1,4]", PAIRS),
    "interior pad": case(lambda x: hlo.pad(x, 5, [0, 1], [0, 1], [1, 2]), "f32[n0,n1]", PAIRS),
    "concatenate": case(lambda x, y: hlo.concatenate([x, y, x], 1), "f32[n0,n1] f32[n0,n2]", TRIPLES),
    "concatenate inside": case(lambda x, y: hlo.concatenate([x, y], 1) * 2, "f32[n0,n1] f32[n0,n2]", TRIPLES),
    "slices": case(
        lambda x: hlo.slice_axis(hlo.slice(x, [1, 2], x.shape, [1, 3]), 0, 0, x.shape[0] // 4), "f32[n0,n1]", PAIRS
    ),
    "reverse": case(lambda x: hlo.reverse(x, [0, 1]), "f32[n0,n1]", PAIRS),
    "dynamic slice": case(
        lambda x, i: hlo.dynamic_slice(x, [i, i], [minimum(x.shape[0], 3), x.shape[1] // 2]), "f32[n0,n1] s32[]", PAIRS
    ),
    "update": case(lambda x, y, i: hlo.dynamic_update_slice(x, y, [i, i]), "f32[n0+2,n1+n2] f32[n0,n1] s32[]", TRIPLES),
    "gather of rows": case(lambda x, i: hlo.gather(x, [i]), "f32[n0,n1] s32[n2]", TRIPLES),
    "gather of short rows": case(lambda x, i: hlo.gather(x, [i]), "f32[n0,3] s32[n1]", PAIRS),
    "gather of elements": case(lambda x, i, j: hlo.gather(x, [i, j]), "f32[n0,n1] s64[n2] u64[n2]", TRIPLES),
    "sums of rows": case(lambda x: hlo.reduce_sum(x, [1]), "f32[n0,n1]", PAIRS),
    "sums of columns": case(lambda x: hlo.reduce_sum(x, [0]), "f32[n0,n1]", [*PAIRS, (1000, 9)]),
    "sums around an axis": case(lambda x: hlo.reduce_sum(x, [0, 2]), "s32[n0,n1,n2]", TRIPLES),
    "long sum": case(lambda x: hlo.reduce_sum(x, [0]), "s32[n0_100000]", [*LENGTHS, (4096,), (4097,), (200_001,)]),
    "long sum with a short hint": case(lambda x: hlo.reduce_sum(abs(x), [0]), "f32[n0]", [*DEPTHS, (2_400_001,)]),
    "several sums of columns": case(column_sums, "f32[n0_5000,21] f32[n0_5000,21]", DEPTHS),
    "argmax": case(argmax, "f32[n0,n1]", PAIRS),
    "pool": case(
        lambda x: hlo.reduce_window(
            [x], [-np.inf], hlo.maximum, [1, 3, 3, 1], [1, 2, 2, 1], [(0, 0), *same_padding(x, 3, 2), (0, 0)]
        ),
        "f32[n0,n1,n2,5]",
        IMAGES,
    ),
    "open window": case(
        lambda x, y: hlo.reduce_window([x], [0], hlo.add, [y.size], [2], [(1, 0)]), "s32[n0] s32[n1+1]", PAIRS
    ),
    "scans": case(lambda x: [hlo.scan(x, 1, hlo.add, True), hlo.scan(x, 2, hlo.add)], "s32[n0,n1,n2]", TRIPLES),
    "scatter of rows": case(
        lambda x, i, y: hlo.scatter(x, [i], y, hlo.add), "s32[n0,n1] s32[n2] s32[n2,n1]", [*TRIPLES, (9, 70, 2049)]
    ),
    "scatter of elements": case(lambda x, i, y: hlo.scatter(x, [i, i], y), "f32[n0,n1] s32[n2] f32[n2]", TRIPLES),
    "dot with open rows": case(
        lambda x, w, b: hlo.maximum(hlo.dot(x, w) + b, 0),
        "f32[n0,37] weight:f32[37,43] weight:f32[43]",
        LENGTHS,
        "tiled product",
    ),
    "dot with tiles of two heights": case(
        lambda x, w, y: hlo.dot(x, w) + shifted(y, 0, -1), "f32[49*n0,9] weight:f32[9,16] f32[49*n0,16]", LENGTHS[:13]
    ),
    "dot with a slow epilogue": case(lambda x, w: hlo.tanh(hlo.dot(x, w)), "f32[n0,9] weight:f32[9,16]", LENGTHS),
    "dot beside a shift": case(
        lambda x, w, y: hlo.dot(x, w) + shifted(y, 0, -1), "f32[n0,9] weight:f32[9,16] f32[n0,16]", LENGTHS
    ),
    "dot of a reshape with two results": case(
        lambda x, w: [y := hlo.dot(hlo.reshape(x, [x.size // 8, 8]), w), -y], "f32[n0,2,8] f32[8,16]", LENGTHS
    ),
    "dot in place": case(accumulate, "ref:f32[n0,n1] f32[n0,5] f32[5,n1]", PAIRS),
    "dot read directly": case(hlo.dot, "f32[n0,7] f32[7,21]", LENGTHS),
    "deep dot": case(hlo.dot, "f32[n0,1700] weight:f32[1700,50]", LENGTHS[:-1], has_tiny_caches=True),
    "narrow dot": case(
        lambda x, w, y: hlo.dot(x, w) + shifted(y, 0, -1),
        "f32[n0,70] weight:f32[70,2] f32[n0,2]",
        LENGTHS,
        "narrow product",
    ),
    "dot with open columns": case(
        lambda x, w, y: hlo.dot(x, w) + shifted(y, 1, -1), "f32[7,11] f32[11,n0] f32[7,n0]", LENGTHS
    ),
    "dot with an open depth": case(lambda x, y: hlo.dot(hlo.transpose(x, [1, 0]), y), "f32[n0,13] f32[n0,19]", DEPTHS),
    "deep dot of a transpose": case(
        lambda x, y: hlo.dot(hlo.transpose(x, [1, 0]), y), "f32[n0_4000,27] f32[n0_4000,99]", DEPTHS
    ),
    "dot with all open": case(hlo.dot, "f64[n0,n1] f64[n1,n2]", [*TRIPLES, (200, 800, 20)], has_tiny_caches=True),
    "dot of integers": case(hlo.dot, "s32[n0,n1] s32[n1,n2]", TRIPLES),
    "dot with a vector": case(hlo.dot, "f32[n0,n1] f32[n1,1]", PAIRS),
    "batch of dots": case(lambda x, y: hlo.dot(x, hlo.swap_last_axes(y)), "f32[n0,n1,8] f32[n0,n2,8]", TRIPLES),
    "convolution": case(
        lambda x, w: hlo.convolution(x, w, padding=SAME),
        "f32[n0,n1,n2,17] weight:f32[3,3,17,9]",
        IMAGES,
        "tiled product",
    ),
    "convolution with open padding": case(strided, "f32[n0,n1,n2,3] weight:f32[3,3,3,16]", IMAGES),
    "wide convolution with open padding": case(strided, "f32[n0,n1,n2,16] weight:f32[5,5,16,8]", IMAGES),
    "narrow convolution": case(
        lambda x, w: hlo.convolution(x, w, padding=SAME),
        "f32[n0,n1,n2,32] weight:f32[3,3,32,2]",
        IMAGES,
        "narrow product",
    ),
    "grouped and dilated convolution": case(
        lambda x, w: hlo.convolution(x, w, dilation=[2, 1], groups=2), "f32[n0,n1,n2,6] f32[2,2,3,10]", IMAGES
    ),
    "transposed convolution": case(
        lambda x, w: hlo.convolution(x, w, padding=[(2, 1)], input_dilation=[2]),
        "f32[n0,n1,5] weight:f32[3,5,8]",
        PAIRS,
    ),
    "convolution with open channels": case(
        lambda x, w: hlo.convolution(x, w, padding=[(1, 1)]), "f32[2,n0,n1] f32[3,n1,n2]", [*TRIPLES, (4, 400, 3)]
    ),
    "filter gradient": case(filter_gradient, "f32[n0,n1+1,n2+1,5] f32[n0,n1+1,n2+1,9]", IMAGES),
    "depthwise gradient": case(
        lambda x, dy: depthwise_gradient(x, dy, (3, 3)),
        "f32[n0,n1+1,n2+1,37] f32[n0,n1+1,n2+1,37]",
        IMAGES,
        "depthwise-gradient product",
    ),
    "long, strided and dilated depthwise gradient": case(
        lambda x, dy: depthwise_gradient(x, dy, (13,), 2, 3),
        "f64[n0,2*n1+5,3] f64[n0,n1+1,6]",
        PAIRS,
        "depthwise-gradient product",
    ),
    "depthwise": case(
        lambda x, w, y: hlo.convolution(x, w, padding=SAME, groups=11) + shifted(y, 2, -1),
        "f32[n0,n1,n2,11] weight:f32[3,3,1,11] f32[n0,n1,n2,11]",
        IMAGES,
        "depthwise product",
    ),
    "strided depthwise": case(
        lambda x, w: hlo.logistic(strided(x, w, 8)), "f32[n0,n1,n2,8] weight:f32[3,3,1,8]", IMAGES, "depthwise product"
    ),
    "Winograd": case(
        lambda x, w: hlo.convolution(x, w, padding=SAME) + x,
        "f32[n0_1,n1_14,n2_14,33] weight:f32[3,3,33,33]",
        IMAGES,
        "Winograd product",
    ),
    "Winograd along a line": case(
        lambda x, w: hlo.convolution(x, w, [1, 2], [(0, 0), (3, 3)]),
        "f32[n0,n1,n2,64] weight:f32[1,6,64,96]",
        IMAGES,
        "chain kernel",
    ),
    "Winograd in blocks": case(
        lambda x, w: hlo.convolution(x, w, padding=SAME),
        "f32[n0,n1,n2,32] weight:f32[3,3,32,32]",
        IMAGES,
        "chain kernel",
    ),
    "Winograd with a changing filter": case(
        lambda x, w: hlo.convolution(x, w, padding=SAME),
        "f32[n0,n1,n2,16] f32[3,3,16,17]",
        IMAGES,
        "Winograd product",
    ),
    "dilated Winograd": case(
        lambda x, w: hlo.convolution(x, w, padding=[(2, 2), (-1, 4)], dilation=[2, 3]),
        "f32[n0,n1,n2,48] weight:f32[3,3,48,48]",
        IMAGES,
        "Winograd product",
    ),
    "Winograd in three dimensions": case(
        lambda x, w: hlo.convolution(x, w, [2, 1, 1], [(1, 0), *SAME]),
        "f32[2,n0,n1,n2,24] weight:f32[2,3,3,24,40]",
        [*TRIPLES[:-1], (7, 6, 9)],
        "Winograd product",
    ),
    "softmax": case(softmax, "f32[n0,n1_200]", [*PAIRS, (3, 5000)], "map kernel"),
    "softmax of fixed rows": case(softmax, "f32[n0,300]", LENGTHS, "map kernel"),
    "small dense layers": case(
        lambda x, a, b: hlo.dot(hlo.tanh(hlo.dot(x, a)), b),
        "f32[n0,12] weight:f32[12,32] weight:f32[32,8]",
        LENGTHS,
        "map kernel",
    ),
    "separable chain": case(
        separable,
        "f32[n0,n1,n2_14,6] weight:f32[1,1,6,20] weight:f32[3,3,1,20] weight:f32[1,1,20,6]",
        IMAGES,
        "chain kernel",
        has_tiny_caches=True,
    ),
    "attention": case(
        lambda q, k, v: hlo.dot(softmax(hlo.dot(q, k)), v),
        "f32[4*n0,50,8] f32[4*n0,8,150] f32[4*n0,150,9]",
        LENGTHS[:4],
        "chain kernel",
    ),
    "chain of dense layers": case(
        lambda x, a, b: hlo.dot(hlo.maximum(hlo.dot(x, a), 0), b),
        "f32[100*n0,8] weight:f32[8,200] weight:f32[200,8]",
        LENGTHS[:4],
        "chain kernel",
        has_tiny_caches=True,
    ),
    "sort": case(sorted_with_positions, "s32[n0,n1]", ROWS, "sort kernel"),
    "sort of wide keys": case(lambda x: hlo.sort([x], lambda a, b: a < b), "f64[n0,n1]", ROWS, "sort kernel"),
    "merge sort": case(lambda x: hlo.sort([x], lambda a, b: abs(a) < abs(b)), "s32[n0,n1]", ROWS[:7], "sort kernel"),
    "top few": case(
        lambda x: hlo.top_k(x, 5),
        "f32[n0,n1+5]",
        [*ROWS, *((2, n - 5) for n in (127, 128, 255, 256, 511, 512))],
        "top-k kernel",
    ),
    "top half": case(lambda x: hlo.top_k(x, x.shape[1] // 2), "s32[n0,n1]", ROWS, "top-k kernel"),
    "loop over lists": case(recurrence, "f32[n0,n1,6] weight:f32[6,6]", PAIRS[:-1]),
    "branch": case(lambda p, x: hlo.cond(p > 0, lambda: x, lambda: hlo.reverse(x, [0])), "s32[] f32[n0]", LENGTHS),
    "random bits": case(
        lambda state, x: hlo.rng_bit_generator(state, "philox", dtypes.U32, x.shape), "u64[3] f32[n0,n1]", PAIRS
    ),
    "windows that data places": case(lambda x, i: windows(x, i, 70), "f32[n0,n1] s32[n0]", PAIRS),
    "scatter with runs dropped": case(masked_scatter, "s32[7,3] s32[n0] s32[n0,n1_200]", PAIRS),
    "blocks moved to the batch": case(blocks_to_batch, "f32[n0_16,4,4,27]", LENGTHS[:13]),
    "open windows that data places": case(lambda x, i: windows(x, i, x.shape[1] // 2), "f32[n0,n1] s64[n0]", PAIRS),
    "all of a row, and of a column": case(
        lambda x: [hlo.reduce_all((x & 63) > 0, [axis]) for axis in (0, 1)], "s32[n0,n1_100]", PAIRS
    ),
}
# Each case runs for this CPU, and every third for one of these too.
OTHER_TARGETS = itertools.cycle(["SSE2", "AVX-512", "NEON", "AVX2"])
RUNS = [*((name, "this CPU") for name in CASES), *zip(list(CASES)[::3], OTHER_TARGETS)]


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_one_program_serves_every_size(name, target):
    computation, calls, kernel, has_tiny_caches = CASES[name]
    backend = CheckedBackend(Settings(target, arena="end", has_tiny_caches=has_tiny_caches))
    module = backend.compile(computation)
    assert kernel is None or target != "this CPU" or f"with a {kernel}" in backend.labels
    for seed, sizes in enumerate(calls):
        fixed = specialize(computation, sizes)
        ours, theirs = random_arguments(fixed, seed), random_arguments(fixed, seed)
        executable, arguments = bound(module, computation, ours)
        found, expected = executable(arguments, None, sizes), hlo.evaluate(fixed, theirs)
        for x, wanted in zip([*found, *ours], [*expected, *theirs], strict=True):
            if x.dtype in dtypes.INEXACT:
                assert_arrays_near([x], [wanted], 1e-5)
            else:
                np.testing.assert_array_equal(x, wanted, f"at the sizes {sizes}", strict=True)
