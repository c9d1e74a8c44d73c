"""The GPU backend without a GPU: OpenCL on PoCL, NVRTC, and a program for every kind of kernel."""

import operator
from functools import cache

from cuda.bindings import nvrtc

from support.backend_testing import traced
from tensorkiln import dtypes, flags, hlo
from tensorkiln.backends.gpu import GpuBackend, dialects
from tensorkiln.backends.gpu.compiler import translate
from tensorkiln.backends.gpu.kernels.phases import Capabilities
from tensorkiln.backends.gpu.launch_plan import Batch, HostBranch, HostLoop
from tensorkiln.backends.gpu.opencl import OpenclDriver
from tensorkiln.hlo.ir import FUNCTIONS, Cost
from tensorkiln.hlo.primitives import FftType


@cache
def _driver():
    """It gets the kernels that a GPU would."""
    driver = OpenclDriver(0)
    driver.capabilities = driver.capabilities._replace(is_cpu=False)
    return driver


def opencl(memory_limit=None):
    return GpuBackend(_driver(), memory_limit)


def plan_of(computation, **abilities):
    return translate(computation, Capabilities(**abilities), dialects.CUDA, flags.Flags())[0]


def outline(steps):
    """What the host does: a number for each batch of calls, and a tuple for a loop or a branch that it runs."""
    return [
        len(step.calls)
        if isinstance(step, Batch)
        else ("loop", outline(step.body))
        if isinstance(step, HostLoop)
        else ("branch", *map(outline, step.branches))
        if isinstance(step, HostBranch)
        else "resumable"
        for step in steps
    ]


