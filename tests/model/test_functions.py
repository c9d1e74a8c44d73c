"""The object graph of a TF2 SavedModel: its functions, against `tf.saved_model.load`, and Keras 3's variables."""

import json
import pickle
import random
import shutil
from collections import namedtuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

import tensorkiln
from tensorkiln import errors
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.cli import main
from tensorkiln.formats import messages

Pair = namedtuple("Pair", "second first")
X = np.array([[1, 2], [3, 4]], np.float32)
MATRIX = tf.TensorSpec([None, 2])


def traced(function, *calls):
    function = tf.function(function, autograph=False)
    for args, kwargs in calls:
        function.get_concrete_function(*args, **kwargs)
    return function


def build(folder):
    (folder / "words.txt").write_text("a\nb\n")
    root, inner = tf.Module(), tf.Module()
    root.v, inner.v = tf.Variable([1.0, 2.0], name="v"), tf.Variable([5.0, 7.0], name="v")
    root.asset, offset = tf.saved_model.Asset(str(folder / "words.txt")), tf.constant([3.0, 4.0])
    words = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    root.table = tf.lookup.StaticHashTable(words, -1)
    root.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    root.counts.insert(["b"], tf.constant([9], tf.int64))
    root.__call__ = traced(
        lambda x, training=False, *, scale=2: x * root.v * scale + (1.0 if training else offset),
        ([MATRIX], {}),
        ([MATRIX, True], {}),
        ([MATRIX], {"scale": 3}),
    )
    root.kinds = traced(
        lambda x: tf.constant(x.dtype.name if tf.is_tensor(x) else "constant"),
        *(([x], {}) for x in (tf.TensorSpec([], tf.int32), tf.TensorSpec([]), tf.TensorSpec([], tf.string), 7)),
    )
    root.nests = traced(
        lambda d, *rest, **named: Pair([d["b"] - d["a"][0], None], {"z": rest[0].first, "y": (named["k"],)}),
        ([{"b": MATRIX, "a": [MATRIX, "text"]}, Pair(MATRIX, MATRIX)], {"k": MATRIX}),
    )
    root.look_up = traced(
        lambda keys: (root.table.lookup(keys), root.counts.lookup(keys), tf.io.read_file(root.asset)),
        ([tf.TensorSpec([None], tf.string)], {}),
    )
    root.composites = traced(
        lambda sparse, ragged: (sparse * 2, ragged + 1),
        ([tf.SparseTensorSpec([None, 3]), tf.RaggedTensorSpec([None, None, None], tf.int32)], {}),
    )
    root.bump = traced(lambda: (inner.v.assign_add([1.0, 1.0]), None)[1], ([], {}))
    root.spin = traced(lambda x: tf.while_loop(lambda x: x > 0, lambda x: [x * 1], [x]), ([tf.TensorSpec([])], {}))
    root.bare = tf.function(lambda x, n: x * n).get_concrete_function(MATRIX, 3)
    inner.__call__ = traced(lambda x: x + inner.v, ([tf.TensorSpec(None)], {}))
    root.layers = {"first": [inner]}
    return root


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions")
    tf.saved_model.save(build(path), str(path / "model"), signatures={})
    return path / "model"


@pytest.fixture(scope="module")
def both(folder):
    return tensorkiln.load(folder), tf.saved_model.load(str(folder))


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("__call__", [X], {}),
        ("__call__", [X.tolist(), True], {}),
        ("__call__", [], {"scale": 3, "x": X[:1]}),
        *(("kinds", [x], {}) for x in (7, 8, 9.0, np.int32(7), np.float32(7), "7", np.array(b"7"))),
        ("nests", [{"a": [X, "text"], "b": X * 5}, Pair(X + 1, X + 2)], {"k": X + 3}),
        ("look_up", [np.array(["b", "c", "a"])], {}),
        ("bare", [tf.constant(X)], {}),
    ],
)
def test_a_call_gives_what_tensorflow_gives(both, name, args, kwargs):
    found, expected = both[0].functions[name](*args, **kwargs), getattr(both[1], name)(*args, **kwargs)
    tf.nest.assert_same_structure(found, expected)
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        np.testing.assert_array_equal(ours, theirs)


def test_sparse_and_ragged_tensors_are_their_parts(both):
    ragged = tf.ragged.constant([[[1], []], [[2, 3]]])
    parts = [x.numpy() for x in (ragged.flat_values, *ragged.nested_row_splits)]
    fields = {"indices": [[0, 1]], "values": [4.0], "dense_shape": [1, 3]}
    for given in fields, tuple(fields.values()), tf.SparseTensor(**fields):
        sparse, (values, *splits) = both[0].functions["composites"](given, parts)
        assert (sparse.indices.tolist(), sparse.values.tolist(), values.tolist()) == ([[0, 1]], [8], [2, 3, 4])
        assert [x.tolist() for x in splits] == [[0, 2, 3], [0, 1, 1, 3]]


