"""A graph with its state, and the requests that can be made of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.backends.base import Backend
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.graph.aliases import keep_aliases
from tensorkiln.graph.nodes import Endpoint, Function, Node
from tensorkiln.graph.pruning import prune
from tensorkiln.graph.subgraphs import TensorTypes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.state.variables import snapshot
from tensorkiln.runtime import engines
from tensorkiln.runtime.placement import open_device
from tensorkiln.runtime.programs import Programs
from tensorkiln.runtime.validation import validate
from tensorkiln.support import target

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
        assets: Assets | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> None:
        """With the `fingerprint` of the graph's file, requests are remembered on disk."""
        if engine not in ENGINES:
            raise InvalidArgumentError(f"engine is {engine!r}, but must be one of {', '.join(ENGINES)}")
        accelerator, op_filter = open_device(device, memory_limit)
        self.graph, self.engine, self.custom_ops, self.assets = graph, engine, custom_ops or {}, assets or Assets()
        self.resources = Resources()
        self.resources.hold = accelerator.hold if accelerator else None
        self._fingerprint = fingerprint if device == "cpu" and engine != "dataflow" else None
        backend = partial(_cpu_backend, threads or target.usable_cpus(), memory_limit)
        self.programs = Programs(
            self.resources,
            backend,
            accelerator=accelerator,
            op_filter=op_filter,
            native_only=engine == "compiled",
            memory_limit=memory_limit,
        )

    def prepare(self, feeds: Sequence[Endpoint], fetches: Sequence[Endpoint], targets: Sequence[str]) -> Request:
        """The feeds' arrays must have the right dtypes, and be native, aligned and C-contiguous."""

        def prepare() -> Request:
            return self._prepare(prune(self.graph, feeds, fetches, targets), self.engine, self.programs)

        if self._fingerprint is None:
            return prepare()
        from tensorkiln.runtime.recall import remembered  # which imports the CPU backend

        request = repr((self.engine, feeds, fetches, targets, sorted(self.custom_ops)))
        return remembered(prepare, request, self.programs, self._fingerprint)

    def prepare_chore(self, request: Function) -> Request:
        """For what runs once, such as an init op: node by node on the host, on this session's state."""
        return self._prepare(request, "dataflow", Programs(self.resources, lambda: self.programs.backend))

    def _prepare(self, pruned: Function, engine: str, programs: Programs) -> Request:
        request = runnable(pruned, self.custom_ops)
        run = engines.prepare(request, engine, programs, self.custom_ops, self.assets)
        types = TensorTypes(request.nodes, ops.lookup)
        if all(types[result] in dtypes.ALL for result in request.results):
            return run
        return lambda arrays, deadline: list(map(partial(self._fetched, pruned), run(arrays, deadline), pruned.results))

    def _fetched(self, request: Function, result: Any, fetch: Endpoint) -> Array:
        """A reference is read once the request has run."""
        node = request.nodes[fetch.node]
        try:
            if isinstance(result, Variable) and _gives_reference(node, fetch.port):
                return snapshot(result, self.resources)
            require(isinstance(result, np.ndarray), "a resource, a list or an optional cannot be fetched")
            return result
        except OpError as error:
            raise error.blame(node) from None


def runnable(pruned: Function, custom_ops: Collection[str] = ()) -> Function:
    """A pruned request as the engines take it. Raises if it is malformed, or if any of its ops is not supported."""
    validate(pruned, custom_ops)
    return keep_aliases(pruned, ops.lookup)


def _gives_reference(node: Node, port: int) -> bool:
    definition = ops.lookup(node.op)
    return definition is not None and definition.output_dtypes(node.attrs)[port] != dtypes.RESOURCE


def _cpu_backend(threads: int, memory_limit: int | None) -> Backend:
    # A model that is only inspected never needs it.
    from tensorkiln.backends.cpu import CpuBackend

    return CpuBackend(threads=threads, memory_limit=memory_limit)
