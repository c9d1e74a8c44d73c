"""Expands `rng-bit-generator`, so that no backend knows of random numbers."""

from __future__ import annotations

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import builder, rng
from tensorkiln.hlo.ir import Computation, Instruction, Value
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.hlo.passes.rewriting import Expander
from tensorkiln.hlo.types import TensorType


class RngBitGeneratorExpander(Expander):
    """Calls a generator made of integer primitives: one for each algorithm, state type and data type in a module."""

    def __init__(self, default_algorithm: str) -> None:
        if default_algorithm not in rng.ALGORITHMS:
            raise InvalidArgumentError(
                f"the default RNG algorithm is {default_algorithm!r}, but must be one of {', '.join(rng.ALGORITHMS)}"
            )
        self.default_algorithm = default_algorithm
        self._generators: dict[tuple[str, TensorType, TensorType], Computation] = {}

    def __call__(self, entry: Computation) -> Computation:
        # Each module gets an expander of its own, so that nothing is kept and threads may share this one.
        return Expander.__call__(RngBitGeneratorExpander(self.default_algorithm), entry)

    def matches(self, instruction: Instruction) -> bool:
        return instruction.opcode is Opcode.RNG_BIT_GENERATOR

    def expand(self, instruction: Instruction) -> list[Value]:
        algorithm = self.default_algorithm if instruction.algorithm == "default" else instruction.algorithm
        state, bits = instruction.type.elements
        key = algorithm, state, bits
        if key not in self._generators:
            self._generators[key] = rng.generator(*key)
        return builder.call(self._generators[key], *instruction.operands)
