"""Reads the text that `printer` writes. Any names will do, and `//` starts a comment."""

from __future__ import annotations

import importlib
import json
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import field
from enum import Enum
from functools import cache, partial
from inspect import get_annotations
from typing import Any, TypeVar

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.hlo import (
    contractions,  # noqa: F401  (which enters its primitives)
    routines,
)
from tensorkiln.hlo.ir import (
    FUNCTIONS,
    PRIMITIVES,
    Apply,
    Computation,
    Constant,
    Instruction,
    Parameter,
    Value,
)
from tensorkiln.hlo.printer import IMPLIED
from tensorkiln.hlo.sizes import Dim, parse_size
from tensorkiln.hlo.types import DTYPE_NAMES, TOKEN, BoxType, ListType, RefType, TensorType, TupleType, Type
from tensorkiln.support.records import dataclass

Item = TypeVar("Item")

_WORD = re.compile(r'//.*|"(?:[^"\\]|\\.)*+"|\{\S+?\}|[\w.+#-]+|\S')
_INTEGER = re.compile(r"0|-?[1-9]\d*")  # "-0" is a float
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_KEYWORDS = {"true": True, "false": False, "null": None}
_WRAPPERS: dict[str, Callable[[Any], Type]] = {"list": ListType, "box": BoxType, "ref": RefType}


def parse(text: str) -> Computation:
    """The entry computation of `text`. Raises InvalidArgumentError, with the line, for text that is no HLO."""
    module = _Module()
    number = 0
    try:
        for line in text.split("\n"):
            number += 1
            if words := [word for word in _WORD.findall(line) if not word.startswith("//")]:
                module.read(_Line(words, module.computations))
        return module.finish()
    except OpError as error:
        raise InvalidArgumentError(f"line {number}: {error.message}") from None
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        # The shape rules trust their callers to pass the right kinds of operands and attributes.
        raise InvalidArgumentError(f"line {number}: malformed instruction ({error})") from None


def _primitive(opcode: str) -> type[Instruction]:
    if opcode not in PRIMITIVES:  # A process that starts from the disk cache has built no routine.
        for module in pkgutil.iter_modules(routines.__path__):
            importlib.import_module(f"{routines.__name__}.{module.name}")
    return _look_up(PRIMITIVES, opcode, "opcode")


def _look_up(table: dict[str, Item], name: str, kind: str) -> Item:
    if name not in table:
        raise InvalidArgumentError(f"unknown {kind} {name!r}")
    return table[name]


class _Line:
    """The words of one line, and the parts of the grammar that they can form."""

    def __init__(self, words: list[str], computations: dict[str, Computation]) -> None:
        self.pending = words[::-1]
        self.computations = computations

    def peek(self, ahead: int = 0) -> str:
        return self.pending[-1 - ahead] if ahead < len(self.pending) else ""

    def take(self) -> str:
        if not self.pending:
            raise InvalidArgumentError("the line ends too soon")
        return self.pending.pop()

    def accept(self, word: str) -> bool:
        return self.peek() == word and bool(self.take())

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise InvalidArgumentError(f"expected {word!r}, but found {self.peek()!r}")

    def separated(self, read: Callable[[], Item]) -> tuple[Item, ...]:
        items = [read()]
        while self.accept(","):
            items.append(read())
        return tuple(items)

    def enclosed(self, brackets: str, read: Callable[[], Item]) -> tuple[Item, ...]:
        self.expect(brackets[0])
        items = () if self.peek() == brackets[1] else self.separated(read)
        self.expect(brackets[1])
        return items

    def type(self) -> Type:
        if self.peek() == "(":
            return TupleType(self.enclosed("()", self.type))
        if (word := self.take()) in _WRAPPERS:
            return _WRAPPERS[word](*self.enclosed("<>", self.type))
        if word == "token":
            return TOKEN
        return TensorType(_look_up(_DTYPES, word, "type"), self.enclosed("[]", self.size))

    def size(self) -> Dim:
        word = self.take()
        return int(word) if _INTEGER.fullmatch(word) else parse_size(word.strip("{}"))

    def attribute(self) -> object:
        if self.peek() == "[":
            return self.enclosed("[]", self.attribute)
        if self.accept("@"):
            return _look_up(self.computations, self.take(), "computation")
        if self.peek() in ("(", "token") or self.peek(1) in ("[", "<"):
            return self.type()
        if self.peek().startswith("{"):
            return self.size()
        word = self.take()
        if word in _DTYPES:
            return _DTYPES[word]
        if word in _KEYWORDS:
            return _KEYWORDS[word]
        if word.startswith('"'):
            return json.loads(word)
        if word.startswith("#"):
            return bytes.fromhex(word[1:])
        return int(word) if _INTEGER.fullmatch(word) else float(word)

    def literal(self, type: Type) -> Array:
        assert isinstance(type, TensorType)
        if self.peek().startswith("#"):
            return np.frombuffer(bytes.fromhex(self.take()[1:]), type.dtype).reshape(type.shape)
        with np.errstate(over="ignore"):
            elements = np.array(self.attribute(), type.dtype).ravel()
        if type.dtype == dtypes.STRING:
            elements = np.array([text.encode("latin-1") for text in elements], object)
        return elements.reshape(type.shape)


