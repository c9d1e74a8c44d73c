import numpy as np
import pytest
from support.differential import floats
from support.engine_testing import UNCOMPILED, Engines
from support.native import native
from support.twins import raw, tf, tf1, twins


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def agree(*fetches):
    Engines(UNCOMPILED).agree(fetches)


def hidden(value, dtype=tf.int32):
    """A constant of which TensorFlow's shape inference knows nothing."""
    return tf1.placeholder_with_default(tf.constant(value, dtype), None)


def traced(body):
    return tf.function(body).get_concrete_function()


@pytest.mark.parametrize("condition", [0, -2, 0.5, b"", b"0", [False], np.zeros(0, bool)], ids=repr)
def test_if_takes_any_condition(condition):
    branches = {"then_branch": traced(lambda: 1), "else_branch": traced(lambda: 2)}
    agree(raw.If(cond=hidden(condition, None), input=[], Tout=[tf.int32], **branches))


@pytest.mark.parametrize("index", [0, 1, 2, -1])
def test_case_takes_its_last_branch_for_a_bad_index(index):
    agree(
        raw.Case(branch_index=hidden(index), input=[], Tout=[tf.int32], branches=[traced(lambda: 1), traced(lambda: 2)])
    )


def of_vector(body):
    return tf.function(body, autograph=False).get_concrete_function(tf.TensorSpec([3]))


@native("If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile")
@native("PartitionedCall", "StatefulPartitionedCall", "FakeParam")
def test_compiled_calls_branches_and_loops():
    with twins() as both:
        x, index = tf1.placeholder("float32", [3]), tf1.placeholder("int32", [])
        grow, negate, is_small = map(of_vector, (lambda y: y * y + 1, lambda y: -y, lambda y: tf.reduce_sum(y) < 99))
        fake = of_vector(lambda y: raw.FakeParam(dtype=tf.float32, shape=[3]))
        given = {"input": [x], "Tout": [tf.float32]}
        fetches = [
            [call(args=[x], Tout=[tf.float32], f=grow) for call in (raw.PartitionedCall, raw.StatefulPartitionedCall)],
            [if_(cond=index, then_branch=grow, else_branch=negate, **given) for if_ in (raw.If, raw.StatelessIf)],
            [case(branch_index=index, branches=[grow, negate], **given) for case in (raw.Case, raw.StatelessCase)],
            [loop(input=[x], cond=is_small, body=grow) for loop in (raw.While, raw.StatelessWhile)],
            raw.If(cond=index < 9, then_branch=negate, else_branch=fake, **given),
        ]
        for taken in (0, 1):
            both.agree(fetches, {x: floats(3), index: taken})


@native("_ScalarPredicate")
def test_a_compiled_switch():
    with twins(functional=False) as both:
        x = tf1.placeholder("float32", [])
        result = tf1.cond(x > 0, lambda: x * 2, lambda: x - 1)
        for value in (1.5, -1.5):
            both.agree(result, {x: value})
