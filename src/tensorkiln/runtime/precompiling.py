"""Compiles a request's programs before its first call, and runs nothing.

It follows the path that a call would take, through the same dispatchers, with a description in the place of each
tensor. Open sizes get trial values, which only steer the trace: the programs are those that real calls would compile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tensorkiln import dtypes, ops
from tensorkiln.bridge.plans import plan
from tensorkiln.bridge.witnesses import TRIALS, Declared, Trial, open_axes, stand_ins
from tensorkiln.errors import OpError, ResourceExhaustedError
from tensorkiln.graph.frames import ENTERS, MERGES, PRIMITIVES, SWITCHES
from tensorkiln.graph.nodes import CALLS, VARIABLES, Function, Node, callees_of
from tensorkiln.limits import MAX_COMPILED_DEPTH
from tensorkiln.ops.control.functional import BRANCHES, LOOPS
from tensorkiln.ops.resources import Resource, Table, Variable, shared_key
from tensorkiln.runtime.declared_shapes import declared_shape
from tensorkiln.runtime.dispatcher import Dispatcher, Fallback, Run
from tensorkiln.runtime.executor.dataflow import Cluster, ExecutedRequest, Executor
from tensorkiln.runtime.executor.lone_ops import LoneOp
from tensorkiln.runtime.executor.node_kernels import forwards_handles
from tensorkiln.runtime.executor.steps import Kernel
from tensorkiln.runtime.planning import ReadingReferences
from tensorkiln.runtime.precompiled_parts import PartCompiler, Skipped

# None where nothing is known, not even a rank.
_Described: TypeAlias = Declared | Resource | None


class Deferred(NamedTuple):
    """A program that is left to the first call that needs it."""

    node: str | None  # a lone op or a cluster, or None for the whole request
    reason: str


def precompile(run: Run, feeds: dict[str, Declared], *, for_this_process: bool) -> list[Deferred]:
    """Compiles what `Session.prepare` gave. Raises if the request is one program, and that is sure to fail.

    Without `for_this_process` it only fills the disk cache, and loads no code.
    """
    run = run.run if isinstance(run, ReadingReferences) else run
    parts, walks = PartCompiler(for_this_process), list[_Walk]()
    for trial in TRIALS:
        walks.append(walk := _Walk(parts, trial, may_reuse=for_this_process))
        misfits = parts.misfits
        walk.request(run, feeds)
        # Sizes that had to be corrected may be no more than the largest that a table allows.
        if parts.misfits == misfits or not walk.has_guessed:
            break
    best = min(reversed(walks), key=lambda walk: (walk.error is not None, len(walk.deferred)))
    if best.error:
        # A very large size says less than a small one, and a size of 1 broadcasts.
        error = walks[len(walks) // 2].error or best.error
        if best.has_guessed and not error.hint:
            error.hint = "any open size was made up, so give the shapes of a real call"
        raise error
    if best.has_guessed and best.trial.first > 1:
        # A batch of one is common, and an axis of size 1 can take another path, as in a broadcast.
        _Walk(parts, best.trial._replace(first=1), may_reuse=for_this_process).request(run, feeds)
    return list(best.deferred)


class _Walk:
    """One pass through a request, with one trial's sizes."""

    def __init__(self, parts: PartCompiler, trial: Trial, may_reuse: bool) -> None:
        self.trial, self._parts, self._may_reuse = trial, parts, may_reuse
        self.deferred: dict[Deferred, None] = {}
        self.error: OpError | None = None  # of the whole request
        self.has_guessed = False
        self._callers: list[Function] = []

    def request(self, run: Run, feeds: dict[str, Declared]) -> None:
        declared = list(feeds.values())
        if isinstance(run, Dispatcher):
            if self._may_reuse and self._is_found(run, declared):
                return
            outcome = self._compile(run, declared, list(feeds))
            if isinstance(outcome, Skipped):
                self.deferred[Deferred(None, outcome.reason)], self.error = None, outcome.failure
            if not isinstance(outcome, Fallback):
                return
            if not isinstance(run := outcome.instead, ExecutedRequest):
                self.error = outcome.error
        if isinstance(run, ExecutedRequest):
            executor = run.executor
            run.steps.walk(declared, lambda *step: self._visit(executor, *step))

    def _is_found(self, dispatcher: Dispatcher, declared: Sequence[Declared]) -> bool:
        self.has_guessed |= bool(open_axes(declared))
        with suppress(ResourceExhaustedError):
            if program := dispatcher.find(stand_ins(declared, self.trial)):
                self._parts.bind(program)
                return True
        return False

    def _compile(
        self, target: Dispatcher | LoneOp, declared: Sequence[Declared | Resource], names: Sequence[str]
    ) -> list[Declared | Resource] | Fallback | Skipped:
        self.has_guessed |= bool(open_axes(declared))
        try:
            arguments = stand_ins(declared, self.trial)
        except ResourceExhaustedError as error:
            self._parts.misfits += 1
            return Skipped(str(error), error)
        dispatcher = target.dispatcher(arguments) if isinstance(target, LoneOp) else target
        return self._parts.compile(dispatcher, declared, names, self.trial)

    def _visit(self, executor: Executor, node: Node, kernel: Kernel, inputs: list[_Described]) -> Sequence[_Described]:
        if isinstance(kernel, Cluster | LoneOp):
            return self._part(executor, node, kernel, inputs)
        if node.op in executor.custom_ops:
            return []  # The graph does not say what dtypes it gives.
        if node.op in VARIABLES:
            return [executor.compiler.resources.variable(node)]
        shared = executor.compiler.resources.items.get(shared_key(node)) if "shared_name" in node.attrs else None
        if isinstance(shared, Table):
            return [shared]
        if node.op == "Const":
            value = node.attrs["value"]
            return [Declared(value.dtype, value.shape, contents=value, is_exact=True)]
        if node.op in PRIMITIVES or node.op == "Identity":
            return _forwarded(node, inputs)
        found = self._host_results(executor, node, inputs)
        stated = _stated_results(node)
        return [found[port] if port < len(found) and found[port] else x for port, x in enumerate(stated)]

    def _part(
        self, executor: Executor, node: Node, kernel: Cluster | LoneOp, inputs: list[_Described]
    ) -> Sequence[_Described]:
        declared = [x for x in inputs if x]
        if len(declared) < len(inputs):
            self.deferred[Deferred(node.name, "the rank of one of its inputs is not known")] = None
            return []
        target = kernel.dispatcher if isinstance(kernel, Cluster) else kernel
        outcome = self._compile(target, declared, list(map(str, node.inputs)))
        if isinstance(outcome, list):
            return outcome
        if isinstance(outcome, Fallback) and isinstance(kernel, Cluster):
            return kernel.parts(outcome.error).walk(inputs, lambda *step: self._visit(executor, *step))
        reason = outcome.reason if isinstance(outcome, Skipped) else outcome.error.message
        self.deferred[Deferred(node.name, reason)] = None
        return []

    def _host_results(self, executor: Executor, node: Node, inputs: list[_Described]) -> Sequence[_Described]:
        """Describes the results of the host ops that pass tensors on, and walks the functions that they call."""
        if node.op in ("Assign", "IdentityN"):
            return inputs
        if node.op == "ReadVariableOp":
            return [_read(inputs[0])]
        types = ops.definition(node.op).input_dtypes(node.attrs)
        inputs = [x if dtype == dtypes.RESOURCE else _read(x) for x, dtype in zip(inputs, types)]
        if node.op in CALLS:
            return self._call(executor, node.attrs["f"].function, inputs)
        if node.op in BRANCHES:
            sides = [self._call(executor, callee.function, inputs[1:]) for callee in callees_of(node)]
            return [_varying(next(filter(None, results), None)) for results in zip(*sides)]
        if node.op in LOOPS:
            body = node.attrs["body"].function
            state = [_varying(x) if at is None else x for x, at in zip(inputs, plan(body).invariant)]
            self._call(executor, node.attrs["cond"].function, state)
            return list(map(_varying, self._call(executor, body, state)))
        if callees_of(node):
            self.deferred[Deferred(node.name, "the arguments of its function are not known")] = None
        return []

    def _call(self, executor: Executor, function: Function, inputs: list[_Described]) -> Sequence[_Described]:
        if function in self._callers or len(self._callers) > MAX_COMPILED_DEPTH:
            self.deferred[Deferred(function.name, "the function is recursive or nested too deeply")] = None
            return [None] * len(function.results)
        self._callers.append(function)
        try:
            return executor.steps_of(function).walk(inputs, lambda *step: self._visit(executor, *step))
        finally:
            self._callers.pop()


def _forwarded(node: Node, inputs: list[_Described]) -> Sequence[_Described]:
    x = next(filter(None, inputs if node.op in MERGES else inputs[:1]), None)
    x = x if forwards_handles(node) else _read(x)
    if node.op in MERGES:
        return [_varying(x), Declared(dtypes.I32, ())]
    if node.op in ENTERS and not node.attrs.get("is_constant"):
        return [_varying(x)]
    return [x, x] if node.op in SWITCHES else [x]


def _read(x: _Described) -> _Described:
    if not isinstance(x, Variable):
        return x
    value = x.value
    return None if value is None else Declared(value.dtype, value.shape)


def _varying(x: _Described) -> _Described:
    """Marks a value that another branch or iteration may give differently."""
    return x._replace(is_exact=False) if isinstance(x, Declared) else x


def _stated_results(node: Node) -> list[_Described]:
    """Describes a host op's results by the shapes that the file has for them."""
    results: list[_Described] = []
    for port, dtype in enumerate(ops.definition(node.op).carried_dtypes(node.attrs)):
        shape = declared_shape(node, port)
        results.append(None if dtype is None or dtype not in dtypes.ALL or shape is None else Declared(dtype, shape))
    return results
