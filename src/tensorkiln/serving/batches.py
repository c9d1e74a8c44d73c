"""Runs several tasks as one, joined along their first axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import FailedPreconditionError, OpError
from tensorkiln.serving.calls import Context, Task, Tensors
from tensorkiln.serving.models.servable import Servable
from tensorkiln.serving.status import detached
from tensorkiln.support import memory


class Member(NamedTuple):
    task: Task
    rows: int
    context: Context


def run_batch(servable: Servable, members: Sequence[Member], allowed_sizes: Sequence[int]) -> list[Tensors | OpError]:
    """Gives each member's outputs or error. A batch that fails is halved, until the members at fault are alone."""
    try:
        return [*_run_joined(servable, members, allowed_sizes)]
    except Exception as error:
        if len(members) == 1:
            return [detached(error)]
    half = len(members) // 2
    return run_batch(servable, members[:half], allowed_sizes) + run_batch(servable, members[half:], allowed_sizes)


def _run_joined(servable: Servable, members: Sequence[Member], allowed_sizes: Sequence[int]) -> list[Tensors]:
    first, bounds = members[0].task, [0, *accumulate(member.rows for member in members)]
    size = next((size for size in allowed_sizes if size >= bounds[-1]), bounds[-1])
    timeout = max(members, key=lambda member: member.context.deadline or math.inf).context.time_left()
    if len(members) == 1 and size == bounds[-1]:
        return [servable.run(first, timeout)]
    inputs = {key: _joined([member.task.inputs[key] for member in members], size) for key in first.inputs}
    outputs = servable.run(first._replace(inputs=inputs), timeout)
    if any(x.shape[:1] != (size,) for x in outputs.values()):
        raise FailedPreconditionError(
            "Batched output tensor's 0th dimension does not equal the sum of the 0th dimension sizes "
            "of the input tensors"
        )
    return [{key: x[start:end] for key, x in outputs.items()} for start, end in pairwise(bounds)]


def _joined(parts: Sequence[Array], size: int) -> Array:
    """Pads as TensorFlow Serving does: a short part with its first element, and the batch with its first row."""
    shape = size, *map(max, zip(*(part.shape[1:] for part in parts)))
    memory.require_array(shape, parts[0].dtype)
    batch, start = np.empty(shape, parts[0].dtype), 0
    for part in parts:
        rows = batch[start : (start := start + len(part))]
        if rows.shape != part.shape:
            rows[...] = part.flat[:1] if part.size else dtypes.zeros((), part.dtype)
        rows[tuple(map(slice, part.shape))] = part
    batch[start:] = batch[:1]
    return batch
