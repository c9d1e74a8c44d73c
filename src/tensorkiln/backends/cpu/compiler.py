"""From HLO to an image: passes, weights, fusion, the schedule, then code."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.backends.cpu import abi
from tensorkiln.backends.cpu.entry import Entry
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.kernels.chains import chain_kernels
from tensorkiln.backends.cpu.kernels.kernel import NativeKernel
from tensorkiln.backends.cpu.llvm import jit, linker
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.backends.cpu.lowering import lower_for_cpu
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.dumps import Dumps
from tensorkiln.backends.weights import recipes_of
from tensorkiln.codegen import schedule as schedules
from tensorkiln.codegen.planning import plan
from tensorkiln.flags import Flags
from tensorkiln.hlo import Computation, ListType
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import Pass, request_passes, run_passes, standard_passes
from tensorkiln.support import progress
from tensorkiln.support.target import Target


def _dump_code(dumps: Dumps, name: str, llvm: Callable[[], str], target: Target) -> None:
    dumps.write(f"{name}.ll", llvm)
    dumps.write(f"{name}.s", lambda: jit.assembly(llvm(), target))


class Translation(NamedTuple):
    """A program just before LLVM's code generator."""

    outline: Image  # with no code yet, nor the memory that the kernels need
    entry: str  # LLVM IR
    kernels: list[NativeKernel]

    def image(self, code: Linked | None = None) -> Image:
        """Completes the image. That emits each kernel that has not been emitted yet."""
        thread_bytes = max([self.outline.thread_bytes, *(kernel.thread_bytes for kernel in self.kernels)])
        return replace(self.outline, thread_bytes=thread_bytes, code=code)


def compile_image(entry: Computation, target: Target, flags: Flags, *, timed: bool = False, threads: int = 1) -> Image:
    _, text, kernels = translation = translate(entry, target, flags, timed=timed)
    new = [kernel for kernel in kernels if not kernel.code]
    texts = map(NativeKernel.llvm, progress.counted(new, "kernels"))
    entry_code, *codes = jit.object_codes(itertools.chain([text], texts), target, threads)
    for kernel, code in zip(new, codes):
        kernel.keep_code(code)
    return translation.image(linker.link([entry_code, *(kernel.code for kernel in kernels)], [abi.ENTRY]))


def translate(entry: Computation, target: Target, flags: Flags, *, timed: bool = False) -> Translation:
    dumps, disabled = Dumps(flags.xla_dump_to), flags.xla_disable_hlo_passes
    dumps.hlo("input", entry)
    lower = partial(lower_for_cpu, target=target)
    passes = standard_passes(flags.rng_algorithm, lower)
    weights, request = split_weights(run_passes(entry, passes, disabled, dumps.hlo))
    dumps.hlo("weights", weights)
    last = Pass("chain-kernels", partial(chain_kernels, target=target))
    request = run_passes(request, (*request_passes(lower), last), disabled, dumps.hlo)

    schedule = plan(request)
    dumps.write("schedule.txt", lambda: schedules.to_text(schedule))
    function = Entry(schedule, len(entry.parameters) - len(weights.parameters), target, timed=timed)
    text = print_module(function.functions, target)
    for name, llvm in (("entry", lambda: text), *((kernel.name, kernel.llvm) for kernel in function.kernels)):
        _dump_code(dumps, name, llvm, target)

    results = [x.type.element if isinstance(x.type, ListType) else x for x in entry.results]
    image = Image(
        buffer_count=len(entry.parameters) + len(entry.results),
        results=[(x.dtype.name, x.shape) for x in results],
        weights=recipes_of(Computation(weights.parameters, [*weights.results, *map(hlo.constant, schedule.constants)])),
        arena_bytes=function.arena_bytes,
        thread_bytes=function.thread_bytes,
        record_bytes=function.record_bytes,
        list_headers=list(function.headers.values()),
        result_headers={i: function.headers[x] for i, x in enumerate(schedule.results) if x in function.headers},
        checks=[
            (it.error, it.message, it.origin and tuple(it.origin), [x.dtype.name for x in it.operands[2:]])
            for it in function.checks
        ],
        timed=list(map(tuple, function.timers.works)) if function.timers else [],
        is_brief=function.is_brief,
    )
    return Translation(image, text, function.kernels)
