"""The walk over a computation, and the rules for structure, effects and lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import dtypes, errors
from tensorkiln.dtypes import Array
from tensorkiln.hlo.ir import Computation, Instruction, Origin
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.hlo.rule_tables import registrar
from tensorkiln.hlo.types import ListType, RefType, TensorType
from tensorkiln.support import deadlines
from tensorkiln.support.locks import pause_for_fork
from tensorkiln.support.target import flushing_denormals

# A rule takes the instruction and its operands' values. It never writes to them, and may return a view.
Rule = Callable[..., Any]
RULES: dict[Opcode, Rule] = {}

rule = registrar(RULES)


@dataclass
class _Cell:
    value: Any


@contextmanager
def _arithmetic() -> Iterator[None]:
    with flushing_denormals(), np.errstate(all="ignore"):
        yield


def evaluate(computation: Computation, arguments: Sequence[Array], deadline: float | None = None) -> list[Array]:
    """Runs `computation`, until `time.monotonic()` passes `deadline`.

    The array given for a ref is updated in place, even if a later check fails. A list is returned stacked.
    A result may be a view of an argument that is no ref, or of a constant.
    """
    refs = {i: arguments[i] for i, p in enumerate(computation.parameters) if isinstance(p.type, RefType)}
    values: list[Any] = [_Cell(x) if i in refs else x for i, x in enumerate(arguments)]
    try:
        with deadlines.until(deadline), _arithmetic():
            results = run(computation, values)
        return [
            _stack(value, result.type.element) if isinstance(result.type, ListType) else _apart(value, refs.values())
            for result, value in zip(computation.results, results)
        ]
    finally:
        written = {i: _apart(values[i].value, refs.values()) for i in refs if values[i].value is not refs[i]}
        for index, value in written.items():
            refs[index][...] = value


def _apart(value: Array, others: Any) -> Array:
    return value.copy() if any(np.may_share_memory(value, other) for other in others) else value


def evaluate_instruction(instruction: Instruction, operands: Sequence[Any]) -> Any:
    """The value of one instruction without effects; a sequence of arrays if it has several results."""
    with _arithmetic():
        return _apply(instruction, operands)


def _apply(instruction: Instruction, operands: Sequence[Any]) -> Any:
    value = RULES[instruction.opcode](instruction, *operands)
    # NumPy turns a result of rank 0 into a scalar.
    return np.asarray(value, instruction.dtype) if type(instruction.type) is TensorType else value


def run(computation: Computation, arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip(computation.parameters, arguments, strict=True))
    users, results = computation.users, set(computation.results)
    for instruction in computation.instructions[len(arguments) :]:
        deadlines.check()
        values[instruction] = _apply(instruction, [values[operand] for operand in instruction.operands])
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


def one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else values


@rule(Opcode.CONSTANT)
def constant(instruction: Instruction) -> Array:
    return instruction.value


@rule(Opcode.GET)
def get(instruction: Instruction, results: Sequence[Any]) -> Any:
    return results[instruction.index]


@rule(Opcode.CALL, Opcode.FUSION)
def call(instruction: Instruction, *operands: Any) -> Any:
    return one_or_all(run(instruction.body, operands))


@rule(Opcode.MAP)
def map_(instruction: Instruction, *operands: Array) -> Any:
    body, rows, height = instruction.body, instruction.rows, instruction.height
    results = [np.empty((rows, x.size // height), x.dtype) for x in body.results]
    for start in range(0, rows, height):
        block = slice(min(start, rows - height), min(start + height, rows))
        parts = [x.reshape(rows, -1)[block] if is_mapped else x for x, is_mapped in zip(operands, instruction.mapped)]
        for result, value in zip(results, run(body, [x.reshape(p.shape) for x, p in zip(parts, body.parameters)])):
            result[block] = value.reshape(height, -1)
    return one_or_all([result.ravel() for result in results])


@rule(Opcode.WHILE)
def while_(instruction: Instruction, token: None, *operands: Any) -> Any:
    count = len(instruction.body.results)
    state, captures = list(operands[:count]), operands[count:]
    while run(instruction.condition, [*state, *captures])[0]:
        state = run(instruction.body, [*state, *captures])
        deadlines.check()
        pause_for_fork()
    return [None, *state]


@rule(Opcode.CONDITIONAL)
def conditional(instruction: Instruction, token: None, index: Array, *operands: Any) -> Any:
    branches = instruction.branches
    return [None, *run(branches[int(index) if 0 <= index < len(branches) else -1], operands)]


@rule(Opcode.TOKEN)
def token(instruction: Instruction) -> None:
    return None


def check_failure(error: str, message: Sequence[str], origin: Origin | None, shown: Sequence[Array]) -> errors.OpError:
    """The error of a failed check with these attributes and scalars."""
    items = [x[()] for x in shown]
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items]
    return getattr(errors, error)("".join(a + b for a, b in zip(message, [*texts, ""])), node=origin)


@rule(Opcode.CHECK)
def check(instruction: Instruction, token: None, holds: Array, *shown: Array) -> None:
    if not holds:
        raise check_failure(instruction.error, instruction.message, instruction.origin, shown)


@rule(Opcode.NEW_REF)
def new_ref(instruction: Instruction, token: None, value: Any) -> Any:
    return None, _Cell(value)


@rule(Opcode.LOAD)
def load(instruction: Instruction, token: None, cell: _Cell) -> Any:
    return cell.value


@rule(Opcode.STORE)
def store(instruction: Instruction, token: None, cell: _Cell, value: Any) -> None:
    cell.value = value


def _resize(items: Sequence[Array], length: Any, element: TensorType) -> list[Array]:
    length = max(int(length), 0)
    return [*items[:length], *[dtypes.zeros(element.shape, element.dtype)] * (length - len(items))]


def _stack(items: Sequence[Array], element: TensorType) -> Array:
    return np.stack(items) if items else dtypes.zeros((0, *element.shape), element.dtype)


@rule(Opcode.LIST_NEW)
def list_new(instruction: Instruction, length: Array) -> Any:
    return _resize([], length, instruction.element)


@rule(Opcode.LIST_FROM_TENSOR)
def list_from_tensor(instruction: Instruction, x: Array) -> Any:
    return [x[i, ...] for i in range(len(x))]


@rule(Opcode.LIST_TO_TENSOR)
def list_to_tensor(instruction: Instruction, items: list[Array]) -> Array:
    element = instruction.operands[0].type.element
    return _stack(_resize(items, instruction.length, element), element)


@rule(Opcode.LIST_LENGTH)
def list_length(instruction: Instruction, items: list[Array]) -> Any:
    return len(items)


@rule(Opcode.LIST_GET)
def list_get(instruction: Instruction, items: list[Array], index: Array) -> Array:
    return items[int(index)] if 0 <= index < len(items) else dtypes.zeros(instruction.shape, instruction.dtype)


@rule(Opcode.LIST_SET)
def list_set(instruction: Instruction, items: list[Array], index: Array, value: Array) -> Any:
    at = int(index)
    return [*items[:at], value, *items[at + 1 :]] if 0 <= at < len(items) else items


@rule(Opcode.LIST_RESIZE)
def list_resize(instruction: Instruction, items: list[Array], length: Array) -> Any:
    return _resize(items, length, instruction.type.element)
