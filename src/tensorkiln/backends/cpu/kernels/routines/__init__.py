"""The kernels of `hlo.routines`. Each module here has the name of the module that defines its primitives."""

from __future__ import annotations

import importlib

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.rules import Rules
from tensorkiln.support.target import Target

# Each takes the instruction and the target.
KERNELS: Rules[type[Routine], Kernel] = Rules()
kernel = KERNELS.rule


def routine_kernel(it: Routine, target: Target) -> Kernel:
    # A model needs few of them.
    importlib.import_module(f"{__name__}.{type(it).__module__.rpartition('.')[2]}")
    return KERNELS[type(it)](it, target)
