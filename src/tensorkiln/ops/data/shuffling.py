"""Shuffles datasets, in TensorFlow's order where there is a seed."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace

from tensorkiln.dtypes import Array
from tensorkiln.ops.data.datasets import TRANSFORM, UNKNOWN, Dataset, Element, Holding, Pull, as_dataset
from tensorkiln.ops.data.ordering import repeated
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.random.host_streams import Draws
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Resource, Variant, resource_as
from tensorkiln.support.locks import Lock
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_SEEDS = Signature(inputs=["seed: int64", "seed2: int64"])
_BUFFERED = Signature(TRANSFORM, inputs=["buffer_size: int64"])
_SHUFFLE = Signature(_BUFFERED, _SEEDS, attrs={"reshuffle_each_iteration": True})
_REPEATING = Signature(_SHUFFLE, inputs=["count: int64"])
_GENERATOR = Signature(inputs=["seed_generator: resource"], stateful=True)
_NEW_GENERATOR = Signature(_SEEDS, outputs=["handle: resource", "deleter: variant"], stateful=True)


@dataclass(eq=False)
class SeedGenerator(Resource):
    draw: Callable[[], tuple[int, int]]  # the seeds of one pass


def _draws(seed: int, seed2: int) -> Draws:
    return Draws(seed, high=seed2)


def _generator(seed: Array, seed2: Array, reshuffles: bool) -> SeedGenerator:
    seeds = scalar("seed", seed) % 2**64, scalar("seed2", seed2) % 2**64
    if not any(seeds):
        seeds = secrets.randbits(64), secrets.randbits(64)
    words, lock = _draws(*seeds), Lock()

    def draw() -> tuple[int, int]:
        with lock:
            return (words.word(), words.word()) if reshuffles else seeds

    return SeedGenerator(draw)


@host_op("AnonymousRandomSeedGenerator", _NEW_GENERATOR)
@host_op("AnonymousSeedGenerator", _NEW_GENERATOR, inputs=["reshuffle: bool"])
def new_generator(seed: Array, seed2: Array, *reshuffle: Array) -> tuple[SeedGenerator, Variant]:
    return _generator(seed, seed2, all(scalar("reshuffle", x) for x in reshuffle)), Variant()


@host_op("ShuffleDatasetV2", _BUFFERED, _GENERATOR)
def shuffled_by(source: HostValue, buffer_size: Array, generator: HostValue) -> Dataset:
    dataset, size, seeds = as_dataset(source), scalar("buffer_size", buffer_size), resource_as(SeedGenerator, generator)
    require(size > 0 or size == UNKNOWN, f"buffer_size is {size}, but must be positive")

    def open() -> Pull:
        words, held, first = _draws(*seeds.draw()), Holding(), 0
        elements, buffer = iter(dataset), dict[int, Element]()  # by position in the input

        def draw() -> Element | None:
            nonlocal first
            while len(buffer) != size and (element := next(elements, None)) is not None:
                buffer[first + len(buffer)] = held.add(element)
            if not buffer:
                return None
            place = first + words.word() % len(buffer)
            buffer[place], buffer[first] = buffer[first], buffer[place]
            first += 1
            return held.remove(buffer.pop(first - 1))

        return draw

    return replace(dataset, open=open)


@host_op("ShuffleDataset", _SHUFFLE)
@host_op("ShuffleDatasetV3", _SHUFFLE, _GENERATOR)
def shuffled(
    source: HostValue, size: Array, seed: Array, seed2: Array, *given: HostValue, reshuffle_each_iteration: bool
) -> Dataset:
    generator = next((x for x in given if isinstance(x, SeedGenerator)), None)
    return shuffled_by(source, size, generator or _generator(seed, seed2, reshuffle_each_iteration))


@host_op("ShuffleAndRepeatDataset", _REPEATING)
@host_op("ShuffleAndRepeatDatasetV2", _REPEATING, _GENERATOR)
def shuffled_and_repeated(
    source: HostValue,
    size: Array,
    seed: Array,
    seed2: Array,
    count: Array,
    *given: HostValue,
    reshuffle_each_iteration: bool,
) -> Dataset:
    require(scalar("count", count) > 0 or count == -1, f"count is {count}, but must be positive or -1")
    return repeated(
        shuffled(source, size, seed, seed2, *given, reshuffle_each_iteration=reshuffle_each_iteration), count
    )
