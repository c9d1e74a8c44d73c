"""A CPU backend that distrusts its own code.

It calls `entry(context, buffers)` itself, so the product has no switch for it and pays nothing. Each call runs twice
between guard pages: on one thread with every buffer against the end of a page, and on several against the start of
one. So is each string. Inputs and weights are read-only, and all else starts as different garbage. Where it can, the
call also runs as the product runs it. All must agree to the bit.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

from fuzz.guard_pages import GuardedMemory, GuardedStrings, Span, SpreadArena, read_strings, spread
from fuzz.processes import HERE, Process, process_for
from fuzz.recipes import Choices, Recipe
from tensorkiln import flags
from tensorkiln.backends.base import Backend, Executable, SizeValues
from tensorkiln.backends.cpu import abi, entry, launches, memory_plan
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.compiler import compile_image
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.kernels.kernel import NativeKernel
from tensorkiln.backends.cpu.llvm import jit
from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.backends.cpu.runtime.module import CpuModule, Shared
from tensorkiln.backends.lists import ListHeader
from tensorkiln.backends.recycling import Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.dtypes import I64, STRING, DType
from tensorkiln.errors import OpError
from tensorkiln.hlo import Computation, Instruction, RefType
from tensorkiln.hlo.contractions import Contraction, Product
from tensorkiln.hlo.sizes import hint, value_of
from tensorkiln.hlo.specialization import map_sizes
from tensorkiln.hlo.structure import Fusion
from tensorkiln.hlo.types import holds
from tensorkiln.hlo.verifier import verify
from tensorkiln.support import memory, target

_OPTIONAL_PASSES = sorted({x.name for x in cpu_pipeline(target.SSE2, "philox").passes if not x.required})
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


class CheckedBackend(Backend):
    """Code that cannot run here is only compiled, and this CPU's code runs in its place."""

    takes_open_sizes = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.labels: set[str] = set()  # what has been tried

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> "_CheckedModule":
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
            nullcontext() if settings.arena == "packed" else mock.patch.object(memory_plan, "arena", arena),
            mock.patch.object(launches, "kernel_for", partial(self._noting_kernel, launches.kernel_for)),
            mock.patch.object(jit, "_optimized", partial(_verified, jit._optimized)),
        ):
            image = compile_image(computation, machine, options)
        return _CheckedModule(image, computation, process, settings.threads, arena.spans, self.labels)

    def _noting_kernel(self, kernel_for: Callable, it: Instruction, *arguments) -> NativeKernel:
        native = kernel_for(it, *arguments)
        if not isinstance(it, Fusion):
            self.labels.add(f"with a {it.opcode} kernel")
        for x in (x for nested in it.computations for x in nested.walk() if isinstance(x, Product)):
            kind = x.algorithm if isinstance(x, Contraction) else x.opcode
            self.labels.add(f"with a {'Winograd' if kind.startswith('winograd') else kind} product")
        if any(hint(phase.tasks) > 1 and phase.cycles > entry._PARALLEL_CYCLES for phase in native.kernel.phases):
            self.labels.add("with a kernel on several threads")
        return native


def _verified(optimized: Callable, *arguments):
    """LLVM's passes have faults too, and its code generator does not always notice."""
    module = optimized(*arguments)
    module.verify()
    return module


# A tensor's memory, or its strings.
_Contents = bytes | list[bytes]


def _contents(x: np.ndarray) -> _Contents:
    return x.ravel().tolist() if x.dtype == STRING else x.tobytes()


