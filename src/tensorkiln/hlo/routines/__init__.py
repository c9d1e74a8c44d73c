"""Primitives for irregular work, such as hashing, parsing and picking elements out. Only the CPU has kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo.ir import Effect, Instruction, Value, need
from tensorkiln.hlo.types import Shape, shapes_agree


class Routine(Instruction):
    """A kernel of its own, whose operands and results lie in memory.

    It is total like any primitive. It tells of bad data in a result, which the lowering then checks. Where the length
    of a result comes from data, an earlier instruction counts, and the routine gets that late size as an attribute. It
    must stay in bounds whatever the length is, and always write every element of every result.
    """

    def evaluate(self, *operands: Array) -> Array | Sequence[Array]:
        """Defines the results. All sizes are fixed here."""
        raise NotImplementedError

    def need_operands(self, *types: tuple[DType, Shape]) -> None:
        """Checks the dtype and the shape of each operand."""
        valid = len(types) == len(self.operands) and all(
            x.dtype == dtype and shapes_agree(x.shape, shape) for x, (dtype, shape) in zip(self.operands, types)
        )
        need(valid, "{} cannot take {}", self.opcode, [x.type for x in self.operands])


class PortableRoutine(Routine):
    """Can also run on a backend that has no kernel for it."""

    def expansion(self, *operands: Value) -> list[Value]:
        """Computes the results with loops of other primitives."""
        raise NotImplementedError


class StatefulRoutine(Routine, Effect):
    """(token, state, ...). Reads or changes what `state` points to, which is why it has a place among the effects.

    The state is a ref if the program changes it anywhere. `evaluate` and the kernel get its contents, and may write to
    them. They neither get nor give a token.
    """

    writes: ClassVar[bool] = False