def test_arguments_that_fit_no_trace_are_explained(both):
    model = both[0]
    np.testing.assert_array_equal(model(X.astype(np.float64)), model(X))
    with pytest.raises(errors.InvalidArgumentError, match=r"scale=4.*it takes \(x=float32 \[\?, 2\], training=False"):
        model(X, scale=4)
    with pytest.raises(errors.InvalidArgumentError, match=r"not traced for \(x=float32 \[2\]"):
        model(X[0])
    with pytest.raises(errors.InvalidArgumentError, match="'__call__' has no argument 'mask'"):
        model(X, mask=None)
    with pytest.raises(KeyError, match="did you mean 'kinds'"):
        model.functions["kind"]
    with pytest.raises(errors.DeadlineExceededError):
        model.functions["spin"].run([1.0], timeout=0.05)


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_functions_share_the_state_that_a_checkpoint_keeps(folder, tmp_path, engine):
    model = tensorkiln.load(folder, engine=engine)
    assert "layers.first.0.__call__" in list(model.functions)
    assert pickle.loads(pickle.dumps(model.functions["layers.first.0"]))(0.0).tolist() == [5, 7]
    assert model.functions["bump"]() is None
    model.save_checkpoint(tmp_path / "bumped")
    assert tensorkiln.load(folder, checkpoint=tmp_path).functions["layers.first.0"](0.0).tolist() == [6, 8]


def test_a_model_that_was_loaded_and_saved_again_as_text(both, tmp_path):
    tf.saved_model.save(both[1], str(tmp_path))
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    (tmp_path / "saved_model.pbtxt").write_text(text_format.MessageToString(saved))
    (tmp_path / "saved_model.pb").unlink()
    ids, counts, text = tensorkiln.load(tmp_path).functions["look_up"](["b"])
    assert (ids.tolist(), counts.tolist(), text.item()) == ([1], [9], b"a\nb\n")


def test_the_commands_list_compile_and_run_functions(folder, tmp_path, capsys, monkeypatch):
    def command(*words):
        with pytest.raises(SystemExit) as caught:
            main([words[0], str(folder), *map(str, words[1:])])
        assert caught.value.code == 0, capsys.readouterr().err
        return capsys.readouterr().out

    assert "(x=float32 [?, 2], training=True, scale=2) -> float32 [?, 2]" in command("inspect", "--check")
    (trace,) = json.loads(command("inspect", "--json"))["saved_functions"]["nests"]
    assert list(trace["inputs"]) == ["d.a.0", "d.b", "rest.0.second", "rest.0.first", "k"]
    assert "__call__(): compiled" in command("compile", "--cache", tmp_path)
    command("compile", "--cache", tmp_path, "--function", "layers.first.0", "--shape", "x=?")
    monkeypatch.setattr(CpuBackend, "compile", lambda *_, **__: pytest.fail("it was compiled ahead"))
    assert "[[3. 5.]]" in command("run", "--cache", tmp_path, "--input", "x=[[1, 1]]", "--input", "training=true")
    assert "[6. 8.]" in command("run", "--cache", tmp_path, "--function", "layers.first.0", "--input", "x=[1, 1]")


def test_a_damaged_object_graph_fails_only_the_functions(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "saved_model.pb"
    saved = messages.SavedModel.FromString(path.read_bytes())
    whole, choices, failures = saved.meta_graphs[0].object_graph_bytes, random.Random(0), []
    for trial in range(30):
        damaged = bytearray(whole if trial else whole[:-3])
        for at in choices.sample(range(len(damaged)), 3):
            damaged[at] ^= 1 << choices.randrange(7)
        saved.meta_graphs[0].object_graph_bytes = bytes(damaged)
        path.write_bytes(saved.SerializeToString())
        model = tensorkiln.load(path, engine="dataflow")
        try:
            model(X), dict(model.functions)
        except errors.OpError as error:
            failures.append(type(error))
    assert failures[0] is errors.DataLossError
    assert errors.InternalError not in failures


def test_a_keras_3_model_keeps_its_variables(tmp_path):
    network = keras.Sequential([keras.Input([2]), keras.layers.Dense(3), keras.layers.Dense(3)])
    tf.saved_model.save(network, str(tmp_path / "model"))
    model = tensorkiln.load(tmp_path / "model")
    (y,) = model.signatures["serving_default"](inputs=X).values()
    np.testing.assert_allclose(y, network(X), atol=1e-5)
    assert len(model.variables) == 4
    bias = next(name for name in sorted(model.variables, reverse=True) if "bias" in name)
    model.variables[bias] = [1, 1, 1]
    model.save_checkpoint(tmp_path / "model/variables/variables")
    theirs = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](inputs=tf.constant(X))
    for after in theirs, tensorkiln.load(tmp_path / "model").signatures["serving_default"](inputs=X):
        np.testing.assert_allclose(after["output_0"], y + 1, atol=1e-5)
