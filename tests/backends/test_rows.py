"""The routines on rows stay in bounds and agree with their definitions, whatever the data."""

import numpy as np
import pytest
from support.kernel_testing import guarded_backend

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, I64, STRING, U32, U64
from tensorkiln.hlo.passes.routines import expand_routines
from tensorkiln.hlo.routines.cycle_walking import WalkCycles
from tensorkiln.hlo.routines.edits import CountEdits
from tensorkiln.hlo.routines.isotonic import PoolViolators
from tensorkiln.hlo.routines.merging import MergeRows
from tensorkiln.hlo.routines.rows import CountRows, ExpandRows
from tensorkiln.hlo.routines.shuffling import Shuffle
from tensorkiln.hlo.routines.sparse_dot import SparseDot
from tensorkiln.hlo.routines.tensor_protos import WriteTensor


def test_rows_and_ends_out_of_range():
    def both(x):
        return [y for n in (0, 5, 43) for y in (*CountRows((x,), n).unpack(), ExpandRows((x,), n))]

    computation = hlo.trace(both, hlo.TensorType(I64, (12,)))
    run, random = guarded_backend().compile(computation).bind([], []), np.random.default_rng(0)
    for _ in range(30):
        x = random.integers(-2, random.integers(0, 60), 12)
        x[random.random(12) < 0.05] = random.choice([-(2**63), 2**63 - 1])
        for data in x, np.sort(x):
            np.testing.assert_equal(run([data], None), hlo.evaluate(computation, [data]))


@pytest.mark.parametrize(("width", "dtype", "outer"), [(1, I64, 0), (75, F16, 1)])
def test_a_sparse_product_drops_entries_out_of_range(width, dtype, outer):
    random = np.random.default_rng(0)
    indices = np.sort(random.integers(-1, 8, (3, 20, 2)), axis=1).reshape(-1, 2)
    indices[[7, 33], [0, 1]] = 2**62
    operands = [indices, *(random.integers(-5, 6, shape).astype(dtype) for shape in (60, (7, width)))]
    computation = hlo.trace(lambda *x: SparseDot(x, 6, outer), *(hlo.TensorType(x.dtype, x.shape) for x in operands))
    found = guarded_backend().compile(computation).bind([], [])(operands, None)
    np.testing.assert_equal(found, hlo.evaluate(computation, operands))


def assert_as_defined(routine, make_operands, trials=20):
    random = np.random.default_rng(0)
    computation = hlo.trace(
        lambda *x: routine(x).unpack(), *(hlo.TensorType(x.dtype, x.shape) for x in make_operands(random))
    )
    run = guarded_backend().compile(computation).bind([], [])
    for _ in range(trials):
        operands = make_operands(random)
        np.testing.assert_equal(run(operands, None), hlo.evaluate(computation, operands))


EXTREMES = np.array([-(2**63), -1, 0, 1, 2**63 - 1])


@pytest.mark.parametrize(("heights", "width"), [((9, 14), 2), ((0, 3), 1), ((3, 0), 1), ((4, 2), 0), ((5, 5), 70)])
def test_rows_in_any_order_merge(heights, width):
    assert_as_defined(MergeRows, lambda random: [random.choice(EXTREMES, (height, width)) for height in heights])


@pytest.mark.parametrize("sizes", [(200, 150), (0, 5), (5, 0)])
def test_edits_between_any_bounds(sizes):
    def side(random, size):
        starts, ends = random.integers(-size - 2, size + 2, (2, 30)) + np.array([[0], [size // 2]])
        starts[:3], ends[:3] = random.choice(EXTREMES, (2, 3))
        starts[3:9], ends[3:9] = 0, random.permutation([63, 64, 65, 127, 128, 129])
        return random.integers(0, random.choice([2, 4, 30]), size) << 40, starts, ends

    assert_as_defined(CountEdits, lambda random: [x for size in sizes for x in side(random, size)])


@pytest.mark.parametrize("dtype", [F16, F32])
def test_violators_that_are_not_finite(dtype):
    numbers = np.array([np.nan, np.inf, -np.inf, *np.linspace(-6e4, 6e4, 60)], dtype)
    assert_as_defined(PoolViolators, lambda random: [random.choice(numbers, (3, 300))])


@pytest.mark.parametrize("size", [1, 2, 500])
def test_a_shuffle_and_its_expansion(size):
    assert_as_defined(Shuffle, lambda random: [random.integers(0, 2**32, size, U32)])
    computation = hlo.trace(lambda draws: Shuffle((draws,)), hlo.TensorType(U32, (size,)))
    for draws in np.random.default_rng(0).integers(0, 2**32, size, U32), np.zeros(size, U32), np.ones(size, U32):
        np.testing.assert_equal(hlo.evaluate(expand_routines(computation), [draws]), hlo.evaluate(computation, [draws]))


def test_walks_from_indices_and_widths_out_of_range():
    def operands(random):
        lasts, widths = np.array([[0, 900, 70000, 2**64 - 1, 2**62], [0, 8, 3, 2**63, 31]], U64)
        return [random.integers(0, 2**64, 5, U64), lasts, widths, random.integers(0, 2**32, (5, 3), U32)]

    assert_as_defined(lambda x: WalkCycles(x, 40), operands, trials=3)


@pytest.mark.parametrize("lists_strings", [False, True])
def test_a_tensor_of_strings_is_written(lists_strings):
    def operands(random):
        return [np.array([random.bytes(n) for n in random.choice([0, 1, 127, 128, 20000], 6)], STRING).reshape(2, 3)]

    assert_as_defined(lambda x: WriteTensor(x, 7, 2, lists_strings), operands)
