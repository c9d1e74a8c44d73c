"""The 64-bit hash functions that TensorFlow's ops are defined by."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tensorkiln.dtypes import U64, Array
from tensorkiln.ops.host_arrays import map_elements
from tensorkiln.ops.libraries import library
from tensorkiln.ops.preconditions import require

MASK = 2**64 - 1
_MULTIPLIER = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE


def farmhash(strings: Array) -> Array:
    return map_elements(library("farmhash").Fingerprint64, strings, dtype=U64)


def siphash(strings: Array, key: Sequence[int]) -> Array:
    from siphash24 import siphash24

    require(len(key) == 2, f"the key has {len(key)} elements, but needs 2")
    packed = struct.pack("<2Q", *(word & MASK for word in key))
    return map_elements(lambda text: siphash24(text, key=packed).intdigest() & MASK, strings, dtype=U64)


def murmur(text: bytes) -> int:
    """Computes MurmurHash64A, which TensorFlow calls Hash64."""
    whole = len(text) // 8 * 8
    state = _MURMUR_SEED ^ (len(text) * _MULTIPLIER & MASK)
    for (word,) in struct.iter_unpack("<Q", text[:whole]):
        word = word * _MULTIPLIER & MASK
        state = (state ^ (word ^ word >> 47) * _MULTIPLIER) * _MULTIPLIER & MASK
    if tail := text[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * _MULTIPLIER & MASK
    state = (state ^ state >> 47) * _MULTIPLIER & MASK
    return state ^ state >> 47


def concatenate_fingerprints(first: Array, second: Array) -> Array:
    """Computes TensorFlow's FingerprintCat64, on vectors."""

    def mix(x: Array) -> Array:
        return x ^ x >> 47

    state = (first ^ _MULTIPLIER ^ mix(second * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return mix(mix(state) * _MULTIPLIER)
