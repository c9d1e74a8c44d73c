"""Lowers variables: to a weight if the request only reads one, and to a ref if it writes it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import field
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.bridge.constants import Constants
from tensorkiln.bridge.symbols import Symbols
from tensorkiln.dtypes import DType
from tensorkiln.hlo import RefType, TensorType, Value
from tensorkiln.hlo.sizes import identical, is_fixed, is_late
from tensorkiln.ops.resources import Table, Variable
from tensorkiln.ops.state.variables import uninitialized
from tensorkiln.ops.symbolic import NotCompilableError, TableHandle
from tensorkiln.support.records import dataclass


class Replacement(NamedTuple):
    """New storage for a variable that the request initialises or gives another shape."""

    variable: Variable
    ref: Value
    flag: Value  # a ref to a boolean, which is set once `ref` holds the variable's value


@dataclass
class Region:
    """One computation's view of the refs, so that each is loaded once, and not at all after a store."""

    contents: dict[Value, Value] = field(default_factory=dict)
    stored: set[Value] = field(default_factory=set)


class Variables:
    """The variables of one trace. `written` holds those that earlier traces have seen a write to."""

    def __init__(self, constants: Constants, symbols: Symbols, written: set[Variable]) -> None:
        self.constants, self.symbols, self.written = constants, symbols, written
        self.traced: dict[Variable, ModelVariable] = {}
        self._tables: dict[Table, TableHandle] = {}
        self.replacements: list[Replacement] = []
        self.regions = [Region()]
        self.is_stale = False

    def handle(self, variable: Variable) -> ModelVariable:
        if variable not in self.traced:
            # A cycle would keep the variable's array after its model is closed.
            self.traced[variable] = ModelVariable(weakref.proxy(self), variable)
        return self.traced[variable]

    def table(self, table: Table) -> TableHandle:
        if table not in self._tables:
            self._tables[table] = TableHandle(table, self.handle(table.contents).in_place)
        return self._tables[table]

    def enter_region(self) -> None:
        self.regions.append(Region())

    def leave_region(self) -> Region:
        return self.regions.pop()

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets the loads and stores made after this point."""
        region, contents = self.regions[-1], self.regions[-1].contents.copy()

        def restore() -> None:
            region.contents = contents.copy()

        return restore

    def forget(self, refs: set[Value]) -> None:
        """Notes that a branch or a loop may have written to `refs`."""
        region = self.regions[-1]
        region.stored |= refs
        for ref in refs:
            region.contents.pop(ref, None)

    def load(self, ref: Value) -> Value:
        contents = self.regions[-1].contents
        if ref not in contents:
            contents[ref] = hlo.load(ref)
        return contents[ref]

    def store(self, ref: Value, value: Value) -> None:
        hlo.store(ref, value)
        self.regions[-1].contents[ref] = value
        self.regions[-1].stored.add(ref)


class TemporaryVariable:
    """A variable that lives in the program's own memory."""

    def __init__(self, variables: Variables, name: str, dtype: DType) -> None:
        self._variables, self._name, self.dtype = variables, name, dtype
        self._home = variables.regions[-1]
        self._ref: Value | None = None

    @property
    def is_initialized(self) -> bool:
        return self._ref is not None

    def read(self) -> Value:
        if self._ref is None:
            raise uninitialized(self._name)
        return self._variables.load(self._ref)

    def write(self, value: Value) -> None:
        if self._ref is None and self._variables.regions[-1] is self._home:
            self._ref = hlo.new_ref(value)
        elif self._ref is None:
            raise NotCompilableError(f"cannot compile a branch or loop that initialises {self._name!r}")
        elif value.type != self._ref.content:
            raise NotCompilableError(f"cannot compile a change to the shape of {self._name!r}")
        else:
            self._variables.store(self._ref, value)


class ModelVariable:
    """A variable of the model. `parameter` stands for the array that it holds when the request starts."""

    def __init__(self, variables: Variables, variable: Variable) -> None:
        self._variables, self.variable = variables, variable
        self.dtype = variable.dtype
        self.initial = variables.symbols.initial_value(variable)
        self.parameter: Value | None = None
        self.initial_read: Value | None = None
        self.may_be_pinned = True
        self._ref: Value | None = None
        self._is_changed = False

    @property
    def is_initialized(self) -> bool:
        return self.initial is not None or self._ref is not None

    def read(self) -> Value:
        storage = self._storage()
        if storage is None:
            raise uninitialized(self.variable.name)
        if not isinstance(storage.type, RefType):
            return self._offered(storage)
        value = self._variables.load(storage)
        # Inside a loop, a write further on in the body may already have happened.
        return value if self._is_changed or len(self._variables.regions) > 1 else self._offered(value)

    def write(self, value: Value) -> None:
        variables = self._variables
        self._note_write()
        ref = self._storage()
        if ref is not None and self._fits(ref, value):
            variables.store(ref, value)
            return
        if len(variables.regions) > 1:
            action = "initialises" if ref is None else "changes the shape of"
            raise NotCompilableError(f"cannot compile a branch or loop that {action} {self.variable.name!r}")
        if is_late(*value.shape):
            raise NotCompilableError(f"cannot compile a write to {self.variable.name!r} of a size that comes from data")
        self._ref, flag = hlo.parameter(RefType(value.tensor)), hlo.parameter(RefType(TensorType(dtypes.BOOL)))
        variables.replacements.append(Replacement(self.variable, self._ref, flag))
        variables.store(self._ref, value)
        hlo.store(flag, hlo.constant(True))

    def in_place(self, is_written: bool) -> Value | None:
        """Gives the tensor or the ref itself, for a stateful routine."""
        if is_written:
            self._note_write()
        return self._storage()

    def _note_write(self) -> None:
        variables = self._variables
        if self.variable not in variables.written:
            variables.written.add(self.variable)
            variables.is_stale |= self.parameter is not None
            self.parameter = None
        self._is_changed = True

    def _fits(self, ref: Value, value: Value) -> bool:
        """Tells whether to write in place. New storage serves any shape, so an open one need not be compared."""
        declared = self.variable.declared_shape
        if len(self._variables.regions) == 1 and (declared is None or None in declared):
            return identical(ref.content, value.type)
        return ref.content == value.type

    def _storage(self) -> Value | None:
        if self._ref is not None or self.initial is None:
            return self._ref
        if self.parameter is None:
            type = TensorType(self.initial.dtype, self._variables.symbols.shape_of(self.variable, self.initial.shape))
            if self.variable in self._variables.written:
                self.parameter = hlo.parameter(RefType(type))
            else:
                # Weights are prepared before a call, when open sizes have no values.
                self.parameter = hlo.parameter(type, weight=is_fixed(*type.shape))
        return self.parameter

    def _offered(self, value: Value) -> Value:
        assert self.initial is not None
        if self.may_be_pinned:
            self._variables.constants.offer(value, self.initial)
            self.initial_read = value
        return value


TracedVariable = ModelVariable | TemporaryVariable
