"""Expands `rng-bit-generator`, so that no backend knows of random numbers."""

from __future__ import annotations

from functools import cache

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import builder, rng
from tensorkiln.hlo.ir import Computation, Instruction
from tensorkiln.hlo.passes.rewriting import Replacement, everywhere, rebuild
from tensorkiln.hlo.primitives import RngBitGenerator


def expand_rng(entry: Computation, default_algorithm: str) -> Computation:
    """Calls a generator made of integer primitives: one for each algorithm, state type and data type in a module."""
    if default_algorithm not in rng.ALGORITHMS:
        known = ", ".join(rng.ALGORITHMS)
        raise InvalidArgumentError(f"the default RNG algorithm is {default_algorithm!r}, but must be one of {known}")
    generator = cache(rng.generator)

    def visit(it: Instruction) -> Replacement:
        if not isinstance(it, RngBitGenerator):
            return None
        algorithm = default_algorithm if it.algorithm == "default" else it.algorithm
        return builder.call(generator(algorithm, it.operands[0].tensor, it.bits), *it.operands)

    return everywhere(lambda computation: rebuild(computation, visit))(entry)
