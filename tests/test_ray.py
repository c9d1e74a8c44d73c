import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import tensorflow as tf
from ray.data import ActorPoolStrategy
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray
from support import local_ray
from support.saved_files import WEIGHTS, tf1

from tensorkiln.errors import InvalidArgumentError, NotFoundError, OpError, UnimplementedError
from tensorkiln.ray import predict
from tensorkiln.ray.actor import Predict

X = np.arange(150 * 6, dtype=np.float64).reshape(150, 6) % 17


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A SavedModel with a signature for each case."""
    folder = tmp_path_factory.mktemp("models") / "my model"
    with tf.Graph().as_default(), tf1.Session() as session:
        w, calls = tf1.Variable(WEIGHTS), tf1.Variable(np.int64(0))
        x, four, square, column, series = (
            tf1.placeholder(tf.float32, shape) for shape in ([None, 6], [4, 6], [None, 2, 3], [None, 1], [None, None])
        )
        text, ids = tf1.placeholder(tf.string, [None]), tf1.placeholder(tf.int64, [None])
        scale = tf1.placeholder_with_default(2.0, [])
        signatures = {
            "serving_default": ({"x": x}, {"y": x @ w}),
            "four": ({"x": four}, {"y": four @ w}),
            "flat": ({"x": square, "z": column}, {"y": square[:, 1] + column}),
            "series": ({"x": series}, {"sums": tf.cumsum(series, 1), "total": tf.reduce_sum(series, 1)}),
            "text": ({"x": text}, {"loud": text + "!", "pair": tf.stack([text, text], 1)}),
            "kinds": ({"x": x}, {"half": tf.cast(x, tf.bfloat16), "big": x > 8}),
            "scaled": ({"x": x, "scale": scale}, {"y": x * scale}),
            "mean": ({"x": x}, {"mean": tf.reduce_mean(x)}),
            "totals": ({"x": x}, {"totals": tf.reduce_sum(x, 0)}),
            "all": ({"x": x}, {"all": tf.reshape(x, [-1])}),
            "complex": ({"x": x}, {"z": tf.complex(x, x)}),
            # The tests put a custom op in the place of Invert.
            "spied": ({"id": ids}, {"seen": tf.bitwise.invert(ids), "call": ids * 0 + calls.assign_add(1)}),
        }
        session.run(tf1.global_variables_initializer())
        definitions = {name: tf1.saved_model.predict_signature_def(*sides) for name, sides in signatures.items()}
        builder = tf1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], definitions)
        builder.save()
    return folder


def run(model, signature, batch_size=None, **columns):
    """What one actor makes of a table."""
    return Predict(model, signature, batch_size, {"engine": "dataflow"})(pa.table(columns))


def values(table, name):
    return table[name].chunk(0).to_numpy(zero_copy_only=False)


@pytest.mark.parametrize(
    "column",
    [
        ArrowTensorArray.from_numpy(X),
        ArrowVariableShapedTensorArray.from_numpy(list(X)),
        pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        pa.array(X.tolist()),
        pa.array(X.astype(int).tolist(), pa.large_list(pa.int16())),
        pa.array([[0] * 6, *X.tolist()], pa.list_(pa.float32(), 6))[1:],
        pa.chunked_array([X[:70].tolist(), [], X[70:].tolist()]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_every_kind_of_column_gives_the_same(model, column):
    result = run(model, "serving_default", x=column)
    np.testing.assert_array_equal(values(result, "y"), (X @ WEIGHTS).astype(np.float32), strict=True)
    assert result["x"].equals(pa.chunked_array(column))


@pytest.mark.parametrize("count", [1, 4, 10])
def test_a_fixed_batch_is_filled_and_trimmed(model, count):
    result = run(model, "four", batch_size=7, x=X[:count].tolist())
    np.testing.assert_array_equal(values(result, "y"), X[:count] @ WEIGHTS)


def test_flat_rows_take_the_shape_of_their_input(model):
    expected = X[:3, 3:] + np.array([[1], [2], [3]])
    for x in X[:3], X[:3].reshape(3, 2, 3):
        np.testing.assert_array_equal(values(run(model, "flat", x=x.tolist(), z=[1, 2, 3]), "y"), expected)


def test_rows_of_different_lengths_keep_their_places(model):
    rows = [[1, 2], [3], [4, 5], [], [6, 7], [8]]
    result = run(model, "series", batch_size=2, x=rows)
    assert result["total"].to_pylist() == list(map(sum, rows))
    assert [row.tolist() for row in values(result, "sums")] == [[1, 3], [3], [4, 9], [], [6, 13], [8]]


@pytest.mark.parametrize("column", [["é", "a\0"], ["é".encode(), b"a\0"], pa.array(["é", "a\0"]).dictionary_encode()])
def test_strings(model, column):
    result = run(model, "text", x=column)
    assert result["loud"].to_pylist() == ["é!".encode(), b"a\0!"]
    assert result["pair"].to_pylist() == [["é".encode()] * 2, [b"a\0"] * 2]


def test_bfloat16_and_bool_results(model):
    result = run(model, "kinds", x=(X / 1.3).tolist())
    halves = (X / 1.3).astype(np.float32).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(values(result, "half"), halves.astype(np.float32), strict=True)
    np.testing.assert_array_equal(values(result, "big"), X / 1.3 > 8, strict=True)


def test_an_input_with_a_default_needs_no_column(model):
    np.testing.assert_array_equal(values(run(model, "scaled", x=X.tolist()), "y"), 2 * X)


@pytest.mark.parametrize(
    ("signature", "columns", "message"),
    [
        ("serving_default", {"x": [[1.0] * 6, None]}, "column 'x': it has missing values"),
        ("serving_default", {"x": [[1.0] * 5 + [None]]}, "column 'x': it has missing values"),
        ("serving_default", {"x": [[1.0] * 6, [1.0] * 5]}, r"'x' has shape \[1, 5\], but must have \[\?, 6\]"),
        ("serving_default", {"x": [list("abcdef")]}, "'x' must be float32"),
        ("flat", {"x": [[[1, 2, 3], [4]]], "z": [1]}, "cannot make a tensor of the column 'x'"),
        ("flat", {"other": [1]}, r"no column for the input 'x' \(float32 \[\?, 2, 3\]\), 'z'"),
        ("scaled", {"x": X[:1].tolist(), "scale": [3.0]}, "'scale' is a scalar"),
        ("mean", {"x": X[:1].tolist()}, "'mean' .* no entry for each row"),
        ("totals", {"x": X[:6].tolist()}, "'totals' .* no entry for each row"),
        ("all", {"x": X[:2].tolist()}, r"'all' has shape \[12\], so it has no entry for each of 2 rows"),
    ],
)
def test_what_does_not_fit_is_named(model, signature, columns, message):
    with pytest.raises(OpError, match=message):
        run(model, signature, **columns)


def test_ray_is_imported_only_by_predict_which_names_the_extra():
    script = """if True:
        import sys, tensorkiln
        predict = tensorkiln.ray.predict
        assert not {"ray", "pyarrow"} & sys.modules.keys()
        sys.modules["ray"] = None
        try:
            predict(None, "model")
        except tensorkiln.errors.UnavailableError as error:
            print(error)
    """
    assert "tensorkiln[ray]" in subprocess.check_output([sys.executable, "-c", script], text=True, timeout=600)


def test_ray_does_not_start_outside_the_fixture():
    # These are the two places where Ray decides to start. Asking them cannot start it.
    from ray._private import auto_init_hook, services

    assert not auto_init_hook.enable_auto_connect
    with pytest.raises(ValueError, match="use-the-ray_cluster-fixture"):
        services.canonicalize_bootstrap_address(local_ray.SETTINGS["RAY_ADDRESS"])


@pytest.mark.usefixtures("ray_cluster")
class TestOnACluster:
    def test_a_parquet_file_with_a_relative_path(self, model, tmp_path, monkeypatch):
        extras = {
            "id": pa.array(range(150), pa.uint16()),
            "note": [None, "é", ""] * 50,
            "maybe": [None, 2**62 + 1] * 75,
            "point": [{"a": 1, "b": [1.5]}] * 150,
        }
        table = pa.table({**extras, "x": X.tolist()})
        pq.write_table(table, tmp_path / "rows.parquet")
        dataset = ray.data.read_parquet(tmp_path / "rows.parquet", override_num_blocks=3)
        monkeypatch.chdir(model.parent)
        blocks = ray.get(predict(dataset, model.name, compute=ActorPoolStrategy(size=1)).to_arrow_refs())
        result = pa.concat_tables(blocks)
        assert result.column_names == [*table.column_names, "y"]
        assert result.drop_columns("y").sort_by("id").equals(table)
        np.testing.assert_array_equal(result["y"].to_pylist(), X[result["id"].to_numpy()] @ WEIGHTS)

    def test_pandas_blocks_and_empty_ones(self, model):
        frames = [pd.DataFrame({"id": range(a, b), "x": list(X[a:b])}) for a, b in [(0, 3), (3, 3), (3, 9)]]
        rows = predict(ray.data.from_pandas(frames), model, compute=ActorPoolStrategy(size=1)).take_all()
        assert sorted(row["id"] for row in rows) == list(range(9))
        for row in rows:
            assert list(row) == ["id", "x", "y"]
            np.testing.assert_array_equal(row["y"], X[row["id"]] @ WEIGHTS)

    def test_a_killed_actor_loses_and_repeats_no_row_and_each_actor_loads_once(self, model, tmp_path):
        def spy(ids, **attributes):
            if 200 in ids and not (tmp_path / "killed").exists():
                (tmp_path / "killed").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            assert ray.get_runtime_context().get_assigned_resources()["CPU"] == 1
            return (ids + 1000 * os.getpid(),)

        # The fatal row is in the middle of a block, so some of that block's work is done twice.
        dataset = ray.data.range(480, override_num_blocks=8)
        options = {"batch_size": 10, "compute": ActorPoolStrategy(size=2), "custom_ops": {"Invert": spy}}
        rows = predict(dataset, model, signature="spied", **options).take_all()
        assert int((tmp_path / "killed").read_text()) != os.getpid()
        assert sorted((row["id"], row["seen"] % 1000) for row in rows) == [(n, n) for n in range(480)]
        # A model that was loaded again would count its calls from 1 again.
        assert set(Counter((row["seen"] // 1000, row["call"]) for row in rows).values()) == {10}

    @pytest.mark.parametrize(
        ("options", "reserved", "threads"),
        [
            ({}, {}, 1),
            ({"threads": 3}, {"num_cpus": 3}, 3),
            ({"device": "cuda"}, {"num_gpus": 1}, 1),
            ({"device": "opencl", "threads": 2}, {"num_cpus": 2, "num_gpus": 1}, 2),
        ],
    )
    def test_an_actor_uses_what_it_reserves(self, model, monkeypatch, options, reserved, threads):
        dataset = ray.data.from_items([{"x": X[0]}])
        monkeypatch.setattr(dataset, "map_batches", map_batches := Mock(wraps=dataset.map_batches))
        predict(dataset, model, **options)
        asked = map_batches.call_args.kwargs
        assert {name: asked[name] for name in asked.keys() & {"num_cpus", "num_gpus"}} == reserved
        assert asked["fn_constructor_args"][-1]["threads"] == threads

    @pytest.mark.parametrize(
        ("columns", "options", "error", "message"),
        [
            (["xs"], {}, NotFoundError, "no column for the input 'x'.*did you mean 'xs'"),
            (["x", "y"], {}, InvalidArgumentError, "already has a column for the output 'y'"),
            (["x"], {"signature": "serve"}, NotFoundError, "no signature 'serve'"),
            (["x"], {"signature": "complex"}, UnimplementedError, "'z' is complex64"),
            (["x"], {"thread": 2}, InvalidArgumentError, "did you mean 'threads'"),
            (["x"], {"threads": 0}, InvalidArgumentError, "threads is 0"),
            (["x"], {"batch_size": 0}, InvalidArgumentError, "batch_size is 0"),
            (["x"], {"compute": 2}, InvalidArgumentError, "ActorPoolStrategy"),
            (["x"], {"device": "cuda:1"}, InvalidArgumentError, "Ray chooses"),
            (["x"], {"tags": "train"}, NotFoundError, "train"),
        ],
    )
    def test_mistakes_are_found_before_anything_runs(self, model, columns, options, error, message):
        with pytest.raises(error, match=message):
            predict(ray.data.from_items([dict.fromkeys(columns, X[0])]), model, **options)

    def test_a_column_is_missed_in_the_actor_if_the_schema_was_unknown(self, model):
        result = predict(ray.data.range(3).map(lambda row: row), model, compute=ActorPoolStrategy(size=1))
        with pytest.raises(Exception, match="no column for the input 'x'"):
            result.take_all()

    def test_the_cluster_is_on_loopback_and_knows_where_it_runs(self):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert ray.get(ray.remote(lambda: (Path.home() / "ray_bootstrap_config.yaml").exists()).remote())
