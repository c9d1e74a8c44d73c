import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, product, tf1, trained_product, write_graph, write_meta, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.model import internals


def load(path, **options):
    return tensorkiln.load(path, engine="dataflow", **options)


def assert_multiplies(model, scale=1):
    y = model.signatures["serving_default"](x=X)["y"] if model.signatures else model.run("y:0", {"x": X})
    np.testing.assert_array_equal(y, X @ WEIGHTS * scale)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def saved_model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "模型 1")


@pytest.mark.parametrize("name", ["model.pb", "model.pbtxt", "saved_model.pb", "no suffix"])
def test_frozen_graphs_whatever_their_names(tmp_path, name):
    assert_multiplies(load(write_graph(tmp_path / name, lambda: product(WEIGHTS))))


def test_a_text_graph_from_windows(tmp_path):
    path = write_graph(tmp_path / "model.pbtxt", lambda: product(WEIGHTS))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_multiplies(load(str(path)))


@pytest.mark.parametrize(
    ("saver", "variable"),
    [
        ({}, {"use_resource": True}),
        ({"write_version": 1}, {"use_resource": False}),
        ({"write_version": 1, "sharded": True}, {"partitioner": tf1.fixed_size_partitioner(3)}),
        ({"sharded": True}, {"partitioner": tf1.fixed_size_partitioner(3)}),
        ({"reshape": True}, {"use_resource": False}),
    ],
)
def test_meta_graphs(tmp_path, saver, variable):
    meta = write_meta(tmp_path / "model.ckpt-5", saver, **variable)
    for path in (meta, meta.with_suffix(""), tmp_path):
        assert_multiplies(model := load(path))
        np.testing.assert_array_equal(model.variables["w"], WEIGHTS)


@pytest.mark.parametrize("has_saver", [True, False])
def test_a_graph_with_a_checkpoint_elsewhere(tmp_path, has_saver):
    write_meta(tmp_path / "run" / "c")
    graph = write_graph(tmp_path / "graph.pb", lambda: (trained_product(), has_saver and tf1.train.Saver()))
    assert_multiplies(load(graph, checkpoint=tmp_path / "run"))
    assert not load(graph).variables
    with pytest.raises(errors.NotFoundError, match="no checkpoint at"):
        load(graph, checkpoint=tmp_path / "run" / "d")


@pytest.mark.parametrize(
    ("values", "message"),
    [({"v": WEIGHTS}, "has no tensor 'w'"), ({"w": WEIGHTS.T}, r"float32 \[2, 6\].*needs float32 \[6, 2\]")],
)
def test_the_checkpoint_of_another_model(tmp_path, values, message):
    prefix = str(tmp_path / "other")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=list(values), shape_and_slices=[""], tensors=list(values.values()))
    with pytest.raises(errors.OpError, match=message):
        load(write_meta(tmp_path / "c"), checkpoint=prefix)


def test_nothing_depends_on_the_files_after_loading(saved_model):
    model = load(saved_model / "saved_model.pb")
    shutil.rmtree(saved_model)
    assert_multiplies(model)


def test_the_highest_version_is_served(original, tmp_path):
    shutil.copytree(original, tmp_path / "9")
    write_saved_model(tmp_path / "10", scale=2)
    (tmp_path / "11").mkdir()
    assert_multiplies(load(tmp_path), scale=2)


def test_tags(tmp_path):
    with tf.Graph().as_default():
        session, y = trained_product()
        x = y.op.inputs[0]
        builder = tf1.saved_model.Builder(str(tmp_path))
        doubled = {"serving_default": tf1.saved_model.predict_signature_def({"x": x}, {"y": y * 2})}
        builder.add_meta_graph_and_variables(session, ["serve", "gpu"], doubled)
        builder.add_meta_graph(["serve"])
        builder.save()
    assert_multiplies(load(tmp_path))
    assert_multiplies(load(tmp_path, tags={"gpu", "serve"}), scale=2)
    assert_multiplies(load(tmp_path, tags="serve,gpu"), scale=2)
    with pytest.raises(errors.NotFoundError, match=r"tags \['train'\].*\['gpu', 'serve'\] or \['serve'\]"):
        load(tmp_path, tags=["train"])


