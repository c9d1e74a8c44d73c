"""Hash buckets and fingerprints."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX, I64, STRING, U8, U64
from tensorkiln.hlo import Operand, Value
from tensorkiln.hlo.routines.hashing import Hash, HashFunction
from tensorkiln.hlo.sizes import product
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)


def farmhash(x: Value) -> Value:
    return Hash((x,), HashFunction.FARM)


def murmur(x: Value) -> Value:
    return Hash((x,), HashFunction.MURMUR)


def siphash(x: Value, key: Value) -> Value:
    return Hash((x, hlo.bitcast(key, U64)), HashFunction.SIP)


def bucket(hashes: Value, num_buckets: Operand) -> Value:
    if isinstance(num_buckets, int):
        require(num_buckets > 0, f"num_buckets is {num_buckets}, but must be positive")
    return hlo.bitcast(hlo.remainder(hashes, hlo.as_value(num_buckets, U64)), I64)


@op("StringToHashBucket", inputs=["string_tensor: string"], outputs=["output: int64"])
def string_to_hash_bucket(strings: Value, *, num_buckets: int) -> Value:
    return bucket(murmur(strings), num_buckets)


@op("StringToHashBucketFast", inputs=["input: string"], outputs=["output: int64"])
def string_to_hash_bucket_fast(strings: Value, *, num_buckets: int) -> Value:
    return bucket(farmhash(strings), num_buckets)


@op("StringToHashBucketStrong", inputs=["input: string"], outputs=["output: int64"])
def string_to_hash_bucket_strong(strings: Value, *, num_buckets: int, key: list[int]) -> Value:
    require(len(key) == 2, f"the key has {len(key)} elements, but needs 2")
    return bucket(siphash(strings, hlo.constant(np.array(key, I64))), num_buckets)


@op("Fingerprint", inputs=["data: T", "method: string"], outputs=["fingerprint: uint8"], T=dtypes.ALL)
def fingerprint(data: Value, method: Value) -> Value:
    require_rank("method", method, 0)
    require_min_rank("data", data, 1)
    is_known = hlo.equal(method, hlo.constant(np.array(b"farmhash64", STRING)))
    hlo.check(is_known, "method is '", method, "', but must be 'farmhash64'")
    if data.dtype in COMPLEX:
        data = hlo.stack([hlo.real(data), hlo.imag(data)], data.rank)
    count, width = data.shape[0], product(data.shape[1:])
    rows = hlo.reshape(data, [count, width])
    if data.dtype == STRING:
        # A row of one string is not hashed a second time.
        each = farmhash(rows)
        hashes = hlo.select(hlo.equal(hlo.constant(width, I64), 1), hlo.reduce_sum(each, [1]), farmhash(each))
    else:
        hashes = farmhash(rows)
    return hlo.convert((hlo.expand_dims(hashes, 1) >> hlo.iota(U64, [8]) * 8) & 0xFF, U8)
