"""Open sizes behave as the ints that they stand for, wherever their conditions hold."""

import itertools
import operator
import random

import pytest

from tensorkiln.hlo.sizes import Conditions, exact_quotient, identical, recording, symbol, value_of

A, B = symbol(0), symbol(1)

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, max, min),
    lambda a, b: a // (b or 1),
    lambda a, b: a % (b or 1),
    lambda a, b: -(-a // 2) + abs(b),
    lambda a, b: a if a == b else 3,
    lambda a, b: int(a <= b) + int(a > 2),
    lambda a, b: len({a, b}),
    lambda a, b: len(range(a % 3)) + b,
    lambda a, b: int(a / 2) * b,
]


def computed(seed, a, b):
    choose, values = random.Random(seed), [a, b, a, b, 2, -3]
    for _ in range(4):
        values.append(choose.choice(OPERATIONS)(choose.choice(values), choose.choice(values)))
    return values


@pytest.mark.parametrize("traced", [(5, 3), (2, 2), (1, 6)])
def test_a_trace_is_right_wherever_its_conditions_hold(traced):
    others = 0
    for seed in range(200):
        conditions = Conditions(traced)
        with recording(conditions):
            sizes = computed(seed, A, B)
        assert conditions.hold_for(traced)
        for values in filter(conditions.hold_for, itertools.product(range(1, 8), repeat=2)):
            assert [value_of(size, values) for size in sizes] == computed(seed, *values)
            others += values != traced
    assert others > 1000


def test_equal_polynomials_need_no_condition():
    conditions = Conditions([4, 6])
    with recording(conditions):
        assert (A + 1) * (B - 2) == A * B - 2 * A + B - 2
        assert (4 * A + 2) // 2 - 2 * A == 1
        assert not identical((A, 1), (4, 1))
    assert not conditions.outcomes


def test_exact_quotients():
    assert exact_quotient(6 * A * (B - 2), B - 2) == 6 * A
    assert exact_quotient(A * B + 1, B) is None
    assert exact_quotient(3 * A, 2) is None