@cache
def _reader(opcode: str, name: str) -> Callable[[Any], object] | None:
    """Tells how to read an attribute that is a record or an enum, which the text spells as a list or a string."""
    for owner in PRIMITIVES[opcode].__mro__:
        # Not `get_type_hints`, which would take a twentieth of a warm start.
        annotation = get_annotations(owner).get(name, "")
        for kind in map(vars(sys.modules[owner.__module__]).get, re.findall(r"\w+", annotation)):
            if isinstance(kind, type) and issubclass(kind, tuple | Enum):
                read = kind if issubclass(kind, Enum) else partial(_record, kind)
                return partial(_each, read) if "..." in annotation else read
    return None


def _each(read: Callable[..., object], items: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(map(read, items))


def _record(kind: Callable[..., object], fields: tuple[object, ...]) -> object:
    return kind(*fields)


@dataclass
class _Body:
    """A computation that is being read."""

    name: str = ""
    values: dict[str, Value] = field(default_factory=dict)
    parameters: dict[int, Value] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)
    token: Value | None = None

    def read(self, line: _Line) -> None:
        def value() -> Value:
            return _look_up(self.values, line.take(), "value")

        if line.accept("EFFECTS"):
            self.token = value()
        elif line.accept("ROOT"):
            self.results += [self.define(line, value)] if line.peek(1) == "=" else line.separated(value)
        else:
            self.define(line, value)

    def define(self, line: _Line, value: Callable[[], Value]) -> Value:
        if (name := line.take()) in self.values:
            raise InvalidArgumentError(f"{name!r} is defined twice")
        line.expect("=")
        type, opcode = line.type(), line.take()
        primitive = Apply if opcode in FUNCTIONS else _primitive(opcode)
        attributes = {key: imply(type) for key, imply in IMPLIED.items() if key in primitive.attribute_names}
        operands: tuple[Value, ...] = ()
        if primitive is Constant:
            (attributes["value"],) = line.enclosed("()", lambda: line.literal(type))
        elif primitive is Parameter:
            (position,) = line.enclosed("()", lambda: int(line.take()))
        else:
            operands = line.enclosed("()", value)
        if primitive is Apply:
            attributes["function"] = FUNCTIONS[opcode]
        while line.accept(","):
            key = line.take()
            line.expect("=")
            found, read = line.attribute(), _reader(primitive.primitive_name, key)
            attributes[key] = read(found) if read else found
        build: Callable[..., Instruction] = primitive
        self.values[name] = instruction = build(operands, **attributes)
        if instruction.type != type:
            raise InvalidArgumentError(f"{name!r} is declared as {type}, but is {instruction.type}")
        if primitive is Parameter and self.parameters.setdefault(position, instruction) is not instruction:
            raise InvalidArgumentError(f"parameter {position} is defined twice")
        return instruction

    def finish(self) -> Computation:
        positions = sorted(self.parameters)
        if positions != list(range(len(positions))):
            raise InvalidArgumentError(f"parameters must be numbered from 0 without gaps, but are {positions}")
        return Computation([self.parameters[position] for position in positions], self.results, self.token)


class _Module:
    def __init__(self) -> None:
        self.computations: dict[str, Computation] = {}
        self.open = [_Body()]

    def read(self, line: _Line) -> None:
        if line.peek(1) == "{":
            self.open.append(_Body(line.take()))
            line.take()
        elif len(self.open) > 1 and line.accept("}"):
            body = self.open.pop()
            self.computations[body.name] = body.finish()
        else:
            self.open[-1].read(line)
        if line.pending:
            raise InvalidArgumentError(f"unexpected {line.peek()!r}")

    def finish(self) -> Computation:
        if len(self.open) > 1:
            raise InvalidArgumentError(f"the computation {self.open[-1].name!r} is not closed")
        return self.open[0].finish()
