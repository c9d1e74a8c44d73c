"""The primitive that makes random bits."""

from __future__ import annotations

from functools import lru_cache

from tensorkiln import flags
from tensorkiln.dtypes import Array
from tensorkiln.hlo import rng
from tensorkiln.hlo.evaluator.interpreter import rule, run
from tensorkiln.hlo.ir import Instruction
from tensorkiln.hlo.opcodes import Opcode

_generator = lru_cache(maxsize=16)(rng.generator)


@rule(Opcode.RNG_BIT_GENERATOR)
def rng_bit_generator(instruction: Instruction, state: Array) -> list[Array]:
    algorithm = flags.current().rng_algorithm if instruction.algorithm == "default" else instruction.algorithm
    return run(_generator(algorithm, *instruction.type.elements), [state])