@pytest.fixture
def with_tables(tmp_path):
    """A text SavedModel with two tables: one from an asset, and one whose initialiser is not supported."""
    (tmp_path / "words.txt").write_text("ash\nbirch\n")
    with tf.Graph().as_default(), tf1.Session() as session:
        words = tf1.placeholder(tf.string, [None], "words")
        from_file = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
        keys = tf1.py_func(lambda: [[b"ash"]], [], tf.string)
        from_python = tf.lookup.KeyValueTensorInitializer(keys, tf.constant([7], tf.int64))
        for name, entries in ("ids", from_file), ("other", from_python):
            tf.identity(tf.lookup.StaticHashTable(entries, -1).lookup(words), name)
        builder = tf1.saved_model.Builder(str(tmp_path / "model"))
        assets = tf1.get_collection(tf1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(session, ["serve"], {}, assets, main_op=tf1.tables_initializer())
        builder.save(as_text=True)
    return tmp_path / "model"


def test_an_unsupported_initialiser_fails_only_the_requests_that_need_it(with_tables):
    model = load(with_tables)
    assert model.run("ids:0", {"words": ["birch", "oak"]}).tolist() == [1, -1]
    with pytest.raises(errors.UnimplementedError, match=r"cannot be initialised.*PyFunc"):
        model.run("other:0", {"words": ["ash"]})


@pytest.mark.parametrize("name", ["../../words.txt", "{folder}/words.txt"])
def test_an_asset_outside_the_folder_is_refused(with_tables, name):
    path = with_tables / "saved_model.pbtxt"
    name = name.format(folder=with_tables.parent)
    # Some writers spell an asset out, as here, and others give its bytes.
    asset = f'[type.googleapis.com/tensorflow.AssetFileDef] {{ filename: "{name}" }}'
    path.write_text(re.sub(r'type_url: .*AssetFileDef"\n.*', asset, path.read_text()))
    with pytest.raises(errors.PermissionDeniedError, match="outside the model's folder"):
        load(with_tables)


@pytest.mark.parametrize("store", ["blobs", "files", "entries"])
def test_assets_are_found_through_links_to_where_the_graph_is(with_tables, tmp_path, store):
    linked, blobs = tmp_path / "snapshots" / "main", tmp_path / "blobs"
    linked.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(sorted(with_tables.glob("*" if store == "entries" else "**/*.*"))):
        link = linked / path.relative_to(with_tables)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path.rename(blobs / str(number)) if store == "blobs" else path)
    assert load(linked).run("ids:0", {"words": ["birch", "oak"]}).tolist() == [1, -1]
    assets = internals(load(linked)).session.assets
    with pytest.raises(errors.PermissionDeniedError):
        assets.read(bytes((linked / "saved_model.pbtxt").resolve()))
    (linked / "assets" / "words.txt").unlink()
    (linked / "assets" / "words.txt").symlink_to(tmp_path / "words.txt")
    with pytest.raises(errors.PermissionDeniedError, match="outside the model's folder"):
        load(linked)


