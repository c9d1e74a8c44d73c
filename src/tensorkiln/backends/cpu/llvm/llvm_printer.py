"""Prints the loop-level IR as LLVM IR. No other module knows that language."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from functools import cache

from tensorkiln.codegen.loops import ADDRESS, VOID, Function, Kind, Op, Statement
from tensorkiln.codegen.loops.ir import Detail
from tensorkiln.dtypes import BOOL, F32, F64, I32, DType
from tensorkiln.hlo.rules import Rules
from tensorkiln.hlo.sizes import power_of_two
from tensorkiln.support.target import ARM_FLUSH_BITS, X86_FLUSH_BITS, Target

# For floats, signed integers and unsigned ones.
_BINARY = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Op.REMAINDER: ("frem", "srem", "urem"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
}
_INTRINSICS = {
    Op.FMA: "fmuladd",
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.ROUND: "rint",
    Op.POPCOUNT: "ctpop",
}
_SHORT_LOOP_LINES = 100


def _family(dtype: DType) -> int:
    return {"f": 0, "i": 1}.get(dtype.kind, 2)


def _bits(dtype: DType) -> int:
    return 1 if dtype == BOOL else 8 * dtype.itemsize


@cache
def _type(kind: Kind) -> str:
    if kind is VOID:
        return "void"
    if kind.is_pointer or kind.dtype == ADDRESS:
        return "ptr"
    scalar = {F32: "float", F64: "double"}.get(kind.dtype) or f"i{_bits(kind.dtype)}"
    return scalar if kind.lanes == 1 else f"<{kind.lanes} x {scalar}>"


def _suffix(kind: Kind) -> str:
    """How an overloaded intrinsic's name spells a type."""
    return f"{f'v{kind.lanes}' if kind.lanes > 1 else ''}{'f' if kind.dtype.kind == 'f' else 'i'}{_bits(kind.dtype)}"


def _literal(value: Detail, kind: Kind) -> str:
    if kind.is_pointer:
        return "null"
    if kind.lanes > 1:
        scalar = Kind(kind.dtype)
        if isinstance(value, tuple):
            return f"<{', '.join(f'{_type(scalar)} {_literal(lane, scalar)}' for lane in value)}>"
        return f"splat ({_type(scalar)} {_literal(value, scalar)})"
    if kind.dtype.kind == "f":
        return "0x" + struct.pack(">d", kind.dtype.type(value)).hex()
    return str(int(value) % (1 << _bits(kind.dtype)))


def _positions(positions: Sequence[int]) -> str:
    kind = Kind(I32, len(positions))
    return f"{_type(kind)} {_literal(tuple(positions), kind)}"


def print_module(functions: Sequence[Function], target: Target) -> str:
    declarations: dict[str, str] = {}
    definitions = [_Printer(target, declarations).function(function) for function in functions]
    defined = {function.name for function in functions}
    width = 8 * target.vector_bytes
    # Each function names its CPU, so that code for several can be linked into one module.
    attributes = {
        "target-cpu": target.cpu,
        "target-features": target.features,
        "tune-cpu": target.tuning or target.cpu,
        "min-legal-vector-width": width,
        "prefer-vector-width": width,
        "probe-stack": "inline-asm",  # so that a large frame cannot step over the stack's guard page
    }
    lines = [
        f'target triple = "{target.triple}"',
        *(text for name, text in declarations.items() if name not in defined),
        *definitions,
        "attributes #0 = { nounwind " + " ".join(f'"{key}"="{value}"' for key, value in attributes.items()) + " }",
        '!0 = !{!"branch_weights", i32 1, i32 2000}',
        '!1 = !{!"branch_weights", i32 2000, i32 1}',
    ]
    return "\n".join(lines) + "\n"


