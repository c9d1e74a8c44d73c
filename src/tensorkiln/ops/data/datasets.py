"""What a dataset is, and what the ops that make or read one share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.device_arrays import on_host
from tensorkiln.dtypes import STRING, VARIANT, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Callee
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, variants
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Signature
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.ops.state.variables import dereferenced
from tensorkiln.support import memory
from tensorkiln.support.records import dataclass

Element: TypeAlias = Sequence[HostValue]
# Gives the next element, or None at the end. Unlike a generator it goes on after an error, as TensorFlow does.
Pull: TypeAlias = Callable[[], Element | None]

INFINITE, UNKNOWN = -1, -2

METADATA: Mapping[str, object] = {"metadata": ""}
HANDLE = Signature(outputs=["handle: variant"])
SOURCE = Signature(HANDLE, attrs=METADATA, stateful=True)
WRAPPER = Signature(HANDLE, inputs=["input_dataset: variant"])
TRANSFORM = Signature(WRAPPER, attrs=METADATA)
CAPTURES = Signature(inputs=["other_arguments: list(Targuments)"])

# An iterator outlasts the request that made it, so its functions run under the limits of the one that pulls.
_reader: ContextVar[HostContext] = ContextVar("reader")


@dataclass(frozen=True, eq=False)
class Dataset(Variant):
    open: Callable[[], Pull]
    cardinality: int = UNKNOWN
    batch_size: int | None = None  # of every element, where the graph declares one

    def start(self) -> Pull:
        """Starts a pass over the elements, which heeds the deadline."""
        pull = self.open()

        def checked() -> Element | None:
            _reader.get().check_deadline()
            return pull()

        return checked

    def __iter__(self) -> Iterator[Element]:
        return iter(self.start(), None)


def as_dataset(x: HostValue) -> Dataset:
    if not isinstance(x, Dataset):
        raise InvalidArgumentError("the input is not a dataset")
    return x


def leading_size(shapes: Sequence[PartialShape]) -> int | None:
    return next((int(shape[0]) for shape in shapes if shape and shape[0] >= 0), None)


def from_items(items: Callable[[], Iterator[Element]]) -> Callable[[], Pull]:
    """Makes `Dataset.open` for elements that come without errors."""

    def open() -> Pull:
        remaining = items()
        return lambda: next(remaining, None)

    return open


@contextmanager
def reading(context: HostContext) -> Iterator[None]:
    """Lets the block pull elements."""
    previous = _reader.set(context)
    try:
        yield
    finally:
        _reader.reset(previous)


def call(function: Callee, *arguments: HostValue) -> Element:
    context = _reader.get()
    return [on_host(dereferenced(x, context.resources)) for x in context.call(function, arguments)]


def kept(values: Sequence[HostValue]) -> list[HostValue]:
    """Copies what may be fed, since the caller may change that while an iterator still holds it."""
    return [x.copy() if isinstance(x, np.ndarray) and x.flags.writeable else x for x in values]


def as_array(x: HostValue) -> Array:
    """Makes a scalar tensor of a dataset, a list or an optional."""
    if isinstance(x, Variant):
        return variants([x]).reshape(())
    if not isinstance(x, np.ndarray):
        raise InvalidArgumentError("a dataset cannot hold a resource")
    return x


def row(x: Array, index: int) -> HostValue:
    part = x[index, ...]
    item = part["variant"].item() if part.dtype == VARIANT and not part.ndim else None
    return item if isinstance(item, Variant) else part


def row_count(components: Sequence[Array]) -> int:
    require(components and all(x.ndim for x in components), "each component must have at least one dimension")
    sizes = [len(x) for x in components]
    require(len(set(sizes)) == 1, f"the components must have one size in their first dimension, but have {sizes}")
    return sizes[0]


def checked_element(element: Element, types: Sequence[dtypes.DType], shapes: Sequence[PartialShape]) -> Element:
    require(len(element) == len(types), f"an element has {len(element)} components, but must have {len(types)}")
    for index, (x, dtype, shape) in enumerate(zip(map(as_array, element), types, shapes or [None] * len(types))):
        if x.dtype != dtype:
            raise InvalidArgumentError(f"component {index} is {dtypes.name(x.dtype)}, but must be {dtypes.name(dtype)}")
        if shape is not None and (len(shape) != x.ndim or any(a not in (-1, b) for a, b in zip(shape, x.shape))):
            raise InvalidArgumentError(f"component {index} has shape {list(x.shape)}, but must have {list(shape)}")
    return element


class Holding:
    """Counts the elements of a buffer against the memory limit."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, element: Element) -> Element:
        self._size += _size_of(element)
        memory.require(self._size)
        return element

    def remove(self, element: Element) -> Element:
        self._size -= _size_of(element)
        return element


def _size_of(element: Element) -> int:
    arrays = [x for x in element if isinstance(x, np.ndarray)]
    texts = sum(sum(map(len, x.flat)) for x in arrays if x.dtype == STRING)
    return ARRAY_OVERHEAD * (len(element) + 1) + sum(x.nbytes for x in arrays) + texts
