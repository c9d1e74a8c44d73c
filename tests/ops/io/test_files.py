"""Ops that save, restore, write and list files, and the folders that they may reach."""

import os

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, tf1, write_graph, write_meta

import tensorkiln
from tensorkiln import errors


@pytest.fixture
def places(tmp_path):
    """A model of file ops that may reach `allowed`, which has links to a file and a checkpoint in `secret`."""

    def build():
        name = tf1.placeholder(tf.string, [], "name")
        tf.io.read_file(name, name="read")
        tf.io.write_file(name, "new", name="write")
        tf.io.matching_files(name, name="match")
        entry = {"prefix": name, "tensor_names": ["w"], "shape_and_slices": [""]}
        tf.raw_ops.SaveV2(**entry, tensors=[WEIGHTS], name="save")
        tf.raw_ops.Save(filename=name, tensor_names=["w"], data=[WEIGHTS], name="save_v1")
        tf.raw_ops.RestoreV2(**entry, dtypes=[tf.float32], name="restore")
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=[name], destination_prefix=f"{allowed}/all", name="merge")

    allowed, secret = tmp_path / "allowed", tmp_path / "secret"
    allowed.mkdir()
    tf.raw_ops.SaveV2(prefix=f"{secret}/w", tensor_names=["w"], shape_and_slices=[""], tensors=[WEIGHTS])
    (secret / "text").write_text("secret")
    (allowed / "link").symlink_to(secret)
    for file in secret.iterdir():
        (allowed / file.name).symlink_to(file)
    return write_graph(tmp_path / "model" / "graph.pb", build), allowed, secret


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_by_default_nothing_is_written(places):
    path, allowed, _ = places
    model, before = tensorkiln.load(path), listing(allowed.parent)
    for op in "write", "save", "save_v1", "merge":
        for name in "new", f"{path.parent}/new", f"{allowed}/new":
            with pytest.raises(errors.PermissionDeniedError, match="folders="):
                model.run(op, {"name": name})
    assert listing(allowed.parent) == before
    assert model.run("match:0", {"name": "*.pb"}).tolist() == [b"graph.pb"]


def test_links_and_dots_do_not_lead_out_of_a_folder(places):
    path, allowed, secret = places
    model, before = tensorkiln.load(path, folders=[allowed]), listing(allowed.parent)
    for op in "read", "write", "match", "save", "save_v1", "restore", "merge":
        leaf = "w" if op in ("save", "restore", "merge") else "text"
        for folder in secret, allowed, f"{allowed}/link", f"{allowed}/../secret", f"{allowed}-not", f"{allowed}/\0":
            with pytest.raises(errors.PermissionDeniedError, match="folders="):
                model.run(op, {"name": f"{folder}/{leaf}"})
    with pytest.raises(errors.PermissionDeniedError):
        model.run("save", {"name": str(allowed)})
    assert not model.run("match:0", {"name": f"{allowed}/*/*"}).size
    assert listing(allowed.parent) == before


def test_files_in_an_allowed_folder(places, monkeypatch):
    path, allowed, _ = places
    monkeypatch.chdir(allowed.parent)
    model = tensorkiln.load(path, folders=["allowed"])
    model.run("write", {"name": "allowed/inner/a"})
    assert model.run("read:0", {"name": f"{allowed}/inner/a"}) == b"new"
    assert model.run("match:0", {"name": "allowed/in*/[^b]"}).tolist() == [b"allowed/inner/a"]
    with pytest.raises(errors.NotFoundError):
        model.run("restore", {"name": "allowed/none"})
    with pytest.raises(errors.InvalidArgumentError, match="a list of paths"):
        tensorkiln.load(path, folders="allowed")


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_a_savers_own_ops_agree_with_tensorflows(tmp_path, version, sharded):
    options = {"write_version": version, "sharded": sharded}
    (tmp_path / "model").mkdir()
    meta = write_meta(tmp_path / "model" / "m", options, partitioner=tf1.fixed_size_partitioner(2))
    model = tensorkiln.load(meta, folders=[tmp_path / "out"], engine="dataflow")
    with tf.Graph().as_default(), tf1.Session(config=tf1.ConfigProto(device_count={"CPU": 2})) as session:
        saver = tf1.train.import_meta_graph(str(meta))
        names = saver.saver_def
        model.variables["w"] = WEIGHTS * 2
        written = model.run(names.save_tensor_name, {names.filename_tensor_name: f"{tmp_path}/out/m"}).item()
        saver.restore(session, written.decode())
        np.testing.assert_array_equal(session.run("y:0", {"x:0": X}), X @ WEIGHTS * 2)
    assert all((tmp_path / "out" / name).is_file() for name in os.listdir(tmp_path / "out"))
    original = written.decode().replace("/out/", "/model/")
    for prefix, scale in (original, 1), (written, 2):
        model.run(names.restore_op_name, {names.filename_tensor_name: prefix})
        np.testing.assert_array_equal(model.variables["w"], WEIGHTS * scale)


def test_signatures_that_save_and_restore(tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([], tf.string)]
    module.w = tf.Variable(WEIGHTS)
    others = {"half": np.float16([1.5]), "text": np.array(b"a"), "z": np.complex64([1j]), "flag": np.array(True)}

    @tf.function(input_signature=spec)
    def save(path):
        tf.raw_ops.Save(filename=path, tensor_names=["w", *others], data=[module.w.read_value(), *others.values()])
        return {"path": path}

    @tf.function(input_signature=spec)
    def restore(path):
        return {"w": module.w.assign(tf.raw_ops.Restore(file_pattern=path, tensor_name="w", dt=tf.float32))}

    tf.saved_model.save(module, str(tmp_path / "model"), {"save": save, "restore": restore})
    model, path = tensorkiln.load(tmp_path / "model", folders=[tmp_path]), str(tmp_path / "state")
    model.signatures["save"](path=path)
    for name, value in others.items():
        found = tf.raw_ops.Restore(file_pattern=path, tensor_name=name, dt=tf.constant(value).dtype)
        np.testing.assert_array_equal(found, value)
    (key,) = model.variables
    model.variables[key] = WEIGHTS * 0
    model.signatures["restore"](path=path)
    np.testing.assert_array_equal(model.variables[key], WEIGHTS)