class _Printer:
    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target, self.declarations = target, declarations
        self.names: dict[Statement, str] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.loop_exits: list[str] = []
        self.count = self.counted_loops = 0

    def function(self, function: Function) -> str:
        for parameter in function.parameters:
            self.names[parameter] = self.fresh()
        self.block(function.body)
        parameters = ", ".join(map(self.typed, function.parameters))
        attributes = "#0 noinline optnone" if function.is_cold else "#0"
        head = f"define {_type(function.returns)} @{function.name}({parameters}) {attributes} {{"
        return "\n".join(
            [head, *self.allocations, *self.lines, "unreachable" if function.returns is not VOID else "ret void", "}"]
        )

    def block(self, statements: list[Statement]) -> None:
        for statement in statements:
            if name := _RULES[statement.op](self, statement, *statement.operands):
                self.names[statement] = name

    def fresh(self) -> str:
        self.count += 1
        return f"%v{self.count}"

    def name(self, x: Statement) -> str:
        if x.op is Op.CONSTANT:
            return _literal(x.detail, x.kind)
        if x.op is Op.FUNCTION_ADDRESS:
            self.declarations.setdefault(x.detail, f"declare void @{x.detail}()")
            return f"@{x.detail}"
        return self.names[x]

    def typed(self, x: Statement) -> str:
        return f"{_type(x.kind)} {self.name(x)}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def let(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")

    def allocate(self, type: str, alignment: int = 8) -> str:
        name = self.fresh()
        self.allocations.append(f"{name} = alloca {type}, align {alignment}")
        return name

    def call(self, returns: str, name: str, *arguments: str) -> str:
        """Calls the function `name`, declaring it from the typed `arguments`."""
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments]
        self.declarations[name] = f"declare {returns} @{name}({', '.join(types)})"
        return self.invoke(returns, f"@{name}", arguments)

    def invoke(self, returns: str, callee: str, arguments: Sequence[str]) -> str:
        text = f"call {returns} {callee}({', '.join(arguments)})"
        if returns != "void":
            return self.let(text)
        self.do(text)
        return ""


_RULES: Rules[Op, str | None] = Rules()
_rule = _RULES.rule


@_rule(*_BINARY)
def _binary(out: _Printer, it: Statement, a: Statement, b: Statement) -> str:
    return out.let(f"{_BINARY[it.op][_family(it.kind.dtype)]} {out.typed(a)}, {out.name(b)}")


@_rule(Op.NEGATE)
def _negate(out: _Printer, it: Statement, x: Statement) -> str:
    return out.let(f"fneg {out.typed(x)}")


@_rule(Op.COMPARE)
def _compare(out: _Printer, it: Statement, a: Statement, b: Statement) -> str:
    family, direction = _family(a.kind.dtype), it.detail
    if family == 0:
        test = f"fcmp {'u' if direction == 'ne' else 'o'}{direction}"
    else:
        test = f"icmp {'' if direction in ('eq', 'ne') else 's' if family == 1 else 'u'}{direction}"
    return out.let(f"{test} {out.typed(a)}, {out.name(b)}")


@_rule(Op.SELECT)
def _select(out: _Printer, it: Statement, *operands: Statement) -> str:
    return out.let(f"select {', '.join(map(out.typed, operands))}")


@_rule(Op.CONVERT)
def _convert(out: _Printer, it: Statement, x: Statement) -> str:
    source, target = x.kind.dtype, it.kind.dtype
    wider = _bits(target) > _bits(source)
    if source.kind == "f":
        how = ("fpext" if wider else "fptrunc", "fptosi", "fptoui")[_family(target)]
    elif target.kind == "f":
        how = "sitofp" if source.kind == "i" else "uitofp"
    elif _bits(target) == _bits(source):
        return out.name(x)
    else:
        how = "trunc" if not wider else "sext" if source.kind == "i" else "zext"
    result = out.let(f"{how} {out.typed(x)} to {_type(it.kind)}")
    return out.let(f"freeze {_type(it.kind)} {result}") if how.startswith("fpto") else result


@_rule(Op.BITCAST)
def _bitcast(out: _Printer, it: Statement, x: Statement) -> str:
    return out.let(f"bitcast {out.typed(x)} to {_type(it.kind)}")


@_rule(*_INTRINSICS)
def _intrinsic(out: _Printer, it: Statement, *operands: Statement) -> str:
    return out.call(_type(it.kind), f"llvm.{_INTRINSICS[it.op]}.{_suffix(it.kind)}", *map(out.typed, operands))


