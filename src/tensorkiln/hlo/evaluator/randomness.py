"""The primitive that makes random bits."""

from __future__ import annotations

from functools import lru_cache

from tensorkiln import flags
from tensorkiln.dtypes import Array
from tensorkiln.hlo import rng
from tensorkiln.hlo.evaluator.interpreter import rule, run
from tensorkiln.hlo.primitives import RngBitGenerator

_generator = lru_cache(maxsize=16)(rng.generator)


@rule(RngBitGenerator)
def rng_bit_generator(it: RngBitGenerator, state: Array) -> list[Array]:
    algorithm = flags.current().rng_algorithm if it.algorithm == "default" else it.algorithm
    return run(_generator(algorithm, it.operands[0].tensor, it.bits), [state])
