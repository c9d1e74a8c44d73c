"""Weights, compile-time constants, and errors that are found while tracing."""

import numpy as np
import pytest
from support.differential import floats
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln import errors
from tensorkiln.hlo.ir import Load
from tensorkiln.hlo.structure import Check
from tensorkiln.ops.symbolic import DataDependentError, NotCompilableError


def parameters(both):
    return [(str(x.type), x.weight) for x in both.backend.computations[-1].parameters]


def test_large_constants_and_unwritten_variables_are_weights():
    with twins() as both:
        fixed, updated = both.variable(floats(3, 40)), both.variable(floats(40))
        x = tf1.placeholder("float32", [40])
        large, splat = floats(2, 1, 40), tf.constant(np.full((5, 1, 1, 40), 2, np.float32))
        total = x + read(fixed, "float32") + large + splat + floats(40) + read(updated, "float32")
        with after(total):
            both.agree([total, raw.AssignAddVariableOp(resource=updated, value=x)], {x: floats(40)})
        assert parameters(both) == [
            ("f32[40]", False),
            ("ref<f32[40]>", False),
            ("f32[3,40]", True),
            ("f32[2,1,40]", True),
        ]


def test_a_written_variable_is_loaded_once():
    with twins() as both:
        variable = both.variable(1.0)
        value = read(variable, "float32")
        for _ in range(3):
            value = read(variable, "float32", raw.AssignAddVariableOp(resource=variable, value=value))
        both.agree(value)
        assert both.primitives().count(Load) == 1


def test_a_fed_shape_needs_one_program():
    with twins() as both:
        x, rows = tf1.placeholder("float32", [12]), tf1.placeholder("int32", [])
        sums = tf.reduce_sum(tf.reshape(x, [rows + 1, -1]), 1)
        for count in (1, 2, 1, 2):
            both.agree(sums, {x: floats(12, seed=count), rows: count})
        assert len(both.backend.computations) == 1


@pytest.mark.parametrize("grows", [False, True])
def test_a_variable_that_gives_a_shape_is_guarded(grows):
    with twins() as both:
        size = both.variable(2)
        numbers = tf.range(read(size, "int32"))
        with after(numbers):
            growth = raw.AssignAddVariableOp(resource=size, value=1)
        for _ in range(3):
            both.agree([numbers, growth] if grows else numbers)
            both.agree(growth)


def test_an_axis_that_depends_on_data_names_both_nodes():
    with twins() as both:
        x = tf1.placeholder("float32", [100], "data")
        numbers = tf.function(lambda x: tf.reduce_sum(x, tf.argmax(x) // 100, name="numbers"), autograph=False)(x)
        with pytest.raises(DataDependentError, match=r"node 'numbers' .* 'data:0'") as caught:
            both.ours(numbers, {x: floats(100)})
        assert caught.value.path == (numbers.op.name, "numbers")


def test_a_host_op_is_refused_by_name():
    with twins() as both:
        text = tf1.placeholder("string", [2])
        with pytest.raises(NotCompilableError, match=r"node 'found' .* runs in Python"):
            both.ours(tf.strings.regex_full_match(text, r"\Qa\E+", name="found"), {text: [b"a", b"b"]})


def test_a_host_op_on_shapes_runs_at_compile_time():
    with twins() as both:
        x = tf1.placeholder("float32")
        others = raw.ListDiff(x=tf.range(tf.rank(x)), y=[1]).out
        both.agree(tf.reduce_sum(x, others), {x: floats(2, 3, 4)})


def test_a_host_op_that_needs_the_executor_is_not_run_at_compile_time():
    with twins() as both:
        body = tf.function(lambda i, total: total + i).get_concrete_function(*[tf.TensorSpec([], tf.int32)] * 2)
        body.add_to_graph()
        loop = raw.For(start=0, limit=3, delta=1, input=[tf.constant(0)], body=body)
        for fetch in loop, raw.DenseCountSparseOutput(values=[1], weights=[2.0], binary_output=False):
            with pytest.raises(NotCompilableError, match=r"runs (only in the executor|in Python)"):
                both.ours(fetch)


def test_an_assertion_shows_its_data_unless_it_is_known_to_hold():
    with twins() as both:
        x = tf1.placeholder("int32", [None])
        pair = tf1.placeholder("int32", [2])
        both.agree(raw.Assert(condition=raw.Size(input=pair) > 1, data=["short", pair]), {pair: [1, 2]})
        assert Check not in both.primitives()
        with pytest.raises(errors.InvalidArgumentError, match=r"assertion failed: \[negative\] \[-1 2 3\.\.\.\]"):
            both.ours(raw.Assert(condition=x[0] > 0, data=["negative", x]), {x: [-1, 2, 3, 4]})


def test_an_assertion_comes_before_the_shape_error_that_waits_for_it():
    with twins() as both:
        x = tf1.placeholder("float32", [None])
        with after(raw.Assert(condition=tf.size(x) > 2, data=["short"], name="enough")):
            y = tf.add(x, floats(3), "misfit")
        both.both_fail(y, {x: floats(2)}, at="enough")
        both.both_fail(y, {x: floats(4)}, at="misfit")


def test_writes_before_a_shape_error_stay():
    with twins(native=True) as both:
        old, new, x = both.variable(1), handle("int32"), tf1.placeholder("float32")
        with after(raw.AssignAddVariableOp(resource=old, value=1), raw.AssignVariableOp(resource=new, value=7)):
            misfit = tf.add(x, floats(3), "misfit")
        with after(misfit):
            never = raw.AssignVariableOp(resource=new, value=[8, 9])
        both.both_fail(never, {x: floats(2)}, at="misfit")
        both.agree([read(old, "int32"), read(new, "int32")])


def test_an_error_in_code_that_never_runs_is_none():
    with twins() as both:
        x, trips, blank = tf1.placeholder("float32"), tf1.placeholder("int32", []), handle("float32")
        three = tf.constant(floats(3))
        (looped,) = counted(trips, lambda i, h: [raw.AddV2(x=h, y=three, name="misfit")], [x])
        chosen = tf.cond(trips > 0, lambda: raw.ReadVariableOp(resource=blank, dtype="float32"), lambda: x)
        both.agree([looped, chosen], {x: floats(2), trips: 0})
        both.both_fail(looped, {x: floats(2), trips: 1}, at="misfit")
        with pytest.raises(errors.FailedPreconditionError):
            both.ours(chosen, {x: floats(2), trips: 1})


def test_each_failing_branch_raises_its_own_error():
    with twins() as both:
        x, p = tf1.placeholder("float32"), tf1.placeholder("bool", [])
        three, four = tf.constant(floats(3)), tf.constant(floats(4))
        out = tf.cond(p, lambda: raw.AddV2(x=x, y=three, name="first"), lambda: raw.AddV2(x=x, y=four, name="second"))
        both.both_fail(out, {x: floats(2), p: True}, at="first")
        both.both_fail(out, {x: floats(2), p: False}, at="second")
