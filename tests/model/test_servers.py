"""A model inside a server: threads, forks, files that change, and closing."""

import gc
import itertools
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.graph_writer import Graph
from support.saved_files import WEIGHTS, tf, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln import errors
from tensorkiln.model import internals

ENGINES = ["auto", "compiled", "dataflow"]
SIZE = 100_000


@pytest.fixture
def accumulator(tmp_path):
    graph = Graph()
    total = graph.variable("total", [SIZE])
    graph.add("AssignAddVariableOp", total, "x", name="add", dtype=np.float32)
    graph.float_op("Abs", graph.add("ReadVariableOp", total, dtype=np.float32), name="read")
    return graph.write(tmp_path / "graph.pb", graph.float_op("Neg", "x"))


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_eight_threads(work):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("engine", ENGINES)
def test_threads_lose_no_update_and_see_none_half_done(accumulator, engine, eager_switching):
    model = tensorkiln.load(accumulator, engine=engine)
    model.variables["total"] = np.zeros(SIZE)

    def work(thread):
        for done in range(1, 41):
            model.run("add", {"x": np.ones(SIZE, np.float32)})
            total = model.run("read:0") if thread % 2 else model.variables["total"]
            assert total.min() == total.max() >= done

    on_eight_threads(work)
    assert (model.variables["total"] == 8 * 40).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_threads_with_their_own_shapes_get_their_own_answers(tmp_path, engine, eager_switching):
    signature = tensorkiln.load(write_saved_model(tmp_path), engine=engine).signatures["serving_default"]

    def work(thread):
        random = np.random.default_rng(thread)
        for _ in range(100):
            x = random.integers(9, size=(random.integers(1, 20), 6)).astype(np.float32)
            np.testing.assert_array_equal(signature(x=x)["y"], x @ WEIGHTS)

    on_eight_threads(work)


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_a_child_works_whatever_other_threads_were_doing(accumulator, engine):
    script = Path(__file__).parents[1] / "support" / "forking_server.py"
    subprocess.run([sys.executable, script, accumulator, engine, "6"], check=True, timeout=600)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_fork_during_an_endless_write_copies_whole_variables(tmp_path, engine):
    def build():
        x = tf1.placeholder(tf.float32, [], "x")
        total = tf1.get_variable("total", [1 << 22])

        def step(x):
            with tf.control_dependencies([total.assign_add(tf.ones([1 << 22]), read_value=False)]):
                return x * x

        tf.identity(tf.while_loop(lambda x: x < 1, step, [x])[0], "y")

    path = write_graph(tmp_path / "graph.pb", build)
    script = """
import os, sys, threading, time, numpy, tensorkiln
from tensorkiln.support import locks
locks._FORK_WAIT_SECONDS = 0.02
model = tensorkiln.load(sys.argv[1], engine=sys.argv[2], threads=1)
model.variables["total"] = numpy.zeros(1 << 22)
model.run("y:0", {"x": 2})
threading.Thread(target=model.run, args=["y:0", {"x": 0}], daemon=True).start()
for _ in range(10):
    time.sleep(0.05)
    if (child := os.fork()) == 0:
        os._exit(int(numpy.ptp(model.variables["total"])))
    if os.waitpid(child, 0)[1]:
        os._exit(1)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, path, engine], check=True, timeout=600)


def test_threads_compile_after_the_main_thread_has_ended(accumulator, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import sys, threading, tensorkiln
def serve():
    threading.main_thread().join()
    print(tensorkiln.load(sys.argv[1], engine="compiled").run("y:0", {"x": 2.0}))
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script, accumulator], timeout=600) == b"-2.0\n"


def test_a_process_that_may_start_no_thread_still_compiles(accumulator, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert (
        tensorkiln.load(accumulator, engine="compiled").run("y:0", {"x": np.ones([3, 1, 7], np.float32)}) == -1
    ).all()


def overwrite_in_place(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "r+b") as file:
            file.write(bytes(path.stat().st_size))


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    """Each has a variable and a large constant, and adds both to x."""

    def write(number):
        module, folder = tf.Module(), tmp_path_factory.mktemp("model")
        module.w, frozen = tf.Variable(tf.fill([SIZE], 10.0 * number)), np.arange(SIZE, dtype=np.float32) * number
        add = tf.function(lambda x: {"y": x + module.w + frozen}, autograph=False)
        tf.saved_model.save(module, str(folder), add.get_concrete_function(tf.TensorSpec([None, 1], name="x")))
        return folder

    return write(1), write(2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("change", ["delete", "overwrite", "replace"])
def test_what_happens_to_the_files_after_load_changes_nothing(tmp_path, monkeypatch, two_models, engine, change):
    def assert_is_number(model, number):
        for rows in (1, 2):
            y = model.signatures["serving_default"](x=np.zeros((rows, 1), np.float32))["y"]
            assert (y == (10 + np.arange(SIZE)) * number).all()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(two_models[0], tmp_path / "model")
    compiling, recalling = (tensorkiln.load(folder, engine=engine) for _ in range(2))
    if change == "replace":
        shutil.copytree(two_models[1], folder, dirs_exist_ok=True)
    else:
        (shutil.rmtree if change == "delete" else overwrite_in_place)(folder)
    assert_is_number(compiling, 1)
    if change == "replace":  # Neither model finds the other's entries in the disk cache.
        assert_is_number(tensorkiln.load(folder, engine=engine), 2)
    assert_is_number(recalling, 1)
    recalling.save_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("change", [shutil.rmtree, lambda folder: (folder / "assets/words.txt").write_text("other")])
def test_an_asset_that_a_request_reads_is_kept(tmp_path, change):
    (tmp_path / "words.txt").write_text("original")
    module = tf.Module()
    module.words = tf.saved_model.Asset(str(tmp_path / "words.txt"))
    read = tf.function(lambda: {"text": tf.io.read_file(module.words)}, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "model"), read.get_concrete_function())
    model = tensorkiln.load(tmp_path / "model")
    change(tmp_path / "model")
    assert model.signatures["serving_default"]()["text"] == b"original"


def test_a_file_that_a_frozen_graph_names_is_kept(tmp_path):
    def build():
        source = tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1)
        tf.identity(tf.lookup.StaticHashTable(source, -1).lookup(tf.constant("b")), "y")
        tf1.tables_initializer()

    (tmp_path / "words.txt").write_text("a\nb\n")
    model = tensorkiln.load(write_graph(tmp_path / "graph.pb", build))
    (tmp_path / "words.txt").unlink()
    model.run("init_all_tables")
    assert model.run("y:0") == 1


def code_bytes():
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.parametrize("engine", ENGINES)
def test_closing_frees_code_and_memory_without_the_cycle_collector(tmp_path, engine):
    module, random = tf.Module(), np.random.default_rng(0)
    module.w, frozen = tf.Variable(random.random((1000, 1000), np.float32)), random.random((1000, 1000), np.float32)
    inner = tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: x @ module.w, lambda: x) @ frozen, autograph=False)
    outer = tf.function(lambda x: inner(x) + 1, autograph=False)
    tf.saved_model.save(module, str(tmp_path), outer.get_concrete_function(tf.TensorSpec([None, 1000], name="x")))

    def use():
        with tensorkiln.load(tmp_path, engine=engine) as model:
            for rows in [1, 2, 3, *[2] * 30]:
                model.signatures["serving_default"](x=np.ones((rows, 1000), np.float32))
        return model

    use()
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        before, closed = code_bytes(), use()
        assert tracemalloc.get_traced_memory()[0] < frozen.nbytes / 2 and code_bytes() <= before
    finally:
        tracemalloc.stop()
        gc.enable()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        closed.run("y:0")


def test_shortcuts_in_flight_outlive_close(accumulator, eager_switching):
    model, started = tensorkiln.load(accumulator, engine="compiled"), threading.Barrier(8, timeout=600)

    def work(thread):
        x = np.full(5, thread, np.float32)
        with pytest.raises(errors.FailedPreconditionError, match="the model is closed"):
            for calls in itertools.count():
                assert (model.run("y:0", {"x": x}) == -thread).all()
                if calls == 30:
                    started.wait()
                if calls == 60 and thread == 0:
                    had_shortcut.append(bool(internals(model).shortcuts))
                    model.close()

    had_shortcut = []
    on_eight_threads(work)
    assert had_shortcut == [True] and not internals(model).shortcuts


@pytest.mark.parametrize("engine", ENGINES)
def test_calls_in_flight_outlive_close(accumulator, engine, eager_switching):
    model, started = tensorkiln.load(accumulator, engine=engine), threading.Barrier(8, timeout=600)
    model.variables["total"] = np.full(SIZE, 3)

    def work(thread):
        model.run("read:0")
        started.wait()
        if thread == 0:
            model.close()
        with pytest.raises(errors.FailedPreconditionError, match="the model is closed"):
            while True:
                model.run("add", {"x": np.zeros(SIZE, np.float32)})
                assert (model.run("read:0") == 3).all()

    on_eight_threads(work)