@_rule(Op.MULTIPLY_PAIRS)
def _multiply_pairs(out: _Printer, it: Statement, *operands: Statement) -> str:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[it.kind.lanes]
    halves = f"<{2 * it.kind.lanes} x i16>"
    arguments = [f"{halves} {out.let(f'bitcast {out.typed(x)} to {halves}')}" for x in operands]
    return out.call(_type(it.kind), f"llvm.x86.{name}", *arguments)


@_rule(Op.FROM_HALF)
def _from_half(out: _Printer, it: Statement, bits: Statement) -> str:
    halves = _type(bits.kind).replace("i16", "half")
    return out.let(f"fpext {halves} {out.let(f'bitcast {out.typed(bits)} to {halves}')} to {_type(it.kind)}")


@_rule(Op.TRAILING_ZEROS)
def _trailing_zeros(out: _Printer, it: Statement, x: Statement) -> str:
    return out.call(_type(it.kind), f"llvm.cttz.{_suffix(it.kind)}", out.typed(x), "i1 false")


@_rule(Op.SPLAT)
def _splat(out: _Printer, it: Statement, x: Statement) -> str:
    type = _type(it.kind)
    first = out.let(f"insertelement {type} poison, {out.typed(x)}, i32 0")
    return out.let(f"shufflevector {type} {first}, {type} poison, <{it.kind.lanes} x i32> zeroinitializer")


@_rule(Op.SHUFFLE)
def _shuffle(out: _Printer, it: Statement, a: Statement, b: Statement) -> str:
    return out.let(f"shufflevector {out.typed(a)}, {out.typed(b)}, {_positions(it.detail)}")


@_rule(Op.EXTRACT)
def _extract(out: _Printer, it: Statement, x: Statement) -> str:
    return out.let(f"extractelement {out.typed(x)}, i32 {it.detail}")


@_rule(Op.FROM_LANES)
def _from_lanes(out: _Printer, it: Statement, *scalars: Statement) -> str:
    vector = "poison"
    for lane, scalar in enumerate(scalars):
        vector = out.let(f"insertelement {_type(it.kind)} {vector}, {out.typed(scalar)}, i32 {lane}")
    return vector


@_rule(Op.LANE_BITS)
def _lane_bits(out: _Printer, it: Statement, mask: Statement) -> str:
    bits = out.let(f"bitcast {out.typed(mask)} to i{mask.kind.lanes}")
    return bits if mask.kind.lanes == 64 else out.let(f"zext i{mask.kind.lanes} {bits} to i64")


@_rule(Op.STACK_ARRAY)
def _stack_array(out: _Printer, it: Statement) -> str:
    alignment = 64 if it.detail * it.kind.dtype.itemsize >= 32 else 8
    array, marker = out.allocate(f"[{it.detail} x {_type(Kind(it.kind.dtype))}]", alignment), "llvm.lifetime.start.p0"
    # LLVM 22's SROA joins vectors too early if they are not stored from left to right, which makes invalid IR.
    # It leaves that rewrite out for an array that has any use but loads and stores.
    out.declarations[marker] = f"declare void @{marker}(ptr)"
    out.allocations.append(f"call void @{marker}(ptr {array})")
    return array


@_rule(Op.OFFSET)
def _offset(out: _Printer, it: Statement, pointer: Statement, offset: Statement) -> str:
    return out.let(f"getelementptr {_type(Kind(it.kind.dtype))}, {out.typed(pointer)}, {out.typed(offset)}")


@_rule(Op.CAST)
def _cast(out: _Printer, it: Statement, pointer: Statement) -> str:
    return out.name(pointer) if it.kind.is_pointer else out.let(f"ptrtoint {out.typed(pointer)} to i64")


