"""Times calls whose batch size or length keeps changing, on TensorFlow and on tensorkiln.

    python benchmarks/changing_shapes.py [--calls N] [--seed N] [--models FOLDER] [MODEL ...]

Each runtime gets a fresh process, tensorkiln's with an empty cache, and the same calls. Their answers must agree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOCABULARY = 5000
MAX_BATCH = 32
MAX_LENGTH = 128


def small_cnn(keras):
    layers = keras.layers
    x = image = keras.Input((32, 32, 3))
    for filters in (32, 64, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return keras.Model(image, layers.Dense(10, "softmax")(layers.Dense(128, "relu")(layers.Flatten()(x))))


def mobilenet(keras):
    return keras.applications.MobileNetV2((96, 96, 3), weights=None, classifier_activation=None)


def lstm(keras):
    layers = keras.layers
    words = keras.Input((None,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(128, return_sequences=True))(layers.Embedding(VOCABULARY, 128)(words))
    return keras.Model(words, layers.Dense(4, "softmax")(layers.GRU(128)(x)))


def text_cnn(keras):
    layers = keras.layers
    words = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(words)
    for strides in (1, 2):
        x = layers.Conv1D(128, 5, strides, "same", activation="relu")(x)
    return keras.Model(words, layers.Dense(4, "softmax")(layers.GlobalMaxPooling1D()(x)))


def transformer(keras):
    layers = keras.layers
    words = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(words)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(words, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))


# Each model, and the shape of one image if that is what it takes.
MODELS = {
    "small_cnn": (small_cnn, (32, 32, 3)),
    "mobilenet": (mobilenet, (96, 96, 3)),
    "lstm": (lstm, None),
    "text_cnn": (text_cnn, None),
    "transformer": (transformer, None),
}


def inputs(name, calls, seed):
    random, image = np.random.default_rng(seed), MODELS[name][1]
    for _ in range(calls):
        batch, length = random.integers(1, [MAX_BATCH + 1, MAX_LENGTH + 1])
        if image:
            yield random.random((batch, *image), np.float32)
        else:
            yield random.integers(VOCABULARY, size=(batch, length), dtype=np.int32)


def export(name, folder):
    import keras

    keras.utils.set_random_seed(0)
    MODELS[name][0](keras).export(folder, verbose=False)


def open_tensorflow(folder):
    import tensorflow as tf

    model = tf.saved_model.load(folder)
    (key,) = model.signatures["serving_default"].structured_input_signature[1]
    return lambda x: model.signatures["serving_default"](**{key: tf.constant(x)})["output_0"].numpy()


def open_tensorkiln(folder):
    import tensorkiln

    signature = tensorkiln.load(folder).signatures["serving_default"]
    (key,) = signature.inputs
    return lambda x: signature({key: x})["output_0"]


RUNTIMES = {"tensorflow": open_tensorflow, "tensorkiln": open_tensorkiln}


def measure(runtime, name, folder, calls, seed, answers):
    """Prints the seconds that importing and loading took, then those of each call."""
    start = time.perf_counter()
    call = RUNTIMES[runtime](folder)
    seconds, results = [time.perf_counter() - start], []
    for x in inputs(name, calls, seed):
        start = time.perf_counter()
        results.append(call(x))
        seconds.append(time.perf_counter() - start)
    np.save(answers, np.concatenate(results))
    print(json.dumps(seconds))


def in_fresh_process(function, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "XDG_CACHE_HOME": cache, "TF_CPP_MIN_LOG_LEVEL": "3"}
        command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(name, folder, calls, seed, scratch):
    if not folder.exists():
        in_fresh_process(export, name, str(folder))
    answers = {runtime: str(scratch / f"{runtime}.npy") for runtime in RUNTIMES}
    for runtime, path in answers.items():
        load, *seconds = json.loads(in_fresh_process(measure, runtime, name, str(folder), calls, seed, path))
        print(
            f"{name:12} {runtime:11} load {load:5.2f} s   all calls {sum(seconds):6.2f} s   "
            f"first {seconds[0]:5.2f} s   median {np.median(seconds) * 1e3:6.1f} ms",
            flush=True,
        )
    expected = np.load(answers["tensorflow"])
    np.testing.assert_allclose(np.load(answers["tensorkiln"]), expected, rtol=1e-4, atol=1e-4 * abs(expected).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; default: all")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="where to keep the exported models")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return {"export": export, "measure": measure}[options.child[0]](*options.child[1:])
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or MODELS:
            compare(name, (options.models or Path(scratch)) / name, options.calls, options.seed, Path(scratch))


if __name__ == "__main__":
    main()