def compile_for_sm_90(source, options=dialects.CUDA.options):
    """As CuPy would. Returns the PTX, once machine code has been made of it."""
    options = [option.encode() for option in (*options, "-ftz=true", "-arch=sm_90")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert nvrtc.nvrtcGetCUBINSize(program)[1]
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def every_function(x, y):
    unary = [f for f in FUNCTIONS.values() if f.arity == 1 and f.cost is not Cost.SIMPLE]
    results = [function(abs(x) + 0.5) for function in (*unary, hlo.round_even)]
    return [*results, hlo.power(abs(x), y), hlo.atan2(x, y), hlo.remainder(x, y), hlo.sin(x * 1e20), x / y]


def integer_arithmetic(x, y):
    shifts = x << y, x >> y
    return [x * y - x, hlo.divide(x, y), hlo.remainder(x, y), *shifts, hlo.popcount(x), hlo.convert(x, dtypes.F32)]


def softmax(x):
    def spread(totals):
        return hlo.broadcast(totals, x.shape, [0])

    powers = hlo.exp(x - spread(hlo.reduce_max(x, [1])))
    return powers / spread(hlo.reduce_sum(powers, [1]))


def argmax(x):
    def larger(a, i, b, j):
        is_first = (a > b) | (hlo.equal(a, b) & (i < j))
        return [hlo.select(is_first, a, b), hlo.select(is_first, i, j)]

    return hlo.reduce([x, hlo.iota(dtypes.I32, x.shape, 1)], [-1e30, 0], [1], larger)


def convolve(**options):
    return lambda x, kernel, bias: hlo.maximum(hlo.convolution(x, kernel, **options) + bias, 0)


def scatter(combiner):
    return lambda table, at, rows: hlo.scatter(table, [(at & 63) - 2], rows, combiner)


def random_bits(algorithm, dtype, count):
    return lambda state: hlo.rng_bit_generator(state, algorithm, dtype, [count])


def by_magnitude(a, b, *_):
    return abs(a) < abs(b)


def nested(x, n):
    def step(i, y):
        def twice():
            return hlo.for_loop(i & 3, lambda j, z: hlo.reverse(z, [0]) + 1, [y])

        return hlo.switch(hlo.remainder(i, 4) - 1, [lambda: y - x, twice, lambda: y * 2])

    return hlo.for_loop(abs(n) + 9, step, [x])


def push_then_pop(x, n):
    def push(i, y, items):
        def longer():
            return hlo.list_set(hlo.list_resize(items, hlo.list_length(items) + 1), hlo.list_length(items), y)

        return [y + 1, *hlo.cond((i & 3) > 0, longer, lambda: items)]

    _, items = hlo.for_loop(n, push, [x, hlo.list_new(x.type, 1)])
    (total,) = hlo.for_loop(n, lambda i, y: hlo.maximum(y, hlo.list_get(items, i)), [x])
    return [total, items, hlo.list_to_tensor(hlo.list_set(items, 1, x), 3), hlo.list_from_tensor(hlo.stack([x, total]))]


SAME = [(1, 1), (1, 1)]
# These must equal the evaluator to the bit.
EXACT = {
    "no contraction": (lambda a, b, c: a * b + c, "f32[70000]", "f32[70000]", "f32[]"),
    "runs of elements": (lambda a, b: hlo.maximum(a, b) - 1, "f32[1100,256]", "f32[256]"),
    "narrow floats": (lambda a, b: [a * a + a, hlo.convert(b * b, dtypes.F16)], "f16[300]", "bf16[70001]"),
    "bytes": (integer_arithmetic, "s8[99]", "s8[99]"),
    "words": (integer_arithmetic, "u64[99]", "u64[99]"),
    "movement": (
        lambda x, y: hlo.concatenate([hlo.pad(hlo.transpose(x, [1, 0]), 7, [1, 0], [0, 0], [0, 1]), y], 0),
        "s16[150,200]",
        "s16[3,299]",
    ),
    "gather": (lambda table, at: hlo.gather(table, [at]), "weight f32[50,33]", "s32[2000]"),
    "update": (lambda x, y, i: hlo.dynamic_update_slice(x, y, [i, 1]), "f32[99,800]", "f32[90,700]", "s32[]"),
    "pool": (lambda x: hlo.reduce_window([x], [-9], hlo.maximum, [3, 3], [2, 2], SAME), "f32[201,300]"),
    "argmax": (argmax, "f32[9,5000]"),
    "any": (lambda x: hlo.reduce_any(x > 2, [0]), "f32[3000,20]"),
    "scatter in turn": (scatter(hlo.add), "f32[50,600]", "s32[40]", "f32[40,600]"),
    "scatter by sorting": (scatter(hlo.add), "f32[50,7]", "s32[5000]", "f32[5000,7]"),
    "scatter the last": (scatter(None), "s64[50]", "s64[100]", "s64[100]"),
    "scatter atomically": (scatter(hlo.add), "s32[50,7]", "s32[5000]", "s32[5000,7]"),
    "short sorts": (lambda x, y: hlo.sort([x, y], lambda a, b, *_: a > b), "s8[70,37]", "f64[70,37]"),
    "long sort": (lambda x: hlo.sort([x], operator.lt), "f64[2,9001]"),
    "comparator": (lambda x, y: hlo.sort([x, y], by_magnitude), "s32[2,5000]", "f32[2,5000]"),
    "top-k": (lambda x: hlo.top_k(x, 19), "f32[3,10000]"),
    "long scan": (lambda x: hlo.scan(x, 1, hlo.add, True), "s32[2,30011,3]"),
    "philox": (random_bits("philox", dtypes.U32, 70001), "u64[3]"),
    "threefry": (random_bits("threefry", dtypes.U64, 999), "u64[2]"),
    "integer product": (hlo.dot, "s32[65,70]", "s32[70,90]"),
}
ROUNDED = {
    "fft": (lambda x: hlo.fft([x], FftType.RFFT, 1, 120), "f32[7,120]"),
    "f32 functions": (every_function, "f32[200]", "f32[200]"),
    "f64 functions": (every_function, "f64[200]", "f64[200]"),
    "softmax": (softmax, "f32[300,1001]"),
    "long sum": (hlo.reduce_sum, "f32[700001]"),
    "column sums": (lambda x: hlo.reduce_sum(x, [0]) * 2, "f64[9000,50]"),
    "small tiles": (lambda a, b, c: hlo.tanh(hlo.dot(a, b) + c), "f32[3,75,53]", "f32[3,53,67]", "f32[67]"),
    "large tiles": (hlo.dot, "f32[1530,24]", "weight f32[24,1540]"),
    "transposed product": (lambda a, b: hlo.dot(*map(hlo.swap_last_axes, (a, b))), "f64[90,60]", "f64[70,90]"),
    "split depth": (lambda a, b: hlo.dot(a, b) + 1, "f32[20,3001]", "f32[3001,30]"),
    "half a tile": (hlo.dot, "f32[64,1250]", "f32[1250,32]"),
    "one row": (hlo.dot, "f32[1,900]", "weight f32[900,300]"),
    "prepared weights": (lambda x, w, s: hlo.dot(x, w * s), "c64[30,40]", "weight c64[40,50]", "weight c64[]"),
    "convolution": (convolve(padding=SAME, strides=[2, 1]), "f32[2,19,20,17]", "weight f32[3,3,17,21]", "f32[21]"),
    "transposed groups": (
        convolve(padding=[(2, 1)], input_dilation=[2], dilation=[3], groups=2),
        *("f32[3,50,20]", "f32[3,10,24]", "f32[24]"),
    ),
    "filter gradient": (
        lambda x, y: hlo.convolution(hlo.transpose(x, [3, 1, 2, 0]), hlo.transpose(y, [1, 2, 0, 3]), padding=SAME),
        *("f32[3,12,13,9]", "f32[3,12,13,20]"),
    ),
    "depthwise": (convolve(padding=SAME, groups=19), "f32[2,30,40,19]", "weight f32[3,3,1,19]", "f32[19]"),
}


def kernel_case(name):
    """The computation, and its tolerance."""
    return (traced(*EXACT[name]), 0) if name in EXACT else (traced(*ROUNDED[name]), 1e-5)