def _array(contents: _Contents, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    return np.array(contents, STRING).reshape(shape) if dtype == STRING else np.ndarray(shape, dtype, contents).copy()


def _byte_count(contents: _Contents) -> int:
    return len(contents) * (STRING.itemsize if isinstance(contents, list) else 1)


class _Run(NamedTuple):
    """What a call left behind."""

    status: int
    shown: list[_Contents]  # the scalars of a failed check
    refs: list[_Contents]
    results: list[_Contents]


class _CheckedModule:
    cache_key = None

    def __init__(
        self,
        image: Image,
        computation: Computation,
        process: Process,
        threads: int,
        slots: Sequence[Span],
        labels: set[str],
    ) -> None:
        self.image, self.process, self.threads, self.slots, self.labels = image, process, threads, tuple(slots), labels
        arguments = [x.type for x in computation.parameters if x not in computation.weights]
        self.refs = [number for number, type in enumerate(arguments) if isinstance(type, RefType)]

    def bind(self, weights: Sequence[np.ndarray], identities: Sequence[Hashable]) -> Executable:
        shared = Shared(self.threads, memory.machine_bytes(), PreparedWeights(1), Recycler(), None)
        prepared = shared.weights.prepare(self.image.weights, weights, identities)
        is_usual = self.process is HERE and not self.slots
        usual = CpuModule(self.image, shared).bind(weights, identities) if is_usual else None
        return _CheckedExecutable(self, [*map(_contents, prepared)], usual)


def _at(item, sizes: SizeValues):
    return map_sizes(item, partial(value_of, values=sizes))


class _CheckedExecutable(Executable):
    def __init__(self, module: _CheckedModule, weights: list[_Contents], usual: Executable | None) -> None:
        self._module, self._weights, self._usual = module, weights, usual
        self._seen: set[SizeValues] = set()

    def __call__(self, arguments, deadline, sizes: SizeValues = ()) -> list[np.ndarray]:
        module, image = self._module, self._module.image
        self._note(sizes)
        given = [*map(_contents, arguments)]
        with module.process.loaded(image.code) as start:
            run = partial(self._run, start + image.code[2][abi.ENTRY], given, sizes)
            (first, shapes), (second, _) = run(threads=1, at_end=True), run(threads=module.threads, at_end=False)
        assert first == second, f"the answer depends on the threads or on stale memory, at the sizes {sizes}"
        if self._usual:
            results = self._usual(arguments, deadline, sizes)
            found = _Run(Status.OK, [], [_contents(arguments[i]) for i in module.refs], [*map(_contents, results)])
            assert found == first, f"the answer is another without guard pages, at the sizes {sizes}"
            return results
        for number, data in zip(module.refs, first.refs):
            arguments[number][...] = _array(data, arguments[number].shape, arguments[number].dtype)
        if first.status:
            raise self._failure(first)
        return [_array(data, shape, dtype) for (shape, dtype), data in zip(shapes, first.results)]

    def _note(self, sizes: SizeValues) -> None:
        self._seen.add(sizes)
        if len(self._seen) > 1:
            self._module.labels.add("with one program for several sizes")
        if 0 in sizes:
            self._module.labels.add("with an open size of 0")

    def _failure(self, run: _Run) -> OpError:
        assert run.status > 0, Status(run.status)
        check = self._module.image.checks[run.status - 1]
        return check.failure([_array(data, (), dtype) for data, dtype in zip(run.shown, check.dtypes)])

    def _run(
        self,
        code: int,
        arguments: list[_Contents],
        sizes: SizeValues,
        *,
        threads: int,
        at_end: bool,
    ):
        """Also gives each result's shape and dtype."""
        module, image, process = self._module, self._module.image, self._module.process
        filler = 0xFF if at_end else 0x4B  # a NaN, and a large number
        tensors = [_at(type, sizes) for number, type in enumerate(image.results) if number not in image.result_headers]
        buffers = [*map(_byte_count, arguments), *(type.nbytes for type in tensors), *map(_byte_count, self._weights)]
        spans = spread([*buffers, image.record_bytes, 8 * (Context.BUFFERS + len(buffers)), 8 * len(sizes)], at_end)
        records, context, size_table = range(len(buffers), len(spans))
        first_weight = len(buffers) - len(self._weights)
        slots, arena_bytes, thread_bytes = _at((module.slots, image.arena_bytes, image.thread_bytes), sizes)
        given = [string for x in (*arguments, *self._weights) if isinstance(x, list) for string in x]
        with (
            closing(GuardedStrings(process, given, at_end, filler)) as strings,
            closing(GuardedMemory(process, spans, filler)) as guarded,
            closing(GuardedMemory(process, slots or spread([arena_bytes], at_end), filler)) as arena,
            closing(GuardedMemory(process, spread([threads * thread_bytes], at_end), filler)) as thread_memory,
        ):
            table = guarded.addresses[context] + 8 * Context.BUFFERS
            fields = process.fields | {
                Context.ARENA: arena.address if slots else arena.addresses[0],
                Context.RECORDS: guarded.addresses[records],
                Context.WEIGHTS: table + 8 * first_weight,
                Context.SIZES: guarded.addresses[size_table],
                Context.THREADS: threads,
                Context.THREAD_MEMORY: thread_memory.addresses[0],
                Context.THREAD_BYTES: thread_bytes,
                Context.LIST_BUDGET: _LIST_BUDGET,
            }
            words = np.array([*(fields.get(i, 0) for i in range(Context.BUFFERS)), *guarded.addresses[:records]], I64)
            contents = {records: bytes(image.record_bytes), context: words.tobytes()}
            inputs = [
                *enumerate(arguments),
                *enumerate(self._weights, first_weight),
                (size_table, np.array(sizes, I64).tobytes()),
            ]
            for number, data in [*inputs, *contents.items()]:
                stored = strings.handles(data) if isinstance(data, list) else data
                guarded.write(number, stored, stays_writable=number in (*module.refs, *contents))
            status = process.call(code, guarded.addresses[context], table)
            left, words = guarded.read(records), np.frombuffer(guarded.read(context), I64)
            results = [] if status else [*map(guarded.read, range(len(arguments), first_weight))]
            shapes = [(type.shape, type.dtype) for type in tensors]
            for number in [] if status else sorted(image.result_headers):
                address, shape, dtype = image.grown_result(number, np.frombuffer(left, np.uint8), sizes)
                results.insert(number, process.read(address, math.prod(shape) * dtype.itemsize))
                shapes.insert(number, (shape, dtype))

            def read(data: bytes, has_strings: bool) -> _Contents:
                return read_strings(process, data) if has_strings else data

            shown = enumerate(image.checks[status - 1].dtypes if status > 0 else ())
            run = _Run(
                status,
                [read(left[8 * i : 8 * i + dtype.itemsize], dtype == STRING) for i, dtype in shown],
                [read(guarded.read(i), isinstance(arguments[i], list)) for i in module.refs],
                [read(data, holds(type, STRING)) for data, type in zip(results, image.results)],
            )

        for at in image.list_headers:
            process.do("free", np.frombuffer(left, I64, len(ListHeader), at)[ListHeader.DATA])
        _free_heap(process, int(words[Context.HEAP_CHUNK]))
        return run, shapes


def _free_heap(process: Process, chunk: int) -> None:
    while chunk:
        older = int(np.frombuffer(process.read(chunk, 8), I64)[0])
        process.do("free", chunk)
        chunk = older
