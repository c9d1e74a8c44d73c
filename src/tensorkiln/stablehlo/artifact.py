"""A serialised module, which is read when it is first needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.support.locks import cached_property

if TYPE_CHECKING:
    from tensorkiln.stablehlo.module import Module


class Artifact:
    def __init__(self, content: bytes) -> None:
        self._content = content

    @cached_property
    def module(self) -> Module:
        from tensorkiln.stablehlo.bytecode import read_module  # Most models have no use for it.

        return read_module(self._content)

    def __str__(self) -> str:
        return f"{len(self._content)} bytes of StableHLO"
