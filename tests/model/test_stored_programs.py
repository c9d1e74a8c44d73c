"""A request that an earlier load compiled comes back from the disk without being lowered, but only where it fits."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln.bridge import lowering
from tensorkiln.formats import model_files


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def lowerings(monkeypatch):
    calls, lower = [], lowering.lower_open
    monkeypatch.setattr(lowering, "lower_open", lambda *given, **named: calls.append(1) or lower(*given, **named))
    return calls


def load(path):
    return tensorkiln.load(path, engine="compiled")


def serve(model, x=X):
    return model.signatures["serving_default"](x=x)["y"]


def test_a_second_load_lowers_nothing_for_any_shape(tmp_path, lowerings):
    folder = write_saved_model(tmp_path / "model")
    serve(load(folder))
    lowerings.clear()
    model = load(folder)
    np.testing.assert_array_equal(serve(model, X + 1), (X + 1) @ WEIGHTS)
    model.variables[next(iter(model.variables))] = -WEIGHTS
    np.testing.assert_array_equal(serve(model), X @ -WEIGHTS)
    for x in (np.tile(X, (3, 1)), X):
        np.testing.assert_array_equal(serve(model, x), x @ -WEIGHTS)
    assert not lowerings


def test_a_warm_start_imports_no_part_of_the_compiler(tmp_path):
    script = f"""
import sys, tensorkiln
tensorkiln.load(sys.argv[1]).signatures["serving_default"](x={X.tolist()})
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, write_saved_model(tmp_path / "model")]
    cold, warm = ({*subprocess.check_output(command, text=True, timeout=600).split()} for _ in range(2))
    parts = {
        f"tensorkiln.{name}"
        for name in ("bridge.tracer", "runtime.executor", "hlo.passes.rewriting", "codegen.schedule", "ops.registry")
    } | {"google.protobuf"}
    assert parts <= cold and not parts & warm


def test_a_load_that_parsed_nothing_serves_new_requests_once_its_files_are_gone(tmp_path):
    folder = write_saved_model(tmp_path / "model")
    first = load(folder)
    serve(first)
    model = load(folder)
    shutil.rmtree(folder)
    assert model.signatures["serving_default"].inputs["x"].dtype is np.dtype(np.float32)
    assert list(model.variables) == list(first.variables)
    np.testing.assert_array_equal(model.signatures["serving_default"](x=X[:1])["y"], X[:1] @ WEIGHTS)
    model.save_checkpoint(tmp_path / "saved")
    assert tf.train.list_variables(str(tmp_path / "saved"))


def test_a_graph_that_is_malformed_is_refused_every_time(tmp_path):
    (path := tmp_path / "graph.pbtxt").write_text('node { name: "a" op: "NoOp" }\n' * 2)
    for _ in range(2):
        with pytest.raises(tensorkiln.errors.DataLossError, match="two nodes are named 'a'"):
            load(path)


