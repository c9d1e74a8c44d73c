"""From HLO to an image: passes, weights, fusion, the schedule, then code."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.backends.checks import CheckMessage
from tensorkiln.backends.cpu import abi
from tensorkiln.backends.cpu.entry import Entry
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.kernels.kernel import NativeKernel
from tensorkiln.backends.cpu.llvm import jit, linker
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.dumps import Dumps
from tensorkiln.backends.weights import recipes_of
from tensorkiln.codegen import schedule as schedules
from tensorkiln.codegen.planning import plan
from tensorkiln.flags import Flags
from tensorkiln.hlo import Computation, ListType
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import SPLIT_WEIGHTS
from tensorkiln.hlo.sizes import Dim, covering, fixed_factor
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
        thread_bytes = covering([self.outline.thread_bytes, *(kernel.thread_bytes for kernel in self.kernels)])
        return replace(self.outline, thread_bytes=thread_bytes, code=code)


def compile_image(entry: Computation, target: Target, flags: Flags, *, timed: bool = False, threads: int = 1) -> Image:
    _, text, kernels = translation = translate(entry, target, flags, timed=timed)
    new = [kernel for kernel in kernels if not kernel.code]
    texts = map(NativeKernel.llvm, progress.counted(new, "kernels"))
    entry_code, *codes = jit.object_codes(itertools.chain([text], texts), target, threads)
    for kernel, code in zip(new, codes):
        kernel.keep_code(code)
    return translation.image(linker.link([entry_code, *(kernel.code for kernel in kernels)], [abi.ENTRY]))


def _collected(cost: Iterable[tuple[Dim, float]]) -> list[tuple[Dim, float]]:
    totals: defaultdict[Dim, float] = defaultdict(float)
    for size, factor in cost:
        totals[size // (fixed_factor(size) or 1)] += factor * fixed_factor(size)
    return list(totals.items())


def translate(entry: Computation, target: Target, flags: Flags, *, timed: bool = False) -> Translation:
    dumps, disabled = Dumps(flags.xla_dump_to), flags.xla_disable_hlo_passes
    dumps.hlo("input", entry)
    pipeline = cpu_pipeline(target, flags.rng_algorithm)
    weights, request = split_weights(pipeline.run(entry, disabled, dumps.hlo, stop=SPLIT_WEIGHTS))
    dumps.hlo("weights", weights)
    request = pipeline.run(request, disabled, dumps.hlo, start=SPLIT_WEIGHTS)

    schedule = plan(request)
    dumps.write("schedule.txt", lambda: schedules.to_text(schedule))
    function = Entry(schedule, len(entry.parameters) - len(weights.parameters), target, timed=timed)
    text = print_module(function.functions, target)
    for name, llvm in (("entry", lambda: text), *((kernel.name, kernel.llvm) for kernel in function.kernels)):
        _dump_code(dumps, name, llvm, target)

    image = Image(
        buffer_count=len(entry.parameters) + len(entry.results),
        results=[x.element if isinstance(x.type, ListType) else x.tensor for x in entry.results],
        weights=recipes_of(Computation(weights.parameters, [*weights.results, *map(hlo.constant, schedule.constants)])),
        arena_bytes=function.arena_bytes,
        thread_bytes=function.thread_bytes,
        record_bytes=function.record_bytes,
        list_headers=list(function.headers.values()),
        result_headers={i: function.headers[x] for i, x in enumerate(schedule.results) if x in function.headers},
        checks=list(map(CheckMessage.of, function.checks)),
        timed=function.timers.works if function.timers else [],
        cost=function.cost and _collected(function.cost),
    )
    return Translation(image, text, function.kernels)
