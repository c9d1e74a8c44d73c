"""Sizes that come from data, and shapes that change in loops and branches, within one program."""

import numpy as np
import pytest
from support.differential import floats
from support.twins import after, raw, read, tf, tf1, twins

from tensorkiln import errors
from tensorkiln.hlo.structure import SetSizes
from tensorkiln.ops.symbolic import NotCompilableError

both_ways = pytest.mark.parametrize("native", [False, True])


def count_above(x, threshold=0.0):
    return tf.reduce_sum(tf.cast(x > threshold, "int32"))


def with_positives(count, size=6):
    return np.abs(floats(size)) * np.where(np.arange(size) < count, 1, -1)


def growing_loop(trips, body, start, shapes):
    invariants = [tf.TensorShape(shape) for shape in [[], *shapes]]
    return tf1.while_loop(lambda i, *_: i < trips, lambda i, *s: [i + 1, *body(i, *s)], [0, *start], invariants)[1:]


def assert_one_program(both, results, calls):
    for feeds in calls:
        both.agree(results, feeds, tolerance=1e-4)
    assert len(both.backend.computations) == 1
    assert SetSizes in both.primitives()


@both_ways
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "complex64", "bool"])
def test_a_concat_in_a_loop(native, functional, dtype):
    with twins(native=native, functional=functional) as both:
        x, trips = tf1.placeholder("float32", [None, 3]), tf1.placeholder("int32", [])
        start = tf.cast(x, dtype)
        (y,) = growing_loop(trips, lambda i, y: [tf.concat([start, y[::-1]], 0)], [start], [[None, 3]])
        calls = [{x: floats(rows, 3), trips: n} for rows, n in [(2, 3), (1, 0), (0, 2), (5, 40), (1, 1)]]
        assert_one_program(both, [y, tf.shape(y)], calls)


def test_a_shape_from_data_in_a_body_that_is_lowered_twice():
    with twins() as both:
        x = tf1.placeholder("float32", [None, 6])

        def padded(row):
            kept = tf.boolean_mask(row, row > 0)
            return tf.pad(kept, [[0, 6 - tf.size(kept)]]) + tf.cast(tf.shape(kept), "float32")

        assert_one_program(both, tf.map_fn(padded, x), [{x: floats(rows, 6)} for rows in (3, 5)])


@both_ways
def test_attention_over_a_cache_that_grows(native):
    with twins(native=native) as both:
        x, trips = tf1.placeholder("float32", [None, 1, 8]), tf1.placeholder("int32", [])
        to_key, to_value = tf.constant(floats(8, 8)), tf.constant(floats(8, 8, seed=1))

        def step(i, token, keys, values):
            keys, values = tf.concat([keys, token @ to_key], 1), tf.concat([values, token @ to_value], 1)
            weights = tf.nn.softmax(tf.matmul(token, keys, transpose_b=True) / 8)
            return tf.tanh(weights @ values), keys, values

        empty = tf.zeros([tf.shape(x)[0], 0, 8])
        results = growing_loop(trips, step, [x, empty, empty], [[None, 1, 8], [None, None, 8], [None, None, 8]])
        assert_one_program(both, results, [{x: floats(b, 1, 8), trips: n} for b, n in [(2, 3), (1, 9), (3, 0), (0, 2)]])


@both_ways
def test_state_that_shrinks_in_nested_loops(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])

        def outer(rest, total):
            (doubled,) = growing_loop(2, lambda i, y: [tf.concat([y, y], 0)], [rest], [[None]])
            return rest[1:], total + tf.reduce_sum(tf.sort(doubled)[::2])

        shapes = [tf.TensorShape([None]), tf.TensorShape([])]
        results = tf1.while_loop(lambda rest, _: tf.size(rest) > 0, outer, [x, 0.0], shapes)
        assert_one_program(both, results, [{x: floats(n)} for n in (3, 0, 1, 20)])


@both_ways
def test_branches_of_different_shapes(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])
        by_data = tf.cond(count_above(x) > 2, lambda: tf.concat([x, x], 0), lambda: x[:1])
        by_size = tf.cond(tf.size(x) > 4, lambda: tf.concat([x, [1.0]], 0), lambda: tf.concat([x, [1.0, 2.0]], 0))
        calls = [{x: with_positives(count, size)} for count, size in [(3, 6), (1, 2), (0, 0), (4, 4)]]
        assert_one_program(both, [by_data * 2, tf.cumsum(by_size)], calls)


@both_ways
def test_sizes_that_are_computed_from_data(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])
        count = count_above(x)
        table = tf.fill([count, 2], 1.5) * tf.cast(tf.range(count), "float32")[:, None]
        results = [table, tf.matmul(table, table, transpose_b=True), tf.tile(x, [count]), tf.reduce_sum(table, 0)]
        assert_one_program(both, results, [{x: with_positives(count, 40)} for count in (3, 0, 1, 37)])


@both_ways
def test_a_stacked_list_of_a_length_from_data(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])
        items = tf.TensorArray("float32", 0, dynamic_size=True, element_shape=[])
        (items,) = tf1.while_loop(
            lambda a: a.size() < count_above(x),
            lambda a: [a.write(a.size(), x[a.size()])],
            [items],
            return_same_structure=True,
        )
        assert_one_program(both, tf.exp(items.stack()), [{x: with_positives(count)} for count in (2, 0, 6)])


