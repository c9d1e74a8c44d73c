"""Hashes the keys of hash tables, with a secret, so that nobody can choose keys that collide.

A key is a sequence of 64-bit words: one for a number, and for a string its length and its bytes, padded with zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from tensorkiln.backends.cpu.kernels import text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.dtypes import F64, FLOATS, STRING, U64, DType
from tensorkiln.hlo.sizes import Dim, identical

Visitor = Callable[[k.Number], None]


class Secret(NamedTuple):
    """Two odd u64s."""

    first: k.Number
    second: k.Number


def keyed_hash(secret: Secret, each_word: Callable[[Visitor], None]) -> k.Number:
    """Sums the words, each mixed with the secret and its position. `hlo.table_layout` computes the same."""
    total, salt = k.Variable(k.constant(0, U64)), k.Variable(secret.second)

    def add(word: k.Number) -> None:
        # After one product, a difference in the top bit would not depend on the secret.
        mixed = (word + salt.value) * secret.first
        mixed = (mixed ^ (mixed >> 32)) * secret.second
        total.value, salt.value = total.value + (mixed ^ (mixed >> 32)), salt.value + secret.second

    each_word(add)
    return total.value


def each_word_of(string: text.Text, visit: Visitor) -> None:
    """Visits the words of a whole string, which has a header that can be read before its first byte."""
    visit(k.convert(string.length, U64))
    for start in k.loop(0, string.length, 8):
        excess = k.maximum(start + 8 - string.length, 0)
        visit((string.data + (start - excess)).cast(U64)[0] >> k.convert(8 * excess, U64))


class Keys(Protocol):
    def each_word(self, row: k.Number, visit: Visitor) -> None: ...


class Rows(NamedTuple):
    """A matrix in memory, whose rows are keys."""

    data: k.Pointer
    dtype: DType
    width: Dim

    def places(self, row: k.Number) -> Iterator[k.Number]:
        """Loops over the positions of a row's elements."""
        if identical(self.width, 1):
            return iter([row])
        return k.loop(start := row * self.width, start + self.width)

    def number(self, place: k.Number) -> k.Number:
        return storage.decode(self.data[place], self.dtype)

    def each_word(self, row: k.Number, visit: Visitor) -> None:
        for place in self.places(row):
            if self.dtype == STRING:
                each_word_of(text.read(self.data, place), visit)
            elif self.dtype in FLOATS:
                x = self.number(place)
                visit(k.select(x.eq(0), 0, k.bitcast(k.convert(x, F64), U64)))
            else:
                visit(k.convert(self.number(place), U64))
