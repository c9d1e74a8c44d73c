"""Open sizes behave as the ints that they stand for, wherever their conditions hold."""

import itertools
import operator
import pickle
import random

import pytest

from tensorkiln.hlo import sizes
from tensorkiln.hlo.size_functions import predicate, size_function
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


def hold_for(conditions, values):
    return predicate(conditions.found.values())(values)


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
            results = computed(seed, A, B)
        assert hold_for(conditions, traced)
        for values in (x for x in itertools.product(range(8), repeat=2) if hold_for(conditions, x)):
            assert [value_of(size, values) for size in results] == computed(seed, *values)
            assert list(size_function(results)(values)) == computed(seed, *values)
            others += values != traced
    assert others > 1000


def test_equal_polynomials_need_no_condition():
    conditions = Conditions([4, 6])
    with recording(conditions):
        assert (A + 1) * (B - 2) == A * B - 2 * A + B - 2
        assert (4 * A + 2) // 2 - 2 * A == 1
        assert not identical((A, 1), (4, 1))
    assert not conditions.found


def test_exact_quotients():
    assert exact_quotient(6 * A * (B - 2), B - 2) == 6 * A
    assert exact_quotient(A * B + 1, B) is None
    assert exact_quotient(3 * A, 2) is None


GRID = [*itertools.product((0, 1, 2, 3, 4, 7, 12, 33), repeat=2), (1000, 3), (5, 4099)]
# Each on sizes, and on ints. The operands are never negative.
TOTAL_OPERATIONS = [
    (operator.add, operator.add),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda a, b: sizes.natural(a - b), lambda a, b: max(a - b, 0)),
    (lambda a, b: sizes.natural(sizes.minimum(a - 2, 5 - b) + 3), lambda a, b: max(min(a - 2, 5 - b) + 3, 0)),
    (lambda a, b: sizes.natural((2 * a - b - 1) // 3), lambda a, b: max((2 * a - b - 1) // 3, 0)),
    (lambda a, b: (a - b) % 4, lambda a, b: (a - b) % 4),
    (lambda a, b: -((a + 3 * b) // -6), lambda a, b: -((a + 3 * b) // -6)),
    (lambda a, b: a // 2, lambda a, b: a // 2),
    (lambda a, b: a // (b + 1), lambda a, b: a // (b + 1)),
    (lambda a, b: a % (b + 1), lambda a, b: a % (b + 1)),
    (lambda a, b: sizes.ceil_divide(a, b + 1), lambda a, b: -(-a // (b + 1))),
    (lambda a, b: sizes.round_up(a, 8), lambda a, b: -(-a // 8) * 8),
    (lambda a, b: sizes.even_piece(a + 1, b + 1), lambda a, b: -(-(a + 1) // -(-(a + 1) // (b + 1)))),
]


def random_sizes(seed):
    """Makes sizes, each with the ints that it stands for on the grid."""
    choose = random.Random(seed)
    made = [(A, [a for a, _ in GRID]), (B, [b for _, b in GRID]), *((n, [n] * len(GRID)) for n in (1, 6))]
    for _ in range(5):
        (on_sizes, on_ints), (a, xs), (b, ys) = (
            choose.choice(TOTAL_OPERATIONS),
            choose.choice(made[-3:]),
            choose.choice(made),
        )
        made.append((on_sizes(a, b), list(map(on_ints, xs, ys))))
        made.append(choose.choice(made[:2]))
    return made


def on_grid(size):
    return [value_of(size, values) for values in GRID]


def test_every_operation_gives_what_it_gives_on_ints():
    for seed in range(300):
        for size, expected in random_sizes(seed):
            assert on_grid(size) == expected, (seed, size)


def test_what_is_proved_holds_for_all_sizes():
    proofs = 0
    for seed in range(150):
        for (a, xs), (b, ys) in itertools.permutations(random_sizes(seed)[4::2], 2):
            if sizes.at_most(a, b):
                assert all(map(operator.le, xs, ys)), (a, b)
                proofs += 1
            assert all(map(operator.ge, on_grid(sizes.covering([a, b])), map(max, xs, ys))), (a, b)
            if b != 0 and (quotient := exact_quotient(a, b)) is not None:
                assert list(map(operator.mul, on_grid(quotient), ys)) == xs, (a, b)
            if b != 0:
                unit = sizes.common_factor(a, b)
                assert None not in (exact_quotient(a, unit), exact_quotient(b, unit)), (a, b)
    assert proofs > 300


def test_a_size_comes_back_from_its_text():
    for seed in range(300):
        for size, _ in random_sizes(seed):
            assert sizes.parse_size(sizes.size_text(size)) == size == pickle.loads(pickle.dumps(size))


def test_a_substitution_keeps_the_values():
    (first,) = sizes.atoms_in(A)
    for seed in range(100):
        for size, _ in random_sizes(seed):
            expected = [value_of(size, (2 * b + 1, b)) for _, b in GRID]
            assert on_grid(sizes.substituted(size, {first: 2 * B + 1})) == expected, size
