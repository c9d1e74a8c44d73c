"""A small request that keeps coming is served without Python, and must behave just as before."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.model import internals

X = np.arange(12, dtype=np.float32).reshape(2, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    def build():
        index, _ = tf1.placeholder(tf.int32, [], "index"), tf1.placeholder(tf.float32, [], "unused")
        x = tf1.placeholder(tf.float32, [None, 6], "x")
        tf.gather(x, index, name="row")
        tf.negative(x, name="negated")
        tf.fill([index], 1.0, name="ones")
        count = tf1.get_variable("count", initializer=0.0)
        tf.add(x, count, name="shifted")
        tf.identity(count.assign_add(1.0), name="step")

    return write_graph(tmp_path_factory.mktemp("graph") / "graph.pb", build)


def warmed(model, call):
    for _ in range(30):
        call()
    assert internals(model).shortcuts
    return call


def test_other_inputs_take_the_long_way(folder):
    model = tensorkiln.load(folder)
    serve = model.signatures["serving_default"]
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (X + 1, X[:1], X[::-1], np.asfortranarray(X), X.astype(">f4"), X.view(np.int32), X.tolist(), unaligned):
        warmed(model, lambda: serve(x=X))
        np.testing.assert_allclose(serve(x=x)["y"], np.asarray(x, np.float32) @ WEIGHTS, rtol=1e-6, strict=True)
    for inputs in ({}, {"z": X}, {"x": X, "z": X}, {"x": X.reshape(6, 2)}, {"x": X.ravel()}, {"x": X[None]}, [X]):
        with pytest.raises(errors.InvalidArgumentError):
            serve(inputs)


def test_each_shape_of_one_program_gets_the_shortcut_in_turn(folder):
    model = tensorkiln.load(folder)
    serve = model.signatures["serving_default"]
    inputs = [np.arange(6 * rows, dtype=np.float32).reshape(rows, 6) for rows in (2, 5, 0, 1)]
    for x in inputs:
        warmed(model, lambda x=x: serve(x=x))
        (shortcut,) = internals(model).shortcuts.values()
        np.testing.assert_array_equal(shortcut({"x": x})["y"], x @ WEIGHTS, strict=True)
        for other in inputs:
            assert other is x or shortcut({"x": other}) is None
            np.testing.assert_array_equal(serve(x=other)["y"], other @ WEIGHTS, strict=True)


def test_a_new_value_of_a_variable_and_closing_are_seen(folder):
    model = tensorkiln.load(folder)
    call = warmed(model, lambda: model.signatures["serving_default"](x=X)["y"])
    first = call()
    model.variables[next(iter(model.variables))] = WEIGHTS * 2
    for _ in range(30):
        np.testing.assert_array_equal(call(), X @ WEIGHTS * 2)
    np.testing.assert_array_equal(first, X @ WEIGHTS)
    model.close()
    with pytest.raises(errors.FailedPreconditionError):
        call()


def test_a_failed_check_raises_and_nothing_leaks(graph):
    model = tensorkiln.load(graph)
    feeds = {"unused": np.zeros((), np.float32), "x": X, "index": np.array(1, np.int32)}
    call = warmed(model, lambda: model.run(["negated:0", "row:0"], feeds))
    assert [x.tolist() for x in call()] == [(-X).tolist(), X[1].tolist()]
    with pytest.raises(errors.InvalidArgumentError, match="row"):
        model.run(["negated:0", "row:0"], feeds | {"index": np.array(2, np.int32)})

    (shortcut,), references = internals(model).shortcuts.values(), sys.getrefcount(X)
    tracemalloc.start()
    for index in range(4000):
        feeds["index"][...] = index % 4
        assert (shortcut(feeds) is None) == (index % 4 > 1)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert sys.getrefcount(X) == references


def test_an_input_that_decides_a_shape_is_heeded(graph):
    model = tensorkiln.load(graph, engine="compiled")
    for size in [3] * 30 + [4]:
        assert model.run("ones:0", {"index": np.array(size, np.int32)}).shape == (size,)


def test_readers_see_the_writes_of_other_threads_in_order(graph):
    model = tensorkiln.load(graph)
    model.variables["count"] = 0.0
    call = warmed(model, lambda: model.run("shifted:0", {"x": X}) - X)

    def read():
        seen = np.array([call() for _ in range(3000)]).reshape(3000, -1)
        return (seen == seen[:, :1]).all() and (np.diff(seen[:, 0]) >= 0).all()

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        for step in range(1, 100):
            assert model.run("step:0") == step == call()[0, 0]
    assert all(reader.result() for reader in readers)
