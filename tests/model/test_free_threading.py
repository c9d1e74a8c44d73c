"""Threads that share a shortcut. This needs no TensorFlow, so CI also runs it on a Python without the GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from support.graph_writer import Graph

import tensorkiln
from tensorkiln.backends.cpu.runtime import python_api
from tensorkiln.model import internals

SIDE, SIZE, THREADS, CALLS = 32, 16_384, 4, 10_000


@pytest.fixture(params=["as built", "free-threaded"])
def model(request, tmp_path, monkeypatch):
    if request.param == "free-threaded":
        monkeypatch.setattr(python_api, "IS_FREE_THREADED", True)
        monkeypatch.setattr(import_module("tensorkiln.backends.cpu.runtime.host"), "_hosts", [])
    graph = Graph()
    total, ones = graph.variable("total", [SIZE]), graph.constant(np.ones((SIDE, SIDE)))
    graph.add("AssignAddVariableOp", total, "x", name="add", dtype=np.float32)
    graph.float_op("Mul", "x", graph.add("ReadVariableOp", total, dtype=np.float32), name="read")
    y = "x"
    for _ in range(3):  # The results in between lie in the workspace.
        y = graph.float_op("Transpose", graph.float_op("MatMul", y, ones), graph.constant([1, 0], np.int32))
    return tensorkiln.load(graph.write(tmp_path / "graph.pb", y), engine="compiled")


def test_each_caller_gets_its_own_answer(model):
    def count_wrong(thread):
        feeds = {"x": np.full((SIDE, SIDE), thread, np.float32)}
        return sum((model.run("y:0", feeds) != thread * SIDE**3).any() for _ in range(CALLS))

    with ThreadPoolExecutor(THREADS) as pool:
        assert sum(pool.map(count_wrong, range(THREADS))) == 0
    assert internals(model).shortcuts


def test_no_caller_sees_half_of_an_update(model):
    feeds, stopping = {"x": np.ones(SIZE, np.float32)}, threading.Event()
    model.variables["total"] = feeds["x"]

    def write():
        while not stopping.wait(0.0002):
            model.run("add", feeds)

    def count_torn(_):
        return sum(np.ptp(model.run("read:0", feeds)) != 0 for _ in range(CALLS))

    with ThreadPoolExecutor(THREADS) as pool:
        writer = pool.submit(write)
        try:
            assert sum(pool.map(count_torn, range(THREADS - 1))) == 0
        finally:
            stopping.set()
        writer.result(timeout=60)
