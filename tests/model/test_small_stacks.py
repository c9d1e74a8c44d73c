"""Threads with little stack, such as musl's, can load, compile and call."""

import subprocess
import sys

import numpy as np
from support.graph_writer import Graph

_IN_A_SMALL_THREAD = """
import sys, threading
import numpy as np, tensorkiln

def work():
    model = tensorkiln.load(sys.argv[1], engine="compiled")
    print(*(model.run("y:0", {"x": np.ones((4, 112, 112, 64), np.float32)}).max().round() for _ in range(2)))

threading.stack_size(128 << 10)
threading.Thread(target=work).start()
"""


def test_a_large_convolution_runs_on_128_kib(tmp_path):
    graph = Graph()
    taps = np.random.default_rng(0).permuted(np.eye(64) * np.ones((3, 3, 1, 1)), axis=3)
    y = graph.float_op("Conv2D", "x", graph.constant(taps), strides={"list": {"i": [1] * 4}}, padding={"s": b"SAME"})
    path = graph.write(tmp_path / "graph.pb", y)
    ended = subprocess.run(
        [sys.executable, "-c", _IN_A_SMALL_THREAD, path], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert [*map(float, ended.stdout.split())] == [taps.sum((0, 1, 2)).max()] * 2
