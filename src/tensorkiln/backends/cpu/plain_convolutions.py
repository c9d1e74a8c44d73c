"""Restates dilated and three-dimensional convolutions as the plain ones that Winograd's kernels take."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.primitives import Convolution
from tensorkiln.hlo.sizes import ceil_divide, is_fixed, product

_MAX_PLANES = 5  # each is a copy of the input


class Restated(NamedTuple):
    convolution: Convolution
    restore: Callable[[Value], Value]  # from its result to the original's


def restated(it: Convolution) -> Restated:
    """Gives `it` itself if it is plain, or cannot be made so."""
    taps = it.window.sizes
    if it.groups == 1 and max(it.input_dilation) == 1 and is_fixed(*it.operands[1].shape):
        if len(taps) == 3 and taps[0] <= _MAX_PLANES:
            return _planes_as_channels(it)
        if len(taps) == 2 and max(it.dilation) > 1 and max(it.strides) == 1:
            return _phases_as_images(it)
    return Restated(it, lambda result: result)


def _planes_as_channels(it: Convolution) -> Restated:
    """Each plane of the result is a convolution of the planes that it reads, laid side by side."""
    (x, kernel), (batch, planes, *_) = it.operands, it.shape
    taps, stride, gap, low = int(kernel.shape[0]), it.strides[0], it.dilation[0], it.padding[0][0]
    high = planes * stride + (taps - 1) * gap - x.shape[1] - low
    x = hlo.pad(x, 0, (0, low, 0, 0, 0), (0, high, 0, 0, 0))
    x = hlo.concatenate([hlo.slice_axis(x, 1, i * gap, i * gap + planes * stride, stride) for i in range(taps)], 4)
    operands = (
        hlo.reshape(x, (batch * planes, *x.shape[2:])),
        hlo.reshape(hlo.move_axis(kernel, 0, 2), (*kernel.shape[1:3], x.shape[4], kernel.shape[4])),
    )
    plain = Convolution(operands, it.strides[1:], it.padding[1:], it.dilation[1:], (1, 1), 1)
    return Restated(plain, lambda result: hlo.reshape(result, it.shape))


def _phases_as_images(it: Convolution) -> Restated:
    """The pixels that lie a multiple of the dilation apart are an image that meets no other."""
    (x, kernel), (batch, *space, outputs), gaps = it.operands, it.shape, it.dilation
    counts = [ceil_divide(size, gap) for size, gap in zip(space, gaps)]
    lengths = [count + taps - 1 for count, taps in zip(counts, kernel.shape)]
    low = [before for before, _ in it.padding]
    high = [length * gap - size - before for length, gap, size, before in zip(lengths, gaps, x.shape[1:], low)]
    x = hlo.reshape(
        hlo.pad(x, 0, (0, *low, 0), (0, *high, 0)), (batch, *itertools.chain(*zip(lengths, gaps)), x.shape[3])
    )
    x = hlo.reshape(hlo.transpose(x, (0, 2, 4, 1, 3, 5)), (batch * product(gaps), *lengths, x.shape[5]))

    def restore(result: Value) -> Value:
        result = hlo.transpose(hlo.reshape(result, (batch, *gaps, *counts, outputs)), (0, 3, 1, 4, 2, 5))
        result = hlo.reshape(result, (batch, *(count * gap for count, gap in zip(counts, gaps)), outputs))
        return hlo.slice(result, (0, 0, 0, 0), it.shape)

    return Restated(replace(it, operands=(x, kernel), padding=((0, 0), (0, 0)), dilation=(1, 1)), restore)