def test_a_file_that_changes_while_it_is_read_leaves_no_wrong_entry(tmp_path, monkeypatch):
    path, read = tmp_path / "graph.pb", model_files.read_model

    def write(value):
        path.write_bytes(write_graph(tmp_path / "new.pb", lambda: tf.constant(value, name="y")).read_bytes())

    write([1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(model_files, "read_model", lambda *given: write([3, 4, 5]) or read(*given))
        with pytest.raises(tensorkiln.errors.DataLossError, match="changed while"):
            load(path)
    write([1, 2])
    assert load(path).run("y:0").tolist() == [1, 2]


def test_the_same_graph_with_another_checkpoint(tmp_path):
    first, second = write_saved_model(tmp_path / "first"), write_saved_model(tmp_path / "second", scale=2.0)
    (second / "saved_model.pb").write_bytes((first / "saved_model.pb").read_bytes())
    serve(load(first))
    np.testing.assert_array_equal(serve(load(second)), X @ WEIGHTS * 2)


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_changed_constant_is_another_graph(tmp_path, lowerings, size):
    def build(last):
        table = np.arange(size, dtype=np.float32)
        table[-1] = last
        table = tf.constant(table)
        tf.add(tf1.placeholder(tf.float32, [], "x") * table, table[-1], name="y")

    for last, is_known in ((5, False), (7, False), (5, True)):
        lowerings.clear()
        path = write_graph(tmp_path / "graph.pb", lambda last=last: build(last))
        y = load(path).run("y:0", {"x:0": 2.0})
        np.testing.assert_array_equal(y, np.array([*range(size - 1), last]) * 2 + last)
        assert bool(lowerings) != is_known


def test_a_feed_that_sets_a_shape_is_checked(tmp_path):
    path = write_graph(tmp_path / "graph.pb", lambda: tf.fill([tf1.placeholder(tf.int32, [], "n")], 1.0, name="y"))
    for sizes in ([2], [3, 2], [2, 4, 2]):
        model = load(path)
        assert [model.run("y:0", {"n:0": n}).tolist() for n in sizes] == [[1.0] * n for n in sizes]


def test_a_variable_of_an_open_shape_needs_no_lowering_either(tmp_path, lowerings):
    def build():
        kept = tf.Variable([0.0], shape=[None], name="kept")
        tf.group(kept.assign(tf.concat([kept, tf1.placeholder(tf.float32, [None], "x")], 0)), name="append")
        tf.negative(kept, name="negated")

    path = write_graph(tmp_path / "graph.pb", build)
    for start, is_known in ([1.0], False), ([2.0, 3.0], True):
        lowerings.clear()
        model = load(path)
        model.variables["kept"] = start
        model.run("append", {"x": start})
        assert model.run("negated:0").tolist() == [-x for x in start] * 2
        assert bool(lowerings) != is_known


def test_the_order_of_the_feeds_does_not_matter(tmp_path, lowerings):
    path = write_graph(tmp_path / "g.pb", lambda: tf.subtract(*(tf1.placeholder(tf.int32, [], x) for x in "ab"), "y"))
    assert load(path).run("y:0", {"a": 5, "b": 3}) == load(path).run("y:0", {"b": 3, "a": 5}) == 2
    assert len(lowerings) == 1


def test_variables_are_updated_and_their_shapes_checked(tmp_path):
    def build():
        total = tf.Variable([0.0], shape=[None], name="total")
        tf.group(total.assign(tf1.placeholder(tf.float32, [None], "start")), name="reset")
        tf.identity(total.assign(total * 2.0), name="step")

    path = write_graph(tmp_path / "graph.pb", build)
    for start in ([1.0, 2.0], [3.0, 4.0], [1.0, 2.0, 3.0]):
        model = load(path)
        with pytest.raises(tensorkiln.errors.FailedPreconditionError):
            model.run("step:0")
        model.run("reset", {"start:0": start})
        assert [model.run("step:0").tolist() for _ in range(2)] == [[x * k for x in start] for k in (2, 4)]
        assert model.variables["total"].tolist() == [x * 4 for x in start]


@pytest.mark.parametrize("seed", [0, 5])
def test_only_seeded_streams_repeat(tmp_path, seed):
    path = write_graph(
        tmp_path / "graph.pb", lambda: tf.raw_ops.RandomUniform(shape=[8], dtype=tf.float32, seed=seed, name="y")
    )
    first, second = ([model.run("y:0").tolist() for _ in range(2)] for model in (load(path), load(path)))
    assert (first == second) == bool(seed)
    assert second[0] != second[1]


def test_damaged_entries_are_rebuilt(tmp_path, cache, lowerings):
    folder = write_saved_model(tmp_path / "model")
    serve(load(folder))
    for entry in (cache / "tensorkiln").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3] + b"abc")
    for is_known in (False, True):
        lowerings.clear()
        np.testing.assert_array_equal(serve(load(folder)), X @ WEIGHTS)
        assert bool(lowerings) != is_known
