"""What a workload's builder is given, what it returns, and how it saves its model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import tensorflow as tf

GRAPH = "graph.pb"
SAVED_MODEL = "saved_model"
SIGNATURE = "serving_default"

Feeds = dict[str, np.ndarray]
Sizes = TypeVar("Sizes")


@dataclass
class Workload:
    about: str
    steps: list[Feeds]  # the first is the one that is timed; all have the same shapes
    fetches: list[str] | None = None  # for a GraphDef; a SavedModel is called by its signature
    flops: int | None = None  # in matrix products and convolutions, per call
    bytes: int | None = None  # the least memory traffic that a call can cause
    tolerance: float | None = None
    stateful: bool = False  # a call changes variables
    random: bool = False  # the outputs depend on the stream of random numbers
    compiles: bool = True  # false if it needs a host op, such as one on strings


@dataclass
class Builder:
    folder: Path
    rng: np.random.Generator
    variant: bool

    def size(self, standard: Sizes, variant: Sizes) -> Sizes:
        return variant if self.variant else standard

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def seed(self) -> np.ndarray:
        return self.rng.integers(0, 2**31, 2, np.int32)

    @contextmanager
    def v1_graph(self) -> Iterator[None]:
        """Saves the ops made inside as a GraphDef with Switch/Merge control flow."""
        tf.compat.v1.disable_control_flow_v2()
        try:
            with tf.Graph().as_default() as graph:
                yield
        finally:
            tf.compat.v1.enable_control_flow_v2()
        (self.folder / GRAPH).write_bytes(graph.as_graph_def().SerializeToString())

    def save(self, function: Callable[..., dict[str, tf.Tensor]], example: Feeds, variables: object = ()) -> None:
        """Saves `function` as a SavedModel whose signature takes arrays shaped like `example`."""
        module = tf.Module()
        module.weights = tf.nest.flatten(variables)
        specs = {name: tf.TensorSpec(array.shape, array.dtype, name) for name, array in example.items()}
        signature = tf.function(function, autograph=False).get_concrete_function(**specs)
        tf.saved_model.save(module, str(self.folder / SAVED_MODEL), {SIGNATURE: signature})
