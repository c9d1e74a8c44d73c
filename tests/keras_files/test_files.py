"""Keras's formats, old and odd files among them, and what the rest of the product does with one."""

import json
import pickle
import sys
import zipfile

import h5py
import numpy as np
import pytest
from support.differential import floats
from support.keras_files import (
    DENSE,
    KERNEL,
    ROWS,
    archive_members,
    entry,
    functional,
    sequential,
    write_archive,
    write_dense,
    write_h5,
)
from support.keras_testing import assert_close, evaluating, keras_of, randomize, save

import tensorkiln
from tensorkiln import errors

STEPS = floats(2, 5, 3)
both_lines = pytest.mark.parametrize("line", [2, 3])


def network(line):
    layers = keras_of(line).layers
    chain = [layers.Conv1D(4, 2), layers.BatchNormalization(), layers.LSTM(3), layers.Dense(2, name="out")]
    model = keras_of(line).Sequential([layers.InputLayer((5, 3), name="steps"), *chain])
    randomize(model)
    return model


@both_lines
def test_json_takes_its_weights_from_any_kind_of_file(line, tmp_path):
    model = network(line)
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    (tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(tmp_path / "apart.weights.h5")
    for weights in ("apart.weights.h5", save(model, tmp_path / "whole.h5"), save(model, tmp_path / "whole.keras")):
        assert_close(evaluating(tmp_path / "model.json", checkpoint=tmp_path / weights)(STEPS), model(STEPS))
    with pytest.raises(errors.FailedPreconditionError, match=r"model\.json.*no weights.*`checkpoint`"):
        tensorkiln.load(tmp_path / "model.json")
    with pytest.raises(errors.InvalidArgumentError, match=r"apart\.weights\.h5.*no architecture.*`checkpoint`"):
        tensorkiln.load(tmp_path / "apart.weights.h5")


@both_lines
def test_state_lasts_from_call_to_call_and_through_a_checkpoint(line, tmp_path):
    keras = keras_of(line)
    x = keras.Input([None, 3], batch_size=2)
    model = keras.Model(x, keras.layers.Bidirectional(keras.layers.LSTM(2, stateful=True))(x))
    loaded = tensorkiln.load(path := save(model, tmp_path / "model.keras"), engine="compiled")
    for steps in (STEPS, STEPS[:, :2]):
        assert_close(loaded(steps), model(steps))
    with pytest.raises(errors.FailedPreconditionError, match="state_0"):
        pickle.dumps(loaded)
    loaded.save_checkpoint(tmp_path / "later")
    assert_close(evaluating(path, checkpoint=tmp_path / "later")(STEPS), model(STEPS))


@both_lines
def test_a_call_takes_and_returns_what_keras_does(line, tmp_path):
    keras = keras_of(line)
    a, b = keras.Input([5, 3], name="first"), keras.Input([5, 3], name="second")
    y, state = keras.layers.GRU(2, return_state=True, name="gru")(keras.layers.Subtract()([a, b]))
    model = keras.Model({"z": a, "y": b}, {"pair": [y, state], "again": keras.layers.ReLU(name="relu")(a)})
    loaded, given = evaluating(save(model, tmp_path / "model.keras")), {"z": STEPS, "y": -STEPS}
    signature = loaded.signatures["serving_default"]
    assert (sorted(signature.inputs), sorted(signature.outputs)) == (["first", "second"], ["gru", "gru_1", "relu"])
    found, expected = loaded(given, training=False), model(given)
    for ours, theirs in zip([found["again"], *found["pair"]], [expected["again"], *expected["pair"]], strict=True):
        assert_close(ours, theirs)
    assert_close(loaded({"first": STEPS, "second": -STEPS})["again"], expected["again"])
    with pytest.raises(errors.InvalidArgumentError, match="list of 2 inputs"):
        loaded(STEPS)
    with pytest.raises(errors.UnimplementedError, match="training=False"):
        loaded(given, training=True)


def test_weights_are_variables_and_the_model_pickles(tmp_path):
    model = tensorkiln.load(write_dense(tmp_path / "model.hdf5"))
    assert list(model.variables) == ["dense/kernel"]
    assert_close(pickle.loads(pickle.dumps(model))(ROWS), ROWS @ KERNEL)
    model.variables["dense/kernel"] = -KERNEL
    assert_close(model.signatures["serving_default"](inputs=ROWS)["dense"], -ROWS @ KERNEL)
    pickled = pickle.dumps(tensorkiln.load(tmp_path / "model.hdf5"))
    write_h5(tmp_path / "model.hdf5", sequential(DENSE), {"dense": [2 * KERNEL]})
    with pytest.raises(errors.FailedPreconditionError, match="have changed"):
        pickle.loads(pickled)


def test_an_archive_may_be_from_windows_compressed_unpacked_or_misnamed(tmp_path):
    members = archive_members(sequential(DENSE), {"_layer_checkpoint_dependencies\\dense": [KERNEL]}, "2.13.1")
    write_archive(tmp_path / "download", members, zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(tmp_path / "download") as archive:
        archive.extractall(tmp_path / "folder")
    for path in (tmp_path / "download", tmp_path / "folder", write_dense(tmp_path / "old.keras")):
        assert_close(evaluating(path)(ROWS), ROWS @ KERNEL)


def test_a_vocabulary_from_windows(tmp_path):
    lookup = entry("StringLookup", batch_input_shape=[None], dtype="int64", vocabulary="C:\\words.txt")
    members = archive_members(sequential(entry("InputLayer", batch_input_shape=[None], dtype="string"), lookup), {})
    members["assets\\layers\\string_lookup\\vocabulary.txt"] = "[UNK]\r\ncafé\r\ntea".encode("cp1252")
    assert evaluating(write_archive(tmp_path / "m.keras", members))(["tea", "café", "milk"]).tolist() == [2, 1, 0]
    del members["assets\\layers\\string_lookup\\vocabulary.txt"]
    with pytest.raises(errors.NotFoundError, match=r"'stringlookup'.*does not hold its vocabulary"):
        tensorkiln.load(write_archive(tmp_path / "m.keras", members))


def test_chunked_names_and_layers_that_were_numbered_otherwise(tmp_path):
    path = write_h5(tmp_path / "model.h5", sequential(entry("Dropout"), DENSE), {"dropout_7": [], "dense_7": [KERNEL]})
    with h5py.File(path, "a") as file:
        attrs = file["model_weights"].attrs
        attrs["layer_names0"], attrs["layer_names1"] = np.split(attrs.pop("layer_names"), 2)
    assert_close(evaluating(path)(ROWS), ROWS @ KERNEL)


def test_a_sequential_that_was_built_by_its_first_call(tmp_path):
    dense = entry("Dense", units=2, use_bias=False)
    model = evaluating(write_h5(tmp_path / "flat.h5", sequential(entry("Flatten"), dense), {"dense": [KERNEL]}))
    assert_close(model(ROWS[:, None, :, None]), ROWS @ KERNEL)
    config = {"class_name": "Sequential", "config": {"layers": [dense], "build_input_shape": [32, 3]}}
    assert_close(evaluating(write_h5(tmp_path / "batch.h5", config, {"dense": [KERNEL]}))(ROWS), ROWS @ KERNEL)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers(kind, tmp_path):
    """Keras converts such weights when it loads them into a plain layer, which is the reference."""
    keras, gates = keras_of(2), 4 if kind == "LSTM" else 3
    weights = {"rnn": [floats(3, 2 * gates), floats(2, 2 * gates, seed=1), floats(4 * gates)]}
    config = sequential(entry(f"CuDNN{kind}", name="rnn", units=2, batch_input_shape=[None, 5, 3]))
    path = write_h5(tmp_path / "model.h5", config, weights)
    plain = keras.Sequential([getattr(keras.layers, kind)(2, input_shape=(5, 3))])
    plain.load_weights(path)
    assert_close(evaluating(path)(STEPS), plain(STEPS))


def test_theano_convolves_where_tensorflow_correlates(tmp_path):
    config = sequential(entry("Conv1D", filters=1, kernel_size=[3], use_bias=False, batch_input_shape=[None, 5, 1]))
    path = write_h5(tmp_path / "model.h5", config, {"conv1d": [KERNEL[:, :1, None]]}, backend="theano")
    assert_close(evaluating(path)(STEPS[:1, :, :1])[0, :, 0], np.convolve(STEPS[0, :, 0], KERNEL[:, 0], "valid"))


def test_a_recurrent_layer_hands_its_mask_on_before_keras_3_16(tmp_path):
    """Keras 2, which does the same, is the reference."""
    layers, padded = keras_of(2).layers, STEPS * np.float32([1, 1, 0, 1, 0])[:, None]
    chain = [layers.Masking(input_shape=(5, 3)), layers.GRU(2, return_sequences=True), layers.GRU(2)]
    path = save(model := keras_of(2).Sequential(chain), tmp_path / "model.h5")
    with h5py.File(path, "a") as file:
        file.attrs["keras_version"] = "3.15.1"
    assert_close(evaluating(path)(padded), model(padded))


def test_monte_carlo_dropout(tmp_path):
    config = functional([None, 1000], (entry("Dropout", rate=0.75), {"training": True}))
    y = evaluating(write_h5(tmp_path / "model.h5", config, {}))(np.ones((1, 1000)))
    assert set(y.flat) == {0, 4}
    assert 0.6 < y.mean() < 1.4


def test_op_layers_from_before_tensorflow_2_4(tmp_path):
    def op_layer(kind, constants, **attrs):
        node_def = {"op": kind, "attr": {"T": {"type": "DT_FLOAT"}, **attrs}}
        return entry("TensorFlowOpLayer", name=kind, node_def=node_def, constants=constants), {}

    config = functional(
        [None, 3],
        op_layer("Sub", {"0": 1.0}),
        op_layer("MirrorPad", {"1": [[0, 0], [1, 0]]}, mode={"s": "UkVGTEVDVA=="}, Tpaddings={"type": "DT_INT32"}),
        op_layer("MatrixDiag", {}),
    )
    model = evaluating(write_h5(tmp_path / "model.h5", config, {}, version="2.2.4-tf"))
    assert_close(model(ROWS), (1 - ROWS)[:, [1, 0, 1, 2], None] * np.eye(4, dtype=np.float32))
    assert [x.shape for x in model.signatures["serving_default"].outputs.values()] == [(None, 4, 4)]


def test_the_merge_layer_of_keras_2_0(tmp_path):
    merge = entry("Merge", mode="concat", mode_type="raw", concat_axis=-1, output_mask=None, arguments={})
    config = functional([None, 3], (merge, {}))
    config["config"]["layers"][1]["inbound_nodes"][0] *= 2
    assert_close(evaluating(write_h5(tmp_path / "model.h5", config, {}, version="2.0.2"))(ROWS), np.tile(ROWS, 2))


def test_the_missing_library_is_named(tmp_path, monkeypatch):
    path = write_dense(tmp_path / "model.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(errors.UnavailableError, match=r"model\.h5.*tensorkiln\[keras\]"):
        tensorkiln.load(path)


def test_json_that_was_encoded_twice(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(json.dumps(sequential(DENSE))))
    model = evaluating(tmp_path / "model.json", checkpoint=write_dense(tmp_path / "weights.h5"))
    assert_close(model(ROWS), ROWS @ KERNEL)
