"""The walk over a computation, and the rules for structure, effects and lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from tensorkiln import dtypes, errors
from tensorkiln.dtypes import Array
from tensorkiln.hlo.host_calls import CallSite, HostCall
from tensorkiln.hlo.ir import Computation, Constant, Effect, Get, Instruction, Load, Origin, Sizes, Token
from tensorkiln.hlo.routines import Routine, StatefulRoutine
from tensorkiln.hlo.rules import Rules
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.hlo.specialization import Substitution, all_open_sizes, map_sizes
from tensorkiln.hlo.structure import (
    Box,
    Check,
    Conditional,
    Group,
    ListFromTensor,
    ListGet,
    ListLength,
    ListNew,
    ListResize,
    ListSet,
    ListToTensor,
    Map,
    NewRef,
    SetSizes,
    Store,
    Unbox,
    While,
)
from tensorkiln.hlo.types import ListType, RefType, TensorType
from tensorkiln.support import deadlines, memory
from tensorkiln.support.locks import pause_for_fork
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import flushing_denormals

# What flows between instructions: an array, a list of them, a ref's cell, None for a token, or several of those.
Datum: TypeAlias = Any
# A rule takes the instruction and its operands' values. It never writes to them, and may return a view.
RULES: Rules[type[Instruction], Datum] = Rules()
rule = RULES.rule


_MAX_SHOWN_BYTES = 1000  # of a string in an error, which may be a whole request
# The values of the late symbols, by their numbers.
_late_sizes: ContextVar[dict[int, int]] = ContextVar("late_sizes")


@dataclass
class _Cell:
    value: Datum


@contextmanager
def _arithmetic() -> Iterator[None]:
    with flushing_denormals(), np.errstate(all="ignore"):
        yield


def evaluate(computation: Computation, arguments: Sequence[Array], deadline: float | None = None) -> list[Array]:
    """Runs `computation`, whose shapes are fixed or late, until `time.monotonic()` passes `deadline`.

    The array given for a ref is updated in place, even if a later check fails. A list is returned stacked.
    A result may be a view of an argument that is no ref, or of a constant.
    """
    refs = {i: arguments[i] for i, p in enumerate(computation.parameters) if isinstance(p.type, RefType)}
    values: list[Datum] = [_Cell(x) if i in refs else x for i, x in enumerate(arguments)]
    outer = _late_sizes.set({})
    try:
        with deadlines.until(deadline), _arithmetic():
            results = run(computation, values)
        return [
            _stack(value, map_sizes(result.element, _present_sizes().size))
            if isinstance(result.type, ListType)
            else _apart(value, refs.values())
            for result, value in zip(computation.results, results)
        ]
    finally:
        _late_sizes.reset(outer)
        written = {i: _apart(values[i].value, refs.values()) for i in refs if values[i].value is not refs[i]}
        for index, value in written.items():
            refs[index][...] = value


def _apart(value: Array, others: Iterable[Array]) -> Array:
    return value.copy() if any(np.may_share_memory(value, other) for other in others) else value


def evaluate_instruction(instruction: Instruction, operands: Sequence[Datum]) -> Datum:
    """The value of one instruction without effects; a sequence of arrays if it has several results."""
    with _arithmetic():
        return _apply(instruction, operands)


def _apply(instruction: Instruction, operands: Sequence[Datum]) -> Datum:
    value = RULES[type(instruction)](instruction, *operands)
    # NumPy turns a result of rank 0 into a scalar.
    return np.asarray(value, instruction.dtype) if type(instruction.type) is TensorType else value


def _present_sizes() -> Substitution:
    return Substitution(lambda symbol: _late_sizes.get()[symbol.number])


def _apply_at_present_sizes(it: Instruction, operands: Sequence[Datum]) -> Datum:
    looks_at_no_size = isinstance(it, Effect | Get | Load) and not isinstance(it, HostCall | StatefulRoutine)
    if looks_at_no_size or not all_open_sizes(it):
        return _apply(it, operands)
    fixed = _present_sizes().instruction(it)
    memory.require(sum(int(x.nbytes) for x in fixed.result_types if isinstance(x, TensorType)))
    return _apply(fixed, operands) if type(fixed) is type(it) else run(Computation([], [fixed]), [])[0]


def run(computation: Computation, arguments: Sequence[Datum]) -> list[Datum]:
    values = dict(zip(computation.parameters, arguments, strict=True))
    users, results = computation.users, set(computation.results)
    for instruction in computation.instructions[len(arguments) :]:
        deadlines.check()
        apply = _apply_at_present_sizes if _late_sizes.get(None) else _apply
        values[instruction] = apply(instruction, [values[operand] for operand in instruction.operands])
        for operand in instruction.operands:
            if users[operand][-1] is instruction and operand not in results:
                values.pop(operand, None)
    return [values[result] for result in computation.results]


def vectorized(computation: Computation) -> Callable[..., list[Array]]:
    """A function of scalars, applied to each element of arrays of one shape."""
    plain = computation.is_elementwise

    def apply(*arrays: Array) -> list[Array]:
        shape = arrays[0].shape
        if plain:
            return [np.broadcast_to(result, shape) for result in run(computation, arrays)]
        results = [np.empty(shape, result.dtype) for result in computation.results]
        for index in np.ndindex(shape):
            for result, value in zip(results, run(computation, [x[(*index, ...)] for x in arrays])):
                result[index] = value[()]
        return results

    return apply


def one_or_all(values: Sequence[Datum]) -> Datum:
    return values[0] if len(values) == 1 else values


@rule(Constant)
def constant(it: Constant) -> Array:
    return it.value


@rule(Sizes)
def sizes(it: Sizes) -> Array:
    return np.array(fixed_shape(it.values), dtypes.I64).reshape(it.shape)


@rule(Routine)
def routine(it: Routine, *operands: Array) -> Datum:
    return it.evaluate(*operands)


@rule(StatefulRoutine)
def stateful_routine(it: StatefulRoutine, token: None, state: _Cell | Array, *operands: Array) -> Datum:
    return None, *it.evaluate(state.value if isinstance(state, _Cell) else state, *operands)


@rule(Get)
def get(it: Get, results: Sequence[Datum]) -> Datum:
    return results[it.index]


@rule(Group)
def call(it: Group, *operands: Datum) -> Datum:
    return one_or_all(run(it.body, operands))


@rule(Map)
def map_(it: Map, *operands: Array) -> Datum:
    body, rows, height = it.body, int(it.rows), int(it.height)
    results = [np.empty((rows, x.size // height), x.dtype) for x in body.results]
    for start in range(0, rows, height):
        block = slice(min(start, rows - height), min(start + height, rows))
        parts = [x.reshape(rows, -1)[block] if is_mapped else x for x, is_mapped in zip(operands, it.mapped)]
        for result, value in zip(results, run(body, [x.reshape(p.shape) for x, p in zip(parts, body.parameters)])):
            result[block] = value.reshape(height, -1)
    return one_or_all([result.ravel() for result in results])


@rule(While)
def while_(it: While, token: None, *operands: Datum) -> Datum:
    count = len(it.body.results)
    state, captures = list(operands[:count]), operands[count:]
    while run(it.condition, [*state, *captures])[0]:
        state = run(it.body, [*state, *captures])
        deadlines.check()
        pause_for_fork()
    return [None, *state]


@rule(Conditional)
def conditional(it: Conditional, token: None, index: Array, *operands: Datum) -> Datum:
    branches = it.branches
    return [None, *run(branches[int(index) if 0 <= index < len(branches) else -1], operands)]


@rule(Token)
def token(it: Token) -> None:
    return None


def _shown(item: object) -> str:
    if not isinstance(item, bytes):
        return str(item)
    return item[:_MAX_SHOWN_BYTES].decode(errors="replace") + "..." * (len(item) > _MAX_SHOWN_BYTES)


def check_failure(error: str, message: Sequence[str], origin: Origin | None, shown: Sequence[Array]) -> errors.OpError:
    """The error of a failed check with these attributes and scalars."""
    texts = [_shown(x[()]) for x in shown]
    return errors.BY_NAME[error]("".join(a + b for a, b in zip(message, [*texts, ""])), node=origin)


@rule(Check)
def check(it: Check, token: None, holds: Array, *shown: Array) -> None:
    if not holds:
        raise check_failure(it.error, it.message, it.origin, shown)


@rule(SetSizes)
def set_sizes(it: SetSizes, token: None, *values: Array) -> None:
    _late_sizes.get().update(zip(it.numbers, map(int, values)))


@rule(HostCall)
def host_call(it: HostCall, token: None, *operands: Array) -> Datum:
    assert it.function
    results, sizes = CallSite.of(it).run(it.function, list(operands), [fixed_shape(x.shape) for x in it.gives])
    return [None, *([x] for x in results), *(np.array(size, dtypes.I64) for size in sizes)]


@rule(Box)
def box(it: Box, x: Array) -> Datum:
    return [x]


@rule(Unbox)
def unbox(it: Unbox, content: Sequence[Array]) -> Array:
    return content[0].reshape(it.shape)


@rule(NewRef)
def new_ref(it: NewRef, token: None, value: Datum) -> Datum:
    return None, _Cell(value)


@rule(Load)
def load(it: Load, token: None, cell: _Cell) -> Datum:
    return cell.value


@rule(Store)
def store(it: Store, token: None, cell: _Cell, value: Datum) -> None:
    cell.value = value


def _resize(items: Sequence[Array], length: Datum, element: TensorType) -> list[Array]:
    length = max(int(length), 0)
    return [*items[:length], *[dtypes.zeros(fixed_shape(element.shape), element.dtype)] * (length - len(items))]


def _stack(items: Sequence[Array], element: TensorType) -> Array:
    return np.stack(items) if items else dtypes.zeros((0, *fixed_shape(element.shape)), element.dtype)


@rule(ListNew)
def list_new(it: ListNew, length: Array) -> Datum:
    return _resize([], length, it.element)


@rule(ListFromTensor)
def list_from_tensor(it: ListFromTensor, x: Array) -> Datum:
    return [x[i, ...] for i in range(len(x))]


@rule(ListToTensor)
def list_to_tensor(it: ListToTensor, items: list[Array]) -> Array:
    element = it.operands[0].element
    return _stack(_resize(items, it.length, element), element)


@rule(ListLength)
def list_length(it: ListLength, items: list[Array]) -> Datum:
    return len(items)


@rule(ListGet)
def list_get(it: ListGet, items: list[Array], index: Array) -> Array:
    return items[int(index)] if 0 <= index < len(items) else dtypes.zeros(fixed_shape(it.shape), it.dtype)


@rule(ListSet)
def list_set(it: ListSet, items: list[Array], index: Array, value: Array) -> Datum:
    at = int(index)
    return [*items[:at], value, *items[at + 1 :]] if 0 <= at < len(items) else items


@rule(ListResize)
def list_resize(it: ListResize, items: list[Array], length: Array) -> Datum:
    return _resize(items, length, it.element)