@_rule(Op.LOAD)
def _load(out: _Printer, it: Statement, pointer: Statement, mask: Statement | None = None) -> str:
    alignment, lanes = pointer.kind.dtype.itemsize, it.kind.lanes
    if mask is None:
        return out.let(f"load {_type(it.kind)}, {out.typed(pointer)}, align {alignment}")
    # When LLVM 22 widens a masked load to a power of two for AVX2, it may read lanes that are masked off.
    wide = Kind(it.kind.dtype, power_of_two(lanes))
    type, address = _type(wide), f"ptr align {alignment} {out.name(pointer)}"
    wide_mask = f"{_type(Kind(BOOL, wide.lanes))} {_resized(out, out.name(mask), mask.kind, wide.lanes)}"
    loaded = out.call(type, f"llvm.masked.load.{_suffix(wide)}.p0", address, wide_mask, f"{type} zeroinitializer")
    return _resized(out, loaded, wide, lanes)


def _resized(out: _Printer, vector: str, kind: Kind, lanes: int) -> str:
    """The first lanes of a vector, or all of them followed by zeros."""
    if lanes == kind.lanes:
        return vector
    positions = _positions([min(lane, kind.lanes) for lane in range(lanes)])
    return out.let(f"shufflevector {_type(kind)} {vector}, {_type(kind)} zeroinitializer, {positions}")


@_rule(Op.STORE)
def _store(out: _Printer, it: Statement, pointer: Statement, value: Statement, mask: Statement | None = None) -> None:
    alignment = pointer.kind.dtype.itemsize
    if mask is None:
        out.do(f"store {out.typed(value)}, {out.typed(pointer)}, align {alignment}")
    else:
        address = f"ptr align {alignment} {out.name(pointer)}"
        out.call("void", f"llvm.masked.store.{_suffix(value.kind)}.p0", out.typed(value), address, out.typed(mask))


@_rule(Op.GATHER)
def _gather(out: _Printer, it: Statement, base: Statement, offsets: Statement, mask: Statement | None = None) -> str:
    type, (dtype, lanes, _) = _type(it.kind), it.kind
    addresses = out.let(f"getelementptr {_type(Kind(dtype))}, {out.typed(base)}, {out.typed(offsets)}")
    arguments = [
        f"<{lanes} x ptr> align {dtype.itemsize} {addresses}",
        f"<{lanes} x i1> splat (i1 1)" if mask is None else out.typed(mask),
        f"{type} zeroinitializer",
    ]
    return out.call(type, f"llvm.masked.gather.{_suffix(it.kind)}.v{lanes}p0", *arguments)


@_rule(Op.PREFETCH)
def _prefetch(out: _Printer, it: Statement, pointer: Statement) -> None:
    out.call("void", "llvm.prefetch.p0", out.typed(pointer), "i32 0", f"i32 {4 - it.detail}", "i32 1")


@_rule(Op.COPY_BYTES)
def _copy_bytes(out: _Printer, it: Statement, *operands: Statement) -> None:
    out.call("void", "llvm.memcpy.p0.p0.i64", *map(out.typed, operands), "i1 false")


@_rule(Op.ZERO_BYTES)
def _zero_bytes(out: _Printer, it: Statement, pointer: Statement, count: Statement) -> None:
    out.call("void", "llvm.memset.p0.i64", out.typed(pointer), "i8 0", out.typed(count), "i1 false")


@_rule(Op.ATOMIC)
def _atomic(out: _Printer, it: Statement, pointer: Statement, value: Statement | None = None) -> str | None:
    order = f"seq_cst, align {pointer.kind.dtype.itemsize}"
    if value is None:
        return out.let(f"load atomic {_type(it.kind)}, {out.typed(pointer)} {order}")
    if it.detail == "store":
        out.do(f"store atomic {out.typed(value)}, {out.typed(pointer)} {order}")
        return None
    action = {"add": "add", "exchange": "xchg"}[it.detail]
    return out.let(f"atomicrmw {action} {out.typed(pointer)}, {out.typed(value)} {order}")


def _held(out: _Printer, kind: Kind) -> Kind:
    """LLVM carries a vector of several registers round a loop lane by lane, unless it is a power of two long."""
    is_wide = kind.lanes > 1 and kind.lanes * kind.dtype.itemsize > out.target.vector_bytes
    return Kind(kind.dtype, power_of_two(kind.lanes)) if is_wide else kind


