"""Timeouts and Ctrl-C. Each loop is endless, so a test that ends has stopped it. benchmarks/stopping.py times that."""

import _thread
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from support import large_graphs
from support.endless_loops import FOREVER, LOOPS, build
from support.saved_files import write_graph

import tensorkiln
from tensorkiln import errors
from tensorkiln.model import internals


@contextmanager
def ctrl_c_after(seconds):
    """It comes again much later, because Python drops one that lands in a destructor, such as llvmlite's."""

    def press():
        begun.wait(600)
        for pause in (seconds, 3, 3):
            if stopped.wait(pause):
                return
            _thread.interrupt_main()

    begun, stopped = threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt):
        try:
            threading.Thread(target=press).start()
            begun.set()
            yield
        finally:
            stopped.set()


@pytest.fixture(scope="module", params=["auto", "compiled", "dataflow"])
def model(request, tmp_path_factory):
    with tensorkiln.load(write_graph(tmp_path_factory.mktemp("loops") / "g.pb", build), engine=request.param) as model:
        model.variables["counter"] = 0
        yield model


@pytest.mark.parametrize("loop", LOOPS)
def test_a_timeout_and_ctrl_c_leave_the_model_usable(model, loop, ctrl_c):
    usual = model.run(loop, {"n": 2})
    start = time.thread_time()  # which a busy machine does not stretch
    with pytest.raises(errors.DeadlineExceededError):
        model.run(loop, FOREVER, timeout=0.05)
    with ctrl_c_after(0.05):
        model.run(loop, FOREVER)
    assert time.thread_time() - start < 5
    np.testing.assert_array_equal(model.run(loop, {"n": 2}), usual)


def test_a_timeout_and_ctrl_c_stop_a_loop_of_open_sizes(model, ctrl_c):
    small = {"n": 2, "rows": np.ones((3, 5))}
    usual = model.run("open:0", small)
    for shape in (0, 4), (1, 1), (300, 700):
        with pytest.raises(errors.DeadlineExceededError):
            model.run("open:0", FOREVER | {"rows": np.ones(shape)}, timeout=0.05)
        with ctrl_c_after(0.05):
            model.run("open:0", FOREVER | {"rows": np.ones(shape)})
    np.testing.assert_array_equal(model.run("open:0", small), usual)


def test_ctrl_c_leaves_no_lock_held(model, ctrl_c):
    model.run("writing:0", {"n": 1})
    with ThreadPoolExecutor(1) as other:
        for number in range(5):
            with ctrl_c_after(0.05 + 0.01 * number):
                model.run("writing:0", FOREVER)
            assert other.submit(model.run, "write:0", timeout=60).result() == model.variables["counter"]


@pytest.mark.parametrize("fetch", ["write:0", "read:0", "writing:0"])
def test_a_timeout_ends_the_wait_for_another_threads_lock(model, fetch):
    with ThreadPoolExecutor(1) as other, internals(model).session.resources.lock:
        model.variables["counter"] = 0
        with pytest.raises(errors.DeadlineExceededError):
            other.submit(model.run, fetch, {"n": 1}, timeout=0.05).result()


def test_ctrl_c_reaches_calls_that_take_a_shortcut(tmp_path, ctrl_c):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "chain", 10)
    model = tensorkiln.load(path, engine="compiled")
    call = partial(model.run, "y:0", {"x": large_graphs.X})
    while not internals(model).shortcuts:
        call()
    with ctrl_c_after(0.05):
        while True:
            call()
    np.testing.assert_allclose(call(), expected)


def test_ctrl_c_while_ops_are_being_imported(tmp_path):
    path, _ = large_graphs.write(tmp_path / "graph.pb", "layers", 6)
    script = """
import sys, tensorkiln
from tensorkiln.ops import registry
model, declare = tensorkiln.load(sys.argv[1]), registry.Registrar.declare
def interrupt(*arguments):
    declare(*arguments)
    registry.Registrar.declare = declare
    raise KeyboardInterrupt
registry.Registrar.declare = interrupt
try:
    model.run("y:0", {"x": [0] * 8})
except KeyboardInterrupt:
    print(model.run("y:0", {"x": [0] * 8}).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], timeout=600) == b"(1, 8)\n"


def test_a_timeout_stops_a_long_compilation_but_not_every_time(tmp_path):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "varied_chain", 600)
    model = tensorkiln.load(path, engine="compiled")
    internals(model).session.compiler._grace._seconds = 0.01
    messages, results = [], []
    while not results:
        try:
            results.append(model.run("y:0", {"x": large_graphs.X}, timeout=0.001))
        except errors.DeadlineExceededError as error:
            messages.append(str(error))
    assert any("while it was compiled" in message for message in messages)
    np.testing.assert_allclose(results[0], expected, atol=1e-4)
