"""Neither the bits of an answer nor the memory that a model holds depend on the calls that came before."""

import gc
import tracemalloc

import numpy as np
import pytest
from support.saved_files import tf, tf1, write_graph

import tensorkiln
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.runtime.session import ENGINES

DEPTH = 24


def sample(rows, steps):
    return np.random.default_rng([rows, steps]).normal(size=(rows, steps, DEPTH)).astype(np.float32)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    def build():
        x = tf1.placeholder(tf.float32, [None, None, DEPTH], "x")
        hidden = tf.tanh(x @ tf.constant(sample(1, DEPTH)[0]))
        tf.reduce_sum(tf.matmul(hidden, x, transpose_b=True), 1, name="y")
        tf.reduce_sum(tf1.placeholder(tf.float32, [None, None], "plane") * 2, 1, name="sums")

    return write_graph(tmp_path_factory.mktemp("graph") / "graph.pb", build)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_same_bits_whatever_came_before(graph, engine, tmp_path, monkeypatch):
    shapes, answers = [(1, 1), (1, 130), (5, 5), (40, 17)], {}
    # The last finds the programs of the first on disk.
    for cache, order, threads in ("a", shapes, 1), ("b", shapes[::-1], 2), ("a", shapes[2:] + shapes[:2], 3):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        with tensorkiln.load(graph, engine=engine, threads=threads) as model:
            for shape in (shape for shape in order * 2 for _ in range(15)):
                bits = model.run("y:0", {"x": sample(*shape)}).tobytes()
                assert bits == answers.setdefault(shape, bits), (cache, shape)


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_memory_and_programs_stay_flat_over_ten_thousand_shapes(graph, engine, monkeypatch):
    model, ones = tensorkiln.load(graph, engine=engine), np.ones(100 * 100, np.float32)
    model.run("sums:0", {"plane": [[1, 2]]})
    for method in "compile", "load":
        monkeypatch.setattr(CpuBackend, method, lambda *arguments: pytest.fail("a second program"))

    def peak_over(numbers):
        gc.collect()
        tracemalloc.reset_peak()
        for number in numbers:
            rows, columns = divmod(number, 100)
            sums = model.run("sums:0", {"plane": ones[: rows * columns].reshape(rows, columns)})
            assert sums.tolist() == [2 * columns] * rows
        return tracemalloc.get_traced_memory()[1]

    peak_over(range(5000))
    tracemalloc.start()
    try:
        assert peak_over(range(5000, 7500)) * 1.2 > peak_over(range(7500, 10_000))
    finally:
        tracemalloc.stop()