@pytest.mark.parametrize("kind", ["meta", "frozen"])
def test_the_side_files_of_macos_are_passed_over(tmp_path, kind):
    if kind == "meta":
        write_meta(tmp_path / "model")
        (tmp_path / "checkpoint").unlink()
    else:
        write_graph(tmp_path / "model.pb", lambda: product(WEIGHTS))
    for path in list(tmp_path.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert_multiplies(load(tmp_path))
    if kind == "meta":
        assert_multiplies(load(tmp_path / "model.meta", checkpoint=tmp_path))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.keras", b"PK\3\4" + bytes(40), "archive cannot be read"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5 data cannot be read"),
        ("m.pb", b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        ("m.onnx", b"\x08\x07\x12\x07tf2onnx", "ONNX"),
        ("m.pb", b"\x08\x07\x12\x07tf2onnx", "ONNX"),
        ("m.tar.gz", b"\x1f\x8b\x08" + bytes(40), "archive.*unpack"),
        ("m.pb", LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        ("m.pb", b"<!DOCTYPE html><html>", "web page"),
        ("m.pbtxt", 'node { name: "x" op: "NoOp" }'.encode("utf-16"), "UTF-16.*save it as UTF-8"),
        ("m.pb", b"", "empty"),
        ("m.pb", bytes(range(256)), "not a TensorFlow model"),
        ("m.pbtxt", b'node { name: "x" op: "NoOp"\n  input: 3 }', "not a valid GraphDef.*2:10"),
    ],
)
def test_other_files_are_told_for_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.OpError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_missing_files(saved_model, tmp_path):
    with pytest.raises(errors.NotFoundError, match=r"absent\.pb"):
        load(tmp_path / "absent.pb")
    with pytest.raises(errors.NotFoundError, match=r"holds no saved_model\.pb; load one of.*模型 1"):
        load(tmp_path)
    for name in ("", "variables", "variables.index", "variables.data-00000-of-00001"):
        with pytest.raises(errors.InvalidArgumentError, match="is a checkpoint, which holds values but no graph"):
            load(saved_model / "variables" / name)
    (saved_model / "variables" / "variables.data-00000-of-00001").write_bytes(LFS_POINTER)
    with pytest.raises(errors.DataLossError, match="Git LFS"):
        load(saved_model)
    shutil.rmtree(saved_model / "variables")
    with pytest.raises(errors.NotFoundError, match="'variables' folder"):
        load(saved_model)


@pytest.mark.parametrize(
    "options", [{"engine": "fast"}, {"threads": 0}, {"memory_limit": "1G"}, {"custom_ops": {"A": 1}}, {"tags": 3}]
)
def test_bad_options(original, options):
    with pytest.raises(errors.InvalidArgumentError):
        tensorkiln.load(original, **options)


def test_loading_imports_nothing_heavy(original):
    script = "import sys, tensorkiln; tensorkiln.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, original], text=True, timeout=600).split()
    assert {"tensorflow", "typer"}.isdisjoint(modules)
    assert {x for x in modules if x.startswith("llvmlite.")} <= {"llvmlite._version"}  # The cache's keys hold that.


def test_large_variables_are_read_by_several_threads(tmp_path):
    values = {name: np.random.default_rng(seed).random(1 << 20) for seed, name in enumerate("abc")}
    with tf.Graph().as_default(), tf1.Session() as session:
        for name, value in values.items():
            tf1.get_variable(name, value.shape, value.dtype).load(value, session)
        prefix = tf1.train.Saver().save(session, str(tmp_path / "model"))
    model = load(prefix, threads=2)
    for name, value in values.items():
        np.testing.assert_array_equal(model.variables[name], value)
    with open(f"{prefix}.data-00000-of-00001", "r+b") as file:
        for position in (1, 2):
            file.seek(position * values["a"].nbytes)
            file.write(b"damage")
    with pytest.raises(errors.DataLossError, match="'b' does not match its checksum"):
        load(prefix, threads=2)


def test_a_saver_with_too_few_keys(tmp_path):
    meta = tf1.MetaGraphDef.FromString((path := write_meta(tmp_path / "model")).read_bytes())
    for node in meta.graph_def.node:
        if node.name in ("save/RestoreV2/tensor_names", "save/RestoreV2/shape_and_slices"):
            node.attr["value"].tensor.tensor_shape.dim[0].size = 0
    path.write_bytes(meta.SerializeToString())
    with pytest.raises(errors.InvalidArgumentError, match=r"'save/RestoreV2'.*has no key for its output 0"):
        load(path)
