"""Compares Keras files with the Keras that wrote them.

A table has rows for one family of layers. All its rows go side by side into one model for each line of Keras, which
gets random weights, runs once in Keras, and is saved in each format. Each row is then a test of its own.
"""

import re
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from support.differential import floats
from support.twins import RecordingBackend, tf
from tensorkiln.model import internals

LINES = {2: "tf_keras", 3: "keras"}
SUFFIXES = (".keras", ".h5")


def keras_of(line):
    return import_module(LINES[line])


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable  # takes the Keras module and a tensor for each input
    inputs: tuple
    lines: tuple = (2, 3)
    open_axes: tuple = (0,)  # those whose sizes the file does not state
    suffixes: tuple = SUFFIXES
    tolerance: float = 2e-5

    def only(self, line):
        return replace(self, lines=(line,))

    def open(self, *axes):
        return replace(self, open_axes=(0, *axes))

    def saved_as(self, suffix):
        """For what Keras cannot write in the other format."""
        return replace(self, suffixes=(suffix,))

    def within(self, tolerance):
        return replace(self, tolerance=tolerance)


def row(name, build, *inputs):
    """An input is an array, or the shape of a random one."""
    return Row(name, build, tuple(floats(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(inputs)))


def layer(kind, inputs, *args, **options):
    """A row that calls one layer. A list of inputs is passed as a list."""
    name = "-".join([kind, *map(str, args), *(f"{key}={value}" for key, value in options.items())]).replace(" ", "")

    def build(keras, *xs):
        return getattr(keras.layers, kind)(*args, **options)(list(xs) if isinstance(inputs, list) else xs[0])

    return row(name, build, *(inputs if isinstance(inputs, list) else [inputs]))


def randomize(model):
    """Gives every weight other values than its first, since many start as zeros or ones."""
    chance = np.random.default_rng(0)
    for weight in model.weights:
        name = getattr(weight, "name", "")
        if re.search("kernel|bias|gamma|beta|alpha|embeddings|moving|scale|weight", name):
            low = 0.2 if "variance" in name else -0.7
            weight.assign(chance.uniform(low, 0.7, tuple(weight.shape)).astype(weight.numpy().dtype))


def save(model, path):
    with warnings.catch_warnings(action="ignore"):
        model.save(path)
    return path


def evaluating(path, **options):
    """Loads a model whose programs run in the evaluator."""
    model = tensorkiln.load(path, **options)
    internals(model).session.compiler.backend = RecordingBackend(False)
    return model


def assert_close(found, expected, tolerance=2e-5):
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind in "Obiu":
        np.testing.assert_array_equal(found, expected)
    else:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def _input(keras, case, array, name):
    shape = [None if axis in case.open_axes else size for axis, size in enumerate(array.shape)]
    return keras.Input(shape[1:], dtype="string" if array.dtype == object else array.dtype.name, name=name)


def _once(function):
    """Caches errors too, or each row of a broken table would build it again."""

    @cache
    def attempt(*args):
        future = Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    return lambda *args: attempt(*args).result()


class Table:
    def __init__(self, *rows):
        self.rows, self._folder = rows, tempfile.TemporaryDirectory()
        self._built, self._loaded = _once(self._build), _once(self._load)

    def cases(self):
        """Parametrizes a test of `line` and `index`."""
        pairs = [(line, index, x) for line in LINES for index, x in enumerate(self.rows) if line in x.lines]
        return pytest.mark.parametrize(
            "line, index", [pytest.param(a, b, id=f"{x.name}-keras{a}") for a, b, x in pairs]
        )

    def _build(self, line):
        keras, inputs, outputs, feeds = keras_of(line), {}, {}, {}
        for index, case in enumerate(self.rows):
            if line in case.lines:
                feeds[index] = {f"x{index}_{i}": x for i, x in enumerate(case.inputs)}
                inputs[index] = [_input(keras, case, x, name) for name, x in feeds[index].items()]
                outputs[index] = tf.nest.flatten(case.build(keras, *inputs[index]))

        def model_of(suffix):
            chosen = [index for index in inputs if suffix in (None, *self.rows[index].suffixes)]
            model = keras.Model(*([x for index in chosen for x in side[index]] for side in (inputs, outputs)))
            return model, [index for index in chosen for _ in outputs[index]]

        whole, owners = model_of(None)
        randomize(whole)
        results = whole([tf.constant(x) for each in feeds.values() for x in each.values()], training=False)
        expected = {
            index: [y for y, owner in zip(tf.nest.flatten(results), owners) if owner == index] for index in inputs
        }
        return model_of, feeds, expected

    def _load(self, line, suffix):
        model, owners = self._built(line)[0](suffix)
        return evaluating(save(model, Path(self._folder.name, f"{line}{suffix}"))), owners

    def check(self, line, index):
        _, feeds, expected = self._built(line)
        for suffix in self.rows[index].suffixes:
            model, owners = self._loaded(line, suffix)
            declared = internals(model).source.signatures["serving_default"].outputs.values()
            outputs = [x for x, owner in zip(declared, owners, strict=True) if owner == index]
            found = model.run([x.name for x in outputs], {f"{name}:0": x for name, x in feeds[index].items()})
            for ours, theirs, output in zip(found, expected[index], outputs, strict=True):
                assert_close(ours, theirs, self.rows[index].tolerance)
                assert all(stated in (None, size) for stated, size in zip(output.spec.shape, ours.shape, strict=True))
