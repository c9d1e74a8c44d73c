"""Inputs and layers that more than one group of workloads uses."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from workloads.builder import Builder


def noise_images(b: Builder, count: int, shape: tuple[int, int]) -> np.ndarray:
    """Draws noise at several scales in [-1, 1]; white noise alone would look the same after pooling."""
    total = np.zeros((count, *shape, 3), np.float32)
    for cells in (1, 4, 16, 64):
        strength = b.rng.uniform(0.15, 0.5, (count, 1, 1, 1)).astype(np.float32)
        total += strength * tf.image.resize(b.normal(count, cells, cells, 3), shape).numpy()
    return np.tanh(total)


def exact_gelu(x: tf.Tensor) -> tf.Tensor:
    """Computes GELU with Erf. tf.nn.gelu uses Erfc, which tf2onnx cannot convert."""
    return x * 0.5 * (1.0 + tf.math.erf(x / 2**0.5))
