"""Units of compilation: each is emitted and compiled once in a process, and linked into the programs that need it."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import field
from typing import NamedTuple

from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.codegen import loops as k
from tensorkiln.hlo.sizes import Dim
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import Target

_called: ContextVar[list[Unit]] = ContextVar("called")


class Source(NamedTuple):
    llvm: str
    thread_bytes: Dim  # what its `k.thread_array`s take
    called: Sequence[Unit]


@dataclass(eq=False)
class Unit:
    name: str
    target: Target
    code: bytes = field(default=b"", init=False)  # once it has been compiled
    _source: Source | None = field(default=None, init=False)

    def functions(self) -> tuple[Sequence[k.Function], Dim]:
        """Emits its functions, and counts the bytes of thread memory that they need."""
        raise NotImplementedError

    def link(self) -> str:
        """Notes that the unit which is being emitted needs this one, and gives its name."""
        _called.get().append(self)
        return self.name

    def llvm(self) -> str:
        return self._emitted().llvm

    @cached_property
    def thread_bytes(self) -> Dim:
        return self._emitted().thread_bytes

    @cached_property
    def called(self) -> Sequence[Unit]:
        return self._emitted().called

    def with_all_called(self) -> list[Unit]:
        """Lists itself and all that it links to, however indirectly. That emits them."""
        units = [self]
        for unit in units:
            units += [x for x in dict.fromkeys(unit.called) if x not in units]
        return units

    def keep_code(self, code: bytes) -> None:
        """Stores the object code, and drops the much longer text that it was made from."""
        self.code, self.thread_bytes, self.called, self._source = code, self.thread_bytes, self.called, None

    def _emitted(self) -> Source:
        if source := self._source:
            return source
        previous = _called.set([])
        try:
            functions, thread_bytes = self.functions()
            source = Source(print_module(functions, self.target), thread_bytes, _called.get())
        finally:
            _called.reset(previous)
        self._source = None if self.code else source
        return source
