"""Does not compile what is small and cold: the evaluator runs it until that has cost more than compiling would."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import numpy as np

from tensorkiln import hlo
from tensorkiln.backends.base import Executable, Program
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType
from tensorkiln.support import memory

# Rough costs in seconds. Only their order of magnitude matters.
_COMPILE_PROGRAM = 10e-3
_COMPILE_INSTRUCTION = 0.5e-3
_EVALUATE_INSTRUCTION = 3e-6
_EVALUATE_ELEMENT = 2e-9
_EVALUATE_PRODUCT = 1e-10

_BYTES_WORTH_A_CHECK = 1 << 20


class TieredProgram:
    """Starts in the evaluator. With no `compile`, or if the backend declines, it stays there."""

    def __init__(
        self, computation: Computation, compile: Callable[[Computation], Program] | None, memory_limit: float = math.inf
    ) -> None:
        self._computation, self._compile, self._memory_limit = computation, compile, memory_limit
        self._native: Program | None = None
        self._budget = _COMPILE_PROGRAM + _COMPILE_INSTRUCTION * sum(1 for _ in computation.walk())
        # Paid in advance, so that what is large is compiled before its first run.
        self._budget -= sum(map(_evaluation_cost, computation.walk()))
        sizes = [_bytes(x) for x in computation.walk() if x.opcode not in (Opcode.PARAMETER, Opcode.CONSTANT)]
        self._largest_bytes, self._result_bytes = max(sizes, default=0), sum(map(_bytes, computation.results))
        if sum(sizes) > memory_limit:  # The evaluator might need that much, and compiled code knows what it needs.
            self._budget = -math.inf

    def bind(self, weights: Sequence[Array], identities: Sequence[Hashable]) -> Executable:
        """The weights must be the computation's last parameters."""
        native: Executable | None = None

        def run(arrays: Sequence[Array], deadline: float | None) -> list[Array]:
            nonlocal native
            if self._result_bytes >= _BYTES_WORTH_A_CHECK:
                memory.require(self._result_bytes)
            if native is None:
                program = self._compiled()
                if program is None:
                    return self._evaluate([*arrays, *weights], deadline)
                native = program.bind(weights, identities)
            return native(arrays, deadline)

        return run

    def _compiled(self) -> Program | None:
        compile = self._compile
        if compile and self._budget < 0:
            with suppress(UnimplementedError):
                self._native = compile(self._computation)
            self._compile = None
        return self._native

    def _evaluate(self, arrays: Sequence[Array], deadline: float | None) -> list[Array]:
        if self._largest_bytes > self._memory_limit:
            raise memory.too_much(self._largest_bytes, int(self._memory_limit))
        start = time.perf_counter()
        results = [np.array(result, order="C") for result in hlo.evaluate(self._computation, arrays, deadline)]
        self._budget -= time.perf_counter() - start
        return results


def _bytes(value: hlo.Value) -> int:
    return value.type.nbytes if isinstance(value.type, TensorType) else 0


def _evaluation_cost(instruction: Instruction) -> float:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode is Opcode.WHILE:
        return math.inf
    if not operands:
        return 0
    size = max((x.size for x in (instruction, operands[0]) if isinstance(x.type, TensorType)), default=0)
    cost = _EVALUATE_INSTRUCTION + _EVALUATE_ELEMENT * size
    if opcode in (Opcode.DOT, Opcode.CONVOLUTION):
        depth = operands[0].shape[-1] if opcode is Opcode.DOT else math.prod(operands[1].shape[:-1])
        cost += _EVALUATE_PRODUCT * instruction.size * depth
    return cost
