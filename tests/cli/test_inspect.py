"""What `inspect` works out, as its JSON tells it."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.graph_writer import Graph
from support.saved_files import WEIGHTS, product, tf1, write_graph, write_meta, write_saved_model


@pytest.fixture
def inspect(command):
    def inspect(model, *options):
        path = write_graph(Path("graph.pb"), model) if callable(model) else model
        code, printed, error = command("inspect", path, "--json", *options)
        assert (code, error) == (0, "")
        return json.loads(printed)

    return inspect


def output_shapes(document):
    return {x["tensor"]: x["shape"] for x in document["likely_outputs"]}


def plans(document):
    return document["requests"][0]["nodes"]


def test_a_saved_model(inspect):
    document = inspect(write_saved_model(Path("model")))
    assert (document["format"], document["tags"]) == ("SavedModel", ["serve"])
    inputs = document["signatures"]["serving_default"]["inputs"]
    assert inputs == {"x": {"tensor": "serving_default_x:0", "dtype": "float32", "shape": [None, 6]}}
    assert list(document["variables"].values()) == [{"dtype": "float32", "shape": [6, 2]}]
    (request,) = document["requests"]
    ((function, plan),) = [(name, x["matmul"]) for name, x in request["functions"].items() if "matmul" in x]
    assert plan == {
        "cluster": 1,
        "device": "cpu",
        "reason": None,
        "outputs": [{"dtype": "float32", "shape": [None, 2]}],
    }
    (node,) = [node for node in document["functions"][function]["nodes"] if node["name"] == "matmul"]
    assert (node["op"], node["inputs"][0], node["attributes"]["T"]) == ("MatMul", "x:0", "float32")


def test_the_manual_has_every_key(inspect):
    manual = (Path(__file__).parents[2] / "docs" / "inspect.md").read_text()
    document = inspect(lambda: product(WEIGHTS))
    keys = [*document, *document["nodes"][0], *document["requests"][0], *plans(document)["y"]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def convolution():
    image = tf1.placeholder(tf.float32, [None, None, 20, 3], "image")
    return tf.nn.max_pool2d(tf.nn.conv2d(image, tf.ones([3, 3, 3, 8]), 1, "VALID"), 2, 2, "VALID")


def recurrence():
    x = tf1.placeholder(tf.float32, [None, 4], "x")
    return tf.while_loop(lambda i, h: i < 9, lambda i, h: (i + 1, tf.tanh(h)), (0, x))[1]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (convolution, [None, None, 9, 8]),
        (recurrence, [None, 4]),
        (lambda: tf.shape(convolution()), [4]),
        (lambda: tf.minimum(tf1.placeholder(tf.float32, [None]), 0)[:2], [None]),
        (lambda: tf.exp(tf1.placeholder(tf.float32)), None),
        (lambda: tf.reshape(tf1.placeholder(tf.float32), [-1, 6]) @ WEIGHTS, [None, 2]),
        (lambda: tf.reshape(tf.strings.to_number(tf1.placeholder(tf.string, [12])), [2, 6]) @ WEIGHTS, [2, 2]),
        (lambda: tf.range(tf1.placeholder(tf.int32, [])), [None]),
        (lambda: tf.range(tf1.Variable(3).read_value()), [None]),
    ],
)
def test_shapes_of_a_bare_graph(inspect, build, shape):
    assert output_shapes(inspect(lambda: tf.identity(build(), name="out")))["out:0"] == shape


def test_variables_have_their_declared_shapes(inspect, tmp_path):
    assert output_shapes(inspect(write_meta(tmp_path / "model")))["y:0"] == [None, 2]


def test_given_shapes(inspect):
    assert list(output_shapes(inspect(convolution, "--shape", "image=2,10,20,3")).values()) == [[2, 4, 9, 8]]
    document = inspect(convolution, "--shape", "Conv2D=1,4,4,5")
    assert document["likely_inputs"] == [{"tensor": "Conv2D:0", "dtype": "float32", "shape": [1, 4, 4, 5]}]
    assert list(output_shapes(document).values()) == [[1, 2, 2, 5]]
    signature = inspect(write_saved_model(Path("model")), "--shape", "x=3,6")["signatures"]["serving_default"]
    assert signature["outputs"]["y"]["shape"] == [3, 2]


def test_clusters_lie_around_a_host_op(inspect):
    def build():
        queue = tf.queue.FIFOQueue(1, tf.float32)
        with tf.control_dependencies([queue.enqueue(tf.sin(tf.tanh(tf1.placeholder(tf.float32, [3], "x"))))]):
            tf.cos(tf.exp(queue.dequeue(name="next")))

    nodes = plans(inspect(build))
    assert nodes["Tanh"]["cluster"] == nodes["Sin"]["cluster"] != nodes["Exp"]["cluster"] == nodes["Cos"]["cluster"]
    assert (nodes["next"]["cluster"], nodes["next"]["reason"]) == (None, "its op runs only on the host")


@pytest.mark.parametrize(("expands", "shape"), [(False, [None, None, 3]), (True, None)])
def test_a_host_call_splits_nothing(inspect, expands, shape):
    def build():
        contents = tf.strings.strip(tf1.placeholder(tf.string, []))
        tf.negative(tf.cast(tf.raw_ops.DecodeImage(contents=contents, channels=3, expand_animations=expands), "int32"))

    document = inspect(build)
    nodes = plans(document)
    assert [nodes[name]["cluster"] for name in ("StringStrip", "DecodeImage", "Neg")] == [1, None, 1]
    assert [x["reason"] for x in document["uncompiled"]] == ["it is a host call of the one program"]
    assert output_shapes(document)["Neg:0"] == shape


def noisy():
    tf.as_string(tf.exp(tf.tanh(tf.raw_ops.RandomUniform(shape=[3], dtype=tf.float32))))


@pytest.mark.parametrize(("flag", "device"), [("true", "cuda:1"), ("false", "cpu")])
def test_placement(inspect, flag, device):
    nodes = plans(inspect(noisy, "--device", "cuda:1", f"--tf_enable_prng_ops_gpu={flag}"))
    assert [nodes[name]["device"] for name in ("RandomUniform", "Exp", "AsString")] == [device, "cuda:1", "cpu"]
    assert ("--tf_enable_prng_ops_gpu" in (nodes["RandomUniform"]["reason"] or "")) == (device == "cpu")


def test_placement_as_text(command):
    printed = command("inspect", write_graph(Path("graph.pb"), noisy), "--device", "opencl")[1]
    on_device, on_host = printed.split("Placed on opencl")[1].split("Not compiled")[0].split("Placed on cpu")
    assert "Tanh" in on_device and on_host.split() == ["(1)", "AsString", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "tpu"], "'tpu'"),
        (["--shape", "x=6"], "the input 'x' is given the shape [6], but must have [?, 6]"),
        (["--shape", "z=6"], "'z'"),
        (["--html", "absent/page.html"], "cannot write 'absent/page.html'"),
        (["--html", "."], "not a regular file"),
    ],
)
def test_bad_options(command, options, message):
    code, printed, error = command("inspect", write_graph(Path("graph.pb"), lambda: product(WEIGHTS)), *options)
    assert (code, printed, message in error) == (1, "", True)


def test_a_full_disk_leaves_the_old_page(command, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    Path("page.html").write_text("old")
    path = write_graph(Path("graph.pb"), lambda: product(WEIGHTS))
    monkeypatch.setattr(os, "fsync", fail)
    assert command("inspect", path, "--html", "page.html")[0] == 1
    assert (Path("page.html").read_text(), sorted(os.listdir())) == ("old", ["graph.pb", "page.html"])


@pytest.mark.parametrize("source", ["Sqrt", "Unsupported"])
def test_a_malformed_graph_is_reported_and_not_traced(inspect, source):
    graph = Graph()
    boxes, scores, half = map(graph.constant, ([[0, 0, 1, 1]], [1], 0.5))
    kept = graph.float_op("NonMaxSuppressionV3", boxes, scores, half, half, half, name="kept")
    graph.float_op(source, "x")
    document = inspect(graph.write(Path("graph.pb"), graph.add("Cast", kept, SrcT=np.int32, DstT=np.float32)))
    assert "'kept' (NonMaxSuppressionV3): max_output_size must be int32" in document["faults"]["the likely outputs"]


def test_check_fails_for_what_could_not_run(command, monkeypatch):
    def complaint(path):
        assert command("inspect", path)[0] == 0
        code, _, error = command("inspect", path, "--check")
        assert code == bool(error)
        return error

    model = write_saved_model(Path("model"))
    assert not complaint(model)
    (model / "variables" / "variables.data-00000-of-00001").write_bytes(b"")
    assert "is damaged" in complaint(model)
    python = write_graph(Path("python.pb"), lambda: tf1.py_func(abs, [1.0], tf.float32))
    assert "needs PyFunc" in complaint(python)
    image = write_graph(Path("image.pb"), lambda: tf.io.decode_png(tf1.placeholder(tf.string, [])))
    assert not complaint(image)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert "DecodePng needs PIL.Image; run: pip install 'tensorkiln[image]'" in complaint(image)


def test_a_sparse_input_has_dtypes(inspect):
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.sparse_placeholder(tf.float32, [None, 3])
        tf1.saved_model.simple_save(session, "model", {"x": x}, {"y": tf.sparse.to_dense(x)})
    inputs = inspect("model")["signatures"]["serving_default"]["inputs"]
    assert [x["dtype"] for x in inputs.values()] == ["int64", "float32", "int64"]
