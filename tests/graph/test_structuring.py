"""Switch and Merge become If and While, which give TensorFlow's answers."""

from collections import Counter

import pytest
from support.engine_testing import UNCOMPILED, Engine, Engines, request
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln import ops
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.frames import PRIMITIVES
from tensorkiln.graph.nodes import callees_of
from tensorkiln.graph.structuring import Structurer
from tensorkiln.hlo.structure import While


@pytest.fixture(autouse=True)
def graph():
    with twins(functional=False):
        yield


def inputs():
    return tf1.placeholder(tf.bool, []), tf1.placeholder(tf.int32, []), tf1.placeholder(tf.float32, [2])


def structure(fetches, *feeds):
    """How many of each control-flow op there are after structuring, in all functions."""
    functions = [Structurer(ops.lookup, lambda error: None).structure(request(fetches, *feeds))]
    counts = Counter()
    for function in functions:
        for node in function.nodes.values():
            counts[node.op] += node.op in {"If", "While", "OptionalGetValue", *PRIMITIVES}
            functions += [callee.function for callee in callees_of(node)]
    return dict(+counts)


def agree_always(fetches, p, n, x, *setup):
    engines = Engines()
    for step in setup:
        engines.agree(step)
    for values in [(True, 3), (False, 2), (True, 0)]:
        engines.agree(fetches, dict(zip((p, n, x), (*values, [0.5, -2]))))


def test_each_cond_is_one_if_even_when_they_share_a_predicate():
    p, n, x = inputs()
    a, b = tf.cond(p, lambda: (x + 1, tf.reshape(x, [2, 1])), lambda: (x, tf.ones([2, 1])))
    out = [tf.cond(p, lambda: (a * 2, n), lambda: (x - a, n + 1)), b]
    assert structure(out, p, n, x) == {"If": 2}
    agree_always(out, p, n, x)


def test_branches_and_loops_nest_either_way():
    p, n, x = inputs()

    def step(i, h):
        return [tf.cond(i % 2 < 1, lambda: counted(i, lambda j, g: [g + x], [h])[0], lambda: -h)]

    out = tf.cond(p, lambda: counted(n, step, [x])[0], lambda: x)
    assert structure(out, p, n, x) == {"If": 2, "While": 2}
    agree_always(out, p, n, x)


def test_a_predicate_may_lie_deeper_or_less_deep_than_its_data():
    p, n, x = inputs()
    q = n > 0
    inner_predicate, inner_data = raw.Switch(data=q, pred=p)[1], raw.Switch(data=x, pred=p)[1]
    first, second = raw.Switch(data=x, pred=inner_predicate), raw.Switch(data=inner_data, pred=q)
    then = raw.Merge(inputs=[first[0] + 1, first[1] + 2])[0] * raw.Merge(inputs=[second[1] + 3, second[0] + 4])[0]
    out = raw.Merge(inputs=[then, raw.Switch(data=x, pred=p)[0]])
    assert structure(out, p, n, x) == {"If": 3}
    agree_always(out, p, n, x)


def test_a_gradient_gets_the_random_numbers_of_its_branch():
    p, n, x = inputs()

    def noisy():
        return tf.cond(n > 0, lambda: tf.tanh(x * tf.random.uniform([2], seed=1)), lambda: x * x)

    y = tf.cond(p, noisy, lambda: tf.exp(x))
    out = [y, tf.gradients(y * y, x)]
    assert structure(out, p, n, x).keys() == {"If", "OptionalGetValue"}
    agree_always(out, p, n, x)


def test_the_gradient_of_a_loop_with_a_branch_is_a_second_loop():
    p, n, x = inputs()
    (y,) = counted(n, lambda i, h: [tf.cond(p, lambda: tf.sin(h) * x, lambda: h + x)], [x])
    out = [y, tf.gradients(y, x)]
    assert structure(out, p, n, x)["While"] == 2
    agree_always(out, p, n, x)


def test_effects_in_conditions_and_untaken_targets_run_as_often_as_they_should():
    p, n, x = inputs()
    calls = handle(tf.int32)
    initializer = raw.AssignVariableOp(resource=calls, value=0)

    def condition(i):
        with after(tf.identity(i)):
            bump = raw.AssignAddVariableOp(resource=calls, value=1)
        with after(bump):
            return i < n

    count = tf1.while_loop(condition, lambda i: i + 1, [0], parallel_iterations=1)
    seen = read(calls, tf.int32, count)
    target = raw.AssignAddVariableOp(resource=calls, value=raw.Switch(data=seen, pred=p)[1])
    assert structure([seen, target], p, n, x) == {"If": 1, "While": 1}
    agree_always([seen, target], p, n, x, initializer)


def test_a_body_may_use_what_the_condition_computes():
    p, n, x = inputs()
    shared = []

    def condition(i, total):
        shared.append(i * i)
        return shared[0] < n

    out = tf1.while_loop(condition, lambda i, total: (i + 1, total + shared[0]), [0, 0])[1]
    assert structure(out, p, n, x) == {"While": 1}
    agree_always(out, p, n, x)


def test_state_that_condition_and_body_share_is_left_to_the_executor():
    shared = []

    def condition(i, total):
        shared.append(raw.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=i, maxval=99, seed=1, name="dice"))
        return i < 4

    out = tf1.while_loop(condition, lambda i, total: (i + 1, total * 3 + shared[0]), [0, 0], parallel_iterations=1)[1]
    Engines(UNCOMPILED).agree(out)
    with pytest.raises(UnimplementedError, match=r"dice.*both the condition and the body.*auto"):
        Engine("compiled").run(out)


def test_a_loop_is_compiled_even_if_the_rest_has_no_structure():
    p, n, x = inputs()
    choice = raw.Merge(inputs=[raw.Switch(data=x, pred=tf.equal(n, i))[1] + i for i in (0, 2, 3)], name="three")[0]
    (out,) = counted(n, lambda i, h: [h * 2], [choice])
    assert structure(out, p, n, x) == {"Switch": 3, "Merge": 1, "While": 1}
    engines = Engines(UNCOMPILED)
    engines.agree(out, {n: 3, x: [1, 2]})
    assert While in engines.engines["auto"].compiled_primitives()
    with pytest.raises(UnimplementedError, match=r"'three'.*two sides of one predicate"):
        Engine("compiled").run(out, {n: 3, x: [1, 2]})


def test_control_flow_inside_a_function_is_structured():
    from tensorflow.python.framework.function import Defun

    p, n, x = inputs()

    @Defun(tf.int32, tf.float32)
    def repeated(n, x):
        return counted(n, lambda i, h: [h + x], [x])[0]

    out = repeated(n, x)
    assert structure(out, p, n, x) == {"While": 1}
    agree_always(out, p, n, x)
