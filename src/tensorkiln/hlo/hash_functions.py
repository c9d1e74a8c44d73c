"""FarmHash's Fingerprint64, SipHash-2-4 and MurmurHash64A, written once for NumPy's vectors and for kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, Self, TypeVar


class Word(Protocol):
    """Unsigned 64-bit integers, which wrap."""

    def __add__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: Self | int, /) -> Self: ...
    def __xor__(self, other: Self | int, /) -> Self: ...
    def __and__(self, other: int, /) -> Self: ...
    def __lshift__(self, other: int, /) -> Self: ...
    def __rshift__(self, other: int, /) -> Self: ...


W = TypeVar("W", bound=Word)


class Message(Protocol[W]):
    """The bytes to hash, which are read as little-endian numbers."""

    @property
    def length(self) -> W: ...

    def at(self, offset: int, size: int = 8) -> W:
        """Reads `size` bytes. A negative offset counts from the end."""

    def middle_byte(self) -> W: ...

    def tail(self) -> W:
        """Reads what is left after the whole words."""

    def fold(
        self, step: Callable[[Sequence[W], Callable[[int], W]], Sequence[W]], state: Sequence[W], size: int, spared: int
    ) -> Sequence[W]:
        """Runs `state = step(state, read)` for each whole block of `size` bytes before the last `spared` bytes."""

    def by_length(self, cases: Sequence[tuple[int, Callable[[], W]]], otherwise: Callable[[], W]) -> W:
        """Takes the first case whose number is at least the length."""


MURMUR_FACTOR = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_FARM_SEED = 81
_SIP_START = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)


def _right(x: W, bits: int) -> W:
    return (x >> bits) ^ (x << 64 - bits)


def _left(x: W, bits: int) -> W:
    return _right(x, 64 - bits)


def shift_mix(x: W) -> W:
    return x ^ (x >> 47)


def murmur(message: Message[W]) -> W:
    """Computes what TensorFlow calls Hash64."""

    def step(state: Sequence[W], read: Callable[[int], W]) -> Sequence[W]:
        return [(state[0] ^ shift_mix(read(0) * MURMUR_FACTOR) * MURMUR_FACTOR) * MURMUR_FACTOR]

    length = message.length
    (state,) = message.fold(step, [length * MURMUR_FACTOR ^ _MURMUR_SEED], 8, 0)
    has_tail = ((length & 7) + 7) >> 3
    state = (state ^ message.tail()) * (has_tail * (MURMUR_FACTOR - 1) + 1)
    return shift_mix(shift_mix(state) * MURMUR_FACTOR)


def _sip_rounds(state: Sequence[W], count: int) -> Sequence[W]:
    a, b, c, d = state
    for _ in range(count):
        a, c = a + b, c + d
        a, b, d = _left(a, 32), _left(b, 13) ^ a, _left(d, 16) ^ c
        c, a = c + b, a + d
        c, b, d = _left(c, 32), _left(b, 17) ^ c, _left(d, 21) ^ a
    return a, b, c, d


def siphash(message: Message[W], key: Sequence[W]) -> W:
    def absorb(state: Sequence[W], word: W) -> Sequence[W]:
        first, *others = _sip_rounds([*state[:3], state[3] ^ word], 2)
        return first ^ word, *others

    start = [key[i % 2] ^ word for i, word in enumerate(_SIP_START)]
    state = message.fold(lambda state, read: absorb(state, read(0)), start, 8, 0)
    a, b, c, d = absorb(state, message.tail() ^ (message.length << 56))
    a, b, c, d = _sip_rounds([a, b, c ^ 0xFF, d], 4)
    return a ^ b ^ c ^ d


def _of_two(first: W, second: W, factor: W) -> W:
    return shift_mix((second ^ shift_mix((first ^ second) * factor)) * factor) * factor


def _of_four(words: Sequence[W], addend: W | int, factor: W) -> tuple[W, W]:
    """Gives a partial sum, and the hash."""
    a, b, c, d = words
    total = _right(a + b, 43) + _right(c, 30) + d
    return total, _of_two(total, a + _right(b + addend, 18) + c, factor)


def _weak_pair(read: Callable[[int], W], start: int, a: W, b: W) -> tuple[W, W]:
    first, last = a + read(start), read(start + 24)
    total = first + read(start + 8) + read(start + 16)
    return total + last, _right(b + first + last, 21) + _right(total, 44) + first


def _farm_block(state: Sequence[W], read: Callable[[int], W], factor: W | int, weight: int) -> Sequence[W]:
    x, y, z, v0, v1, w0, w1 = state
    x = _right(x + y + v0 + read(8), 37) * factor ^ w1 * weight
    y = _right(y + v1 + read(48), 42) * factor + v0 * weight + read(40)
    z = _right(z + w0, 33) * factor
    return z, y, x, *_weak_pair(read, 0, v1 * factor, x + w0), *_weak_pair(read, 32, z + w1, y + read(16))


def _farm_long(message: Message[W]) -> W:
    zero = message.length * 0
    seed = zero + _FARM_SEED
    y = seed * _K1 + 113
    start = [seed * _K2 + message.at(0), y, shift_mix(y * _K2 + 113) * _K2, *[zero] * 4]
    x, y, z, v0, v1, w0, w1 = message.fold(partial(_farm_block, factor=_K1, weight=1), start, 64, 1)
    factor, w0 = ((z & 0xFF) << 1) + _K1, w0 + ((message.length + 63) & 63)
    state = [x, y, z, v0 + w0, v1, v0 + w0 * 2, w1]
    x, y, z, v0, v1, w0, w1 = _farm_block(state, lambda offset: message.at(offset - 64), factor, 9)
    return _of_two(_of_two(v0, w0, factor) + shift_mix(y) * _K0 + z, _of_two(v1, w1, factor) + x, factor)


def farmhash(message: Message[W]) -> W:
    length, at = message.length, message.at
    factor = length * 2 + _K2

    def up_to_3() -> W:
        return shift_mix((at(0, 1) + (message.middle_byte() << 8)) * _K2 ^ (length + (at(-1, 1) << 2)) * _K0) * _K2

    def up_to_7() -> W:
        return _of_two(length + (at(0, 4) << 3), at(-4, 4), factor)

    def up_to_16() -> W:
        first, last = at(0) + _K2, at(-8)
        return _of_two(_right(last, 37) * factor + first, (_right(first, 25) + last) * factor, factor)

    def ends(first: W) -> tuple[W, W]:
        return _of_four([first, at(8), at(-8) * factor, at(-16) * _K2], _K2, factor)

    def up_to_64() -> W:
        first = at(0) * _K2
        y, z = ends(first)
        return _of_four([at(16) * factor, at(24), (y + at(-32)) * factor, (z + at(-24)) * factor], first, factor)[1]

    cases = [(0, lambda: factor), (3, up_to_3), (7, up_to_7), (16, up_to_16), (32, lambda: ends(at(0) * _K1)[1])]
    return message.by_length([*cases, (64, up_to_64)], lambda: _farm_long(message))
