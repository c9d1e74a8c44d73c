"""Timeouts and Ctrl-C. Each loop here is endless, so a test that ends has stopped it."""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import large_graphs
import numpy as np
import pytest
from saved_files import tf, tf1, write_graph

import tensorkiln
from tensorkiln import errors

FOREVER = {"n": np.inf}


def build():
    """Each loop runs n times."""
    n, counter = tf1.placeholder(tf.float64, [], "n"), tf1.get_variable("counter", [], tf.int64)

    def loop(name, step, state):
        steps = tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, step(x)), [tf.zeros([], tf.float64), state])
        tf.identity(steps[1], name)

    def fresh_list(x):
        items = tf.raw_ops.TensorListReserve(element_shape=[1 << 10], num_elements=x, element_dtype=tf.float32)
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=0, item=tf.ones([1 << 10]))
        return tf.raw_ops.TensorListLength(input_handle=items)

    loop("light", lambda x: x + 1, 0)
    loop("heavy", lambda x: tf.tanh(x @ x), tf.eye(256))
    loop("nested", lambda x: tf.while_loop(lambda y: y < x + 3, lambda y: y + 1, [x])[0], 0)
    loop("lists", fresh_list, 1 << 14)
    loop("writing", lambda x: counter.assign_add(1), tf.zeros([], tf.int64))
    tf.identity(counter.assign_add(1), "write")
    tf.identity(counter + 0, "read")


@pytest.fixture(scope="module", params=["auto", "compiled", "dataflow"])
def model(request, tmp_path_factory):
    with tensorkiln.load(write_graph(tmp_path_factory.mktemp("loops") / "g.pb", build), engine=request.param) as model:
        model.variables["counter"] = 0
        yield model


@pytest.mark.parametrize("loop", ["light:0", "heavy:0", "nested:0", "lists:0"])
def test_a_timeout_and_ctrl_c_leave_the_model_usable(model, loop):
    usual = model.run(loop, {"n": 2})
    with pytest.raises(errors.DeadlineExceededError):
        model.run(loop, FOREVER, timeout=0.05)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        model.run(loop, FOREVER)
    np.testing.assert_array_equal(model.run(loop, {"n": 2}), usual)


def test_ctrl_c_leaves_no_lock_held(model):
    model.run("writing:0", {"n": 1})
    with ThreadPoolExecutor(1) as other:
        for number in range(5):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.01 * number, _thread.interrupt_main).start()
                model.run("writing:0", FOREVER)
            assert other.submit(model.run, "write:0", timeout=60).result() == model.variables["counter"]


@pytest.mark.parametrize("fetch", ["write:0", "read:0", "writing:0"])
def test_a_timeout_ends_the_wait_for_another_threads_lock(model, fetch):
    with ThreadPoolExecutor(1) as other, model._requests.session.resources.lock:
        model.variables["counter"] = 0
        with pytest.raises(errors.DeadlineExceededError):
            other.submit(model.run, fetch, {"n": 1}, timeout=0.05).result()


def test_a_timeout_stops_a_long_compilation_but_not_every_time(tmp_path):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "varied_chain", 600)
    model = tensorkiln.load(path, engine="compiled")
    model._requests.session.programs._grace._seconds = 0.01
    messages, results = [], []
    while not results:
        try:
            results.append(model.run("y:0", {"x": large_graphs.X}, timeout=0.001))
        except errors.DeadlineExceededError as error:
            messages.append(str(error))
    assert any("while it was compiled" in message for message in messages)
    np.testing.assert_allclose(results[0], expected, atol=1e-4)
