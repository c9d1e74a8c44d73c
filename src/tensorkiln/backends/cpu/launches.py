"""Pairs each launch of a schedule with its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.backends.cpu.kernels.kernel import NativeKernel
from tensorkiln.backends.cpu.kernels.selection import kernel_for
from tensorkiln.backends.cpu.kernels.units import Unit
from tensorkiln.hlo import Dim, Instruction
from tensorkiln.hlo.sizes import covering, is_late, symbol, symbols_in
from tensorkiln.hlo.specialization import Substitution, all_open_sizes, map_sizes
from tensorkiln.support.target import Target


class KernelCall:
    """A kernel, with its sizes in the terms of the program that calls it.

    A kernel knows nothing of late symbols. Where there are any, all its symbols are numbered afresh and it gets a table
    of its own, with the values of `symbols`. So many launches that differ only in their symbols share one kernel.
    """

    def __init__(self, it: Instruction, target: Target) -> None:
        sizes = all_open_sizes(it)
        atoms = list(dict.fromkeys(x for size in sizes for x in sorted(symbols_in(size)))) if is_late(*sizes) else []
        self.symbols: Sequence[Dim] = [symbol(x.number, x.hint, is_late=x.is_late) for x in atoms]
        if atoms:
            it = Substitution(lambda x: symbol(atoms.index(x), x.hint)).instruction(it)
        self.native: NativeKernel = kernel_for(it, target)
        kernel = self.native.kernel
        self.phases = [replace(x, tasks=self.size(x.tasks), work=self.size(x.work)) for x in kernel.phases]
        self.scratch_bytes, self.result_size = self.size(kernel.scratch_bytes), self.size(self.native.result_size)

    @property
    def natives(self) -> Sequence[Unit]:
        kernel = self.native.kernel
        return self.native.with_all_called() if kernel.has_subroutines else (self.native, *kernel.callees)

    @property
    def thread_bytes(self) -> Dim:
        """Asking emits the kernel."""
        return self.size(covering(x.thread_bytes for x in self.natives))

    def size(self, size: Dim) -> Dim:
        """Translates one of the kernel's sizes."""
        return map_sizes(size, Substitution(lambda x: self.symbols[x.number]).size) if self.symbols else size
