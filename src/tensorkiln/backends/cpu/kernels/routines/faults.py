"""Finds the first faulty row of a kernel whose rows run on any thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64
from tensorkiln.hlo.sizes import Dim, hint


class FaultLog:
    """Keeps some words for each row in the scratch memory. The first is the fault, which is 0 for a sound row."""

    def __init__(self, rows: Dim, words: int) -> None:
        self._rows, self._words = rows, words
        self.scratch_bytes = 8 * words * rows

    def note(self, buffers: Sequence[k.Pointer], row: k.Number, *words: k.Operand) -> None:
        for position, word in enumerate(words):
            buffers[-1].cast(I64)[position * self._rows + row] = word

    def phase(self, report: Callable[[Sequence[k.Pointer], k.Number, Sequence[k.Number]], None]) -> Phase:
        """Calls `report` with the buffers, the first faulty row and its words, or with zeros if there is none."""

        def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
            log = buffers[-1].cast(I64)
            first, words = k.Variable(0), [k.Variable(0) for _ in range(self._words)]
            with k.escapable() as found:
                for row in k.loop(self._rows):
                    with k.when(log[row].ne(0), likely=False):
                        first.value = row
                        for position, word in enumerate(words):
                            word.value = log[position * self._rows + row]
                        found()
            report(buffers, first.value, [word.value for word in words])

        return Phase(1, hint(self._rows), emit, self._rows)