@both_ways
def test_sizes_from_data_that_contradict_each_other_are_named(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])
        total = tf.add(tf.ones([count_above(x)]), x, name="total")
        both.agree(total, {x: with_positives(4, 4)})
        both.both_fail(total, {x: with_positives(3, 5)}, at="total")
        with pytest.raises(errors.InvalidArgumentError, match=r"\[3\] and \[5\]"):
            both.ours(total, {x: with_positives(3, 5)})
        assert len(both.backend.computations) == 1


@both_ways
def test_what_a_branch_needs_of_a_size_is_checked_only_there(native):
    with twins(native=native) as both:
        x = tf1.placeholder("float32", [None])
        found = tf.cast(tf.range(count_above(x)), "float32")
        result = tf.cond(tf.size(found) >= 3, lambda: tf.math.top_k(found, 3).values, lambda: tf.zeros([3]))
        assert_one_program(both, result, [{x: with_positives(count)} for count in (0, 5, 2, 3)])


def test_a_node_checks_a_size_that_it_has_made_itself():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        largest = tf.math.top_k(x[:3], count_above(x), name="largest").values
        both.agree(largest, {x: with_positives(2)})
        both.both_fail(largest, {x: with_positives(4)}, at="largest")


@both_ways
def test_a_late_size_of_one_is_broadcast_by_a_second_program(native):
    with twins(native=native) as both:
        x, y = tf1.placeholder("float32", [None]), tf1.placeholder("float32", [None])
        a, b = tf.boolean_mask(x, x > 0), tf.boolean_mask(y, y > 0)
        results = [tf.add(a, b, name="total"), tf.where(a[:, None] > 1, b[:, None], [1.0, 2.0]), tf.atan2(a, b)]
        for counts, programs in [((3, 3), 1), ((1, 1), 1), ((1, 4), 2), ((5, 1), 2), ((0, 1), 2), ((0, 0), 2)]:
            both.agree(results, {x: with_positives(counts[0]), y: with_positives(counts[1])})
            assert len(both.backend.computations) == programs


def test_an_unmet_assumption_is_a_refusal_and_never_a_wrong_answer():
    with twins(native=True) as both:
        x = tf1.placeholder("float32", [None])
        rows = tf.reshape(x, [count_above(x) - 2, 2], name="rows")
        both.agree(rows, {x: with_positives(5)})
        with pytest.raises(NotCompilableError, match=r"rows.*got -1"):
            both.ours(rows, {x: with_positives(1)})


def counting_calls(both):
    calls = both.variable(0)
    return calls, after(raw.AssignAddVariableOp(resource=calls, value=1))


@both_ways
def test_a_broadcast_that_follows_a_write_assumes_nothing(native):
    with twins(native=native) as both:
        x, (calls, counted) = tf1.placeholder("float32", [None]), counting_calls(both)
        with counted:
            ones = tf.ones([count_above(x)])
            results = [tf.add(ones, x, name="total"), ones * [1.0, 2.0, 3.0]]
        before = len(both.backend.computations)
        for count, size in (3, 3), (1, 5), (1, 1):
            both.agree(results, {x: with_positives(count, size)})
        with pytest.raises(errors.InvalidArgumentError, match=r"total.*\[3\] and \[5\]"):
            both.ours(results, {x: with_positives(3, 5)})
        assert len(both.backend.computations) == before + 1
        assert both.ours(read(calls, "int32")) == [4]


def test_no_assumption_follows_a_write():
    with twins() as both:
        x, (calls, counted) = tf1.placeholder("float32", [None]), counting_calls(both)
        with counted:
            rows = tf.reshape(x, [count_above(x) - 2, 2])
        with pytest.raises(NotCompilableError, match="after a write"):
            both.ours(rows, {x: with_positives(1)})
        assert both.ours(read(calls, "int32")) == [0]


def test_a_scatter_names_late_sizes_that_differ():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        result = tf.tensor_scatter_nd_update(x, tf.where(x > 0), tf.boolean_mask(x, x < 0), name="scatter")
        both.agree(result, {x: with_positives(3)})
        both.both_fail(result, {x: with_positives(2)}, at="scatter")


def test_a_negative_dense_shape_from_data_is_tensorflows_error():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        shape = tf.cast(x[:2], "int64")
        dense = tf.sparse.to_dense(tf.SparseTensor([[0, 0]], [1.0], tf.ensure_shape(shape, [2])), name="dense")
        both.agree(dense, {x: [2, 3]})
        both.both_fail(dense, {x: [2, -3]}, at="dense")


def test_a_size_that_is_reduced_from_an_open_shape_does_not_fix_it():
    with twins() as both:
        x = tf1.placeholder("string", [None, 1])
        crossed = tf.sparse.to_dense(tf.sparse.cross_hashed([x, x], 5))
        ones = tf.ones([tf.reduce_sum(tf.range(tf.size(x)))])
        assert_one_program(both, [crossed, ones], [{x: np.full((n, 1), b"a", object)} for n in (1, 3, 0, 4)])


@pytest.mark.parametrize("sizes", [(2**31 - 1, 2**31 - 1, 2**31 - 1), (2**16, 2**16, 2**3), (2**22, 2**21, 2**21)])
def test_sizes_from_data_cannot_overflow_or_pass_the_memory(sizes):
    with twins(native=True) as both:
        x = tf1.placeholder("float64", [None])
        dims = [tf.cast(tf.reduce_sum(x[i : i + 1]), "int32") for i in range(3)]
        result = tf.cumsum(tf.fill(dims, 1.0))
        both.agree(result, {x: [2, 3, 4]})
        with pytest.raises(errors.ResourceExhaustedError):
            both.ours(result, {x: sizes})
