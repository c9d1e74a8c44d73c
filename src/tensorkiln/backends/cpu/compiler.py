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
from tensorkiln.backends.cpu.kernels.units import Unit
from tensorkiln.backends.cpu.launches import KernelCall
from tensorkiln.backends.cpu.llvm import jit, linker
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.dumps import Dumps
from tensorkiln.backends.weights import recipes_of
from tensorkiln.codegen import schedule as schedules
from tensorkiln.codegen.planning import plan
from tensorkiln.dtypes import STRING
from tensorkiln.flags import Flags
from tensorkiln.hlo import Computation, ListType, RefType
from tensorkiln.hlo.host_calls import CallSite, HostCall
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import SPLIT_WEIGHTS
from tensorkiln.hlo.sizes import Dim, covering, fixed_factor, is_late
from tensorkiln.hlo.types import holds
from tensorkiln.support import progress
from tensorkiln.support.target import Target


def _dump_code(dumps: Dumps, name: str, llvm: Callable[[], str], target: Target) -> None:
    dumps.write(f"{name}.ll", llvm)
    dumps.write(f"{name}.s", lambda: jit.assembly(llvm(), target))


class Translation(NamedTuple):
    """A program just before LLVM's code generator."""

    outline: Image  # with no code yet, nor the memory that the kernels need
    entry: str  # LLVM IR
    calls: list[KernelCall]

    @property
    def kernels(self) -> list[Unit]:
        return list({x.name: x for call in self.calls for x in call.natives}.values())

    def image(self, code: Linked | None = None) -> Image:
        """Completes the image. That emits each kernel that has not been emitted yet."""
        needs = [size for call in self.calls if not is_late(size := call.thread_bytes)]
        return replace(self.outline, thread_bytes=covering([self.outline.thread_bytes, *needs]), code=code)


def compile_image(entry: Computation, target: Target, flags: Flags, *, timed: bool = False, threads: int = 1) -> Image:
    translation = translate(entry, target, flags, timed=timed)
    text, kernels = translation.entry, translation.kernels
    new = [kernel for kernel in kernels if not kernel.code]
    texts = map(Unit.llvm, progress.counted(new, "kernels"))
    entry_code, *codes = jit.object_codes(itertools.chain([text], texts), target, threads)
    for kernel, code in zip(new, codes):
        kernel.keep_code(code)
    return translation.image(linker.link([entry_code, *(kernel.code for kernel in kernels)], [abi.ENTRY]))


def _collected(cost: Iterable[tuple[Dim, float]]) -> list[tuple[Dim, float]]:
    totals: defaultdict[Dim, float] = defaultdict(float)
    for size, factor in cost:
        totals[size // (fixed_factor(size) or 1)] += factor * fixed_factor(size)
    return list(totals.items())


def _string_arguments(entry: Computation) -> dict[int, bool] | None:
    if not any(holds(x.type, STRING) or isinstance(x, HostCall) for x in entry.walk()):
        return None
    weights = set(entry.weights)
    arguments = enumerate(x for x in entry.parameters if x not in weights)
    return {position: isinstance(x.type, RefType) for position, x in arguments if holds(x.type, STRING)}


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
    memory = function.memory
    image = Image(
        buffer_count=len(entry.parameters) + len(entry.results),
        results=[x.type if isinstance(x.type, ListType) else x.tensor for x in entry.results],
        weights=recipes_of(Computation(weights.parameters, [*weights.results, *map(hlo.constant, schedule.constants)])),
        arena_bytes=memory.arena_bytes,
        thread_bytes=function.thread_bytes,
        record_bytes=memory.record_bytes,
        list_headers=memory.all_headers,
        late_sizes=range(memory.late_offset // 8, memory.late_offset // 8 + memory.late_count),
        result_headers={i: memory.headers[x] for i, x in enumerate(schedule.results) if x.grows},
        checks=list(map(CheckMessage.of, function.checks)),
        host_calls=list(map(CallSite.of, function.host_calls)),
        string_arguments=_string_arguments(entry),
        timed=function.timers.works if function.timers else [],
        cost=function.cost and _collected(function.cost),
    )
    translation = Translation(image, text, function.calls)
    for name, llvm in (("entry", lambda: text), *((kernel.name, kernel.llvm) for kernel in translation.kernels)):
        _dump_code(dumps, name, llvm, target)
    return translation
