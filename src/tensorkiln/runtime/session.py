"""A graph with its state, and the requests that can be made of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from tensorkiln import flags
from tensorkiln.backends import disk_cache
from tensorkiln.backends.base import Backend
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.graph.nodes import Endpoint, Function
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo.types import PartialShape
from tensorkiln.ops.resources import Resources
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.declared_shapes import axes_fixed_in
from tensorkiln.runtime.dispatcher import Dispatcher, Run
from tensorkiln.runtime.host_ops import CustomOp, ModelHostOps
from tensorkiln.runtime.placement import open_device
from tensorkiln.runtime.stored_programs import StoredPrograms
from tensorkiln.support import profiling
from tensorkiln.support.target import Target

if TYPE_CHECKING:
    from tensorkiln.runtime.engines import Plan

ENGINES = ("auto", "compiled", "dataflow")


class Session:
    def __init__(
        self,
        graph: Function,
        *,
        engine: str = "auto",
        device: str = "cpu",
        threads: int | None = None,
        memory_limit: int | None = None,
        custom_ops: Mapping[str, CustomOp] | None = None,
        assets: Assets | None = None,
        fingerprint: Fingerprint | None = None,
        cache: DiskCache | None = None,
        target: Target | None = None,
    ) -> None:
        """With the `fingerprint` of the graph's file, a later process finds a request's programs without lowering it.

        A `target` is a CPU to compile for in place of this one.
        """
        if engine not in ENGINES:
            raise InvalidArgumentError(f"engine is {engine!r}, but must be one of {', '.join(ENGINES)}")
        accelerator, op_filter = open_device(device, memory_limit)
        self.graph, self.engine, self.custom_ops, self.assets = graph, engine, custom_ops or {}, assets or Assets()
        self.resources, self.cache = Resources(), cache or DiskCache()
        self.resources.hold = accelerator.hold if accelerator else None
        self._fingerprint = fingerprint if device == "cpu" and engine != "dataflow" else None
        backend = partial(_cpu_backend, threads, memory_limit, target, self.cache)
        calls_host = engine == "auto" and accelerator is None
        self.compiler = Compiler(
            self.resources,
            backend,
            accelerator=accelerator,
            op_filter=op_filter,
            memory_limit=memory_limit,
            host_ops=ModelHostOps(self.resources, self.assets, self.custom_ops) if calls_host else None,
        )

    def prepare(
        self,
        feeds: Sequence[Endpoint],
        fetches: Sequence[Endpoint],
        targets: Sequence[str],
        shapes: Sequence[PartialShape] | None = None,
        graph: Function | None = None,
    ) -> Run:
        """Prepares a request, which gives an array for each fetch. `shapes` are those declared for the feeds.

        The feeds' arrays must have the right dtypes, and be native, aligned and C-contiguous. `graph` may have
        more nodes than the session's own, if the same file always gives the same nodes for their names.
        """
        graph = graph or self.graph
        declared = list(shapes or [None] * len(feeds))
        # Not through `self`: with no cycle, closing a model frees its programs at once.
        request = graph, (feeds, fetches, targets), declared, self.engine, self.compiler, self.custom_ops, self.assets

        @cache
        def plan() -> Plan:
            from tensorkiln.runtime.planning import plan_request

            return plan_request(*request)

        fixed = list(map(axes_fixed_in, declared))
        stored = self._stored((self.engine, feeds, fetches, targets, declared, sorted(self.custom_ops)))

        def dispatcher(stored: StoredPrograms | None) -> Dispatcher:
            return Dispatcher(
                self.compiler, lambda: plan().function, fixed, on_refusal=lambda x: plan().otherwise(x), stored=stored
            )

        if stored:
            return dispatcher(stored)
        from tensorkiln.runtime.planning import ReadingReferences, gives_arrays

        function, may_be_one_program, otherwise = plan()
        is_plain = gives_arrays(function)
        run = dispatcher(stored if is_plain else None) if may_be_one_program else otherwise(None)
        return run if is_plain else ReadingReferences(run, prune(graph, feeds, fetches, targets), self.resources)

    def prepare_setup(self, request: Function) -> Run:
        """Prepares what runs once, such as an init op: node by node in the evaluator, on this session's state."""
        from tensorkiln.runtime.planning import prepare_setup

        return prepare_setup(request, self.resources, self.custom_ops, self.assets)

    def _stored(self, request: object) -> StoredPrograms | None:
        options = flags.current()
        if self._fingerprint is None or options.xla_dump_to or profiling.current():
            return None
        key = disk_cache.key(self._fingerprint.digest, repr(request), repr(options))
        return StoredPrograms(self.cache, key, self.compiler, self._fingerprint)


def _cpu_backend(threads: int | None, memory_limit: int | None, target: Target | None, cache: DiskCache) -> Backend:
    # A model that is only inspected never needs it.
    from tensorkiln.backends.cpu import CpuBackend

    return CpuBackend(threads, memory_limit, target, cache)
