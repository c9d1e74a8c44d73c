"""What reads a dataset: iterators, reductions and the ops that take it whole."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.device_arrays import on_host
from tensorkiln.dtypes import I64, Array, DType
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, OutOfRangeError
from tensorkiln.graph.nodes import Callee
from tensorkiln.ops.containers.optionals import HostOptional
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.data.datasets import (
    CAPTURES,
    METADATA,
    Element,
    Holding,
    Pull,
    as_array,
    as_dataset,
    call,
    checked_element,
    reading,
)
from tensorkiln.ops.host_arrays import scalar, string
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Store, Variant, resource_as
from tensorkiln.ops.state.table_filling import initialize

host_op = HostKernels(__name__)

_NEW = Signature(outputs=["handle: resource"], stateful=True)
_NAMED = Signature(_NEW, attrs={"container": "", "shared_name": ""})
_NEXT = Signature(inputs=["iterator: resource"], stateful=True)
_COMPONENTS = Signature(outputs=["components: list(output_types)"], stateful=True)
_DELETE = Signature(inputs=["handle: resource", "deleter: variant"], stateful=True)
_FROM_STRING = Signature(
    inputs=["string_handle: string"],
    outputs=["resource_handle: resource"],
    attrs={"output_types": [], "output_shapes": []},
    stateful=True,
)

_serials = itertools.count()


class DatasetIterator(Store):
    def __init__(self) -> None:
        super().__init__()
        self.name = b"iterator %d" % next(_serials)
        self.pull: Pull | None = None
        self.position = 0
        self._is_busy = False

    def contents(self) -> list[object]:
        return [self.position] if self.pull else []

    def restart(self, dataset: HostValue, context: HostContext) -> None:
        with self.lock, reading(context):
            self.pull, self.position = as_dataset(dataset).start(), 0

    def next(self, context: HostContext) -> Element | None:
        with self.lock, reading(context):
            if self.pull is None:
                raise FailedPreconditionError("the iterator is not initialized", hint="run its initializer first")
            require(not self._is_busy, "the iterator's dataset reads from that same iterator")
            self._is_busy, self.position = True, self.position + 1
            try:
                if (element := self.pull()) is None:
                    self.pull = lambda: None
                return element
            finally:
                self._is_busy = False


@host_op("AnonymousIterator", _NEW)
@host_op("AnonymousIteratorV3", _NEW)
def anonymous_iterator() -> DatasetIterator:
    return DatasetIterator()


@host_op("AnonymousIteratorV2", _NEW, outputs=["deleter: variant"])
def anonymous_iterator_with_deleter() -> tuple[DatasetIterator, Variant]:
    return DatasetIterator(), Variant()


@host_op("DeleteIterator", _DELETE)
@host_op("DeleteRandomSeedGenerator", _DELETE)
@host_op("DeleteSeedGenerator", _DELETE)
def delete(handle: HostValue, deleter: HostValue) -> None:
    """Does nothing, since a resource goes with its last handle."""


@host_op("Iterator", _NAMED)
@host_op("IteratorV2", _NAMED)
def named_iterator(*, context: HostContext) -> DatasetIterator:
    return context.resources.named_by(context.node, DatasetIterator, DatasetIterator)


@host_op("OneShotIterator", _NAMED)
def one_shot_iterator(*, dataset_factory: Callee, context: HostContext) -> DatasetIterator:
    iterator = named_iterator(context=context)
    with iterator.lock:
        if iterator.pull is None:
            results = context.call(dataset_factory, [])
            require(len(results) == 1, f"the function {dataset_factory.name!r} must return one dataset")
            iterator.restart(results[0], context)
    return iterator


@host_op("MakeIterator", inputs=["dataset: variant", "iterator: resource"], stateful=True)
def make_iterator(dataset: HostValue, iterator: HostValue, *, context: HostContext) -> None:
    resource_as(DatasetIterator, iterator).restart(dataset, context)


@host_op("IteratorGetNextAsOptional", _NEXT, outputs=["optional: variant"])
def next_as_optional(
    iterator: HostValue, *, output_types: list[DType], output_shapes: list[PartialShape], context: HostContext
) -> HostOptional:
    element = resource_as(DatasetIterator, iterator).next(context)
    return HostOptional(None if element is None else tuple(checked_element(element, output_types, output_shapes)))


@host_op("IteratorGetNext", _NEXT, _COMPONENTS)
@host_op("IteratorGetNextSync", _NEXT, _COMPONENTS)
def get_next(
    iterator: HostValue, *, output_types: list[DType], output_shapes: list[PartialShape], context: HostContext
) -> Element:
    if (element := resource_as(DatasetIterator, iterator).next(context)) is None:
        raise OutOfRangeError("End of sequence")
    return checked_element(element, output_types, output_shapes)


def _by_name(context: HostContext) -> weakref.WeakValueDictionary[bytes, DatasetIterator]:
    return context.resources.get(("", "iterators", "by name"), weakref.WeakValueDictionary)


@host_op(
    "IteratorToStringHandle", inputs=["resource_handle: resource"], outputs=["string_handle: string"], stateful=True
)
def to_string_handle(handle: HostValue, *, context: HostContext) -> Array:
    iterator = resource_as(DatasetIterator, handle)
    _by_name(context)[iterator.name] = iterator
    return string(iterator.name)


@host_op("IteratorFromStringHandle", _FROM_STRING)
@host_op("IteratorFromStringHandleV2", _FROM_STRING)
def from_string_handle(name: Array, *, context: HostContext) -> DatasetIterator:
    if (iterator := _by_name(context).get(scalar("string_handle", name))) is None:
        raise NotFoundError("the string is not the handle of one of this model's iterators")
    return iterator


@host_op(
    "ReduceDataset",
    Signature(inputs=["input_dataset: variant", "initial_state: list(Tstate)"]),
    CAPTURES,
    _COMPONENTS,
    attrs={"use_inter_op_parallelism": True, **METADATA},
)
def reduce(
    dataset: HostValue,
    state: Sequence[HostValue],
    captures: list[HostValue],
    *,
    f: Callee,
    output_types: list[DType],
    context: HostContext,
) -> Element:
    with reading(context):
        for element in as_dataset(dataset):
            state = call(f, *state, *element, *captures)
    return checked_element(list(map(on_host, state)), output_types, [])


@host_op("DatasetToSingleElement", _COMPONENTS, inputs=["dataset: variant"], attrs=METADATA)
def single_element(
    dataset: HostValue, *, output_types: list[DType], output_shapes: list[PartialShape], context: HostContext
) -> Element:
    with reading(context):
        elements = list(itertools.islice(as_dataset(dataset), 2))
    require(len(elements) == 1, f"the dataset must have one element, but has {'more' if elements else 'none'}")
    return checked_element(elements[0], output_types, output_shapes)


@host_op(
    "DatasetCardinality",
    inputs=["input_dataset: variant"],
    outputs=["cardinality: int64"],
    attrs={"cardinality_options": ""},
)
def cardinality(dataset: HostValue) -> Array:
    return np.array(min(as_dataset(dataset).cardinality, np.iinfo(I64).max), I64)


@host_op("InitializeTableFromDataset", inputs=["table_handle: resource", "dataset: variant"], stateful=True)
def initialize_table(table: HostValue, dataset: HostValue, *, context: HostContext) -> None:
    with reading(context):
        pairs = [list(map(as_array, element)) for element in map(Holding().add, as_dataset(dataset))]
    if not pairs or any(len(pair) != 2 or pair[0].ndim or pair[1].ndim for pair in pairs):
        raise InvalidArgumentError("the dataset must have elements, each of two scalars: a key and a value")
    keys, values = map(np.stack, zip(*pairs))
    initialize(table, keys, values, context=context)