@_rule(Op.LOCAL)
def _local(out: _Printer, it: Statement) -> str:
    return out.allocate(_type(_held(out, it.kind)))


@_rule(Op.READ)
def _read(out: _Printer, it: Statement, local: Statement) -> str:
    held = _held(out, it.kind)
    return _resized(out, out.let(f"load {_type(held)}, ptr {out.name(local)}, align 8"), held, it.kind.lanes)


@_rule(Op.WRITE)
def _write(out: _Printer, it: Statement, local: Statement, value: Statement) -> None:
    held = _held(out, value.kind)
    vector = _resized(out, out.name(value), value.kind, held.lanes)
    out.do(f"store {_type(held)} {vector}, ptr {out.name(local)}, align 8")


@_rule(Op.FOR)
def _for(out: _Printer, it: Statement, start: Statement, stop: Statement) -> None:
    before, body, latch, after, counter, following = (out.fresh() for _ in range(6))
    entered = out.let(f"icmp slt {out.typed(start)}, {out.name(stop)}")
    out.do(f"br i1 {entered}, label {before}, label {after}")
    out.start(before)
    out.do(f"br label {body}")
    out.start(body)
    out.do(f"{counter} = phi i64 [{out.name(start)}, {before}], [{following}, {latch}]")
    out.names[it] = counter
    out.loop_exits.append(after)
    first_line, earlier_loops = len(out.lines), out.counted_loops
    out.block(it.blocks[0])
    out.loop_exits.pop()
    out.do(f"br label {latch}")
    out.start(latch)
    advanced = f"add nsw i64 {counter}, {it.detail}"
    # Strength reduction would take half of LLVM's time, so it sees only the counters of the loops that gain by it.
    # Those are innermost, and on x86, where any address may have an index, they are also short.
    if out.counted_loops > earlier_loops or (out.target.is_x86 and len(out.lines) - first_line > _SHORT_LOOP_LINES):
        advanced = f'call i64 asm "", "=r,0"(i64 {out.let(advanced)}) nounwind memory(none)'
    out.do(f"{following} = {advanced}")
    out.counted_loops += 1
    again = out.let(f"icmp slt i64 {following}, {out.name(stop)}")
    out.do(f"br i1 {again}, label {body}, label {after}")
    out.start(after)


@_rule(Op.FOREVER)
def _forever(out: _Printer, it: Statement) -> None:
    body, after = out.fresh(), out.fresh()
    out.do(f"br label {body}")
    out.start(body)
    out.loop_exits.append(after)
    out.block(it.blocks[0])
    out.loop_exits.pop()
    out.do(f"br label {body}")
    out.start(after)


@_rule(Op.LEAVE_IF)
def _leave_if(out: _Printer, it: Statement, condition: Statement) -> None:
    rest = out.fresh()
    out.do(f"br {out.typed(condition)}, label {out.loop_exits[-1]}, label {rest}")
    out.start(rest)


@_rule(Op.ESCAPABLE)
def _escapable(out: _Printer, it: Statement) -> None:
    after = out.names[it] = out.fresh()
    out.block(it.blocks[0])
    out.do(f"br label {after}")
    out.start(after)


@_rule(Op.ESCAPE)
def _escape(out: _Printer, it: Statement) -> None:
    out.do(f"br label {out.names[it.detail]}")
    out.start(out.fresh())


@_rule(Op.IF)
def _if(out: _Printer, it: Statement, condition: Statement) -> None:
    labels = [out.fresh() for _ in range(len(it.blocks) + 1)]
    weights = "" if it.detail is None else f", !prof !{int(it.detail)}"
    out.do(f"br {out.typed(condition)}, label {labels[0]}, label {labels[1]}{weights}")
    for label, block in zip(labels, it.blocks):
        out.start(label)
        out.block(block)
        out.do(f"br label {labels[-1]}")
    out.start(labels[-1])


@_rule(Op.CALL)
def _call(out: _Printer, it: Statement, *operands: Statement) -> str:
    if it.detail is None:
        return out.invoke(_type(it.kind), out.name(operands[0]), [out.typed(x) for x in operands[1:]])
    return out.call(_type(it.kind), it.detail, *map(out.typed, operands))


