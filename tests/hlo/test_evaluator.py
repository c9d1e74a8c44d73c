"""The evaluator is every backend's oracle, so here it meets hand-made answers and plain loops."""

import itertools
import time

import numpy as np
import pytest

from tensorkiln import hlo
from tensorkiln.dtypes import BF16, F16, F32, I8, I32, I64, U8
from tensorkiln.errors import DeadlineExceededError, OutOfRangeError
from tensorkiln.hlo import RefType, TensorType

NAN, INF = np.nan, np.inf
LOWEST = -(2**31)


def run(function, *arrays):
    computation = hlo.trace(function, *(TensorType(x.dtype, x.shape) for x in arrays))
    results = hlo.evaluate(computation, arrays)
    assert [TensorType(x.dtype, x.shape) for x in results] == [result.type for result in computation.results]
    return results


def ints(values):
    return np.array(values, I32)


def floats(values):
    return np.array(values, F32)


GRID = ints([[1, 2, 3], [4, 5, 6]])
ANSWERS = {
    "division truncates and is total": (hlo.divide, [ints([-7, 7, LOWEST]), ints([2, 0, -1])], [-3, 0, LOWEST]),
    "a remainder has the dividend's sign": (hlo.remainder, [ints([-7, 7, 7]), ints([2, -2, 0])], [-1, 1, 0]),
    "shift counts wrap": (lambda x, n: x >> n, [ints([-8, 8]), ints([1, 33])], [-4, 4]),
    "popcount sees the sign bit": (hlo.popcount, [np.array([-1, 5], I8)], [8, 2]),
    "halves round to even": (hlo.round_even, [floats([0.5, 1.5, -2.5])], [0, 2, -2]),
    "NaN wins a maximum": (hlo.maximum, [floats([NAN, 1]), floats([1, NAN])], [NAN, NAN]),
    "denormals are flushed": (hlo.multiply, [floats([1e-30]), floats([1e-10])], [0]),
    "f16 rounds at each step": (lambda x: x + 1 - x, [np.array([4096], F16)], [0]),
    "bf16 rounds at each step": (lambda x: hlo.convert(x + 1 - x, F32), [np.array([512], BF16)], [0]),
    "conversion saturates": (lambda x: hlo.convert(x, U8), [floats([NAN, -5, 2.9, INF])], [0, 0, 2, 255]),
    "conversion saturates at 2**63": (lambda x: hlo.convert(x, I64), [floats([2.0**63])], [2**63 - 1]),
    "logistic does not overflow": (hlo.logistic, [floats([-INF, 0, 200])], [0, 0.5, 1]),
    "padding spreads and crops": (lambda x: hlo.pad(x, 0, [-1], [1], [1]), [ints([1, 2, 3])], [0, 2, 0, 3, 0]),
    "a dynamic slice clamps": (lambda x: hlo.dynamic_slice(x, [-4, 9], [1, 2]), [GRID], [[2, 3]]),
    "an update clamps": (lambda x, y: hlo.dynamic_update_slice(x, y, [9]), [ints([1, 2]), ints([7])], [1, 7]),
    "a gather clamps": (lambda x, i: hlo.gather(x, [i], 1), [GRID, ints([-1, 7])], [[1, 3], [4, 6]]),
    "a gather from nothing": (lambda x, i: hlo.gather(x, [i]), [ints([]), ints([3])], [0]),
    "a scatter goes in order and drops": (
        lambda x, i, y: hlo.scatter(x, [i], y, lambda old, new: 10 * old + new),
        [ints([0, 0]), ints([1, -1, 1, 0, 2, 1]), ints([1, 2, 3, 4, 5, 6])],
        [4, 136],
    ),
    "an empty reduction": (hlo.reduce_max, [floats([])], -INF),
    "a reversed scan": (lambda x: hlo.scan(x, 1, lambda a, b: b + a, True), [GRID], [[6, 5, 3], [15, 11, 6]]),
    "windows go in order": (
        lambda x: hlo.reduce_window([x], [0], lambda a, b: 10 * a + b, [2, 2], None, [(0, 0), (1, 0)], [1, 2]),
        [GRID],
        [[205, 1346]],
    ),
    "top_k puts NaN first and keeps ties": (lambda x: hlo.top_k(x, 4)[1], [floats([1, 3, NAN, 3, 1])], [2, 1, 3, 0]),
    "strings join": (hlo.add, [np.array([b"a"], object), np.array([b"b"], object)], [b"ab"]),
    "lists fill with zeros and drop": (
        lambda x: hlo.list_to_tensor(
            hlo.list_set(hlo.list_resize(hlo.list_from_tensor(x), 1), 1, hlo.constant(9, I32)), 2
        ),
        [ints([7, 8])],
        [7, 0],
    ),
    "a bad index takes the last branch": (lambda i: hlo.switch(i, [lambda: i + 1, lambda: i * 2]), [ints(-4)], -8),
    "nested loops capture": (
        lambda n: hlo.for_loop(n, lambda i, total: hlo.for_loop(i, lambda j, t: t + j * n, [total]), [n * 0]),
        [ints(4)],
        16,
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_known_answers(name):
    function, arguments, expected = ANSWERS[name]
    (result,) = run(function, *arguments)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("length", [0, 1, 2, 7, 16, 37])
def test_sorting_is_stable_and_variadic_reductions_agree(length):
    keys = np.random.default_rng(length).integers(0, 4, (2, length), I32)

    def first_largest(a, i, b, j):
        wins = (a > b) | (hlo.equal(a, b) & (i < j))
        return hlo.select(wins, a, b), hlo.select(wins, i, j)

    def program(x):
        operands = [x, hlo.iota(I32, x.shape, 1)]
        return hlo.sort(operands, lambda a, b, *_: a > b)[1], hlo.reduce(operands, [-1, 99], [1], first_largest)[1]

    order, best = run(program, keys)
    np.testing.assert_array_equal(order, np.argsort(-keys, kind="stable"))
    np.testing.assert_array_equal(best, order[:, 0] if length else [99, 99])


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "spacing", "groups"),
    [(1, (0, 0), 1, 1, 1), (2, (2, 1), 2, 1, 2), (3, (-1, 4), 1, 3, 4), (1, (-2, -1), 1, 2, 1)],
)
def test_convolution_is_the_plain_sum(stride, padding, dilation, spacing, groups):
    rng, depth = np.random.default_rng(0), 4 // groups
    x, kernel = rng.integers(-5, 5, (2, 6, 4), I32), rng.integers(-5, 5, (3, depth, 8), I32)
    (result,) = run(lambda a, b: hlo.convolution(a, b, [stride], [padding], [dilation], [spacing], groups), x, kernel)
    expected = np.zeros_like(result)
    for place, tap, channel in itertools.product(range(result.shape[1]), range(3), range(8)):
        source, between = divmod(place * stride + tap * dilation - padding[0], spacing)
        if not between and 0 <= source < 6:
            expected[:, place, channel] += (
                x.reshape(2, 6, groups, depth)[:, source, channel * groups // 8] @ kernel[tap, :, channel]
            )
    assert result.any()
    np.testing.assert_array_equal(result, expected)


def test_a_load_sees_the_ref_as_it_was_and_writes_outlast_a_failure():
    def program(cell):
        before = hlo.load(cell)
        hlo.store(cell, before + 1)
        with hlo.origin(hlo.Origin("guard", "Assert")):
            hlo.check(before < 1, "saw ", before, error=OutOfRangeError)
        hlo.store(cell, hlo.load(cell) * 10)
        return before

    computation, cell = hlo.trace(program, RefType(TensorType(I32))), ints(0)
    assert (hlo.evaluate(computation, [cell]), cell) == ([0], 10)
    with pytest.raises(OutOfRangeError, match=r"'guard' \(Assert\): saw 10"):
        hlo.evaluate(computation, [cell])
    assert cell == 11


def test_an_endless_loop_stops_at_the_deadline():
    endless = hlo.trace(lambda x: hlo.while_loop(lambda y: y > 0, abs, [x]), TensorType(I32))
    with pytest.raises(DeadlineExceededError):
        hlo.evaluate(endless, [ints(1)], time.monotonic())


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = ~x
        return x

    assert run(chain, ints(3)) == [3]
