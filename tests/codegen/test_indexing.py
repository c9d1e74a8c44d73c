import math
import operator
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Lane, Quotient, ravel, unravel
from tensorkiln.hlo.sizes import is_fixed, symbol
from tensorkiln.hlo.sizes import value_of as size_value

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def value_of(index, values, sizes=()):
    def atom_value(atom):
        if not isinstance(atom, Quotient):
            return values[atom]
        numerator = value_of(atom.numerator, values, sizes)
        assert numerator >= 0
        return numerator // size_value(atom.divisor, sizes)

    terms = (size_value(factor, sizes) * atom_value(atom) for atom, factor in index.terms.items())
    return size_value(index.offset, sizes) + sum(terms)


def counter(count):
    return indexing.symbol(k.constant(0), count)


STEPS = st.lists(st.tuples(st.sampled_from(["+", "*", "//", "%", "add a counter"]), st.integers(-9, 24)), max_size=7)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(STEPS, st.randoms(use_true_random=False))
def test_simplified_indices_keep_their_values_and_bounds(steps, choose):
    index, expected, values = indexing.ZERO, 0, {}
    for operation, number in [("add a counter", 17), *steps]:
        positive = abs(number) + 2
        if operation == "add a counter":
            new = counter(positive)
            values[next(iter(new.terms))] = value = choose.randrange(positive)
            index, expected = index + new, expected + value
        elif operation in "+*":
            index, expected = (x + number if operation == "+" else x * number for x in (index, expected))
        else:
            index, expected = (x // positive if operation == "//" else x % positive for x in (index, expected))
        assert value_of(index, values) == expected
        assert index.low <= expected <= index.high


def test_a_reshape_and_its_inverse_leave_no_division():
    shape = (5, 3, 7, 2)
    flat = counter(math.prod(shape))
    assert ravel(unravel(flat, shape), shape) == flat


def test_lanes_stay_adjacent_within_a_row_that_they_divide():
    _, column = unravel(counter(96) * 8 + indexing.lanes(8), (12, 64))
    assert column.without_lanes()[1].terms == {Lane(8): 1}


OPEN = [symbol(0), symbol(1), symbol(0) + 1, 2 * symbol(1), symbol(0) * symbol(1), symbol(1) // 2 + 1, 2, 3, 8]


def test_indices_with_open_factors_keep_their_values_and_bounds():
    decided = 0
    for seed in range(600):
        choose = random.Random(seed)
        sizes, index, expected, values = (choose.randint(1, 9), choose.randint(1, 9)), indexing.ZERO, 0, {}
        for operation in ["count", *choose.choices(["count", "count", "+", "-", "*", "reverse", "//", "%"], k=6)]:
            size = choose.choice(OPEN)
            number = size_value(size, sizes)
            if operation == "count":
                new = counter(size)
                values[next(iter(new.terms))] = value = choose.choice([0, number - 1, choose.randrange(number)])
                index, expected = index * size + new, expected * number + value
            elif operation == "reverse":
                index, expected = index * -1 + size, number - expected
            elif operation in "+-*" or expected >= 0 or is_fixed(size):  # An open size divides nothing negative.
                index, expected = OPERATORS[operation](index, size), OPERATORS[operation](expected, number)
            assert value_of(index, values, sizes) == expected, seed
            assert size_value(index.low, sizes) <= expected <= size_value(index.high, sizes), seed
            decided += operation in ("//", "%") and len(list(index.nested())) == 1
    assert decided > 100


def test_a_reshape_of_open_sizes_leaves_no_division():
    shape = (symbol(0), symbol(1) + 1, 3, symbol(2))
    position = tuple(map(counter, shape))
    assert unravel(ravel(position, shape), shape) == position


def test_a_vector_stays_in_its_row_where_the_sizes_are_sums():
    with k.function("test", []):
        images, height, width = symbol(0), symbol(1) + 2, 3 * symbol(2) + 6
        column = indexing.vector_start(k.constant(0), width, 8) + indexing.lanes(8)
        position = unravel(counter(images * height) * width + column, (images, height, width))
    assert [index.lanes for index in position] == [1, 1, 8]
    assert position[2] == column
