"""Datasets that pick, repeat, join or pass on the elements of others."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.dtypes import Array
from tensorkiln.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
)
from tensorkiln.ops.data.datasets import (
    HANDLE,
    INFINITE,
    METADATA,
    TRANSFORM,
    UNKNOWN,
    WRAPPER,
    Dataset,
    Element,
    Holding,
    Pull,
    as_dataset,
    from_items,
)
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Resource

host_op = HostKernels(__name__)

_COUNTED = Signature(TRANSFORM, inputs=["count: int64"])
_OPTIMIZE = Signature(WRAPPER, attrs={"optimization_configs": []})


@host_op("TakeDataset", _COUNTED)
def taken(source: HostValue, count: Array) -> Dataset:
    dataset, most = as_dataset(source), scalar("count", count)
    if most < 0:
        return dataset

    def open() -> Pull:
        pull, left = dataset.start(), most

        def take() -> Element | None:
            nonlocal left
            element = pull() if left else None
            left = 0 if element is None else left - 1
            return element

        return take

    return replace(
        dataset, open=open, cardinality=most if dataset.cardinality == INFINITE else min(dataset.cardinality, most)
    )


def _strided(dataset: Dataset, first: int, step: int) -> Dataset:
    def open() -> Pull:
        pull, gap = dataset.start(), first

        def pick() -> Element | None:
            nonlocal gap
            while (element := pull()) is not None and gap:
                gap -= 1
            gap = step - 1
            return element

        return pick

    count = dataset.cardinality
    return replace(dataset, open=open, cardinality=count if count < 0 else max(-((first - count) // step), 0))


@host_op("SkipDataset", _COUNTED)
def skipped(source: HostValue, count: Array) -> Dataset:
    dataset, first = as_dataset(source), scalar("count", count)
    return _strided(dataset, first, 1) if first >= 0 else Dataset(lambda: lambda: None, min(dataset.cardinality, 0))


@host_op("ShardDataset", TRANSFORM, inputs=["num_shards: int64", "index: int64"], attrs={"require_non_empty": False})
def shard(source: HostValue, num_shards: Array, index: Array) -> Dataset:
    first, step = scalar("index", index), scalar("num_shards", num_shards)
    require(0 <= first < step, f"index is {first}, which is not in [0, {step})")
    return _strided(as_dataset(source), first, step)


@host_op("RepeatDataset", _COUNTED)
def repeated(source: HostValue, count: Array) -> Dataset:
    dataset, times = as_dataset(source), scalar("count", count)

    def open() -> Pull:
        pull, left, is_fresh = dataset.start(), times, True

        def repeat() -> Element | None:
            nonlocal pull, left, is_fresh
            while left:
                if (element := pull()) is not None:
                    is_fresh = False
                    return element
                # Repeating nothing for ever is nothing.
                left = left - 1 if left > 0 else 0 if is_fresh else left
                pull, is_fresh = dataset.start(), True
            return None

        return repeat

    size = dataset.cardinality
    total = 0 if 0 in (times, size) else INFINITE if times < 0 else size if size < 0 else size * times
    return replace(dataset, open=open, cardinality=total)


@host_op("ConcatenateDataset", TRANSFORM, inputs=["another_dataset: variant"])
def concatenated(*sources: HostValue) -> Dataset:
    first, second = map(as_dataset, sources)

    def open() -> Pull:
        pull, is_first = first.start(), True

        def follow() -> Element | None:
            nonlocal pull, is_first
            if (element := pull()) is None and is_first:
                pull, is_first = second.start(), False
                return pull()
            return element

        return follow

    sizes = first.cardinality, second.cardinality
    return Dataset(open, INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes))


@host_op("ZipDataset", HANDLE, inputs=["input_datasets: N * variant"], attrs=METADATA)
def zipped(sources: list[HostValue]) -> Dataset:
    require(sources, "needs at least one dataset")
    datasets = list(map(as_dataset, sources))

    def open() -> Pull:
        passes = list(map(iter, datasets))

        def combine() -> Element | None:
            parts, errors = [], []
            # Each input moves on even if another fails, so that they stay in step.
            for elements in passes:
                try:
                    parts.append(next(elements, None))
                except OpError as error:
                    errors.append(error)
            if errors:
                raise errors[0]
            return None if any(part is None for part in parts) else [x for part in parts for x in part or ()]

        return combine

    return Dataset(open, min((x.cardinality for x in datasets if x.cardinality != INFINITE), default=INFINITE))


@host_op("IgnoreErrorsDataset", WRAPPER, attrs={"log_warning": False})
def ignoring_errors(source: HostValue) -> Dataset:
    dataset = as_dataset(source)

    def open() -> Pull:
        pull = dataset.start()

        def retry() -> Element | None:
            while True:
                try:
                    return pull()
                except (DeadlineExceededError, ResourceExhaustedError, UnimplementedError):
                    raise  # These are no fault of the element.
                except OpError:
                    continue

        return retry

    return replace(dataset, open=open, cardinality=UNKNOWN)


@host_op("AssertCardinalityDataset", WRAPPER, inputs=["cardinality: int64"])
def with_cardinality(source: HostValue, cardinality: Array) -> Dataset:
    dataset, expected = as_dataset(source), scalar("cardinality", cardinality)

    def open() -> Pull:
        pull, seen = dataset.start(), 0

        def count() -> Element | None:
            nonlocal seen
            seen += (element := pull()) is not None
            if seen != expected if element is None else seen > expected != INFINITE:
                found = seen if element is None else f"at least {seen}"
                raise FailedPreconditionError(f"the dataset must have {expected} elements, but has {found}")
            return element

        return count

    return replace(dataset, open=open, cardinality=expected)


@host_op("DummyMemoryCache", outputs=["handle: resource"], stateful=True)
@host_op("DummySeedGenerator", outputs=["handle: resource"], stateful=True)
def dummy() -> Resource:
    return Resource()


@host_op("CacheDataset", TRANSFORM, inputs=["filename: string"])
@host_op("CacheDatasetV2", TRANSFORM, inputs=["filename: string", "cache: resource"], stateful=True)
def cached(source: HostValue, filename: Array, *cache: HostValue) -> Dataset:
    if scalar("filename", filename):
        raise UnimplementedError("a dataset cannot be cached in a file", hint="call cache() with no file name")
    dataset = as_dataset(source)
    complete: list[Element] | None = None

    def open() -> Pull:
        if complete is not None:
            return from_items(complete.__iter__)()
        pull, held, seen = dataset.start(), Holding(), list[Element]()

        def record() -> Element | None:
            nonlocal complete
            if (element := pull()) is not None:
                seen.append(held.add(element))
            if element is None or len(seen) == dataset.cardinality:
                complete = seen
            return element

        return record

    return replace(dataset, open=open)


@host_op(
    "PrefetchDataset",
    TRANSFORM,
    inputs=["buffer_size: int64"],
    attrs={"slack_period": 0, "legacy_autotune": True, "buffer_size_min": 0},
)
def prefetched(source: HostValue, buffer_size: Array) -> Dataset:
    if scalar("buffer_size", buffer_size) < -1:
        raise InvalidArgumentError(f"buffer_size is {buffer_size}, but must be -1 or more")
    return as_dataset(source)


@host_op("OptionsDataset", TRANSFORM)
@host_op("FinalizeDataset", WRAPPER, attrs={"has_captured_ref": False})
@host_op("ModelDataset", WRAPPER, attrs={"algorithm": 0, "cpu_budget": 0, "ram_budget": 0})
@host_op("OptimizeDataset", _OPTIMIZE, inputs=["optimizations: string"])
@host_op(
    "OptimizeDatasetV2", _OPTIMIZE, inputs=[f"optimizations_{x}: string" for x in ("enabled", "disabled", "default")]
)
@host_op("MaxIntraOpParallelismDataset", WRAPPER, inputs=["max_intra_op_parallelism: int64"])
@host_op("PrivateThreadPoolDataset", WRAPPER, inputs=["num_threads: int64"])
@host_op("RewriteDataset", WRAPPER, inputs=["rewrite_name: string"])
@host_op("NonSerializableDataset", WRAPPER)
@host_op("WrapDatasetVariant", inputs=["input_handle: variant"], outputs=["output_handle: variant"])
@host_op("UnwrapDatasetVariant", inputs=["input_handle: variant"], outputs=["output_handle: variant"])
def tuned(source: HostValue, *settings: Array) -> Dataset:
    """Stands for the wrappers that change only how TensorFlow schedules a pipeline."""
    return as_dataset(source)
