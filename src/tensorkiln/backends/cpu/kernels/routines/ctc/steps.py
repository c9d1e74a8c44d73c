"""Finds an example's steps."""

from __future__ import annotations

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines import Routine


def step_count(it: Routine, lengths: k.Pointer, example: k.Number) -> k.Number:
    steps, _, classes = it.operands[0].shape
    length = k.minimum(k.maximum(k.convert(lengths[example], I64), 0), steps)
    return k.select(k.as_number(classes) > 0, length, 0)


def step_of(it: Routine, tensor: k.Pointer, example: k.Number, step: k.Number) -> k.Pointer:
    _, examples, classes = it.operands[0].shape
    return tensor + (step * examples + example) * classes
