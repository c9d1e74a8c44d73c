"""Random numbers one at a time, for host kernels whose draws depend on the earlier ones."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.dtypes import U64, Array
from tensorkiln.hlo.rng import philox_blocks
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.preconditions import require_shape
from tensorkiln.ops.random.streams import SCRAMBLING_KEY, initial_state
from tensorkiln.ops.resources import Variable
from tensorkiln.support import deadlines
from tensorkiln.support.locks import Lock

_BLOCKS_AT_ONCE = 256

_state_lock = Lock()  # guards the state of every node that draws here


class Draws:
    """Reads a Philox stream word by word, as TensorFlow's SimplePhilox does."""

    def __init__(self, key: int, low: int = 0, high: int = 0) -> None:
        self._key, self._counter = key % 2**64, high << 64 | low
        self._words: Iterator[int] = iter(())

    @classmethod
    def seeded(cls, seed: Array) -> Draws:
        """Starts the stream of a stateless op."""
        require_shape("seed", seed, (2,))
        scrambled = cls(SCRAMBLING_KEY, *seed.astype(U64).tolist())
        return cls(scrambled.word(64), 0, scrambled.word(64))

    @classmethod
    def reserved(cls, state: Variable, blocks: int) -> Draws:
        """Starts on the next `blocks` blocks of a stateful op's stream."""
        with _state_lock:
            assert isinstance(state.value, np.ndarray)
            key, low, high = state.value.tolist()
            state.value[2], state.value[1] = divmod(((high << 64 | low) + blocks) % 2**128, 2**64)
            state.version += 1
        return cls(key, low, high)

    def word(self, bits: int = 32) -> int:
        if bits == 64:
            return self.word() | self.word() << 32
        while (word := next(self._words, None)) is None:
            deadlines.check()  # A loop that rejects what it draws may be long.
            self._words = iter(philox_blocks(self._key, self._counter, _BLOCKS_AT_ONCE).tolist())
            self._counter += _BLOCKS_AT_ONCE
        return word

    def below(self, limit: int, bits: int = 32) -> int:
        """Draws a whole number from [0, limit), with no bias."""
        rejected = 2**bits % limit
        while (word := self.word(bits)) < rejected:
            pass
        return word % limit

    def single(self) -> np.float32:
        return np.float32(self.word() % 2**23 / 2**23)

    def double(self) -> float:
        return (self.word() % 2**20 << 32 | self.word()) / 2**52


def node_stream(context: HostContext) -> Variable:
    """Returns a stateful op's key and counter."""
    seeds = context.node.attrs["seed"], context.node.attrs["seed2"]
    return context.resources.node_state(context.node, lambda: initial_state(*seeds), is_random=not any(seeds))
