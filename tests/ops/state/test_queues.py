import numpy as np
import pytest
from support.engine_testing import UNCOMPILED, Engine, Engines
from support.twins import tf, tf1, twins

from tensorkiln import errors


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def test_a_queue_keeps_its_elements_between_requests_until_it_is_drained():
    queue = tf1.FIFOQueue(5, [tf.float32, tf.string], [[2], []], name="queue")
    steps = [
        queue.enqueue_many([np.ones((3, 2), np.float32), ["a", "b", "c"]]),
        queue.enqueue([[4.0, 5.0], "d"]),
        queue.size(),
        queue.dequeue(),
        queue.dequeue_many(0),
        queue.dequeue_many(2),
        queue.close(),
        queue.is_closed(),
        queue.dequeue_up_to(3),
    ]
    failing = [queue.dequeue(), queue.enqueue([[4.0, 5.0], "d"])]
    engines = Engines(UNCOMPILED)
    for step in steps:
        engines.agree(step)
    for step in failing:
        engines.all_fail(step, at="queue")


def test_a_padding_queue_pads_a_batch_to_its_longest_row():
    queue = tf1.PaddingFIFOQueue(5, [tf.int32], [[None, 1]])
    steps = [queue.enqueue([[[1]]]), queue.enqueue([[[2], [3]]]), queue.dequeue_many(2)]
    engines = Engines(UNCOMPILED)
    for step in steps:
        engines.agree(step)


def test_a_queue_op_raises_where_it_would_wait():
    queue = tf1.FIFOQueue(1, [tf.int32])
    for step in (queue.dequeue(), queue.enqueue_many([[1, 2]])):
        with pytest.raises(errors.UnimplementedError, match="cannot wait"):
            Engine("auto").run(step)
