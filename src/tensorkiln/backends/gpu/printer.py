"""Prints the loop-level IR as the C that CUDA and OpenCL share. A dialect's prelude defines the words in capitals.

Values are scalars. Memory is always read and written as words that may alias each other: a buffer holds values of
several types in turn, and C would assume that those cannot overlap.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.gpu.dialects import Dialect
from tensorkiln.codegen.loops import Function, Op, Statement
from tensorkiln.codegen.loops.ir import Detail
from tensorkiln.dtypes import BOOL, F32, F64, U32, DType
from tensorkiln.hlo.rules import Rules
from tensorkiln.hlo.types import DTYPE_NAMES

# This follows a dialect's prelude.
_SUPPORT = "".join(f"typedef u{bits} __attribute__((may_alias)) m{bits};\n" for bits in (8, 16, 32, 64))
# No GPU flushes f64 denormals by itself. This comes next in a program that has f64.
_F64_SUPPORT = """\
FUNCTION f64 flushed(f64 x) {
    return fabs(x) < 2.2250738585072014e-308 ? AS_F64(BITS_F64(x) >> 63 << 63) : x;
}
"""

_OPERATORS = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.REMAINDER: "%",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
}
_WRAPPING = {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.SHIFT_LEFT}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {Op.FMA: "fma", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.CEIL: "ceil", Op.ROUND: "rint"}
_NEVER_DENORMAL = {*_OPERATORS, *_FUNCTIONS, Op.CONVERT}
_MAX_UNROLLED = 16


def _type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else DTYPE_NAMES[dtype]


def _word(dtype: DType) -> str:
    return _type(dtypes.unsigned(dtype))


def _cell(dtype: DType) -> str:
    return f"m{8 * dtype.itemsize}"


def _from_word(text: str, dtype: DType) -> str:
    return f"AS_{_type(dtype).upper()}({text})" if dtype.kind == "f" else f"({_type(dtype)}){text}"


def _to_word(text: str, dtype: DType) -> str:
    return f"BITS_{_type(dtype).upper()}({text})" if dtype.kind == "f" else f"({_word(dtype)}){text}"


def _literal(value: Detail, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.kind == "f":
        number = dtype.type(value)
        if np.isfinite(number):
            return f"({np.format_float_scientific(number)}{'f' if dtype == F32 else ''})"
        value = number.view(dtypes.unsigned(dtype))
    return _from_word(f"{int(value) % (1 << 8 * dtype.itemsize)}u", dtype)


def print_module(dialect: Dialect, kernels: Iterable[str]) -> str:
    text = "\n".join(kernels)
    return f"{dialect.prelude}{_SUPPORT}{_F64_SUPPORT if 'flushed' in text else ''}\n{text}"


def print_kernel(function: Function) -> str:
    """Prints a kernel from its parameters on, so that kernels that do the same have the same text."""
    out = _Printer("COUNTER" if _has_barrier(function.body) else "s64")
    out.names = {x: f"a{number}" for number, x in enumerate(function.parameters)}
    parameters = ", ".join(out.declaration(x, out.names[x]) for x in function.parameters)
    out.block(function.body)
    promises = [f"    ASSUME_ALIGNED({out.names[x]});" for x in function.parameters if x.kind.is_pointer]
    return "\n".join([f"({parameters}) {{", *out.arrays, *promises, *out.lines, "}\n"])


def _has_barrier(statements: list[Statement]) -> bool:
    return any(x.op is Op.BARRIER or any(map(_has_barrier, x.blocks)) for x in statements)


class _Printer:
    def __init__(self, counter_type: str) -> None:
        self.counter_type = counter_type
        self.names: dict[Statement, str] = {}
        self.arrays: list[str] = []  # OpenCL allows a group's memory only at the top of a kernel
        self.lines: list[str] = []
        self._depth = 0

    def block(self, statements: list[Statement]) -> None:
        self._depth += 1
        for it in statements:
            if expression := _RULES[it.op](self, it, *it.operands):
                self.do(f"{self.declaration(it, self.new_name(it))} = {expression};")
        self._depth -= 1

    def nest(self, head: str, statements: list[Statement]) -> None:
        self.do(f"{head} {{")
        self.block(statements)
        self.do("}")

    def do(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def new_name(self, x: Statement) -> str:
        return self.names.setdefault(x, f"v{len(self.names)}")

    def name(self, x: Statement) -> str:
        return _literal(x.detail, x.kind.dtype) if x.op is Op.CONSTANT else self.names[x]

    def operand(self, x: Statement) -> str:
        """Prints an operand of arithmetic, which takes a denormal as zero."""
        if x.kind.dtype != F64 or x.op in _NEVER_DENORMAL:
            return self.name(x)
        return f"flushed({self.name(x)})"

    def declaration(self, x: Statement, name: str) -> str:
        assert x.kind.lanes == 1, x.op
        return f"{_pointer_type(x) if x.kind.is_pointer else _type(x.kind.dtype)} {name}"


def _pointer_type(pointer: Statement) -> str:
    base = pointer
    while base.op in (Op.OFFSET, Op.CAST):
        base = base.operands[0]
    space = {Op.STACK_ARRAY: "", Op.GROUP_ARRAY: "LOCAL "}.get(base.op, "GLOBAL ")
    return f"{space}{_cell(pointer.kind.dtype)} *"


def _result(text: str, dtype: DType) -> str:
    return f"flushed({text})" if dtype == F64 else text


_RULES: Rules[Op, str | None] = Rules()
_rule = _RULES.rule


@_rule(*_OPERATORS)
def _binary(out: _Printer, it: Statement, a: Statement, b: Statement) -> str:
    dtype, operator, left, right = it.kind.dtype, _OPERATORS[it.op], out.operand(a), out.operand(b)
    if dtype == F32 and it.op is Op.DIVIDE:
        return f"DIVIDE_F32({left}, {right})"
    if dtype.kind == "f":
        return _result(f"fmod({left}, {right})" if it.op is Op.REMAINDER else f"{left} {operator} {right}", dtype)
    if it.op in _WRAPPING:  # In C only unsigned integers wrap, and narrow ones are computed as signed.
        wide = _word(dtype if dtype.itemsize == 8 else U32)
        return f"({_type(dtype)})(({wide}){left} {operator} ({wide}){right})"
    return f"{left} {operator} {right}"


@_rule(*_FUNCTIONS)
def _function(out: _Printer, it: Statement, *operands: Statement) -> str:
    return _result(f"{_FUNCTIONS[it.op]}({', '.join(map(out.operand, operands))})", it.kind.dtype)


@_rule(Op.CALL)
def _call(out: _Printer, it: Statement, *operands: Statement) -> str:
    return f"{it.detail}({', '.join(map(out.name, operands))})"


@_rule(Op.ABS)
def _absolute(out: _Printer, it: Statement, x: Statement) -> str:
    return f"fabs({out.name(x)})"


@_rule(Op.NEGATE)
def _negate(out: _Printer, it: Statement, x: Statement) -> str:
    return f"-{out.name(x)}"


@_rule(Op.POPCOUNT)
def _popcount(out: _Printer, it: Statement, x: Statement) -> str:
    return f"POPCOUNT((u64){_to_word(out.name(x), x.kind.dtype)})"


@_rule(Op.COMPARE)
def _compare(out: _Printer, it: Statement, a: Statement, b: Statement) -> str:
    return f"{out.operand(a)} {_COMPARISONS[it.detail]} {out.operand(b)}"


@_rule(Op.SELECT)
def _select(out: _Printer, it: Statement, *operands: Statement) -> str:
    return "{} ? {} : {}".format(*map(out.name, operands))


@_rule(Op.CONVERT)
def _convert(out: _Printer, it: Statement, x: Statement) -> str:
    return f"({_type(it.kind.dtype)}){out.name(x)}"


@_rule(Op.BITCAST)
def _bitcast(out: _Printer, it: Statement, x: Statement) -> str:
    return _from_word(_to_word(out.name(x), x.kind.dtype), it.kind.dtype)


@_rule(Op.STACK_ARRAY, Op.GROUP_ARRAY)
def _array(out: _Printer, it: Statement) -> None:
    prefix = "GROUP_ARRAY " if it.op is Op.GROUP_ARRAY else ""
    out.arrays.append(f"    {prefix}{_cell(it.kind.dtype)} {out.new_name(it)}[{it.detail}];")


@_rule(Op.OFFSET)
def _offset(out: _Printer, it: Statement, pointer: Statement, offset: Statement) -> str:
    return f"{out.name(pointer)} + {out.name(offset)}"


@_rule(Op.CAST)
def _cast(out: _Printer, it: Statement, pointer: Statement) -> str:
    return f"({_pointer_type(it)}){out.name(pointer)}"


@_rule(Op.LOAD)
def _load(out: _Printer, it: Statement, pointer: Statement) -> str:
    return _from_word(f"*{out.name(pointer)}", it.kind.dtype)


@_rule(Op.STORE)
def _store(out: _Printer, it: Statement, pointer: Statement, value: Statement) -> None:
    dtype = value.kind.dtype
    if value.kind.lanes == 1:
        out.do(f"*{out.name(pointer)} = {_to_word(out.name(value), dtype)};")
        return
    for lane, number in enumerate(value.detail):  # the only vector is a table of constants
        out.do(f"{out.name(pointer)}[{lane}] = {_to_word(_literal(number, dtype), dtype)};")


@_rule(Op.ATOMIC)
def _atomic(out: _Printer, it: Statement, pointer: Statement, value: Statement) -> None:
    assert it.detail == "add" and value.kind.dtype.itemsize == 4
    out.do(f"ATOMIC_ADD({out.name(pointer)}, (u32){out.name(value)});")


@_rule(Op.LOCAL)
def _local(out: _Printer, it: Statement) -> None:
    out.do(f"{out.declaration(it, out.new_name(it))};")


@_rule(Op.READ)
def _read(out: _Printer, it: Statement, local: Statement) -> str:
    return out.name(local)


@_rule(Op.WRITE)
def _write(out: _Printer, it: Statement, local: Statement, value: Statement) -> None:
    out.do(f"{out.name(local)} = {out.name(value)};")


@_rule(Op.FOR)
def _for(out: _Printer, it: Statement, start: Statement, stop: Statement) -> None:
    (body,), counter = it.blocks, out.new_name(it)
    is_short = start.op is stop.op is Op.CONSTANT and stop.detail - start.detail <= _MAX_UNROLLED * it.detail
    if is_short and not any(x.op in (Op.FOR, Op.BARRIER) for x in body):
        out.do("UNROLL")
    first = f"{out.counter_type} {counter} = {out.name(start)}"
    out.nest(f"for ({first}; {counter} < {out.name(stop)}; {counter} += {it.detail})", body)


@_rule(Op.FOREVER)
def _forever(out: _Printer, it: Statement) -> None:
    out.nest("for (;;)", it.blocks[0])


@_rule(Op.LEAVE_IF)
def _leave_if(out: _Printer, it: Statement, condition: Statement) -> None:
    out.do(f"if ({out.name(condition)}) break;")


@_rule(Op.IF)
def _if(out: _Printer, it: Statement, condition: Statement) -> None:
    for head, block in zip((f"if ({out.name(condition)})", "else"), it.blocks):
        out.nest(head, block)


@_rule(Op.RETURN)
def _return(out: _Printer, it: Statement) -> None:
    out.do("return;")


@_rule(Op.PLACE_IN_GRID)
def _place_in_grid(out: _Printer, it: Statement) -> str:
    return str(it.detail).upper()


@_rule(Op.BARRIER)
def _barrier(out: _Printer, it: Statement) -> None:
    out.do("BARRIER;")
