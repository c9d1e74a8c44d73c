"""Where an op's stream comes from: its node, a pair of seeds, a key and a counter, or a variable."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, INDICES, U64, Array
from tensorkiln.hlo import Dim, Shape, TensorType, Value
from tensorkiln.hlo.rng import Stream
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, Philox, Sampler, ThreeFry
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.symbolic import VariableHandle

op = Lowerings(__name__)

_ALGORITHMS = {1: "philox", 2: "threefry", 3: "default"}
SCRAMBLING_KEY = 0x02461E29_3EC8F720


def algorithm_name(identifier: Array) -> str:
    require_rank("the algorithm", identifier, 0)
    require(int(identifier) in _ALGORITHMS, f"the algorithm is {identifier}, not 1 (Philox), 2 (ThreeFry) or 3 (auto)")
    return _ALGORITHMS[int(identifier)]


def _counter_size(algorithm: Array) -> int:
    return 1 if algorithm_name(algorithm) == "threefry" else 2


def _sampler(key: Value, counter: list[Value]) -> Sampler:
    if len(counter) == 2:
        return Philox(Stream(key, *counter))
    return ThreeFry(Stream(key, counter[0], hlo.constant(0, U64)))


def node_seeds(context: LoweringContext) -> tuple[int, int]:
    """Returns the node's two seeds. Both are 0 if it is not seeded."""
    return context.node.attrs.get("seed", 0) % 2**64, context.node.attrs.get("seed2", 0) % 2**64


def initial_state(seed: int, seed2: int) -> Array:
    """Returns the key and the counter's two halves with which a stateful op starts."""
    key, high = (seed, seed2) if seed or seed2 else (secrets.randbits(64), secrets.randbits(64))
    return np.array([key % 2**64, 0, high % 2**64], U64)


@contextmanager
def node_sampler(context: LoweringContext) -> Iterator[Sampler]:
    """Yields a sampler on a stateful op's stream, and then saves its position."""
    seed, seed2 = node_seeds(context)
    state = context.node_state(lambda: initial_state(seed, seed2), is_random=not (seed or seed2))
    sampler = Philox(Stream(*hlo.unstack(state.read())))
    yield sampler
    state.write(hlo.stack(sampler.stream))


def has_advanced(state: Array) -> bool:
    """Tells whether anything has been drawn from the state of a seeded `node_sampler`."""
    return bool(state[1])


def reserve(context: LoweringContext, blocks: Dim) -> Stream:
    """Reserves the next `blocks` blocks of a stateful op's stream, and returns their start."""
    with node_sampler(context) as sampler:
        start, sampler.stream = sampler.stream, sampler.stream.skip(blocks)
    return start


def sample_shape(shape: Array, parameters: Value) -> Shape:
    """Returns the leading part of a stateless op's `shape`, which must end with the shape of the parameters."""
    sizes = shape_from("shape", shape)
    leading = len(sizes) - parameters.rank
    require(sizes[leading:] == parameters.shape, f"the shape {list(sizes)} must end with {list(parameters.shape)}")
    return sizes[:leading]


def repeated_parameters(sizes: Shape, parameters: Value) -> Value:
    """Makes a vector that holds each parameter once for each of its samples, whose shape is `sizes`."""
    repeated = hlo.broadcast(hlo.reshape(parameters, [parameters.size]), [parameters.size, math.prod(sizes)], [0])
    return hlo.reshape(repeated, [repeated.size])


def for_each_parameter(draw: Callable[[Value], Value], sizes: Shape, parameters: Value) -> Value:
    """Draws samples of shape `sizes + parameters.shape`. Those of one parameter are adjacent in the stream."""
    samples = hlo.reshape(draw(repeated_parameters(sizes, parameters)), [parameters.size, math.prod(sizes)])
    return hlo.reshape(hlo.transpose(samples, [1, 0]), sizes + parameters.shape)