@_rule(Op.RETURN)
def _return(out: _Printer, it: Statement, value: Statement | None = None) -> None:
    out.do("ret void" if value is None else f"ret {out.typed(value)}")
    out.start(out.fresh())


@_rule(Op.SPIN_HINT)
def _spin_hint(out: _Printer, it: Statement) -> None:
    # Spins are counted as time. Arm's YIELD takes none on a core with one thread, while ISB is about as slow as PAUSE.
    out.call("void", *(["llvm.x86.sse2.pause"] if out.target.is_x86 else ["llvm.aarch64.isb", "i32 15"]))


@_rule(Op.KEEP_ORDER)
def _keep_order(out: _Printer, it: Statement, *computed: Statement) -> None:
    # LLVM aborts on an operand that no register holds.
    register_bytes = 64 if out.target.has("avx512f") else 32 if out.target.has("avx2") else 16
    whole = [out.typed(x) for x in computed if x.kind.lanes * x.kind.dtype.itemsize == register_bytes]
    registers = ("v," if out.target.is_x86 else "w,") * len(whole)
    out.invoke("void", f'asm sideeffect "", "{registers}~{{memory}}"', whole)


def _set_float_mode(out: _Printer, mode: str) -> None:
    if out.target.is_x86:
        slot = out.allocate("i64")
        out.do(f"store i64 {mode}, ptr {slot}")
        out.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {slot}")
    else:
        out.call("void", "llvm.aarch64.set.fpcr", f"i64 {mode}")


@_rule(Op.FLUSH_DENORMALS)
def _flush_denormals(out: _Printer, it: Statement) -> str:
    if out.target.is_x86:
        slot = out.allocate("i32")
        out.call("void", "llvm.x86.sse.stmxcsr", f"ptr {slot}")
        mode = out.let(f"zext i32 {out.let(f'load i32, ptr {slot}')} to i64")
    else:
        mode = out.call("i64", "llvm.aarch64.get.fpcr")
    _set_float_mode(out, out.let(f"or i64 {mode}, {X86_FLUSH_BITS if out.target.is_x86 else ARM_FLUSH_BITS}"))
    return mode


@_rule(Op.RESTORE_FLOAT_MODE)
def _restore_float_mode(out: _Printer, it: Statement, mode: Statement) -> None:
    _set_float_mode(out, out.name(mode))


@_rule(Op.STATIC_BYTES)
def _static_bytes(out: _Printer, it: Statement) -> str:
    name, escaped = f"bytes_{hashlib.sha256(it.detail).hexdigest()}", "".join(f"\\{byte:02X}" for byte in it.detail)
    out.declarations[name] = f'@{name} = private constant [{len(it.detail)} x i8] c"{escaped}", align 8'
    return f"@{name}"


@_rule(Op.GLOBAL_WORDS)
def _global_words(out: _Printer, it: Statement) -> str:
    name, length = it.detail
    out.declarations[name] = f"@{name} = internal global [{length} x i64] zeroinitializer"
    return f"@{name}"


@_rule(Op.FORMAT_TEXT)
def _format_text(out: _Printer, it: Statement, *operands: Statement) -> None:
    out.declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    out.invoke("i32 (ptr, i64, ptr, ...)", "@snprintf", [out.typed(x) for x in operands])


@_rule(Op.CPUID)
def _cpuid(out: _Printer, it: Statement, leaf: Statement) -> str:
    type, code = "{i32, i32, i32, i32}", 'asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"'
    registers, vector = out.invoke(type, code, [out.typed(leaf), "i32 0"]), "poison"
    for lane in range(it.kind.lanes):
        word = out.let(f"extractvalue {type} {registers}, {lane}")
        vector = out.let(f"insertelement {_type(it.kind)} {vector}, i32 {word}, i32 {lane}")
    return vector


@_rule(Op.SAVED_REGISTERS)
def _saved_registers(out: _Printer, it: Statement) -> str:
    return out.invoke("i32", 'asm sideeffect "xgetbv", "={ax},{cx},~{dx}"', ["i32 0"])
