"""From LLVM IR to object code."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from tensorkiln.backends.cpu.llvm.pass_builder import pass_builder
from tensorkiln.support import deadlines
from tensorkiln.support.helper_threads import map_with_helpers, on_helper
from tensorkiln.support.locks import hold_across_forks
from tensorkiln.support.target import Target

# llvmlite has no annotations.
_Native: TypeAlias = Any

_MAX_THREADS = 4  # more would only wait for the Python that makes the modules
# llvmlite makes all its calls under one lock. LLVM needs none for modules that share no context or target machine.
_emit_unlocked = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn

_lock = ffi.lib._lock._lock
hold_across_forks(_lock)
_idle_machines: defaultdict[Target, list[_Native]] = defaultdict(list)


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    """llvmlite's own class inherits a `_dispose` that frees nothing."""

    _dispose = llvm.NewPassManager._dispose


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@contextmanager
def _machine(target: Target) -> Iterator[_Native]:
    """A target machine that no other thread is using."""
    with _lock:
        _initialize()
        idle = _idle_machines[target]
        options = {"opt": 2, "reloc": "pic", "codemodel": "small"}
        family = llvm.Target.from_triple(target.triple)
        machine = idle.pop() if idle else family.create_target_machine(target.cpu, target.features, **options)
    try:
        yield machine
    finally:
        idle.append(machine)


def _optimized(text: str, target: Target, context: _Native = None) -> _Native:
    deadlines.check()
    # A context of its own, also because a context keeps every type and constant that it has ever seen.
    module = llvm.parse_assembly(text, context or llvm.create_context())
    # Kernels come vectorised and unrolled, so LLVM's full pipeline would cost time and gain nothing.
    passes = _Passes()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    with _machine(target) as machine, pass_builder(machine) as builder:
        module.data_layout = str(machine.target_data)
        passes.run(module, builder)
    return module


def _emit(module: _Native, target: Target) -> bytes:
    with _machine(target) as machine, ffi.OutputString() as error:
        buffer = _emit_unlocked(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def object_code(text: str, target: Target) -> bytes:
    return object_codes([text], target, 1)[0]


def object_codes(texts: Iterable[str], target: Target, threads: int) -> list[bytes]:
    """Generates code on other threads while the next texts are being made."""
    return map_with_helpers(lambda text: _emit(_optimized(text, target), target), texts, min(threads, _MAX_THREADS))


def linked_object_code(texts: Iterable[str], exports: Collection[str], target: Target) -> bytes:
    """One object for several modules, in which only `exports` are global."""
    context = llvm.create_context()
    whole, *parts = (_optimized(text, target, context) for text in texts)
    for part in parts:
        whole.link_in(part)
    for function in whole.functions:
        if not function.is_declaration and function.name not in exports:
            function.linkage = llvm.Linkage.internal
    return on_helper(lambda: _emit(whole, target))


def assembly(text: str, target: Target) -> str:
    with _machine(target) as machine:
        return on_helper(lambda: str(machine.emit_assembly(_optimized(text, target))))
