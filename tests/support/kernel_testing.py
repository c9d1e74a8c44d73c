"""Compiles and calls loop-level code by itself, or as a program behind guard pages."""

import ctypes
import platform
from contextlib import closing, contextmanager

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.guard_pages import GuardedStrings
from fuzz.processes import HERE
from tensorkiln.backends.cpu.llvm import jit, linker, llvm_printer
from tensorkiln.backends.cpu.runtime.library import Library
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U64
from tensorkiln.support import target as targets

# The targets whose code this machine can run, and all those that code must compile for.
RUNNABLE = {"host": targets.host()} | ({"sse2": targets.SSE2} if platform.machine() == "x86_64" else {})
FOREIGN = {"avx512": targets.AVX512, "neon": targets.NEON, "sse2": targets.SSE2}


def object_code(functions, target):
    return jit.object_code(llvm_printer.print_module(functions, target), target)


def native(functions, target):
    """For each function, a callable that takes arrays and ints, and runs it with denormals flushed."""
    library = Library(linker.link([object_code(functions, target)], [function.name for function in functions]))

    def caller(function):
        def call(*arguments):
            entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(library.address(function.name))
            with targets.flushing_denormals():
                entry(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))

        return call

    return [caller(function) for function in functions]


@contextmanager
def guarded_strings(strings):
    """The handles of a list of strings, each of which ends at a guard page."""
    with closing(GuardedStrings(HERE, strings, at_end=True, filler=0xFF)) as guarded:
        yield np.frombuffer(guarded.handles(strings), U64)


def guarded_backend(target="this CPU"):
    """A backend whose every buffer and input string ends at a guard page."""
    return CheckedBackend(Settings(target, arena="end"))


def lanewise_function(emit, operand_dtypes, result_dtype, lanes):
    with k.function("lanewise", [I64, *map(k.pointer_to, [result_dtype, *operand_dtypes])]) as function:
        count, result, *operands = function.parameters
        for at in k.loop(0, count, lanes):
            result[at] = emit(*(operand.load(at, lanes) for operand in operands))
    return function


def apply_lanewise(emit, arrays, result_dtype, target, lanes=8):
    """What `emit` makes of the arrays' elements."""
    count = len(arrays[0])
    (call,) = native([lanewise_function(emit, [x.dtype for x in arrays], result_dtype, lanes)], target)
    result = np.empty(count + lanes, result_dtype)
    call(count, result, *(np.resize(x, count + lanes) for x in arrays))
    return result[:count]
