"""Tensors that lie in a GPU's memory, as the layers above its backend see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np

from tensorkiln.dtypes import BOOL, I32, I64, Array, DType

# Up to this many integers or booleans are taken for a counter, a predicate or a shape.
_MAX_STEERING = 64
_Other = TypeVar("_Other")


class DeviceArray:
    """No ABC, whose `isinstance` would slow every op on the CPU."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, mirror: Array | None = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.mirror = mirror  # the same values on the host, until the device writes to it

    def copy(self) -> DeviceArray:
        """On the device."""
        raise NotImplementedError

    def download(self) -> Array:
        """A new array."""
        raise NotImplementedError

    def read(self) -> Array:
        """The values on the host, which nobody may change."""
        mirror = self.mirror
        if mirror is None:
            mirror = self.mirror = self.download()
        return mirror

    def tobytes(self) -> bytes:
        return self.read().tobytes()


Tensor: TypeAlias = Array | DeviceArray
TENSORS = np.ndarray, DeviceArray


class _Typed(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Sequence[SupportsIndex]: ...


def belongs_on_device(x: _Typed) -> bool:
    """Whether a tensor, or one of that type, is no host-memory argument as it passes between ops."""
    return not (x.dtype.hasobject or (x.dtype in (BOOL, I32, I64) and math.prod(map(int, x.shape)) <= _MAX_STEERING))


@overload
def on_host(x: Tensor) -> Array: ...
@overload
def on_host(x: _Other) -> _Other: ...
def on_host(x: object) -> object:
    """`x`, or its values if it lies on a device."""
    return x.read() if isinstance(x, DeviceArray) else x
