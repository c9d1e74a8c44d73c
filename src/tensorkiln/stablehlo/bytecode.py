"""Reads MLIR's bytecode, in versions 0 to 6, as https://mlir.llvm.org/docs/BytecodeFormat describes it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import field
from enum import IntEnum

from tensorkiln.errors import UnimplementedError
from tensorkiln.stablehlo.cursor import Cursor, entry
from tensorkiln.stablehlo.module import (
    Attribute,
    Module,
    Operation,
    Region,
    Type,
    damaged,
    require_count,
    require_depth,
)
from tensorkiln.stablehlo.tables import Strings, Tables
from tensorkiln.stablehlo.versions import unversioned
from tensorkiln.support import deadlines
from tensorkiln.support.records import dataclass

_MAGIC = b"ML\xefR"
_MAX_NAME_LENGTH = 200
# The versions that brought these.
_DIALECT_VERSIONS, _NESTED_SECTIONS, _USE_ORDERS, _OPTIONAL_LOCATIONS, _PROPERTIES, _LATEST = range(1, 7)
# What an operation has.
_ATTRIBUTES, _RESULTS, _OPERANDS, _SUCCESSORS, _REGIONS, _HAS_USE_ORDERS, _HAS_PROPERTIES = (1 << i for i in range(7))

_TARGETS = {"custom_call": "call_target_name", "composite": "name"}
# The attributes in which a custom call or a composite may keep those of its target.
_OPTIONS = ("backend_config", "mhlo.backend_config", "mhlo.attributes", "tf.backend_config", "composite_attributes")
_RETURNS = ("return", "sdy.return")


class _Section(IntEnum):
    STRINGS = 0
    DIALECTS = 1
    ENTRIES = 2
    ENTRY_OFFSETS = 3
    OPERATIONS = 4
    PROPERTIES = 8


@dataclass
class _Scope:
    """The values that an operand can name. Each region sets aside slots for its own, after those around it."""

    values: dict[int, int] = field(default_factory=dict)  # by their slots
    next_slot: int = 0
    end: int = 0


def read_module(content: bytes) -> Module:
    """Raises an OpError for whatever is not a sound module. The constants may share the memory of `content`."""
    if not content.startswith(_MAGIC):
        raise damaged("it is not MLIR bytecode")
    at = Cursor(content, len(_MAGIC), len(content))
    if (version := at.number()) > _LATEST:
        raise UnimplementedError(f"its StableHLO module has bytecode version {version}, but the latest is {_LATEST}")
    at.skip_text()  # the producer
    sections: dict[int, Cursor] = {}
    while at.remaining:
        sections.update([at.section()])
    if missing := [x.name.lower() for x in _Section if x not in sections and x is not _Section.PROPERTIES]:
        raise damaged(f"it has no section of {missing[0]}")
    match _Reader(version, sections).block(sections[_Section.OPERATIONS], _Scope(), 0).operations:
        case [Operation(name="builtin.module", regions=[body])] if not body.arguments:
            return Module(_functions(body))
    raise damaged("it does not hold one module")


def _functions(body: Region) -> dict[str, Region]:
    functions = {}
    for operation in body.operations:
        if operation.results:
            raise damaged("it computes outside its functions")
        if operation.name in ("func.func", "vhlo.func_v2"):
            raise UnimplementedError(f"its module is not portable StableHLO, since it has a {operation.name}")
        match operation.name, operation.attributes.get("sym_name"), operation.regions:
            case "func", str(name), [region]:
                functions[name] = region
    return functions


class _Reader:
    def __init__(self, version: int, sections: Mapping[int, Cursor]) -> None:
        self._version, self._numbers, self._count = version, itertools.count(), 0
        strings, at = Strings(sections[_Section.STRINGS]), sections[_Section.DIALECTS]
        dialects = [self._dialect(at, strings) for _ in at.items()]
        self._names = self._operation_names(at, strings, dialects)
        self._tables = Tables(strings, dialects, sections[_Section.ENTRY_OFFSETS], sections[_Section.ENTRIES])
        stored = sections.get(_Section.PROPERTIES)
        self._properties = [stored.part(stored.number()) for _ in stored.items()] if stored and stored.remaining else []

    def _dialect(self, at: Cursor, strings: Strings) -> str:
        index, has_version = at.flagged() if self._version >= _DIALECT_VERSIONS else (at.number(), False)
        if has_version:
            at.section()
        return strings[index][:_MAX_NAME_LENGTH]

    def _operation_names(self, at: Cursor, strings: Strings, dialects: list[str]) -> list[tuple[str, list[str]]]:
        if self._version >= _OPTIONAL_LOCATIONS:
            at.number()
        names = []
        while at.remaining:
            dialect = entry(dialects, at.number())
            for _ in at.items():
                index = at.flagged()[0] if self._version >= _PROPERTIES else at.number()
                names.append(unversioned(dialect, strings[index][:_MAX_NAME_LENGTH]))
        return names

    def block(self, at: Cursor, scope: _Scope, level: int) -> Region:
        count, has_arguments = at.flagged()
        self._count += len(at.items(count))
        require_count(self._count)
        arguments = self._define([self._argument(at) for _ in at.items()] if has_arguments else [], scope)
        if has_arguments and self._version >= _USE_ORDERS and at.byte():
            _skip_use_orders(at, len(arguments))
        operations = [self._operation(at, scope, level) for _ in range(count)]
        returned = operations.pop().operands if operations and operations[-1].name in _RETURNS else ()
        return Region(arguments, operations, returned)

    def _argument(self, at: Cursor) -> Type:
        index, has_location = at.flagged() if self._version >= _OPTIONAL_LOCATIONS else (at.number(), True)
        if has_location:
            at.number()
        return self._tables.type(index)

    def _define(self, types: list[Type], scope: _Scope) -> dict[int, Type]:
        if scope.next_slot + len(types) > scope.end:
            raise damaged("a region has more values than it announces")
        values = dict(zip(itertools.islice(self._numbers, len(types)), types))
        scope.values.update(enumerate(values, scope.next_slot))
        scope.next_slot += len(types)
        return values

    def _region(self, at: Cursor, scope: _Scope, level: int) -> Region:
        require_depth(level)
        blocks = at.number()
        if not blocks:
            return Region({}, (), ())
        if blocks > 1:
            raise damaged("a region has several blocks")
        inner = _Scope(scope.values, scope.end, scope.end + at.number())
        region = self.block(at, inner, level)
        for slot in range(scope.end, inner.next_slot):
            del scope.values[slot]
        return region

    def _operation(self, at: Cursor, scope: _Scope, level: int) -> Operation:
        deadlines.check()
        (name, property_names), has = entry(self._names, at.number()), at.byte()
        at.number()  # its location
        attributes = _as_dictionary(self._tables.attribute(at.number()) if has & _ATTRIBUTES else None)
        if has & _HAS_PROPERTIES:
            stored = entry(self._properties, at.number()).copy()
            attributes |= {key: self._tables.attribute(stored.number()) for key in property_names}
        types = [self._tables.type(at.number()) for _ in at.items()] if has & _RESULTS else []
        slots = [at.number() for _ in at.items()] if has & _OPERANDS else []
        if has & _SUCCESSORS or not all(slot in scope.values for slot in slots):
            raise damaged(f"an op {name!r} jumps, or uses a value that is not yet defined")
        if has & _HAS_USE_ORDERS:
            _skip_use_orders(at, len(types))
        regions = self._regions(at, scope, level + 1) if has & _REGIONS else []
        target = attributes.get(_TARGETS[name]) if name in _TARGETS else ""
        if not isinstance(target, str):
            raise damaged(f"a {name} has no name")
        for key in _OPTIONS if target else ():
            attributes = _as_dictionary(attributes.get(key)) | attributes
        operands = [scope.values[slot] for slot in slots]
        return Operation(name, target[:_MAX_NAME_LENGTH], operands, self._define(types, scope), attributes, regions)

    def _regions(self, at: Cursor, scope: _Scope, level: int) -> list[Region]:
        count, is_isolated = at.flagged()
        if count and is_isolated and self._version >= _NESTED_SECTIONS:
            _, at = at.section()
        return [self._region(at, _Scope() if is_isolated else scope, level) for _ in at.items(count)]


def _as_dictionary(attribute: Attribute) -> dict[str, Attribute]:
    return dict(attribute) if isinstance(attribute, dict) else {}


def _skip_use_orders(at: Cursor, value_count: int) -> None:
    for _ in at.items() if value_count > 1 else range(1):
        if value_count > 1:
            at.number()
        for _ in at.items(at.flagged()[0]):
            at.number()
