"""The counter-based generators Philox4x32-10 and ThreeFry2x32-20, in integer primitives.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). The layout of their output is XLA's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import U32, U64, Array
from tensorkiln.hlo import builder as b
from tensorkiln.hlo.composites import index_axis, stack, unstack
from tensorkiln.hlo.ir import Computation, Operand, Value
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, is_recording
from tensorkiln.hlo.tracing import trace
from tensorkiln.hlo.types import Shape, TensorType, replaced

_WORD_MASK = 0xFFFFFFFF
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_OFFSETS = np.outer(range(_PHILOX_ROUNDS), [0x9E3779B9, 0xBB67AE85]).astype(U64)
_THREEFRY_PARITY = 0x1BD11BDA
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def split_words(x: Value) -> list[Value]:
    """The low and high halves of a u64."""
    return [b.convert(x, U32), b.convert(x >> 32, U32)]


def join_words(low: Value, high: Value) -> Value:
    return b.convert(low, U64) | (b.convert(high, U64) << 32)


def philox(key: Value, counter: Sequence[Value]) -> list[Value]:
    """The four u32 words that a u64 key makes of the four words of a counter."""
    # Each word sits in the low half of a u64, which is where vector units take the factors of a wide product from.
    x0, x1, x2, x3 = (b.convert(word, U64) for word in counter)
    # All the round keys at once, in one small kernel.
    round_keys = unstack(b.reshape(stack([key, key >> 32]) + _PHILOX_KEY_OFFSETS, [_PHILOX_KEY_OFFSETS.size]))
    for key0, key1 in zip(round_keys[::2], round_keys[1::2]):
        first, second = (x0 & _WORD_MASK) * _PHILOX_MULTIPLIERS[0], (x2 & _WORD_MASK) * _PHILOX_MULTIPLIERS[1]
        x0, x1, x2, x3 = (second >> 32) ^ (x1 ^ key0), second, (first >> 32) ^ (x3 ^ key1), first
    return [b.convert(x, U32) for x in (x0, x1, x2, x3)]


def philox_blocks(key: int, counter: int, count: int) -> Array:
    """The words of `count` blocks from a 128-bit counter on, for code that draws on the host."""
    low = np.arange(count, dtype=U64) + np.uint64(counter % 2**64)
    high = (low < low[:1]) + np.uint64((counter >> 64) % 2**64)
    x0, x1, x2, x3 = low, low >> 32, high, high >> 32
    for key0, key1 in np.array([key, key >> 32], U64) + _PHILOX_KEY_OFFSETS:
        first, second = (x0 & _WORD_MASK) * _PHILOX_MULTIPLIERS[0], (x2 & _WORD_MASK) * _PHILOX_MULTIPLIERS[1]
        x0, x1, x2, x3 = (second >> 32) ^ x1 ^ key0, second, (first >> 32) ^ x3 ^ key1, first
    return np.stack([x0, x1, x2, x3], 1).astype(U32).ravel()


def threefry(key: Value, counter: Sequence[Value]) -> list[Value]:
    """The two u32 words that a u64 key makes of the two words of a counter."""
    keys = split_words(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x0, x1 = counter[0] + keys[0], counter[1] + keys[1]
    for stage in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(stage - 1) % 2]:
            x0 = x0 + x1
            x1 = x0 ^ ((x1 << distance) | (x1 >> (32 - distance)))
        x0, x1 = x0 + keys[stage % 3], x1 + (keys[(stage + 1) % 3] + stage)
    return [x0, x1]


class Stream(NamedTuple):
    """A key and a 128-bit counter, as u64 scalars. Each value of the counter gives one block of words."""

    key: Value
    low: Value
    high: Value

    def skip(self, blocks: Operand) -> Stream:
        low = self.low + (blocks % 2**64 if isinstance(blocks, int) else blocks)
        return Stream(self.key, low, self.high + b.convert(low < self.low, U64))

    def counter(self) -> list[Value]:
        return [*split_words(self.low), *split_words(self.high)]

    def counters(self, offsets: Value) -> list[Value]:
        """The words of the counter plus each of the u32 or u64 `offsets`."""
        if offsets.dtype == U64:
            return self.skip(offsets).counter()
        # The upper words take one of just two values, so no carry has to ripple through the lanes.
        (first, *upper), (_, *carried) = self.counter(), self.skip(1 << 32).counter()
        lowest = offsets + first
        wrapped = lowest < first
        return [lowest, *(b.select(wrapped, after, before) for after, before in zip(carried, upper))]

    def blocks(self, offsets: Value) -> list[Value]:
        """Philox's four words for each offset."""
        return philox(self.key, self.counters(offsets))


