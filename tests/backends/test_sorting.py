"""The sort and top-k kernels. Their tasks are run one by one in a random order, as threads might run them."""

import numpy as np
import pytest
from support.kernel_testing import FOREIGN, RUNNABLE, native, object_code

from tensorkiln import dtypes, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.cpu.kernels.sorting import sort_kernel, top_k_kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U32, U64
from tensorkiln.support.target import flushing_denormals

MARGIN, FILL = 256, 0xA5
REALS = sorted(dtypes.REALS, key=str)


def less(left, right, *_):
    return left < right


MAX_THREAD_BYTES = 1 << 20


def parameters(arrays):
    return [hlo.parameter(hlo.TensorType(x.dtype, x.shape)) for x in arrays]


def sort_of(arrays, comparator):
    result = hlo.sort(parameters(arrays), comparator)[0]
    return result.operands[0] if len(arrays) > 1 else result


def top_k_of(x, count):
    return hlo.top_k(*parameters([x]), count)[0].operands[0]


def build(instruction, target):
    kernel = (sort_kernel if instruction.opcode == "sort" else top_k_kernel)(instruction, target)
    stored = [storage.memory_dtype(x.dtype) for x in (*instruction.operands, *instruction.unpack())]
    functions = []
    for number, phase in enumerate(kernel.phases):
        with (
            k.function(f"phase{number}", [I64, I64, *map(k.pointer_to, [*stored, U8])]) as function,
            k.thread_memory(k.stack_array(U8, MAX_THREAD_BYTES)) as memory,
        ):
            phase.emit(function.parameters[2:], *function.parameters[:2])
        assert memory.size <= MAX_THREAD_BYTES
        functions.append(function)
    return kernel, functions


def compiled(instruction, target=RUNNABLE["host"]):
    """The kernel that `target` would get, compiled for this machine."""
    kernel, functions = build(instruction, target)
    calls, results = native(functions, RUNNABLE["host"]), instruction.unpack()

    def run(*arrays):
        sizes = [*(x.size * x.dtype.itemsize for x in results), kernel.scratch_bytes]
        buffers = [np.full(size + 2 * MARGIN, FILL, U8) for size in sizes]
        insides = [buffer[MARGIN:-MARGIN] for buffer in buffers]
        for phase, call in zip(kernel.phases, calls):
            for task in np.random.default_rng(0).permutation(phase.tasks).tolist():
                call(task, task + 1, *arrays, *insides)
        assert all((buffer[:MARGIN] == FILL).all() and (buffer[-MARGIN:] == FILL).all() for buffer in buffers)
        return [inside.view(x.dtype).reshape(x.shape) for inside, x in zip(insides, results)]

    return run


def assert_same_bits(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(a.view(dtypes.unsigned(a.dtype)), b.view(dtypes.unsigned(b.dtype)))


def assert_as_evaluated(instruction, cases, target=RUNNABLE["host"]):
    run = compiled(instruction, target)
    for arrays in cases:
        with flushing_denormals():
            wanted = hlo.evaluate(hlo.Computation(instruction.operands, instruction.unpack()), arrays)
        assert_same_bits(run(*arrays), wanted)


def positions(shape):
    return np.arange(np.prod(shape), dtype=I32).reshape(shape)


def key_sets(dtype, shape, nan=True):
    """Keys of any bits, of a narrow range with one outlier, and with special values, ties or an order of their own."""
    rng, size = np.random.default_rng(0), int(np.prod(shape))
    if dtype == BOOL:
        return [rng.random(shape) < 0.5]
    anything = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    extremes = [dtypes.lowest(dtype), dtypes.highest(dtype), 0, 1]
    if dtype in dtypes.FLOATS:
        info = dtypes.finfo(dtype)
        extremes += [-0.0, info.smallest_subnormal, -info.smallest_subnormal, -info.tiny] + [np.nan, -np.nan] * nan
        with np.errstate(invalid="ignore"):
            anything[np.isnan(anything) & (not nan)] = 0
    narrow = rng.uniform(100, 120, size).astype(dtype)
    narrow[size // 2] = dtypes.highest(dtype)
    rising = np.linspace(0, 120, size).astype(dtype)
    sets = [anything, narrow, rng.choice(np.array(extremes, dtype), size), rising, rising[::-1].copy()]
    sets += [np.full(size, value, dtype) for value in extremes[:2]]
    return [keys.reshape(shape) for keys in sets]


@pytest.mark.parametrize("dtype", [BOOL, *REALS], ids=str)
def test_every_dtype_sorts_as_the_evaluator_does(dtype):
    cases = [[keys, positions(keys.shape)] for keys in key_sets(dtype, (2, 203), nan=False)]
    assert_as_evaluated(sort_of(cases[0], less), cases)


@pytest.mark.parametrize(
    "comparator",
    [
        lambda _, __, a, b, *___: a > b,
        lambda _, __, a, b, *___: b > a,
        lambda _, __, a, b, *___: b < a,
        lambda a, b, c, d, *_: (a < b) | (hlo.equal(a, b) & (c > d)),
        lambda _, __, a, b, *___: abs(a) < abs(b),
        lambda *_: hlo.constant(False),
    ],
)
@pytest.mark.parametrize("shape", [(5, 1), (3, 37), (1, 4500)], ids=str)
def test_comparators_on_mixed_operands(comparator, shape):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape).astype(dtype) for dtype in (I8, F16, BOOL)] + [rng.normal(size=shape)]
    assert_as_evaluated(sort_of(arrays, comparator), [arrays])


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(F32, (3, length)) for length in (1, 2, 7, 16, 33, 128, 129, 12_288, 12_289)]
    + [(F32, (1, 600_001)), (F64, (2, 70_001)), (I16, (3, 40_000)), (U64, (1, 6_145)), (I64, (4, 21))],
    ids=str,
)
def test_rows_of_every_length_sort_stably_with_nan_last(dtype, shape):
    run = compiled(sort_of([np.empty(shape, dtype), positions(shape)], less))
    for keys in key_sets(dtype, shape):
        with flushing_denormals():
            order = np.argsort(keys, kind="stable")
        assert_same_bits(
            run(keys, positions(shape)), [np.take_along_axis(x, order, -1) for x in (keys, positions(shape))]
        )


