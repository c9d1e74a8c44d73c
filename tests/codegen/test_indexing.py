import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Lane, Quotient, ravel, unravel


def value_of(index, values):
    def atom_value(atom):
        return value_of(atom.numerator, values) // atom.divisor if isinstance(atom, Quotient) else values[atom]

    return index.offset + sum(factor * atom_value(atom) for atom, factor in index.terms.items())


def counter(count):
    return indexing.symbol(k.constant(0), count)


STEPS = st.lists(st.tuples(st.sampled_from(["+", "*", "//", "%", "add a counter"]), st.integers(-9, 24)), max_size=7)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(STEPS, st.randoms(use_true_random=False))
def test_simplified_indices_keep_their_values_and_bounds(steps, random):
    index, expected, values = indexing.ZERO, 0, {}
    for operation, number in [("add a counter", 17), *steps]:
        positive = abs(number) + 2
        if operation == "add a counter":
            new = counter(positive)
            values[next(iter(new.terms))] = value = random.randrange(positive)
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
