"""Functions, loops, branches and mutable locals. A value may be used only in the block that made it, or inside."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import zip_longest
from typing import Generic, TypeVar, cast, overload

from tensorkiln.codegen.loops.ir import VOID, Block, Function, Kind, Op, Statement, current_block, pointer_to
from tensorkiln.codegen.loops.values import Number, Operand, Pointer, as_number, splat
from tensorkiln.dtypes import I64, U8, DType

Result = TypeVar("Result")
Held = TypeVar("Held", Number, Pointer)


def _as_kind(kind: Kind | DType) -> Kind:
    return kind if isinstance(kind, Kind) else Kind(kind)


def _value(op: Op, kind: Kind, operands: tuple[Statement, ...] = (), detail: object = None) -> Number | Pointer:
    return (Pointer if kind.is_pointer else Number)(op, kind, operands, detail)


@contextmanager
def inside(block: Block) -> Iterator[None]:
    previous = current_block.set(block)
    try:
        yield
    finally:
        current_block.reset(previous)


def _new_block(statement: Statement) -> AbstractContextManager[None]:
    statement.blocks += (Block(),)
    return inside(statement.blocks[-1])


@contextmanager
def function(name: str, parameters: Sequence[Kind | DType], returns: Kind | DType | None = None) -> Iterator[Function]:
    arguments = [_value(Op.PARAMETER, _as_kind(kind)) for kind in parameters]
    result = Function(name, arguments, VOID if returns is None else _as_kind(returns))
    with inside(result.body):
        yield result


def loop(start: Operand, stop: Operand | None = None, step: int = 1) -> Iterator[Number]:
    """Like `range`, at run time: the Python body runs once, with the s64 counter. `step` is positive."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and stop <= start:
        return
    counter = Number(Op.FOR, Kind(I64), (as_number(start), as_number(stop)), step)
    with _new_block(counter):
        yield counter


def interleave(emitters: Iterable[Callable[[], object]]) -> None:
    """Emits independent pieces of code a statement of each in turn, so that their long chains overlap in the core."""
    blocks = []
    for emit in emitters:
        blocks.append(Block())
        with inside(blocks[-1]):
            emit()
    current_block.get().extend(x for turn in zip_longest(*blocks) for x in turn if x is not None)


def forever() -> AbstractContextManager[None]:
    return _new_block(Statement(Op.FOREVER, VOID))


def leave_if(condition: Number) -> None:
    Statement(Op.LEAVE_IF, VOID, (condition,))


@contextmanager
def escapable() -> Iterator[Callable[[], object]]:
    """A block, and a function that jumps to its end from any depth."""
    block = Statement(Op.ESCAPABLE, VOID)
    with _new_block(block):
        yield lambda: Statement(Op.ESCAPE, VOID, (), block)


def when(condition: Number, likely: bool | None = None) -> AbstractContextManager[None]:
    return _new_block(Statement(Op.IF, VOID, (condition,), likely))


def otherwise() -> AbstractContextManager[None]:
    """The other branch of the `when` that has just ended."""
    branch = current_block.get()[-1]
    assert branch.op is Op.IF and len(branch.blocks) == 1
    return _new_block(branch)


def once_per_block(emit: Callable[..., Result]) -> Callable[..., Result]:
    """Makes calls with the same values share their code. LLVM would not merge code that has branches."""

    @wraps(emit)
    def shared(*values: Hashable) -> Result:
        results = current_block.get().results
        if (emit, values) not in results:
            results[emit, values] = emit(*values)
        return cast(Result, results[emit, values])

    return shared


class Variable(Generic[Held]):
    """A mutable number or pointer, which ends up in a register. A Python int starts an s64."""

    @overload
    def __init__(self: Variable[Pointer], initial: Pointer) -> None: ...
    @overload
    def __init__(self: Variable[Number], initial: Operand) -> None: ...
    def __init__(self, initial: Operand | Pointer) -> None:
        initial = initial if isinstance(initial, Pointer) else as_number(initial)
        self._local = Statement(Op.LOCAL, initial.kind)
        Statement(Op.WRITE, VOID, (self._local, initial))

    @property
    def value(self) -> Held:
        return cast(Held, _value(Op.READ, self._local.kind, (self._local,)))

    @value.setter
    def value(self, new: Operand | Pointer) -> None:
        kind = self._local.kind
        if not isinstance(new, Pointer):
            new = splat(as_number(new, kind.dtype), kind.lanes)
            assert new.kind == kind, (new.kind, kind)
        Statement(Op.WRITE, VOID, (self._local, new))


NumberVariable = Variable[Number]


def function_address(name: str) -> Pointer:
    return Pointer(Op.FUNCTION_ADDRESS, pointer_to(U8), (), name)


@overload
def call(callee: str | Pointer, *arguments: Operand | Pointer) -> Statement: ...
@overload
def call(callee: str | Pointer, *arguments: Operand | Pointer, returns: Kind) -> Pointer: ...
@overload
def call(callee: str | Pointer, *arguments: Operand | Pointer, returns: DType) -> Number: ...
def call(callee: str | Pointer, *arguments: Operand | Pointer, returns: Kind | DType | None = None) -> Statement:
    """Calls a function by name or address. Python ints are passed as s64. It returns a dtype, or a `pointer_to` one."""
    operands: tuple[Statement, ...] = tuple(x if isinstance(x, Pointer) else as_number(x) for x in arguments)
    name, operands = (callee, operands) if isinstance(callee, str) else (None, (callee, *operands))
    if returns is None:
        return Statement(Op.CALL, VOID, operands, name)
    return _value(Op.CALL, _as_kind(returns), operands, name)


def return_(value: Operand | Pointer | None = None) -> None:
    """Leaves the function. A Python int is an s64."""
    Statement(Op.RETURN, VOID, () if value is None else (value if isinstance(value, Pointer) else as_number(value),))
