"""Builds the streams that traffic.py times.

Each is a SavedModel with open sizes, and calls whose shapes keep changing, with TensorFlow's answers.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from harness.sessions import TensorFlow
from workloads.builder import SAVED_MODEL, SIGNATURE

Random = np.random.Generator


class Stream(NamedTuple):
    model: keras.Layer
    function: Callable[[tf.Tensor], tf.Tensor]
    spec: tf.TensorSpec
    draw: Callable[[], np.ndarray]
    state: object = ()


def _spec(dtype: tf.DType, *shape: int | None) -> tf.TensorSpec:
    return tf.TensorSpec(shape, dtype, "x")


def _convs(x: keras.KerasTensor, *widths: int) -> keras.KerasTensor:
    for width in widths:
        x = layers.Conv2D(width, 3, padding="same", activation="relu", kernel_initializer="he_normal")(x)
    return x


def _classifier(side: int) -> keras.Model:
    x = image = keras.Input([side, side, 3])
    for width in (32, 64, 64):
        x = layers.MaxPooling2D()(_convs(x, width))
    return keras.Model(image, layers.Dense(10)(layers.Dense(128, "relu")(layers.Flatten()(x))))


def _encoder(width: int) -> keras.Model:
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(5000, width, "random_normal")(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "relu")(x)))
    return keras.Model(tokens, layers.Dense(8)(layers.GlobalAveragePooling1D()(x)))


def batches(r: Random) -> Stream:
    model = _classifier(32)
    return Stream(
        model, model, _spec(tf.float32, None, 32, 32, 3), lambda: r.random((r.integers(1, 33), 32, 32, 3), "f")
    )


def sentences(r: Random) -> Stream:
    model = _encoder(128)
    return Stream(model, model, _spec(tf.int32, None, None), lambda: r.integers(0, 5000, r.integers(1, [17, 129]), "i"))


def photos(r: Random) -> Stream:
    model = _classifier(96)

    def classify(x):
        return model(tf.image.resize(x, [96, 96]) / 127.5 - 1)

    return Stream(
        model,
        classify,
        _spec(tf.uint8, 1, None, None, 3),
        lambda: r.integers(0, 256, (1, *r.integers(150, 400, 2), 3), "B"),
    )


def segmentation(r: Random) -> Stream:
    x = image = keras.Input([None, None, 3])
    skips = []
    for width in (16, 32):
        skips.append(_convs(x, width, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = _convs(x, 64, 64)
    for skip in reversed(skips):
        x = _convs(layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(x), skip]), skip.shape[-1])
    model = keras.Model(image, layers.Conv2D(2, 1)(x))
    return Stream(
        model, model, _spec(tf.float32, 1, None, None, 3), lambda: r.random((1, *4 * r.integers(10, 40, 2), 3), "f")
    )


def clips(r: Random) -> Stream:
    model = keras.Sequential(
        [keras.Input([None, 64]), layers.Conv1D(96, 5, 2, activation="relu"), layers.Conv1D(32, 3)]
    )
    bands = tf.signal.linear_to_mel_weight_matrix(64, 257, 16000).numpy()

    def listen(x):
        return tf.reduce_max(model(tf.math.log(tf.abs(tf.signal.stft(x, 400, 160)) @ bands + 1e-2)), 1)

    return Stream(
        model, listen, _spec(tf.float32, 1, None), lambda: r.standard_normal((1, r.integers(8000, 80000)), "f")
    )


def streaming(r: Random) -> Stream:
    model, state = layers.GRU(128, return_sequences=True), tf.Variable(tf.zeros([1, 128]))
    model.build([1, None, 40])

    def step(x):
        outputs = model(x, initial_state=[state.read_value()])
        state.assign(outputs[:, -1])
        return outputs

    return Stream(
        model, step, _spec(tf.float32, 1, None, 40), lambda: r.standard_normal((1, r.integers(1, 100), 40), "f"), state
    )


def fine_tuning(r: Random) -> Stream:
    model = _encoder(64)
    weights = [variable.value for variable in model.trainable_variables]

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(x[:, 0] % 8, model(x)))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(1e-4 * tf.convert_to_tensor(gradient))
        return loss

    return Stream(model, step, _spec(tf.int32, None, None), lambda: r.integers(0, 5000, r.integers(2, [17, 65]), "i"))


def point_clouds(r: Random) -> Stream:
    model = keras.Sequential([keras.Input([4]), layers.Dense(64, "relu"), layers.Dense(32)])

    def pillars(x):
        near = tf.boolean_mask(x, tf.reduce_max(tf.abs(x[:, :2]), 1) < 1.5)
        cell = tf.cast(tf.floor(near[:, :2] * 8), tf.int32)
        cells, index = tf.unique(cell[:, 0] * 64 + cell[:, 1])
        return tf.math.unsorted_segment_max(model(near), index, tf.size(cells))

    return Stream(
        model, pillars, _spec(tf.float32, None, 4), lambda: r.standard_normal((r.integers(500, 20000), 4), "f")
    )


def ranking(r: Random) -> Stream:
    words = np.array([b"id%x" % number for number in r.choice(2**32, 12000, replace=False)], object)
    row = keras.Input([8], dtype="string")
    listed = layers.StringLookup(vocabulary=[word.decode() for word in words[:10000]])(row)
    columns = [layers.Embedding(10001, 16, "random_normal")(ids) for ids in (listed, layers.Hashing(10001)(row))]
    x = layers.Dense(128, "relu")(layers.Flatten()(layers.Concatenate()(columns)))
    model = keras.Model(row, layers.Dense(1)(layers.Dense(64, "relu")(x)))
    return Stream(model, model, _spec(tf.string, None, 8), lambda: r.choice(words, (r.integers(1, 200), 8)))


STREAMS = [batches, sentences, photos, segmentation, clips, streaming, fine_tuning, point_clouds, ranking]


def build(make: Callable[[Random], Stream], folder: Path, seed: int, calls: int) -> None:
    keras.utils.set_random_seed(seed)
    stream = make(np.random.default_rng([seed, zlib.crc32(make.__name__.encode())]))
    archive = keras.export.ExportArchive()
    archive.track(stream.model)
    for variable in tf.nest.flatten(stream.state):
        archive.track(variable)
    archive.add_endpoint(SIGNATURE, lambda x: {"y": stream.function(x)}, [stream.spec])
    archive.write_out(str(folder / SAVED_MODEL), verbose=False)
    reference, inputs = TensorFlow(folder / SAVED_MODEL, {}), [stream.draw() for _ in range(calls)]
    answers = [reference.call(SIGNATURE, {"x": x})["y"] for x in inputs]
    shape = [-1 if size is None else size for size in stream.spec.shape]
    (folder / "calls.pickle").write_bytes(pickle.dumps((shape, inputs, answers)))


def build_missing(out: Path, names: Collection[str], seed: int, calls: int) -> None:
    """Builds those of the named streams that `out` lacks. No names stand for all."""
    if unknown := set(names) - {make.__name__ for make in STREAMS}:
        raise ValueError(f"no such stream: {', '.join(sorted(unknown))}")
    for make in STREAMS:
        folder = out / make.__name__
        if (not names or make.__name__ in names) and not (folder / "calls.pickle").exists():
            build(make, folder, seed, calls)
