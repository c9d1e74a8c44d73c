"""Where compiled code meets the CPU's modes and the C library. This needs no TensorFlow, so CI also runs it on Arm."""

from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.graph_writer import Graph, loop

import tensorkiln
from tensorkiln import errors
from tensorkiln.backends.cpu.llvm import jit, pass_builder
from tensorkiln.support import target

THREADS = 4


def load(graph, y, folder):
    return tensorkiln.load(graph.write(folder / "graph.pb", y), engine="compiled", threads=THREADS)


def test_denormals_are_flushed_on_every_thread_and_only_during_a_call(tmp_path):
    graph, tiny = Graph(), np.float32(1e-20)
    folded = graph.float_op("Square", graph.constant(tiny), name="folded")
    model = load(graph, graph.float_op("Square", "x"), tmp_path)
    results = model.run(["y:0", f"{folded}:0"], {"x": np.full(1 << 21, tiny)})
    assert not any(x.view(np.uint32).any() for x in results)
    assert (tiny * tiny).view(np.uint32)


def test_callers_share_the_thread_pool(tmp_path):
    graph, random = Graph(), np.random.default_rng(0)
    weights, inputs = (random.integers(-9, 9, shape) for shape in [(128, 128), (THREADS, 200, 128)])
    model = load(graph, graph.float_op("MatMul", "x", graph.constant(weights)), tmp_path)

    def call(x):
        return [model.run("y:0", {"x": x.astype(np.float32)}) for _ in range(5)]

    with ThreadPoolExecutor(THREADS) as pool:
        for x, results in zip(inputs, pool.map(call, inputs)):
            np.testing.assert_array_equal(results, [x @ weights] * len(results))


def test_numbers_become_text_and_back(tmp_path):
    graph = Graph()
    text = graph.float_op("AsString", "x", precision=2, name="text")
    model = load(graph, graph.add("StringToNumber", text, out_type=np.float32), tmp_path)
    text, y = model.run(["text:0", "y:0"], {"x": [-0.125, 2.0**70, np.inf]})
    assert text.tolist() == [b"-0.12", b"1180591620717411303424.00", b"inf"]
    assert y.tolist() == [np.float32(-0.12), 2.0**70, np.inf]


def test_a_result_grows_with_the_data(tmp_path):
    graph = Graph()
    model = load(graph, graph.float_op("Unique", "x"), tmp_path)
    for distinct in (1, 5000, 3):
        x = np.arange(5000, dtype=np.float32) % distinct
        np.testing.assert_array_equal(model.run("y:0", {"x": x}), x[:distinct])


def test_an_endless_loop_heeds_its_timeout(tmp_path):
    graph = Graph()
    zero = graph.constant(0)
    y = loop(graph, "x", lambda x, inside: graph.float_op("Greater", x, inside(zero)), lambda x, _: x)
    model = load(graph, y, tmp_path)
    assert model.run("y:0", {"x": -1}) == -1
    with pytest.raises(errors.DeadlineExceededError):
        model.run("y:0", {"x": 1}, timeout=0.2)


def test_the_block_that_llvmlite_would_leak_is_found():
    with jit._machine(target.host()) as machine:
        assert pass_builder._callbacks(llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
