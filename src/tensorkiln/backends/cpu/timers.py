"""The clock of an entry function that is built for a profile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.backends.cpu.abi import Context, nanoseconds
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.work import StepWork
from tensorkiln.dtypes import I64


class Timers:
    """Counts the nanoseconds and the runs of each of `works`, in a row of the context's table of timers."""

    def __init__(self, context: k.Pointer) -> None:
        self.works: list[StepWork] = []
        self._table = context.address(Context.TIMERS, I64)
        self._open: list[int] = []
        self._last = k.Variable(nanoseconds())

    @contextmanager
    def timing(self, work: StepWork) -> Iterator[None]:
        """Charges `work` for the code emitted inside, but for what is charged to another."""
        if self._open:
            self._lap()
        row = len(self.works)
        self.works.append(work)
        self._open.append(row)
        yield
        self._lap()
        self._table[2 * row + 1] = self._table[2 * row + 1] + 1
        self._open.pop()

    def _lap(self) -> None:
        now, row = nanoseconds(), self._open[-1]
        self._table[2 * row] = self._table[2 * row] + now - self._last.value
        self._last.value = now
