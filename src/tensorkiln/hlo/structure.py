"""The primitives that hold computations, those with effects, and those on lists."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo.ir import Computation, Effect, Instruction, Value, need
from tensorkiln.hlo.primitives import PREDICATE, need_signature, one_or_tuple
from tensorkiln.hlo.sizes import Dim, agree, atoms_in, in_order, natural
from tensorkiln.hlo.types import TOKEN, BoxType, ListType, RefType, TensorType, TupleType, Type, types_agree

_LENGTH = TensorType(dtypes.I32)


class Group(Instruction):
    """Runs a body that has no effects."""

    body: Computation

    @property
    def computations(self) -> Sequence[Computation]:
        return (self.body,)

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), body=computations[0])

    def infer(self) -> Type:
        results = [result.type for result in self.body.results]
        need_signature("body", self.body, [x.type for x in self.operands], results)
        need(self.body.token is None, "a called computation must have no effects")
        return one_or_tuple(results)


class Call(Group):
    """Is inlined before any backend sees it."""


class Fusion(Group):
    """Becomes one kernel."""


class Map(Group):
    """Sees its mapped operands and its flat results as `rows` equal parts, and runs the body on `height` at a time.

    The last block overlaps the one before if they do not come out even.
    """

    mapped: tuple[bool, ...]
    rows: Dim
    height: Dim

    def infer(self) -> Type:
        def whole(block: Value) -> Dim:
            return block.size // (self.height or 1) * self.rows

        pairs = zip(self.operands, self.body.parameters, self.mapped, strict=True)
        valid = all(
            x.dtype == p.dtype and agree(x.size, whole(p) if is_mapped else p.size) for x, p, is_mapped in pairs
        )
        valid = valid and (self.rows == 0 or in_order(self.height, self.rows))
        message = "{} do not make {} rows for a body that takes {}"
        need(valid, message, [x.type for x in self.operands], self.rows, self.height)
        return one_or_tuple([TensorType(x.dtype, (whole(x),)) for x in self.body.results])


class ControlFlow(Effect):
    """Runs regions, all of which take the same arguments: first any loop state, then the captures."""

    @property
    def arguments(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def state_count(self) -> int:
        return 0

    def with_regions(self, regions: Sequence[Computation], arguments: Iterable[Value]) -> Instruction:
        return self.with_computations(regions, [*self.operands[: len(self.operands) - len(self.arguments)], *arguments])


class While(ControlFlow):
    """(token, *state, *captures) -> (token, *state)"""

    condition: Computation
    body: Computation

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.operands[1:]

    @property
    def state_count(self) -> int:
        return len(self.body.results)

    @property
    def computations(self) -> Sequence[Computation]:
        return self.condition, self.body

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), condition=computations[0], body=computations[1])

    def infer(self) -> Type:
        types = [x.type for x in self.arguments]
        state = types[: self.state_count]
        need(not any(isinstance(type, RefType) for type in state), "a ref cannot be loop state")
        need_signature("loop condition", self.condition, types, [PREDICATE])
        need_signature("loop body", self.body, types, state)
        return TupleType((TOKEN, *state))


class Conditional(ControlFlow):
    """(token, index, *captures) -> (token, *results). A bad index takes the last branch."""

    branches: tuple[Computation, ...]

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.operands[2:]

    @property
    def computations(self) -> Sequence[Computation]:
        return self.branches

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), branches=tuple(computations))

    def infer(self) -> Type:
        need(self.operands[1].type == _LENGTH, "the branch index must be {}, not {}", _LENGTH, self.operands[1].type)
        results = [result.type for result in self.branches[0].results]
        need(not any(isinstance(type, RefType) for type in results), "a branch cannot return a ref")
        for branch in self.branches:
            need_signature("branch", branch, [x.type for x in self.arguments], results)
        return TupleType((TOKEN, *results))


class Check(Effect):
    """(token, holds, *scalars). Errors come only from this and from host calls."""

    error: str  # the name of its class
    message: tuple[str, ...]  # the text around the scalars

    def infer(self) -> Type:
        _, holds, *shown = self.operands
        need(holds.type == PREDICATE, "a check needs a boolean scalar, not {}", holds.type)
        need(len(self.message) == len(shown) + 1 and not any(x.shape for x in shown), "a check shows only scalars")
        return TOKEN


class Gate(Effect):
    """Makes true what later instructions assume of late sizes.

    They need no edge to it. An instruction runs only once an effect or a result needs it, and no earlier effect can
    need what was built after a gate. So a pass may delay an instruction, but must not move one ahead of a gate.
    """


class SetSizes(Gate):
    """(token, *values). Gives late symbols these s64 values, until the end of the computation.

    Each value must lie between 0 and `MAX_LATE_SIZE`.
    """

    symbols: tuple[Dim, ...]

    @property
    def numbers(self) -> list[int]:
        return [atom.number for size in self.symbols for atom in atoms_in(size)]

    def infer(self) -> Type:
        valid = [x.type for x in self.operands[1:]] == [TensorType(dtypes.I64)] * len(self.symbols)
        need(valid, "each size needs an s64 scalar")
        return TOKEN


class SizeCheck(Check, Gate):
    """A check of late sizes."""


def stages(computation: Computation) -> dict[Value, int]:
    """Counts for each instruction the gates that run before it."""
    instructions = computation.instructions
    return dict(zip(instructions, accumulate(int(isinstance(x, Gate)) for x in instructions)))


def box_for(dtype: DType) -> BoxType:
    return BoxType(TensorType(dtype if dtype == dtypes.STRING else dtypes.U8))


class Box(Instruction):
    """Hides a tensor's type, so that it can leave the computation in which its late sizes are defined."""

    def infer(self) -> Type:
        return box_for(self.operands[0].dtype)


