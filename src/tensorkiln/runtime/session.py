"""A graph with its state, and the requests that can be made of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tensorkiln import target
from tensorkiln.backends.base import Backend
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, UnavailableError
from tensorkiln.graph.nodes import Endpoint, Function
from tensorkiln.graph.pruning import prune
from tensorkiln.ops.resources import Resources
from tensorkiln.runtime import engines
from tensorkiln.runtime.programs import Programs

ENGINES = ("auto", "compiled", "dataflow")

# Takes an array for each feed, and a `time.monotonic()` deadline or None. Returns an array for each fetch.
Request = Callable[[Sequence[Array], float | None], list[Array]]


class Session:
    def __init__(
        self,
        graph: Function,
        *,
        engine: str = "auto",
        device: str = "cpu",
        threads: int | None = None,
        memory_limit: int | None = None,
        custom_ops: Mapping[str, Callable[..., Any]] | None = None,
        folder: Path | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise InvalidArgumentError(f"engine is {engine!r}, but must be one of {', '.join(ENGINES)}")
        if device != "cpu":
            raise UnavailableError(f"there is no backend for the device {device!r}", hint='use device="cpu"')
        self.graph, self.engine, self.custom_ops, self.folder = graph, engine, custom_ops or {}, folder
        self.resources = Resources()
        backend = partial(_cpu_backend, threads or target.usable_cpus(), memory_limit)
        self.programs = Programs(self.resources, backend, native_only=engine == "compiled")

    def prepare(self, feeds: Sequence[Endpoint], fetches: Sequence[Endpoint], targets: Sequence[str]) -> Request:
        """The feeds' arrays must have the right dtypes, and be native, aligned and C-contiguous."""
        request = prune(self.graph, feeds, fetches, targets)
        return engines.prepare(request, self.engine, self.programs, self.custom_ops, self.folder)

    def close(self) -> None:
        with self.resources.lock:
            self.resources.items.clear()


def _cpu_backend(threads: int, memory_limit: int | None) -> Backend:
    # LLVM takes long to load, and a model that is only inspected never needs it.
    from tensorkiln.backends.cpu import CpuBackend

    return CpuBackend(threads=threads, memory_limit=memory_limit)
