import numpy as np
import pytest
from support.engine_testing import UNCOMPILED, Engines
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
