"""The routine that hashes strings, or rows of numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import StrEnum, auto

import numpy as np

from tensorkiln.dtypes import COMPLEX, I64, STRING, U8, U64, Array
from tensorkiln.hlo.hash_functions import Message, W, farmhash, murmur, siphash
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, Type


class HashFunction(StrEnum):
    FARM = auto()
    MURMUR = auto()
    SIP = auto()


class Hash(Routine):
    """(x, *key). Gives a u64 for each string, or for the bytes of each row of a matrix. SipHash's key is a u64[2]."""

    method: HashFunction

    def infer(self) -> Type:
        x, *key = self.operands
        is_valid = x.dtype == STRING or (x.rank == 2 and x.dtype not in COMPLEX)
        need(is_valid, "{} needs strings or a real matrix, not {}", self.opcode, x.type)
        needed = [TensorType(U64, (2,))] * (self.method == HashFunction.SIP)
        need([part.type for part in key] == needed, "{} needs the keys {}", self.method, needed)
        return TensorType(U64, x.shape if x.dtype == STRING else x.shape[:1])

    def of(self, message: Message[W], key: Sequence[W]) -> W:
        if self.method == HashFunction.SIP:
            return siphash(message, key)
        return farmhash(message) if self.method == HashFunction.FARM else murmur(message)

    def evaluate(self, *operands: Array) -> Array:
        x, key = operands[0], [word for part in operands[1:] for word in part.reshape(2, 1)]
        if x.dtype != STRING:
            return self.of(_Messages(np.ascontiguousarray(x).view(U8)), key)
        strings, hashes = x.ravel(), np.empty(x.size, U64)
        lengths = np.fromiter(map(len, strings), I64, x.size)
        order = np.argsort(lengths)
        for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if x.size else ():
            rows = np.frombuffer(b"".join(strings[group]), U8).reshape(len(group), lengths[group[0]])
            hashes[group] = self.of(_Messages(rows), key)
        return hashes.reshape(x.shape)


class _Messages:
    """The rows of a matrix of bytes, all at once."""

    def __init__(self, rows: Array) -> None:
        self._rows, self._length = rows, rows.shape[1]
        self.length: Array = np.full(len(rows), self._length, U64)

    def at(self, offset: int, size: int = 8) -> Array:
        words = np.zeros((len(self._rows), 8), U8)
        words[:, :size] = self._rows[:, offset:][:, :size]
        return words.view(U64).ravel()

    def middle_byte(self) -> Array:
        return self.at(self._length // 2, 1)

    def tail(self) -> Array:
        return self.at(self._length // 8 * 8, self._length % 8)

    def fold(
        self,
        step: Callable[[Sequence[Array], Callable[[int], Array]], Sequence[Array]],
        state: Sequence[Array],
        size: int,
        spared: int,
    ) -> Sequence[Array]:
        for start in range(0, self._length - spared - size + 1, size):
            state = step(state, _Messages(self._rows[:, start:]).at)
        return state

    def by_length(self, cases: Sequence[tuple[int, Callable[[], Array]]], otherwise: Callable[[], Array]) -> Array:
        return next((case for most, case in cases if self._length <= most), otherwise)()
