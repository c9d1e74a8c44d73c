import numpy as np
import pytest
from support.differential import floats
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln.hlo.structure import Conditional
from tensorkiln.ops.symbolic import NotCompilableError

both_forms = pytest.mark.parametrize("functional", [True, False])


@both_forms
def test_predicates_and_trip_counts_do_not_specialise(functional):
    with twins(functional=functional, native=True) as both:
        trips = tf1.placeholder("int32", [])
        out = counted(trips, lambda i, total: [tf.cond(i % 3 < 1, lambda: total + trips, lambda: total * 2)], [1])
        for count in (0, 1, 7):
            both.agree(out, {trips: count})
        assert len(both.backend.computations) == 1


def test_a_predicate_known_from_shapes_lowers_only_its_branch():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        out = tf.cond(tf.size(x) > 2, lambda: tf.concat([x, x], 0), lambda: tf.reduce_sum(x))
        for size in (2, 3):
            both.agree(out, {x: floats(size)})
            assert Conditional not in both.primitives()


@both_forms
def test_what_a_loop_passes_on_stays_a_constant(functional):
    with twins(functional=functional) as both:
        x, trips = tf1.placeholder("float32", [None]), tf1.placeholder("int32", [])
        passed = tf.function(lambda shape: tf.identity(shape), autograph=False)

        def body(i, total, shape):
            return [total + tf.fill(shape, 2.0), passed(shape)]

        both.agree(counted(trips, body, [x, tf.shape(x)]), {x: floats(3), trips: 2})


def test_branches_that_agree_on_a_shape_keep_it_constant():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        shape = tf.cond(x[0] > 0, lambda: tf.shape(x), lambda: tf.shape(-x))
        both.agree(tf.ones(shape), {x: floats(100)})


@both_forms
def test_a_variable_is_read_again_after_a_branch_or_loop_wrote_it(functional):
    with twins(functional=functional, native=True) as both:
        variable, trips = both.variable(3), tf1.placeholder("int32", [])

        def body(i, seen):
            old = read(variable, "int32", i + 0, seen + 0)

            def triple():
                return read(variable, "int32", raw.AssignVariableOp(resource=variable, value=old * 3))

            return [seen + read(variable, "int32", tf.cond(i % 2 < 1, triple, lambda: old))]

        (seen,) = counted(trips, body, [read(variable, "int32")], parallel_iterations=1)
        out = [seen, read(variable, "int32", seen)]
        for count in (3, 0, 2):
            both.agree(out, {trips: count})


@pytest.mark.parametrize("condition", [0, -3, 0.25, [], [False]])
def test_if_takes_any_condition(condition):
    with twins() as both:
        p = tf1.placeholder(tf.constant(condition).dtype)
        then, otherwise = (
            tf.function(lambda k=k: tf.constant(k), autograph=False).get_concrete_function() for k in (1, 2)
        )
        then.add_to_graph()
        otherwise.add_to_graph()
        both.agree(raw.If(cond=p, input=[], Tout=["int32"], then_branch=then, else_branch=otherwise), {p: condition})


def test_case_sends_a_bad_index_to_its_last_branch():
    with twins() as both:
        index = tf1.placeholder("int32", [])
        out = tf.switch_case(index, [lambda k=k: index * k for k in range(3)])
        for value in (1, -1, 3):
            both.agree(out, {index: value})


def test_what_has_no_static_rank_is_refused():
    with twins() as both:
        p, x, blank = tf1.placeholder("bool", []), tf1.placeholder("float32", [None]), handle("float32")
        uneven = tf.cond(p, lambda: x, lambda: x[None], name="uneven")
        grown = counted(
            3, lambda i, y: [y[None]], [x], name="grown", shape_invariants=[tf.TensorShape([]), tf.TensorShape(None)]
        )
        lazy = tf.cond(p, lambda: read(blank, "float32", raw.AssignVariableOp(resource=blank, value=x)), lambda: x)
        for fetch, message in [
            (uneven, r"'uneven' .* f32\[2\] or f32\[1,2\]"),
            (grown, r"'grown' .* f32\[2\] or f32\[1,2\]"),
            (lazy, "initialises"),
        ]:
            with pytest.raises(NotCompilableError, match=message):
                both.ours(fetch, {p: True, x: floats(2)})


@both_forms
def test_gradients_with_shapes_that_the_graph_does_not_know(functional):
    """They keep the shapes of the forward tensors in lists, stacks and optionals."""
    with twins(functional=functional) as both:
        x, bias = tf1.placeholder("float32", [None, None]), tf1.placeholder("float32", [None])
        trips = tf1.placeholder("int32", [])
        (looped,) = counted(trips, lambda i, h: [tf.tanh(h * bias + x)], [x])
        chosen = tf.cond(trips > 2, lambda: tf.sin(x + bias) * bias, lambda: tf.reduce_sum(x * x, 0) + x)
        out = [*tf.gradients(looped, [x, bias]), *tf.gradients(chosen, [x, bias])]
        for count in (3, 0, 1):
            both.agree(out, {x: floats(2, 3), bias: floats(3), trips: count})
        assert len(both.backend.computations) == 1


def test_the_gradient_of_nested_branches():
    with twins() as both:
        x, bias, n = tf1.placeholder("float32"), tf1.placeholder("float32"), tf1.placeholder("int32", [])

        def inner():
            return tf.switch_case(n - 1, [lambda: tf.sin(x * bias), lambda: tf.exp(bias) * x, lambda: x / bias])

        out = tf.cond(n > 0, lambda: tf.cond(n < 4, inner, lambda: tf.tanh(x) + bias), lambda: tf.cos(bias) * x)
        gradients = tf.gradients(out, [x, bias])
        for value in range(5):
            both.agree(gradients, {x: floats(2, 3), bias: floats(3), n: value})


def test_a_fake_parameter_takes_the_shape_of_the_other_branch():
    with twins() as both:
        p, x = tf1.placeholder("bool", []), tf1.placeholder("float32", [None])
        kept = tf.cond(p, lambda: tf.exp(x), lambda: raw.FakeParam(dtype="float32", shape=[0]))
        out = tf.cond(p, lambda: kept * x, lambda: x)
        for value in (True, False):
            both.agree(out, {p: value, x: floats(3)})


def test_a_loop_variable_may_start_as_a_reference():
    with twins() as both:
        variable = both.variable(np.float32(2), reference=True)
        body = tf.function(lambda x: x * x, autograph=False).get_concrete_function(tf.TensorSpec([]))
        cond = tf.function(lambda x: x < 100, autograph=False).get_concrete_function(tf.TensorSpec([]))
        body.add_to_graph()
        cond.add_to_graph()
        with after(raw.AssignAdd(ref=variable, value=1.0)):
            both.agree(raw.While(input=[variable], cond=cond, body=body))
