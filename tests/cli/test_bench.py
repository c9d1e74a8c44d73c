import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, X, product, tf1, write_graph, write_meta, write_saved_model

from tensorkiln.bench import agreement, reference
from tensorkiln.bench.timing import Measurement

QUICK = "--seconds", 0


def lines_of(printed):
    return [" ".join(line.split()) for line in printed.splitlines()]


@pytest.fixture
def graph(tmp_path):
    return write_graph(tmp_path / "graph.pb", lambda: tf.tanh(product(WEIGHTS), name="squashed"))


@pytest.fixture
def tensorflow_here(monkeypatch):
    """Saves importing it again. The manual's sample starts real processes."""
    monkeypatch.setattr(reference, "_in_new_process", lambda function: function())


def test_latency_start_up_and_memory(command, graph):
    code, printed, error = command("bench", graph, *QUICK)
    assert (code, error) == (0, "")
    assert {"input x float32 [1, 6] made up", "output squashed:0 float32 [1, 2]", "calls 5"} <= set(lines_of(printed))
    for figure in "p50", "p90", "p99", "import", "load", "first call", "peak":
        assert re.search(rf"^  {figure} +[\d.,]+ (s|ms|us|MiB)$", printed, re.MULTILINE)


def test_percentiles_are_latencies_that_were_seen():
    measurement = Measurement({}, list(range(1, 201)), 0, 0)
    assert [measurement.percentile(percent) for percent in (50, 90, 99)] == [100, 180, 198]


def test_given_inputs_are_used(command, graph):
    printed = command("bench", graph, *QUICK, "--input", f"x={X.tolist()}", "--fetch", "y", "--output", "y.npz")[1]
    assert "made up" not in printed
    with np.load("y.npz") as results:
        np.testing.assert_array_equal(results["y"], X @ WEIGHTS)


@pytest.mark.parametrize(("shape", "made_up"), [("x=7,6", "x float32 [7, 6]"), ("y=7,2", "y float32 [7, 2]")])
def test_a_shape_may_be_of_any_tensor(command, graph, shape, made_up):
    lines = lines_of(command("bench", graph, *QUICK, "--shape", shape)[1])
    assert lines[3:5] == [f"input {made_up} made up", "output squashed:0 float32 [7, 2]"]


def test_the_profile_names_the_users_nodes(command, tmp_path):
    def build():
        x = tf1.placeholder(tf.float32, [128, 128], "x")
        tf.strings.format("{}", tf.reduce_sum(tf.matmul(x, x, name="layer/product")), name="text")

    printed = command("bench", write_graph(tmp_path / "graph.pb", build), *QUICK, "--profile")[1]
    assert re.search(r"host +StringFormat +text$", printed, re.MULTILINE)
    assert "cluster" not in printed
    printed = command("bench", tmp_path / "graph.pb", *QUICK, "--profile", "--tf_xla_max_cluster_size=3")[1]
    assert re.search(r"host +StringFormat +text$", printed, re.MULTILINE)
    assert re.search(r"cluster 1 .*layer/product", printed)
    printed = command("bench", tmp_path / "graph.pb", *QUICK, "--profile", "--fetch", "Sum")[1]
    assert re.search(r"GFLOP/s +kernel .* layer/product", printed)


@pytest.mark.parametrize("write", [write_saved_model, write_meta])
def test_tensorflow_agrees(command, tensorflow_here, tmp_path, write):
    fetch = ["--fetch", "y"] * (write is write_meta)
    code, printed, _ = command("bench", write(tmp_path / "m"), *QUICK, "--compare", f"--input=x={X.tolist()}", *fetch)
    assert (code, lines_of(printed)[-1]) == (0, "y is equal")
    assert "times as fast as TensorFlow" in printed


@pytest.mark.parametrize("form", ["SavedModel", "GraphDef"])
def test_grappler_is_off_inside_functions(command, tmp_path, form):
    """Its rounding would give the picture inside the padding another size.

    TensorFlow has processes of its own here, since other tests change its settings in this one.
    """
    spec, module = tf.TensorSpec([None, None, None, 3]), tf.Module()
    resize = tf.function(lambda x: tf.image.resize_with_pad(x, 224, 224), autograph=False)
    module.serve = tf.function(lambda x: {"y": resize(x)}, input_signature=[spec], autograph=False)
    if form == "SavedModel":
        tf.saved_model.save(module, path := tmp_path / "model", module.serve)
    else:
        path = write_graph(tmp_path / "graph.pb", lambda: resize(tf1.placeholder(tf.float32, spec.shape, "x")))
    code, printed, _ = command("bench", path, *QUICK, "--compare", "--shape", "x=1,277,557,3")
    assert code == 0, printed


def test_another_answer_fails_the_comparison(command, tensorflow_here, graph, monkeypatch):
    monkeypatch.setattr(reference, "answers", lambda job: {"y": X @ WEIGHTS + np.float32([0, 0.5])})
    arguments = "bench", graph, *QUICK, "--compare", "--input", f"x={X.tolist()}", "--fetch", "y"
    code, printed, _ = command(*arguments)
    assert (code, lines_of(printed)[-1]) == (
        1,
        "y differs in 1 of 2 values: at [0, 1] it is 0.0, but 0.5 in TensorFlow",
    )
    assert command(*arguments, "--tolerance", 1)[0] == 0


def test_unseeded_numbers_are_not_compared(command, tensorflow_here, tmp_path):
    path = write_graph(tmp_path / "graph.pb", lambda: tf.random.uniform([50], name="noise"))
    code, printed, _ = command("bench", path, *QUICK, "--compare")
    assert code == 0
    assert "'noise/RandomUniform' (RandomUniform) has no seed" in printed


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1 + 1e-12], True),
        ([np.nan], [1.0], False),
        ([-np.inf], [np.inf], False),
        ([1e9, 1, 1], [1e9, 1, 1.1], False),
        ([10**15], [10**15 + 1], False),
        ([1.0], [[1.0]], False),
    ],
)
def test_what_counts_as_agreement(ours, theirs, agrees):
    assert agreement.compare(np.array(ours), np.array(theirs), None).agrees == agrees


def test_comparing_needs_tensorflow(command, graph, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    code, printed, error = command("bench", graph, "--compare")
    assert (code, printed) == (1, "")
    assert "--compare needs TensorFlow" in error


@pytest.mark.parametrize(
    ("shape", "message"), [("x=1,5", "must have [?, 6]"), ("z=1", "'z'"), ("x", "must be NAME=SIZES")]
)
def test_bad_shapes(command, graph, shape, message):
    code, _, error = command("bench", graph, "--shape", shape, "--output", "y.npz")
    assert (code, message in error, Path("y.npz").exists()) == (1, True, False)
