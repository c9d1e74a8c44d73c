"""Tables in whole models. `ops/state/test_tables.py` compares each op with TensorFlow."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import tf1, write_graph

import tensorkiln
from tensorkiln import errors

raw = tf.raw_ops
NUMBERS, TEXTS = tf.TensorSpec([None], tf.int64, "x"), tf.TensorSpec([None], tf.string, "x")
WORDS = np.array([b"w%d" % (7 * n) * (n % 5 + 1) for n in range(30_000)], object)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("tables"), tf.Module()
    (folder / "words.txt").write_bytes(b"\n".join(WORDS))
    file = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    module.ids = tf.lookup.StaticHashTable(file, -1)
    module.names = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "none")
    module.names.insert(tf.constant([-1], tf.int64), ["saved"])
    module.dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -1, -2, initial_num_buckets=4)

    def churn(x):
        def step(i, found):
            key = x[i, None]
            before = tf.reshape(module.names.lookup(key), [1])
            tf.cond(x[i] < 0, lambda: module.names.remove(-key), lambda: module.names.insert(key, before + "+"))
            return i + 1, found + tf.cast(tf.not_equal(before[0], "none"), tf.int64)

        return tf.while_loop(lambda i, _: i < tf.size(x), step, (0, tf.constant(0, tf.int64)))[1]

    def fill(x):
        module.dense.insert(x, tf.fill(tf.shape(x), module.dense.size()))
        return module.dense.size()

    def checked_insert(x):
        module.names.insert(x[:1], ["first"])
        with tf.control_dependencies([tf.debugging.assert_positive(x)]):
            module.names.insert(x, tf.fill(tf.shape(x), "second"))
        return x

    functions = {
        "ids": (module.ids.lookup, TEXTS),
        "names": (module.names.lookup, NUMBERS),
        "dense": (module.dense.lookup, NUMBERS),
        "churn": (churn, NUMBERS),
        "fill": (fill, NUMBERS),
        "checked_insert": (checked_insert, NUMBERS),
    }
    signatures = {
        name: tf.function(lambda x, f=f: {"y": f(x)}, autograph=False).get_concrete_function(spec)
        for name, (f, spec) in functions.items()
    }
    tf.saved_model.save(module, str(folder / "model"), signatures)
    return folder / "model"


def call(model, name, x):
    return model.signatures[name](x=x)["y"]


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_a_vocabulary_file_of_several_pieces(folder, engine):
    found = call(tensorkiln.load(folder, engine=engine), "ids", [*WORDS, b"", b"w", WORDS[3] + b"\0"])
    assert found.tolist() == [*range(len(WORDS)), -1, -1, -1]


def test_a_table_grows_and_shrinks_in_a_loop_and_its_branches(folder):
    ours, theirs = tensorkiln.load(folder, engine="compiled"), tf.saved_model.load(str(folder))
    for keys in np.random.default_rng(0).integers(-200, 400, (2, 1500)):
        assert call(ours, "churn", keys) == call(theirs, "churn", keys).numpy()
    keys = np.arange(-1, 400)
    assert call(ours, "names", keys).tolist() == call(theirs, "names", keys).numpy().tolist()


def test_a_failed_check_keeps_only_the_insertions_before_it(folder):
    model = tensorkiln.load(folder, engine="compiled")
    with pytest.raises(errors.InvalidArgumentError):
        call(model, "checked_insert", [5, 0])
    assert call(model, "names", [5, 0]).tolist() == [b"first", b"none"]


def test_readers_see_whole_insertions_while_the_table_grows(folder):
    """The keys also share one bucket in TensorFlow's layout."""
    model, keys = tensorkiln.load(folder, engine="compiled"), np.arange(100_000).reshape(20, -1) << 32

    def read():
        while not writing.done():
            found = call(model, "dense", keys.ravel()).reshape(keys.shape)
            assert (found == found[:, :1]).all()

    with ThreadPoolExecutor(3) as pool:
        call(model, "dense", [0])
        writing = pool.submit(lambda: [call(model, "fill", row) for row in keys])
        for reading in [pool.submit(read), pool.submit(read)]:
            reading.result()
    assert writing.result()[-1] == keys.size
    assert call(model, "dense", keys[:, 7]).tolist() == list(range(0, keys.size, keys.shape[1]))


def test_a_table_cannot_outgrow_the_memory_limit(folder):
    model = tensorkiln.load(folder, engine="compiled", memory_limit=1 << 20)
    with pytest.raises(errors.ResourceExhaustedError):
        for start in range(0, 100_000, 1000):
            size = call(model, "fill", np.arange(start, start + 1000))
    assert call(model, "dense", [size - 1, size]).tolist() == [size - 1000, -1]


def test_a_warm_start_neither_lowers_nor_loads_llvm(folder, tmp_path):
    calls = 'print([model.signatures[name](x=[x])["y"].item() for name, x in [("ids", "w7w7"), ("names", -1)]])'
    exec(calls, {"model": tensorkiln.load(folder, cache=tmp_path / "cache")})
    script = f"""
import sys, tensorkiln
from tensorkiln.runtime.compiler import Compiler
model = tensorkiln.load({str(folder)!r}, cache={str(tmp_path / "cache")!r})
del Compiler.lower
{calls}
assert "llvmlite.binding" not in sys.modules
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=False)
    assert (done.returncode, done.stdout) == (0, "[1, b'saved']\n"), done.stderr


@pytest.fixture
def graph(tmp_path):
    def build():
        types = {"key_dtype": tf.int64, "value_dtype": tf.int64}
        keys, table = tf1.placeholder(tf.int64, [None], "x"), raw.HashTableV2(**types, name="table")
        for name, handle in ("", table), ("old_", raw.HashTable(**types)):
            initialize, find = (
                (raw.InitializeTable, raw.LookupTableFind) if name else (raw.InitializeTableV2, raw.LookupTableFindV2)
            )
            initialize(table_handle=handle, keys=keys, values=keys * 2, name=f"{name}init")
            find(table_handle=handle, keys=keys, default_value=np.int64(-1), name=f"{name}y")
        raw.DestroyResourceOp(resource=table, name="destroy")
        raw.AssignVariableOp(resource=table, value=keys, name="overwrite")
        raw.ReadVariableOp(resource=table, dtype=tf.int64, name="peek")

    return tensorkiln.load(write_graph(tmp_path / "graph.pb", build))


@pytest.mark.parametrize("form", ["", "old_"])
def test_a_program_follows_the_initialisation_of_its_table(graph, form):
    with pytest.raises(errors.FailedPreconditionError, match="not initialized"):
        graph.run(f"{form}y:0", {"x": [1]})
    graph.run(f"{form}init", {"x": [1, 2]})
    for _ in range(4):
        assert graph.run(f"{form}y:0", {"x": [2, 3]}).tolist() == [4, -1]
    if not form:
        graph.run("destroy")
        graph.run("init", {"x": [3]})
        assert graph.run("y:0", {"x": [2, 3]}).tolist() == [-1, 6]


@pytest.mark.parametrize("fetch", ["overwrite", "peek:0", "table:0"])
def test_a_table_is_no_variable(graph, fetch):
    graph.run("init", {"x": [1]})
    with pytest.raises(errors.InvalidArgumentError, match="resource"):
        graph.run(fetch, {"x": [1]})