def block_offsets(count: Dim, stride: int = 1) -> Value:
    """0, stride, 2 * stride, ... in the narrowest type that holds them."""
    # Adjacent blocks outgrow 32 bits only past 64 GiB of output, so the narrow type is worth a condition.
    fits = count <= _WORD_MASK if is_recording() and stride == 1 else at_most(count * stride, _WORD_MASK)
    offsets = b.iota(U32 if fits else U64, [count])
    return offsets if stride == 1 else offsets * stride


def leading(x: Value, shape: Shape) -> Value:
    """As many of the first elements of `x` as fill `shape`."""
    return b.reshape(b.slice(b.reshape(x, [x.size]), [0], [math.prod(shape)]), shape)


def interleave(lanes: Sequence[Value], shape: Shape) -> Value:
    """Takes an element from each of the vectors `lanes` in turn, until `shape` is full."""
    return leading(stack(lanes, 1), shape)


def block_count(type: TensorType) -> Dim:
    """How many Philox blocks fill `type`. An element takes at least a whole word."""
    return ceil_divide(type.size, 2 if type.dtype.itemsize == 8 else 4)


def integer_lanes(words: Sequence[Value], type: TensorType) -> list[Value]:
    """A block's words as elements of an unsigned type."""
    if type.dtype == U64:
        return [join_words(low, high) for low, high in zip(words[::2], words[1::2])]
    return [b.convert(word, type.dtype) for word in words]


class Halving(NamedTuple):
    """How XLA shares a shape between two generated halves: they alternate along one axis."""

    shape: Shape
    axis: int

    @classmethod
    def of(cls, shape: Shape) -> Halving:
        shape = shape or (1,)
        return cls(shape, next((axis for axis, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape))))

    def sizes(self, *middle: Dim) -> Shape:
        return replaced(self.shape, self.axis, *middle)

    @property
    def pairs(self) -> Dim:
        return (self.shape[self.axis] + 1) // 2

    def merge(self, halves: Sequence[Value], shape: Shape) -> Value:
        paired = stack([b.reshape(half, self.sizes(self.pairs)) for half in halves], self.axis + 1)
        merged = b.reshape(paired, self.sizes(2 * self.pairs))
        return b.reshape(b.slice(merged, [0] * merged.rank, self.shape), shape)


def _philox_bits(stream: Stream, type: TensorType) -> tuple[Stream, Value]:
    count = block_count(type)
    return stream.skip(count), interleave(integer_lanes(stream.blocks(block_offsets(count)), type), type.shape)


def _threefry_bits(stream: Stream, type: TensorType) -> tuple[Stream, Value]:
    halving = Halving.of(type.shape)
    count = type.size if type.dtype == U64 else math.prod(halving.sizes(halving.pairs))
    lanes = integer_lanes(threefry(stream.key, stream.counters(block_offsets(count))[:2]), type)
    bits = b.reshape(lanes[0], type.shape) if type.dtype == U64 else halving.merge(lanes, type.shape)
    return stream._replace(low=stream.low + count), bits


ALGORITHMS = {"philox": _philox_bits, "threefry": _threefry_bits}


def generator(algorithm: str, state: TensorType, bits: TensorType) -> Computation:
    """What an `rng-bit-generator` does: from a state to the next state and the bits."""

    def generate(words: Value) -> list[Value]:
        # A state of two words has its key stand in for the counter's high half.
        key, low, high, *_ = *unstack(words), index_axis(words, 0, 0)
        stream, result = ALGORITHMS[algorithm](Stream(key, low, high), bits)
        return [stack(stream[: state.size]), result]

    return trace(generate, state)
