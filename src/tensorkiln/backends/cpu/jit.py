"""From LLVM IR to object code, and from object code into this process."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

from tensorkiln.target import Target, host

_SWITCH_INTERVAL = 2.0**-13

_lock = threading.RLock()
_library_numbers = itertools.count()


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(text: str, target: Target) -> Any:
    # A context of its own, because a context keeps every type and constant that it has ever seen.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(_machine(target).target_data)
    # Kernels come vectorised and unrolled, so LLVM's full pipeline would cost time and gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options()))
    return module


def object_code(text: str, target: Target) -> bytes:
    with _lock:
        return _machine(target).emit_object(_optimized(text, target))


def object_codes(texts: Iterable[str], target: Target) -> list[bytes]:
    """Compiles each text on another thread while the next is being made. The two take about as long."""
    interval = sys.getswitchinterval()
    # That thread needs the GIL between its many calls of LLVM, and by default would wait 5 ms each time.
    sys.setswitchinterval(min(interval, _SWITCH_INTERVAL))
    try:
        with ThreadPoolExecutor(1) as pool:
            return list(pool.map(partial(object_code, target=target), texts))
    finally:
        if interval > _SWITCH_INTERVAL:  # or else another compilation had lowered it, and will restore it
            sys.setswitchinterval(interval)


def assembly(text: str, target: Target) -> str:
    with _lock:
        return _machine(target).emit_assembly(_optimized(text, target))


@cache
def _linker() -> Any:
    _machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Objects linked into this process. Their code is freed with this object."""

    def __init__(self, objects: Iterable[bytes], exports: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            self._tracker = builder.link(_linker(), f"library{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return self._tracker[name]
