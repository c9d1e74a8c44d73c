"""Queues of every kind, barriers, staging areas, accumulators and mutexes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.differential import floats
from support.engine_testing import Engine, Engines
from support.twins import raw, tf, tf1, twins
from tensorflow.python.ops import data_flow_ops

from tensorkiln import errors
from tensorkiln.model.changes import differences
from tensorkiln.ops.resources import Resources


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def assert_steps(steps, failing=(), waiting=()):
    """Runs the steps. Then each of `failing` fails as in TensorFlow, and each of `waiting` would block there."""
    engines = Engines(["auto", "dataflow"])
    for step in steps:
        engines.agree(step)
    for step in failing:
        engines.all_fail(step, at=".")
    for step in waiting:
        with pytest.raises(errors.UnimplementedError, match="cannot wait"):
            engines.engines["auto"].run(step)
    assert differences(engines.engines["auto"].session.compiler.resources, Resources())


def test_a_shuffled_queue_gives_tensorflows_order():
    queue = tf1.RandomShuffleQueue(30, 4, tf.int32, [[]], seed=5)
    fill, close = queue.enqueue_many([np.arange(20)]), queue.close()
    assert_steps([fill, queue.dequeue(), queue.dequeue_many(15), close, queue.dequeue_up_to(9)], [queue.dequeue()])


def test_a_priority_queue_breaks_ties_as_tensorflow_does():
    queue = tf1.PriorityQueue(30, [tf.int32], [[]])
    assert_steps([queue.enqueue_many([np.arange(20) * 7 % 5, np.arange(20)]), queue.dequeue(), queue.dequeue_many(17)])


def test_a_queue_behind_a_reference():
    handle = raw.FIFOQueue(component_types=[tf.int32], shapes=[[]])
    steps = [
        raw.QueueEnqueueMany(handle=handle, components=[[1, 2, 3]]),
        raw.QueueDequeue(handle=handle, component_types=[tf.int32]),
        raw.QueueSize(handle=handle),
    ]
    assert_steps(steps)


def test_a_barrier_gives_complete_elements_oldest_first():
    barrier = data_flow_ops.Barrier([tf.float32, tf.int32], [[2], []])
    sizes = [barrier.ready_size(), barrier.incomplete_size()]
    steps = [
        barrier.insert_many(0, ["a", "b"], floats(2, 2)),
        barrier.insert_many(1, ["d", "c"], [4, 3]),
        barrier.insert_many(0, ["c"], floats(1, 2)),
        barrier.insert_many(1, ["b"], [2]),
        sizes,
        barrier.take_many(2),
        barrier.close(),
        barrier.insert_many(1, ["a"], [1]),
        barrier.take_many(5, allow_small_batch=True),
        sizes,
    ]
    failing = [barrier.insert_many(1, ["new"], [1]), barrier.insert_many(1, ["d"], [1]), barrier.take_many(2)]
    assert_steps(steps, failing, [barrier.take_many(1)])


def test_a_staging_area_keeps_its_order():
    area = data_flow_ops.StagingArea([tf.float32, tf.string], capacity=2, memory_limit=400)
    puts = [area.put([tf.constant(floats(n)), tf.constant("x")]) for n in (1, 2, 3, 200)]
    steps = [puts[0], area.clear(), *puts[:2], area.peek(1), area.get(), area.size(), puts[2]]
    assert_steps(steps, [puts[3]], [puts[0], area.peek(2)])


@pytest.mark.parametrize("ordered", [False, True])
def test_a_keyed_staging_area_takes_and_gives_parts(ordered):
    area = data_flow_ops.MapStagingArea([tf.float32, tf.int32], ordered=ordered)

    def put(key, values, indices):
        return area.put(key, list(map(tf.constant, values)), indices)

    one, two, nine = (tf.constant(n, tf.int64) for n in (1, 2, 9))
    sizes = [area.size(), area.incomplete_size()]
    steps = [
        put(nine, [9.0, 9], [0, 1]),
        put(two, [2], [1]),
        sizes,
        put(two, [2.0], [0]),
        area.peek(nine),
        area.get(),
        area.get(nine, [1]),
        put(one, [1], [1]),
        sizes,
    ]
    assert_steps(steps, [area.get(nine, [1]), put(one, [1], [1])], [area.get(one)])


@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
def test_accumulators_drop_stale_gradients(reduction):
    dense = tf1.ConditionalAccumulator(tf.float32, [None], reduction_type=reduction)
    sparse = tf1.SparseConditionalAccumulator(tf.float32, [5, None], reduction_type=reduction)
    steps = [
        dense.set_global_step(3),
        *(dense.apply_grad(floats(2, seed=step), step) for step in (2, 3, 4)),
        dense.num_accumulated(),
        dense.take_grad(2),
        dense.apply_grad(floats(3), 4),
        sparse.apply_grad([0, 3], floats(2, 2), [5, 2]),
        sparse.apply_grad([1, 3, 4], floats(3, 2)),
        sparse.take_grad(1),
        sparse.apply_grad([0], floats(1, 2)),
        sparse.num_accumulated(),
    ]
    failing = [dense.apply_grad(floats(2), 9), dense.take_grad(0), sparse.apply_grad([5], floats(1, 2), local_step=9)]
    assert_steps(steps, failing, [dense.take_grad(2)])


def test_a_critical_section_keeps_other_requests_out_and_an_error_frees_it():
    counter, limit, section = tf1.Variable(0, use_resource=True), tf1.placeholder(tf.int32, []), tf.CriticalSection()

    def increment():
        old = counter.read_value()
        with tf.control_dependencies([tf.Assert(old < limit, [old])]):
            return counter.assign(old + 1)

    bump, engine = section.execute(increment), Engine("dataflow")
    engine.run(counter.initializer)
    with pytest.raises(errors.InvalidArgumentError):
        engine.run(bump, {limit: 0})
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: int(engine.run(bump, {limit: 99})[0]), range(60))
    assert sorted(counts) == list(range(1, 61))