def seeded_stream(seed: Value) -> Stream:
    """Scrambles a pair of seeds, so that near ones give unrelated streams."""
    require_shape("seed", seed, (2,))
    mixed = Stream(hlo.constant(SCRAMBLING_KEY, U64), *hlo.unstack(hlo.convert(seed, U64)))
    key, high = hlo.unstack(Philox(mixed).bits(TensorType(U64, (2,))))
    return Stream(key, hlo.constant(0, U64), high)


def keyed_sampler(key: Value, counter: Value, algorithm: Array) -> Sampler:
    size = _counter_size(algorithm)
    require_shape("key", key, (1,))
    fits = counter.rank == 1 and counter.size >= size
    require(fits, f"counter must hold {size} words, but has shape {list(counter.shape)}")
    return _sampler(hlo.reshape(key, ()), hlo.unstack(hlo.slice(counter, [0], [size])))


def keyed_philox(key: Value, counter: Value, algorithm: Array) -> Stream:
    """Returns the stream of an op that TensorFlow has only for Philox."""
    require(algorithm_name(algorithm) != "threefry", "this op needs the algorithm Philox, not ThreeFry")
    return keyed_sampler(key, counter, algorithm).stream


@contextmanager
def variable_sampler(variable: VariableHandle, algorithm: Array) -> Iterator[Sampler]:
    """Yields a sampler on the stream of a variable that holds the counter, then the key."""
    size, state = _counter_size(algorithm), variable.read()
    valid = state.dtype == I64 and state.rank == 1 and state.size > size
    found = f"{dtypes.name(state.dtype)}{list(state.shape)}"
    require(valid, f"the RNG state must be a vector of at least {size + 1} int64, not {found}")
    *counter, key = hlo.unstack(hlo.bitcast(hlo.slice(state, [0], [size + 1]), U64))
    sampler = _sampler(key, counter)
    yield sampler
    counted = hlo.bitcast(hlo.stack(sampler.stream[1 : size + 1]), I64)
    variable.write(hlo.concatenate([counted, hlo.slice(state, [size], state.shape)], 0))


@op(
    "RngSkip", inputs=["resource: resource", "algorithm: int64", "delta: int64"], constants=["algorithm"], stateful=True
)
def skip(variable: VariableHandle, algorithm: Array, delta: Value) -> None:
    require_rank("delta", delta, 0)
    with variable_sampler(variable, algorithm) as sampler:
        sampler.stream = sampler.stream.skip(hlo.bitcast(delta, U64) * BLOCKS_PER_ELEMENT)


@op(
    "RngReadAndSkip",
    inputs=["resource: resource", "alg: int32", "delta: uint64"],
    outputs=["value: int64"],
    constants=["alg"],
    stateful=True,
)
def read_and_skip(variable: VariableHandle, algorithm: Array, delta: Value) -> Value:
    before, size = variable.read(), _counter_size(algorithm) + 1
    skip(variable, algorithm, delta)
    return hlo.pad(hlo.slice(before, [0], [size]), 0, [0], [3 - size])


@op("StatelessRandomGetAlg", outputs=["alg: int32"])
def get_algorithm() -> Value:
    return hlo.constant(1, I32)


_FROM_SEED = Signature(inputs=["seed: Tseed"], attrs={"Tseed": I64}, Tseed=INDICES)


@op("StatelessRandomGetKeyCounter", _FROM_SEED, outputs=["key: uint64", "counter: uint64"])
def get_key_counter(seed: Value) -> tuple[Value, Value]:
    key, *counter = seeded_stream(seed)
    return hlo.stack([key]), hlo.stack(counter)


@op("StatelessRandomGetKeyCounterAlg", _FROM_SEED, outputs=["key: uint64", "counter: uint64", "alg: int32"])
def get_key_counter_algorithm(seed: Value) -> tuple[Value, ...]:
    return *get_key_counter(seed), get_algorithm()