class Unbox(Instruction):
    """Undoes the `Box` of a tensor that has the declared type."""

    declared: TensorType

    def infer(self) -> Type:
        need(self.operands[0].type == box_for(self.declared.dtype), "cannot unbox {}", self.operands[0].type)
        return self.declared


class NewRef(Effect):
    """(token, value) -> (token, ref)"""

    def infer(self) -> Type:
        content = self.operands[1].type
        assert isinstance(content, TensorType | ListType)
        return TupleType((TOKEN, RefType(content)))


class Store(Effect):
    """(token, ref, value)"""

    def infer(self) -> Type:
        _, ref, value = self.operands
        need(types_agree(ref.content, value.type), "cannot store {} in {}", value.type, ref.type)
        return TOKEN


class ListOperation(Instruction):
    """Lengths and indices are s32 scalars, and a negative length counts as 0."""

    def need_length(self, position: int) -> None:
        found = self.operands[position].type
        need(found == _LENGTH, "a list's length or index must be {}, not {}", _LENGTH, found)


class ListNew(ListOperation):
    """(length). It is filled with zeros."""

    declared: ListType

    def infer(self) -> Type:
        self.need_length(0)
        return self.declared


class ListFromTensor(ListOperation):
    def infer(self) -> Type:
        (x,) = self.operands
        need(x.shape, "cannot make a list of a scalar")
        return ListType(TensorType(x.dtype, x.shape[1:]))


class ListToTensor(ListOperation):
    length: Dim  # to which the list is cut, or filled with zeros

    def infer(self) -> Type:
        element = self.operands[0].element
        return TensorType(element.dtype, (natural(self.length), *element.shape))


class ListLength(ListOperation):
    def infer(self) -> Type:
        return _LENGTH


class ListGet(ListOperation):
    """(list, index). Out of range, it gives zeros."""

    def infer(self) -> Type:
        self.need_length(1)
        return self.operands[0].element


class ListSet(ListOperation):
    """(list, index, value). Out of range, the value is dropped."""

    def infer(self) -> Type:
        items, _, value = self.operands
        self.need_length(1)
        need(types_agree(value.type, items.element), "cannot put {} in {}", value.type, items.type)
        return items.type


class ListResize(ListOperation):
    """(list, length). New elements are zeros."""

    def infer(self) -> Type:
        self.need_length(1)
        return self.operands[0].type
