"""Times a model whose weights are saved in each type and widened in the graph, and measures its memory.

    python benchmarks/narrow_weights.py
    python benchmarks/narrow_weights.py --rows 256 --steps 1

The model is a loop over dense layers. With one row memory sets the pace, as when a language model generates text.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

WIDTH = 1536
TYPES = "float32", "float16", "bfloat16", "int8"


def save(folder, name, layers, steps):
    import tensorflow as tf

    rng, module = np.random.default_rng(0), tf.Module()
    levels = [rng.integers(-127, 128, (WIDTH, WIDTH), np.int8) for _ in range(layers)]
    module.scale = tf.Variable(np.full(WIDTH, WIDTH**-0.5 / 64, np.float32))
    module.weights = [
        tf.Variable(x if name == "int8" else tf.cast(x.astype(np.float32) * module.scale, name)) for x in levels
    ]

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH], tf.float32, "x")])
    def serve(x):
        weights = [tf.cast(w, tf.float32) for w in module.weights]
        weights = [w * module.scale for w in weights] if name == "int8" else weights
        for _ in tf.range(steps):
            for w in weights:
                x = tf.tanh(x @ w)
        return {"y": x}

    tf.saved_model.save(module, folder, serve)


def save_all(folder, layers, steps):
    for name in TYPES:
        save(str(Path(folder, name)), name, layers, steps)


def measure(folder, rows, threads):
    import tensorkiln

    serve = tensorkiln.load(folder, threads=threads).signatures["serving_default"]
    x = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    timer = time.process_time if threads == 1 else time.perf_counter
    seconds = min(timeit.repeat(lambda: serve(x=x), timer=timer, number=1, repeat=6))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--layers", type=int, default=12, help="each has 9 MB of float32 weights")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2, help="with 1, CPU time is measured")
    options = parser.parse_args()
    # A process for each task, so that the peak of memory is that of one model.
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        pool.apply(save_all, (folder, options.layers, options.steps))
        print("| rows | weights | ms | speed-up | peak MiB |\n| --- | --- | --- | --- | --- |")
        for rows in options.rows:
            results = [pool.apply(measure, (Path(folder, name), rows, options.threads)) for name in TYPES]
            for name, (seconds, peak) in zip(TYPES, results):
                print(f"| {rows} | {name} | {seconds * 1e3:.1f} | {results[0][0] / seconds:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
