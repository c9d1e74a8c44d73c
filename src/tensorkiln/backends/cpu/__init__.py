"""The CPU backend: explicit vectors through LLVM, and one native call for a request."""

from __future__ import annotations

import pickle
from collections.abc import Collection

from tensorkiln import flags
from tensorkiln.backends import disk_cache
from tensorkiln.backends.base import Backend
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.runtime.host import host
from tensorkiln.backends.cpu.runtime.module import CpuModule, Shared
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.backends.recycling import Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.hlo import Computation
from tensorkiln.hlo.host_calls import HostFunctions, host_functions
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import memory, profiling
from tensorkiln.support import target as targets
from tensorkiln.support.target import Target, usable_cpus


class CpuBackend(Backend):
    """Without a `target`, it compiles for this machine."""

    takes_open_sizes = True

    def __init__(
        self,
        threads: int | None = None,
        memory_limit: int | None = None,
        target: Target | None = None,
        cache: DiskCache | None = None,
    ) -> None:
        threads = threads or usable_cpus()
        memory_limit = memory_limit or memory.machine_bytes()
        self._shared = Shared(threads, memory_limit, PreparedWeights(threads), Recycler(), profiling.current())
        self._target, self._cache, self._flags = target, cache or DiskCache(), flags.current()
        self._instruction_sets = [x.cpu for x in ([target] if target else targets.instruction_sets())]
        host(self._cache)

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> CpuModule:
        timed, functions = self._shared.profile is not None, host_functions(computation)

        def build() -> bytes:
            # Imported here, so that a warm start does not load the compiler.
            from tensorkiln.backends.cpu.compiler import compile_image

            threads, target = min(self._shared.threads, usable_cpus()), self._target or targets.host()
            return pickle.dumps(compile_image(computation, target, self._flags, timed=timed, threads=threads))

        if self._flags.xla_dump_to:
            return self._module(build(), None, functions)
        options = self._flags.rng_algorithm, sorted(self._flags.xla_disable_hlo_passes), timed
        key = disk_cache.key(to_text(computation, origins=True), repr(options))
        last = next((x.origin.name for x in computation.roots if x.origin), "")
        stored = self._cache.fetch(key, self._instruction_sets, f"the program for {last!r}", build)
        return self._module(stored, key, functions)

    def load(self, cache_key: str, functions: HostFunctions) -> CpuModule | None:
        stored = self._cache.read(cache_key, self._instruction_sets)
        return None if stored is None else self._module(stored, cache_key, functions)

    def _module(self, stored: bytes, cache_key: str | None, functions: HostFunctions) -> CpuModule:
        image: Image = pickle.loads(stored)  # The cache holds machine code, so it is trusted as code is.
        return CpuModule(image, self._shared, cache_key, functions)
