"""The ops whose work outgrows their inputs heed the timeout and the memory limit."""

import time

import numpy as np
import pytest
from support import open_shapes
from support.differential import Row, _node_and_inputs, floats

from tensorkiln import errors
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.dtypes import F32

COUNT = 1_000_000


def call(row, seconds=None, **options):
    node, inputs = _node_and_inputs(row)
    trace = open_shapes.Trace(node, inputs, backend=CpuBackend(threads=2, **options))
    return trace(inputs, seconds and time.monotonic() + seconds)


def loss(steps, labels):
    indices = np.argwhere(np.ones((1, labels)))
    return Row("CTCLoss", floats(steps, 1, 3), indices, np.zeros(labels, np.int32), [steps])


def points(*shape):
    """Boxes that never overlap, so that each is compared with all before it."""
    return np.zeros((*shape, 4), F32)


ENDLESS = {
    "boxes": lambda: Row("NonMaxSuppressionV2", points(COUNT), floats(COUNT), COUNT, 0.5),
    "detections": lambda: Row(
        "CombinedNonMaxSuppression", points(1, COUNT, 1), floats(1, COUNT, 1), COUNT, COUNT, 0.5, -9.0
    ),
    "beams": lambda: Row("CTCBeamSearchDecoder", floats(100, 200, 9), [100] * 200, beam_width=5000, top_paths=1),
    "loss": lambda: loss(20_000, 2000),
}
VAST = {
    "boxes": lambda: Row("NonMaxSuppressionV4", points(1), [1.0], COUNT, 0.5, 0.0, pad_to_max_output_size=True),
    "detections": lambda: Row("CombinedNonMaxSuppression", points(1, 1, 1), [[[1.0]]], 1, COUNT, 0.5, 0.0),
    "beams": ENDLESS["beams"],
    "loss": ENDLESS["loss"],
}


@pytest.mark.parametrize("name", ENDLESS)
def test_the_timeout(name):
    with pytest.raises(errors.DeadlineExceededError):
        call(ENDLESS[name](), seconds=0.03)


@pytest.mark.parametrize("name", VAST)
def test_the_memory_limit(name):
    with pytest.raises(errors.ResourceExhaustedError):
        call(VAST[name](), memory_limit=2 << 20)