@pytest.mark.parametrize("shape", [(40, 2), (17, 300), (1, 2049), (3, 8192), (1, 70_001)], ids=str)
def test_merging_is_stable_at_every_length(shape):
    keys = np.random.default_rng(0).integers(0, 5000, shape, I32)
    run = compiled(sort_of([keys], lambda a, b: a >> 4 < b >> 4))
    for x in (keys, np.sort(keys), -np.sort(keys)):
        assert_same_bits(run(x), [np.take_along_axis(x, np.argsort(x >> 4, kind="stable"), -1)])


@pytest.mark.parametrize(
    "comparator", [lambda a, b: hlo.constant(True), lambda a, b: (a * 40503 ^ b * 9973) & 255 < 99, lambda a, b: a < a]
)
@pytest.mark.parametrize("shape", [(9, 100), (1, 50_001)], ids=str)
def test_a_comparator_that_is_no_ordering_gives_a_permutation(comparator, shape):
    (found,) = compiled(sort_of([positions(shape)], comparator))(positions(shape))
    np.testing.assert_array_equal(np.sort(found), positions(shape))


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [(dtype, (2, 1001), 7) for dtype in REALS]
    + [(F32, (3, length), count) for length, count in [(1, 1), (9, 4), (64, 1), (300, 300), (5000, 50), (9000, 1500)]]
    + [(F32, (2, 100_003), 50), (F32, (1, 100_003), 9000), (F32, (1, 100_003), 100_003), (F64, (1, 70_000), 1500)]
    + [(U32, (1, 70_000), 1), (BF16, (1, 20_000), 20_000)],
    ids=str,
)
def test_top_k_is_the_evaluators(dtype, shape, count):
    assert_as_evaluated(top_k_of(np.empty(shape, dtype), count), [[keys] for keys in key_sets(dtype, shape)])


def one_of_each_kernel():
    long, short = np.empty((1, 70_000), F32), np.empty((3, 50), I64)
    return [top_k_of(long, 20), top_k_of(long, 70_000), sort_of([short], less), sort_of([short], lambda a, b: -a < -b)]


@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_kernels_compile_for_other_targets(target):
    for instruction in one_of_each_kernel():
        assert b"phase0" in object_code(build(instruction, target)[1], target)


@pytest.mark.parametrize("target", [FOREIGN["sse2"], FOREIGN["avx512"]], ids=["sse2", "avx512"])
def test_other_vector_widths_give_the_same_results(target):
    for instruction in one_of_each_kernel()[:3]:
        (operand,) = instruction.operands
        assert_as_evaluated(instruction, [[keys] for keys in key_sets(operand.dtype, operand.shape)], target)


def test_the_backend_runs_them_on_threads():
    keys = np.random.default_rng(0).integers(-500, 500, (1, 100_000)).astype(F32)
    arrays = [keys, positions(keys.shape)]
    x, payload = parameters(arrays)
    results = [*hlo.sort([x, payload], less), *hlo.sort([x, payload], lambda a, b, *_: -a > -b)]
    program = CpuBackend(threads=3).compile(hlo.Computation([x, payload], [*results, *hlo.top_k(x, 9)]))
    order = np.argsort(keys[0], kind="stable")
    wanted = [array[:, order] for array in arrays] * 2 + hlo.evaluate(hlo.Computation([x], hlo.top_k(x, 9)), [keys])
    assert_same_bits(program.bind([], [])(arrays, None), wanted)


@pytest.mark.parametrize("dtype", [BOOL, I8, F16, F32, F64], ids=str)
@pytest.mark.parametrize("key_dtype", [F32, I64], ids=str)
def test_a_lone_payload_of_any_size_keeps_its_bits(dtype, key_dtype):
    shape = (2, 13_001)
    payload, keys = key_sets(dtype, shape)[0], key_sets(key_dtype, shape, nan=False)[2]
    with flushing_denormals():
        order = np.argsort(keys, kind="stable")
    found = compiled(sort_of([payload, keys], lambda _, __, a, b: a < b))(payload, keys)
    assert_same_bits(found, [np.take_along_axis(x, order, -1) for x in (payload, keys)])
