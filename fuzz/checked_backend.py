"""A CPU backend that distrusts its own code.

It calls `entry(context, buffers)` itself, so the product has no switch for it and pays nothing. Each call runs twice
between guard pages: on one thread with every buffer against the end of a page, and on several against the start of
one. Inputs and weights are read-only, and all else starts as different garbage. Where it can, the call also runs as
the product runs it. All must agree to the bit.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

from fuzz.guard_pages import GuardedMemory, Span, SpreadArena, spread
from fuzz.processes import HERE, Process, process_for
from fuzz.recipes import Choices, Recipe
from tensorkiln import flags
from tensorkiln.backends.base import Executable
from tensorkiln.backends.cpu import CpuBackend, abi, entry
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.compiler import compile_image
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.kernels.kernel import NativeKernel
from tensorkiln.backends.cpu.llvm import jit
from tensorkiln.backends.lists import ListHeader
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.codegen.products import has_product, product_in
from tensorkiln.dtypes import I64
from tensorkiln.errors import OpError
from tensorkiln.hlo import Computation, Instruction, ListType, Opcode, RefType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.hlo.passes.pipeline import FUSION_PASSES, standard_passes
from tensorkiln.hlo.verifier import verify
from tensorkiln.support import target

_OPTIONAL_PASSES = sorted({x.name for x in (*standard_passes("philox", None), *FUSION_PASSES) if not x.required})
_LIST_BUDGET = 1 << 30

TARGETS = {
    "SSE2": target.SSE2,
    "AVX2": target.AVX2,
    "AVX-512": target.AVX512,
    "NEON": target.NEON,
    "this CPU": target.host(),
}
_SHARES = {"SSE2": 3, "AVX2": 5, "AVX-512": 2, "NEON": 2, "this CPU": 8}


@dataclass(frozen=True)
class Settings:
    target: str
    threads: int = 3
    arena: str = "packed"  # as in the product; or each slot against the "start" or the "end" of a page
    disabled_passes: tuple[str, ...] = ()
    has_tiny_caches: bool = False  # so that small tensors are cut into blocks and layers as large ones are

    @classmethod
    def draw(cls, seed: int) -> "Settings":
        choose = Choices(Recipe(-seed - 1))
        share_disabled = choose.choice([0, 0, 0, 0, 0.2, 0.7])
        return cls(
            choose.choice([name for name in TARGETS for _ in range(_SHARES[name])]),
            choose.choice([2, 2, 3, 4, 7]),
            choose.choice(["packed", "packed", "start", "end", "end"]),
            tuple(name for name in _OPTIONAL_PASSES if choose.chance(share_disabled)),
            choose.chance(0.4),
        )


class CheckedBackend:
    """Code that cannot run here is only compiled, and this CPU's code runs in its place."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.labels: set[str] = set()  # what has been tried

    def compile(self, computation: Computation) -> "_CheckedProgram":
        verify(computation)
        settings, machine = self._settings, TARGETS[self._settings.target]
        options = replace(flags.current(), xla_disable_hlo_passes=settings.disabled_passes)
        if process := process_for(machine):
            self.labels.add(f"run for {settings.target}")
        else:
            compile_image(computation, machine, options)
            self.labels.add(f"only compiled for {settings.target}")
            machine, process = target.host(), HERE
        if settings.has_tiny_caches:
            machine = replace(machine, l1_bytes=machine.l1_bytes // 32, l2_bytes=machine.l2_bytes // 64)
        arena = SpreadArena(at_end=settings.arena == "end")
        with (
            nullcontext() if settings.arena == "packed" else mock.patch.object(entry, "arena", arena),
            mock.patch.object(entry, "kernel_for", partial(self._noting_kernel, entry.kernel_for)),
            mock.patch.object(jit, "_optimized", partial(_verified, jit._optimized)),
        ):
            image = compile_image(computation, machine, options)
        return _CheckedProgram(image, computation, process, settings.threads, arena.spans)

    def _noting_kernel(self, kernel_for: Callable, it: Instruction, *arguments) -> NativeKernel:
        native = kernel_for(it, *arguments)
        if it.opcode is not Opcode.FUSION:
            self.labels.add(f"with a {it.opcode.name.lower()} kernel")
        elif has_product(it.body):
            self.labels.add(f"with a {product_in(it.body).kind} product")
        if any(phase.tasks > 1 and phase.cycles > entry._PARALLEL_CYCLES for phase in native.kernel.phases):
            self.labels.add("with a kernel on several threads")
        return native


def _verified(optimized: Callable, *arguments):
    """LLVM's passes have faults too, and its code generator does not always notice."""
    module = optimized(*arguments)
    module.verify()
    return module


class _Run(NamedTuple):
    """What a call left behind."""

    status: int
    shown: bytes  # the scalars of a failed check
    refs: list[bytes]
    results: list[bytes]


class _CheckedProgram:
    def __init__(self, image: Image, computation: Computation, process: Process, threads: int, slots: Sequence[Span]):
        self._image, self._process, self._threads, self._slots = image, process, threads, slots
        arguments = [x.type for x in computation.parameters if not x.attrs.get("weight")]
        self._refs = [number for number, type in enumerate(arguments) if isinstance(type, RefType)]
        self._results = [x.type for x in computation.results]
        self._tensors = [type for type in self._results if not isinstance(type, ListType)]
        self._usual = CpuBackend(threads).load(image.to_bytes()) if process is HERE and not slots else None

    def bind(self, weights: Sequence[np.ndarray], identities: Sequence[Hashable]) -> Executable:
        prepared = [x.tobytes() for x in PreparedWeights(1).prepare(self._image.weights, weights, identities)]
        return partial(self._call, prepared, self._usual and self._usual.bind(weights, identities))

    def _call(self, weights: list[bytes], usual: Executable | None, arguments, deadline) -> list[np.ndarray]:
        given = [x.tobytes() for x in arguments]
        with self._process.loaded(self._image.code) as start:
            run = partial(self._run, start + self._image.code[2][abi.ENTRY], given, weights)
            (first, lengths), (second, _) = run(threads=1, at_end=True), run(threads=self._threads, at_end=False)
        assert first == second, "the answer depends on the threads or on stale memory"
        if usual:
            results = usual(arguments, deadline)
            found = _Run(Status.OK, b"", [arguments[i].tobytes() for i in self._refs], [x.tobytes() for x in results])
            assert found == first, "the answer is another without guard pages"
            return results
        for number, data in zip(self._refs, first.refs):
            arguments[number][...] = np.ndarray(arguments[number].shape, arguments[number].dtype, data)
        if first.status:
            raise self._failure(first)
        types = [getattr(type, "element", type) for type in self._results]
        return [
            np.ndarray((*length, *type.shape), type.dtype, data).copy()
            for type, length, data in zip(types, lengths, first.results)
        ]

    def _failure(self, run: _Run) -> OpError:
        assert run.status > 0, Status(run.status)
        error, message, _, dtypes = self._image.checks[run.status - 1]
        return check_failure(error, message, None, [np.ndarray((), x, run.shown, 8 * i) for i, x in enumerate(dtypes)])

    def _run(self, code: int, arguments: list[bytes], weights: list[bytes], *, threads: int, at_end: bool):
        """Also gives each result's leading size, if it is a list."""
        image, process = self._image, self._process
        filler = 0xFF if at_end else 0x4B  # a NaN, and a large number
        buffers = [*map(len, arguments), *(type.nbytes for type in self._tensors), *map(len, weights)]
        sizes = [*buffers, image.record_bytes, 8 * (Context.BUFFERS + len(buffers))]
        records, context, first_weight = len(buffers), len(buffers) + 1, len(buffers) - len(weights)
        with (
            closing(GuardedMemory(process, spread(sizes, at_end), filler)) as memory,
            closing(GuardedMemory(process, self._slots or spread([image.arena_bytes], at_end), filler)) as arena,
            closing(GuardedMemory(process, spread([threads * image.thread_bytes], at_end), filler)) as thread_memory,
        ):
            table = memory.addresses[context] + 8 * Context.BUFFERS
            fields = process.fields | {
                Context.ARENA: arena.address if self._slots else arena.addresses[0],
                Context.RECORDS: memory.addresses[records],
                Context.WEIGHTS: table + 8 * first_weight,
                Context.THREADS: threads,
                Context.THREAD_MEMORY: thread_memory.addresses[0],
                Context.THREAD_BYTES: image.thread_bytes,
                Context.LIST_BUDGET: _LIST_BUDGET,
            }
            words = np.array([*(fields.get(i, 0) for i in range(Context.BUFFERS)), *memory.addresses[:records]], I64)
            contents = {records: bytes(image.record_bytes), context: words.tobytes()}
            for number, data in [*enumerate(arguments), *enumerate(weights, first_weight), *contents.items()]:
                memory.write(number, data, stays_writable=number in (*self._refs, *contents))
            status = process.call(code, memory.addresses[context], table)
            refs, left = [*map(memory.read, self._refs)], memory.read(records)
            results = [] if status else [*map(memory.read, range(len(arguments), first_weight))]

        headers = {at: np.frombuffer(left, I64, len(ListHeader), at).tolist() for at in image.list_headers}
        lengths = [()] * len(self._results)
        for number, at in [] if status else sorted(image.result_headers.items()):
            data, length = headers[at][ListHeader.DATA], headers[at][ListHeader.LENGTH]
            results.insert(number, process.read(data, length * self._results[number].element.nbytes))
            lengths[number] = (length,)
        for header in headers.values():
            process.do("free", header[ListHeader.DATA])
        return _Run(status, left[: min(headers, default=len(left))] if status else b"", refs, results), lengths
