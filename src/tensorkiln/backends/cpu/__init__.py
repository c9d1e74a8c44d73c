"""The CPU backend: explicit vectors through LLVM, and one native call for a request."""

from __future__ import annotations

from tensorkiln import flags
from tensorkiln.backends import disk_cache
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.runtime.host import host
from tensorkiln.backends.cpu.runtime.program import CpuProgram, Shared
from tensorkiln.backends.recycling import Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.hlo import Computation
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import memory, profiling
from tensorkiln.support.target import Target, usable_cpus


class CpuBackend:
    def __init__(
        self, threads: int | None = None, memory_limit: int | None = None, target: Target | None = None
    ) -> None:
        threads = threads or usable_cpus()
        memory_limit = memory_limit or memory.machine_bytes()
        self._shared = Shared(threads, memory_limit, PreparedWeights(threads), Recycler(), profiling.current())
        self._target = target or host().target
        self._flags = flags.current()

    def compile(self, computation: Computation) -> CpuProgram:
        timed = self._shared.profile is not None

        def build() -> bytes:
            # Imported here, so that a warm start does not load the compiler.
            from tensorkiln.backends.cpu.compiler import compile_image

            threads = min(self._shared.threads, usable_cpus())
            return compile_image(computation, self._target, self._flags, timed=timed, threads=threads).to_bytes()

        options = self._target, self._flags.rng_algorithm, self._flags.xla_disable_hlo_passes, timed
        if self._flags.xla_dump_to:
            image = build()
        else:
            image = disk_cache.fetch(disk_cache.key(to_text(computation, origins=True), repr(options)), build)
        return self.load(image)

    def load(self, image: bytes) -> CpuProgram:
        return CpuProgram(Image.from_bytes(image), self._shared)
