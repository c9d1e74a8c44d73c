"""The models that scaling.py runs at two sizes."""

from __future__ import annotations

import keras
import tensorflow as tf
from keras import layers


def small_cnn() -> keras.Model:
    x = image = keras.Input((32, 32, 3))
    for filters in (32, 64, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return keras.Model(image, layers.Dense(10, "softmax")(layers.Dense(128, "relu")(layers.Flatten()(x))))


def mobilenet() -> keras.Model:
    return keras.applications.MobileNetV2((96, 96, 3), weights=None, classifier_activation=None)


def lstm(vocabulary: int) -> keras.Model:
    words = keras.Input((None,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(128, return_sequences=True))(layers.Embedding(vocabulary, 128)(words))
    return keras.Model(words, layers.Dense(4, "softmax")(layers.GRU(128)(x)))


def transformer(vocabulary: int) -> keras.Model:
    words = keras.Input((None,), dtype="int32")
    x = layers.Embedding(vocabulary, 128)(words)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(words, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))


IMAGE_NETWORKS = {"small_cnn": small_cnn, "mobilenet": mobilenet}
TEXT_NETWORKS = {"lstm": lstm, "transformer": transformer}


def export(name: str, folder: str, vocabulary: int) -> None:
    if name == "sort":
        sort = tf.function(
            lambda x: tf.argsort(x, stable=True), input_signature=[tf.TensorSpec([None])], autograph=False
        )
        tf.saved_model.save(tf.Module(), folder, sort.get_concrete_function())
    else:
        keras.utils.set_random_seed(0)
        model = TEXT_NETWORKS[name](vocabulary) if name in TEXT_NETWORKS else IMAGE_NETWORKS[name]()
        model.export(folder, verbose=False)
