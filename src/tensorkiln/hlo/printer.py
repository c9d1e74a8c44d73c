"""HLO as text, which `parser` reads back.

    f0 {
      v0 = f32[] parameter(0)
      v1 = f32[] parameter(1)
      ROOT v2 = f32[] add(v0, v1)
    }
    v0 = f32[4] parameter(0)
    v1 = f32[] constant(0.0)
    ROOT v2 = f32[] reduce(v0, v1), axes=[0], reducer=@f0

Nested computations come first, and the entry last. Results that are not just the last instruction get a line of
their own, `ROOT v1, v2`, as does the end of the effects, `EFFECTS v3`.
An open size stands in braces: `f32[{2*n0+1},3]`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.hlo.ir import Computation, Constant, Instruction, Parameter, Value
from tensorkiln.hlo.sizes import Size
from tensorkiln.hlo.types import DTYPE_NAMES, TensorType, Type

# Attributes that are left out when the result type tells them.
IMPLIED: dict[str, Callable[[Type], object]] = {
    "declared": lambda type: type,
    "sizes": lambda type: type.shape if isinstance(type, TensorType) else None,
    "to": lambda type: type.dtype if isinstance(type, TensorType) else None,
}

_LONGEST_DECIMAL_CONSTANT = 32


def to_text(computation: Computation, *, origins: bool = False) -> str:
    """The text of `computation`. Two texts are equal just when the computations have the same structure."""
    printer = _Printer(origins)
    entry = "".join(f"{line}\n" for line in printer.lines(computation))
    return "".join(f"{name} {{\n{body}}}\n" for body, name in printer.names_by_body.items()) + entry


class _Printer:
    def __init__(self, origins: bool) -> None:
        self.origins = origins
        self.names: dict[Computation, str] = {}
        self.names_by_body: dict[str, str] = {}

    def lines(self, computation: Computation) -> Iterator[str]:
        instructions = computation.instructions
        names = {instruction: f"v{number}" for number, instruction in enumerate(instructions)}
        root = instructions[-1] if computation.results and computation.results == (instructions[-1],) else None
        for number, instruction in enumerate(instructions):
            yield ("ROOT " if instruction is root else "") + self.instruction(instruction, number, names)
        if root is None and computation.results:
            yield "ROOT " + ", ".join(names[result] for result in computation.results)
        if computation.token:
            yield f"EFFECTS {names[computation.token]}"

    def instruction(self, instruction: Instruction, number: int, names: dict[Value, str]) -> str:
        type, attributes = instruction.type, instruction.attributes
        attributes.pop("function", None)
        if isinstance(instruction, Constant):
            inside, attributes = _literal(instruction.value), {}
        elif isinstance(instruction, Parameter):
            inside = str(number)  # parameters come first
            attributes = {"weight": True} if instruction.weight else {}
        else:
            inside = ", ".join([names[operand] for operand in instruction.operands])
        text = f"{names[instruction]} = {type} {instruction.opcode}({inside})"
        for name, value in sorted(attributes.items()):
            if value is not None and (name not in IMPLIED or value != IMPLIED[name](type)):
                text += f", {name}={self.attribute(value)}"
        if self.origins and instruction.origin:
            text += f", origin={self.attribute(instruction.origin)}"
        return text

    def attribute(self, value: object) -> str:
        if isinstance(value, tuple | list):
            return f"[{','.join(map(self.attribute, value))}]"
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        if isinstance(value, int | float | np.number | Size | Type):
            return str(value)
        if isinstance(value, bytes):
            return f"#{value.hex()}"
        if isinstance(value, Computation):
            return f"@{self.name(value)}"
        return DTYPE_NAMES[value] if isinstance(value, np.dtype) else json.dumps(value)

    def name(self, computation: Computation) -> str:
        if computation not in self.names:
            body = "".join(f"  {line}\n" for line in self.lines(computation))
            self.names[computation] = self.names_by_body.setdefault(body, f"f{len(self.names_by_body)}")
        return self.names[computation]


def _literal(array: Array) -> str:
    """The elements in row-major order, or their bytes in hexadecimal where that is long or would not be exact."""
    if array.dtype == dtypes.STRING:
        items = [json.dumps(item.decode("latin-1")) for item in array.flat]
    elif array.size > _LONGEST_DECIMAL_CONSTANT or array.dtype in dtypes.COMPLEX:
        return _hexadecimal(array)
    else:
        items = [str(item).lower() for item in array.flat]
        if array.dtype in dtypes.FLOATS and np.array(list(map(float, items)), array.dtype).tobytes() != array.tobytes():
            return _hexadecimal(array)
    return f"[{','.join(items)}]" if array.ndim else items[0]


def _hexadecimal(array: Array) -> str:
    return f"#{array.tobytes().hex()}"
