"""Keras files that hold code, lead elsewhere, expand too far or do not fit together."""

import sys
import zipfile

import h5py
import numpy as np
import pytest
from support.keras_files import (
    DENSE,
    KERNEL,
    archive_members,
    entry,
    functional,
    sequential,
    write_archive,
    write_dense,
    write_h5,
)
from support.keras_testing import keras_of, save

from tensorkiln import errors, load
from tensorkiln.frontends.keras.files import archive
from tensorkiln.frontends.keras.layers import context

DATASET = "model_weights/dense/dense/w0:0"


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize(("line", "module"), [(2, "tf_keras"), (3, "keras")])
def test_all_layers_with_python_code_are_named_at_once(line, module, suffix, tmp_path):
    keras = keras_of(line)

    class Doubling(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def wiggle(x):
        return -x

    inner = keras.Sequential([Doubling(name="mine"), keras.layers.Dense(2, wiggle, name="odd")], name="inner")
    model = keras.Sequential([keras.Input([3]), keras.layers.Lambda(lambda x: x + 1, name="code"), inner])
    pattern = rf"'code' \(Lambda\).*'inner/mine' \(Doubling\).*'inner/odd'.*wiggle.*`{module}`.*model\.export"
    with pytest.raises(errors.UnimplementedError, match=pattern):
        load(save(model, tmp_path / f"model{suffix}"))


def test_no_name_is_imported_and_a_namesake_is_not_taken_for_the_built_in_layer(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    config = sequential({**DENSE, "module": "my_layers"}, entry("TFOpLambda", function="io.read_file"))
    with pytest.raises(errors.UnimplementedError, match=r"'dense' \(Dense\) is a custom.*'io\.read_file'"):
        load(write_archive(tmp_path / "model.keras", archive_members(config, {"layers/dense": [KERNEL]})))
    assert "my_layers" not in sys.modules


@pytest.mark.parametrize(
    ("layer", "keywords", "error", "message"),
    [
        (entry("Dense", units=2, gain=2), {}, errors.UnimplementedError, "unknown option 'gain'"),
        (entry("LSTM", units=2, peepholes=True), {}, errors.UnimplementedError, "unknown option 'peepholes'"),
        (entry("Dense", units=2), {"gain": 2}, errors.UnimplementedError, "'gain'"),
        (entry("Dense"), {}, errors.UnimplementedError, "lacks the option 'units'"),
        (entry("Dense", units=2, dtype="int8_from_float32"), {}, errors.UnimplementedError, "quantized"),
        (entry("GaussianNoise"), {"training": True}, errors.UnimplementedError, "training=True"),
        (entry("Dense", units="2"), {}, errors.InvalidArgumentError, "'units' cannot be '2'"),
        (entry("MaxPooling1D", padding="full"), {}, errors.InvalidArgumentError, "'padding' cannot be 'full'"),
        (entry("Permute", dims=[5]), {}, errors.InvalidArgumentError, "no axis 5"),
        (entry("Dot", axes=1), {}, errors.InvalidArgumentError, "do not fit"),
        (entry("MelSpectrogram", fft_length=1 << 40), {}, errors.ResourceExhaustedError, "limit"),
    ],
)
def test_a_bad_option_names_the_layer(tmp_path, layer, keywords, error, message):
    path = write_h5(tmp_path / "model.h5", functional([None, 3], (layer, keywords)), {})
    with pytest.raises(error, match=rf"model\.h5.*'{layer['config']['name']}'.*{message}"):
        load(path)


@pytest.mark.parametrize(
    ("stored", "error", "message"),
    [
        ([], errors.NotFoundError, r"'dense' \(Dense\) has 1 weights \(kernel\), but 0"),
        ([KERNEL, KERNEL], errors.InvalidArgumentError, r"'dense' \(Dense\) has 1 weights \(kernel\), but 2"),
        ([KERNEL.T], errors.InvalidArgumentError, r"'kernel' of the layer 'dense'.*\[2, 3\], but must be \[3, 2\]"),
    ],
)
def test_a_bad_weight_names_the_layer(tmp_path, stored, error, message):
    for path in (
        write_h5(tmp_path / "model.h5", sequential(DENSE), {"dense": stored}),
        write_archive(tmp_path / "model.keras", archive_members(sequential(DENSE), {"layers/dense": stored})),
    ):
        with pytest.raises(error, match=message):
            load(path)


def _external_link(file, other):
    file[DATASET] = h5py.ExternalLink(other, DATASET)


def _external_storage(file, other):
    file.create_dataset(DATASET, (3, 2), "f", external=[(other, 0, 24)])


def _virtual(file, other):
    layout = h5py.VirtualLayout((3, 2), "f")
    layout[:] = h5py.VirtualSource(other, DATASET, (3, 2))
    file.create_virtual_dataset(DATASET, layout)


@pytest.mark.parametrize("lead_away", [_external_link, _external_storage, _virtual])
def test_hdf5_cannot_lead_to_another_file(tmp_path, lead_away):
    with h5py.File(path := write_dense(tmp_path / "model.h5"), "a") as file:
        del file[DATASET]
        lead_away(file, str(write_dense(tmp_path / "other.h5")))
    with pytest.raises(errors.PermissionDeniedError, match=r"model\.h5.*w0:0.*another file"):
        load(path)


def test_a_dataset_that_expands_past_the_limit(tmp_path):
    config = sequential(entry("Dense", units=1 << 30, use_bias=False, batch_input_shape=[None, 3]))
    with h5py.File(path := write_h5(tmp_path / "model.h5", config, {"dense": [KERNEL]}), "a") as file:
        del file[DATASET]
        file.create_dataset(DATASET, (3, 1 << 30), "f", compression="gzip")
    with pytest.raises(errors.ResourceExhaustedError, match=r"model\.h5.*limit"):
        load(path)


@pytest.mark.parametrize("name", ["../outside", "/etc/outside", "assets\\..\\..\\outside", "C:\\outside"])
def test_a_member_cannot_lead_outside(tmp_path, name):
    members = archive_members(sequential(DENSE), {"layers/dense": [KERNEL]}) | {name: ""}
    with pytest.raises(errors.PermissionDeniedError, match=r"model\.keras.*outside the archive"):
        load(write_archive(tmp_path / "model.keras", members))


def test_an_archive_that_expands_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    members = archive_members(sequential(DENSE), {"layers/dense": [KERNEL]}) | {"assets/zeros": bytes(2 << 20)}
    with pytest.raises(errors.ResourceExhaustedError, match=r"model\.keras.*limit"):
        load(write_archive(tmp_path / "model.keras", members, zipfile.ZIP_DEFLATED))


def test_a_changed_weight_fails_the_archive_s_checksum(tmp_path):
    path = write_archive(tmp_path / "model.keras", archive_members(sequential(DENSE), {"layers/dense": [KERNEL]}))
    path.write_bytes(path.read_bytes().replace(KERNEL.tobytes(), np.flip(KERNEL).tobytes()))
    with pytest.raises(errors.DataLossError, match=r"model\.keras.*CRC"):
        load(path)


def test_a_damaged_heap_of_strings_over_which_hdf5_would_loop(tmp_path):
    with h5py.File(path := write_dense(tmp_path / "model.h5"), "a") as file:
        file.attrs["keras_version"] = "2.15.0"
    data = path.read_bytes()
    item = data.index(b"GCOL") + 16
    path.write_bytes(data[:item] + bytes(16) + data[item + 16 :])
    with pytest.raises(errors.DataLossError, match=r"model\.h5.*heap"):
        load(path)


def test_cycles_depth_and_too_many_calls(tmp_path, monkeypatch):
    cycle = functional([None, 3], (entry("ReLU"), {}), (entry("ELU"), {}))
    cycle["config"]["layers"][1]["inbound_nodes"] = [[["elu", 0, 0]]]
    with pytest.raises(errors.InvalidArgumentError, match="needs its own output"):
        load(write_h5(tmp_path / "model.h5", cycle, {}))
    deep = sequential(DENSE)
    for _ in range(101):
        deep = sequential(deep)
    with pytest.raises(errors.ResourceExhaustedError, match="100 levels"):
        load(write_h5(tmp_path / "model.h5", deep, {}))
    monkeypatch.setattr(context, "MAX_LAYER_CALLS", 10)
    with pytest.raises(errors.ResourceExhaustedError, match="10 calls"):
        load(write_h5(tmp_path / "model.h5", sequential(*[entry("ReLU")] * 11), {}))


def test_keras_1(tmp_path):
    with pytest.raises(errors.UnimplementedError, match=r"Keras 1\.2\.2"):
        load(write_h5(tmp_path / "model.h5", sequential(DENSE), {"dense": [KERNEL]}, version="1.2.2"))
