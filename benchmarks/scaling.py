"""Measures how a call's time and memory grow with ten times the batch, the sequence or the sort's length.

    python benchmarks/scaling.py [--models FOLDER] [NAME ...]

Each size gets a fresh process and an empty cache. Memory is how far the peak resident size rises after loading.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkiln
from growth import peak_megabytes
from public_cases import latency

VOCABULARY = 5000
# The model, its first input's shape, and the axis that grows.
SERIES = {
    "MobileNetV2, batch": ("mobilenet", (4, 96, 96, 3), 0),
    "small CNN, batch": ("small_cnn", (32, 32, 32, 3), 0),
    "LSTM, batch": ("lstm", (16, 50), 0),
    "LSTM, sequence": ("lstm", (8, 100), 1),
    "transformer, batch": ("transformer", (8, 128), 0),
    "transformer, sequence": ("transformer", (1, 200), 1),
    "sort, length": ("sort", (1_000_000,), 0),
}


def export(name, folder):
    from workloads import growing  # Only this process should load TensorFlow.

    growing.export(name, folder, VOCABULARY)


def measure(folder, shape, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    signature = tensorkiln.load(folder).signatures["serving_default"]
    ((key, spec),), loaded = signature.inputs.items(), peak_megabytes()
    inputs = {key: np.random.default_rng(0).random(shape, np.float32)}
    if spec.dtype.kind == "i":
        inputs[key] = (inputs[key] * (VOCABULARY - 1)).astype(spec.dtype)
    start = time.perf_counter()
    signature(inputs)
    first = time.perf_counter() - start
    return 1e3 * latency(lambda: signature(inputs), 0.5), first, peak_megabytes() - loaded


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="models; by default all")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="where to keep the exported models")
    options = parser.parse_args()
    print("| series | size | warm ms | first call, s | MB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for title, (name, shape, axis) in SERIES.items():
            if options.names and name not in options.names:
                continue
            folder = (options.models or Path(scratch)) / name
            if not folder.exists():
                in_fresh_process(export, name, str(folder))
            shapes = shape, (*shape[:axis], 10 * shape[axis], *shape[axis + 1 :])
            results = [in_fresh_process(measure, folder, x, tempfile.mkdtemp(dir=scratch)) for x in shapes]
            cells = [f"{shape[axis]:,} to {10 * shape[axis]:,}", *(f"{a:.3g} to {b:.3g}" for a, b in zip(*results))]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
