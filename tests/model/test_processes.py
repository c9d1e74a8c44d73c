"""A model in other processes: pickled, or inherited through a fork."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, tf1, write_graph, write_meta, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.model import internals

ENGINES = ["auto", "compiled", "dataflow"]


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    (folder / "words.txt").write_text("ash\n")
    module = tf.Module()
    module.total, module.seen = tf.Variable(1.0), tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    module.seen.insert("ash", 1)
    module.ids = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )

    def note(x):
        module.seen.insert("ash", tf.cast(x, tf.int32))
        return x

    functions = {
        "read": lambda x: module.total * tf.cast(module.ids.size() + module.seen.size(), tf.float32),
        "add": lambda x: module.total.assign_add(x),
        "note": note,
        "seeded": lambda x: tf.cond(x > 0, lambda: tf.random.uniform([], seed=1), lambda: x),
        "unseeded": lambda x: tf.random.uniform([]),
    }
    spec = tf.TensorSpec([], name="x")
    signatures = {name: tf.function(f, autograph=False).get_concrete_function(spec) for name, f in functions.items()}
    tf.saved_model.save(module, str(folder / "model"), signatures)
    return folder / "model"


def test_a_spawned_worker_takes_a_model_or_a_signature(tmp_path, monkeypatch):
    monkeypatch.chdir(write_saved_model(tmp_path / "model"))
    model = tensorkiln.load(".", threads=1)
    serve = model.signatures["serving_default"]
    serve(x=X)
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        by_key = pool.submit(serve, x=X).result(120)["y"]
        by_name = pool.submit(model.run, "StatefulPartitionedCall:0", {"serving_default_x": X}).result(120)
        with pytest.raises(errors.InvalidArgumentError, match="needs the input 'x'"):
            pool.submit(serve).result(120)
    np.testing.assert_array_equal([by_key, by_name], [X @ WEIGHTS] * 2)


def test_options_are_kept_and_a_model_is_loaded_once(original):
    model = tensorkiln.load(original, engine="dataflow", memory_limit=12345, custom_ops={"Mine": abs})
    model, add = copied((model, model.signatures["add"]))
    session = internals(model).session
    assert (session.engine, session.compiler.memory_limit, session.custom_ops) == ("dataflow", 12345, {"Mine": abs})
    add(x=2)
    assert model.variables["total/.ATTRIBUTES/VARIABLE_VALUE"] == 3
    model.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        pickle.dumps(model)


@pytest.mark.parametrize("engine", ["auto", "dataflow"])
@pytest.mark.parametrize(("signature", "harmless"), [("add", 0), ("note", 1), ("seeded", 0)])
def test_only_a_model_whose_state_has_changed_is_refused(original, engine, signature, harmless):
    model = tensorkiln.load(original, engine=engine)
    for name in ("read", "unseeded", signature):
        model.signatures[name](x=harmless)
    assert copied(model).signatures["read"](x=0) == {"output_0": 2}
    model.signatures[signature](x=5)
    for value in (model, model.signatures["read"]):
        with pytest.raises(errors.FailedPreconditionError, match=r"state differs.*save_checkpoint"):
            pickle.dumps(value)


def test_a_queue_and_a_first_value_are_state(tmp_path):
    def build():
        tf1.get_variable("w", initializer=1.0)
        tf.queue.FIFOQueue(5, tf.float32).enqueue(1.0, name="put")

    for op in ("put", "w/Assign"):
        copied(model := tensorkiln.load(write_graph(tmp_path / "graph.pb", build))).run(op)
        model.run(op)
        with pytest.raises(errors.FailedPreconditionError, match="state differs"):
            pickle.dumps(model)


@pytest.mark.parametrize("part", ["graph", "checkpoint", "assets"])
def test_changed_files_are_refused(original, tmp_path, part):
    folder = shutil.copytree(original, tmp_path / "model")
    pickled, other = pickle.dumps(tensorkiln.load(folder)), tensorkiln.load(folder)
    shutil.copytree(original, folder, dirs_exist_ok=True, copy_function=shutil.copy)
    pickle.loads(pickled)
    if part == "graph":
        write_saved_model(folder)
    elif part == "assets":
        (folder / "assets" / "words.txt").write_text("oak\n")
    else:
        other.signatures["add"](x=1)
        other.save_checkpoint(folder / "variables" / "variables")
    with pytest.raises(errors.FailedPreconditionError, match=f"have changed since it was loaded: its {part}"):
        pickle.loads(pickled)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickle_keeps_to_its_checkpoint(tmp_path, version):
    write_meta(tmp_path / "old", {"write_version": version})
    pickled = pickle.dumps(model := tensorkiln.load(tmp_path))
    model.variables["w"] = -WEIGHTS
    model.save_checkpoint(tmp_path / "new")
    np.testing.assert_array_equal(pickle.loads(pickled).variables["w"], WEIGHTS)
    np.testing.assert_array_equal(copied(tensorkiln.load(tmp_path)).variables["w"], -WEIGHTS)
    model.save_checkpoint(tmp_path / "old")
    with pytest.raises(errors.FailedPreconditionError, match="its checkpoint"):
        pickle.loads(pickled)


FORKING = """
import multiprocessing, sys, tensorkiln

def draw(_=None):
    return [x.tobytes() for x in model.run(["seeded:0", "uniform:0", "shuffled:0", "gamma:0"])]

model = tensorkiln.load(sys.argv[1], engine=sys.argv[2])
for _ in range(30):
    draw()
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    rows = pool.map(draw, range(3), chunksize=1)
print(*(len(set(column)) for column in zip(draw(), *rows)))
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_forked_workers_share_only_seeded_streams(tmp_path, engine):
    def build():
        tf.identity(tf.random.uniform([8], seed=1), "seeded")
        tf.identity(tf.random.uniform([8]), "uniform")
        tf.identity(tf.random.shuffle(tf.range(30)), "shuffled")
        tf.identity(tf.random.gamma([8], 2.0), "gamma")

    command = [sys.executable, "-c", FORKING, write_graph(tmp_path / "graph.pb", build), engine]
    assert subprocess.check_output(command, text=True, timeout=300).split() == ["1", "4", "4", "4"]
