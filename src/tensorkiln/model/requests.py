"""Prepares each distinct request once, so that a warm call only checks its inputs and runs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln import ops
from tensorkiln.backends import disk_cache
from tensorkiln.backends.base import Shortcut
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import (
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
)
from tensorkiln.frontends.source import NamedTensor, SignatureSpec, Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec
from tensorkiln.graph.nodes import FEEDABLE, Endpoint, Function
from tensorkiln.graph.pruning import prune
from tensorkiln.model.inputs import convert, is_ready
from tensorkiln.runtime.dispatcher import Dispatcher, Run
from tensorkiln.runtime.session import Session
from tensorkiln.support import collector, deadlines
from tensorkiln.support.locks import Lock
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.bridge.witnesses import Declared
    from tensorkiln.runtime.precompiling import Deferred

CACHE_SIZE = 512
_REMEMBERED_SHAPES = 1024
_CALLS_BETWEEN_SHORTCUTS = 13  # a prime, so that requests that take turns all get one
_CONTIGUOUS_AND_ALIGNED = 0x101  # in an array's flags

# What a call gives, such as an array or a nest of them. Callers know what they asked for, and need not narrow it.
Fetched: TypeAlias = Any
# An array for each tensor that is fetched, and None for each op.
Results: TypeAlias = list[Any]
# Takes the values by key, and a timeout.
PreparedRequest = Callable[[Mapping[str, object], float | None], Results]


def as_op_error(error: Exception) -> OpError:
    """Wraps an unexpected exception, which a malformed graph can cause at any depth, as an OpError."""
    if isinstance(error, MemoryError | RecursionError):
        return ResourceExhaustedError(f"the model is too large or too deeply nested: {error!r}")
    return InternalError(f"the model is malformed, or tensorkiln has a bug: {error!r}")


@contextmanager
def only_op_errors() -> Iterator[None]:
    """Turns any other exception in the block into an OpError."""
    try:
        yield
    except OpError:
        raise
    except Exception as error:
        raise as_op_error(error) from error


@dataclass(frozen=True)
class _Feed:
    """One input of a request, and the shapes that it has already accepted."""

    key: str
    spec: TensorSpec
    good_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def accept(self, value: object) -> Array:
        array = value if is_ready(value, self.spec) else convert(value, self.spec, f"the input {self.key!r}")
        # An object array's items must always be checked.
        if self.spec.dtype is not None and not array.dtype.hasobject:
            if len(self.good_shapes) >= _REMEMBERED_SHAPES:
                self.good_shapes.clear()
            self.good_shapes.add(array.shape)
        return array


class _Resolved(NamedTuple):
    """A request in the graph's terms."""

    feeds: list[Endpoint]
    specs: list[TensorSpec]  # of the feeds
    fetches: list[Endpoint]
    targets: list[str]
    gaps: list[int]  # where the caller has named a target among the fetches


def _resolve(
    source: Source, feeds: Mapping[str, NamedTensor], names: Sequence[str], signature: SignatureSpec | None
) -> _Resolved:
    is_target = [signature is None and name in source.nodes for name in names]
    fetches = [source.tensor(name) for name, skipped in zip(names, is_target) if not skipped]
    targets = list(dict.fromkeys(source.nodes[name].name for name in itertools.compress(names, is_target)))
    if signature and signature.call and not fetches:
        targets.append(signature.call)
    fed = [source.tensor(tensor.name) for tensor in feeds.values()]
    pruned = prune(source.graph, fed, fetches, targets)
    specs = [feed_spec(source, tensor, pruned, argument) for tensor, argument in zip(feeds.values(), pruned.arguments)]
    return _Resolved(fed, specs, fetches, targets, [position for position, x in enumerate(is_target) if x])


class RequestCache:
    """Holds a model's source and session until it is closed, and the requests that were prepared from them.

    A request's key in `cache` is what it fetches, followed by the keys that it feeds.
    """

    def __init__(self, source: Source, session: Session) -> None:
        self.cache: dict[Hashable, PreparedRequest] = {}
        self.shortcuts: dict[Hashable, Shortcut] = {}  # by what is fetched
        self._long_calls = itertools.count(1)
        # Resources that could not be initialised, by their nodes' names, each with the reason.
        self.unusable: dict[str, UnimplementedError] = {}
        self._open: tuple[Source, Session] | None = source, session
        self._lock = Lock()

    def _opened(self) -> tuple[Source, Session]:
        if self._open is None:
            raise FailedPreconditionError("the model is closed")
        return self._open

    @property
    def source(self) -> Source:
        return self._opened()[0]

    @property
    def session(self) -> Session:
        return self._opened()[1]

    def close(self) -> None:
        """Drops the session. Calls in flight finish as usual, and the last of them frees what it was using."""
        with self._lock:
            self._open = None
            self.cache.clear()
            self.shortcuts.clear()
        collector.return_free_memory()

    def add(
        self,
        owner: Hashable,
        feeds: Mapping[str, NamedTensor],
        fetches: Sequence[str],
        signature: SignatureSpec | None = None,
    ) -> PreparedRequest:
        """Prepares a request, which may be that of a `signature`. In any other, a node's name fetches None."""
        unordered = owner, frozenset(feeds)
        with only_op_errors():
            request = self.cache.get(unordered) or self._prepare(feeds, fetches, signature)
        with self._lock:
            self._opened()
            # Threads that came at once must end up with one request, and so with one compiled program.
            request = self.cache[owner, *feeds] = self.cache.setdefault(unordered, request)
            while len(self.cache) > CACHE_SIZE:
                del self.cache[next(iter(self.cache))]
        return request

    def note_long_call(
        self, owner: Hashable, request: PreparedRequest, values: Mapping[str, object], result_keys: Sequence[str] | None
    ) -> None:
        """Now and then, looks for a shortcut for calls like this one."""
        if next(self._long_calls) % _CALLS_BETWEEN_SHORTCUTS:
            return
        shortcut = request.shortcut(values, result_keys) if isinstance(request, CheckedRequest) else None
        if self._lock.acquire(False):
            try:
                self.shortcuts.pop(owner, None)
                if shortcut and self._open and len(self.shortcuts) < CACHE_SIZE:
                    self.shortcuts[owner] = shortcut
            finally:
                self._lock.release()

    def require_usable(self, request: Function) -> None:
        """Raises if the request uses a resource that could not be initialised."""
        if broken := next((name for name in self.unusable if name in request.nodes), None):
            raise UnimplementedError(f"cannot be initialised: {self.unusable[broken]}", node=request.nodes[broken])

    @collector.paused()
    def _prepare(
        self, feeds: Mapping[str, NamedTensor], fetches: Sequence[str], signature: SignatureSpec | None
    ) -> PreparedRequest:
        source, session = self._opened()
        source = source.including(signature) if signature else source
        # So that the order in which a caller names its inputs changes neither a program nor its key on disk.
        feeds = {key: feeds[key] for key in sorted(feeds)}
        question = "request", source.fingerprint.digest, feeds, fetches, signature is None, signature and signature.call
        fed, specs, tensors, targets, gaps = disk_cache.remembered(
            session.cache, question, lambda: _resolve(source, feeds, fetches, signature)
        )
        if self.unusable:
            self.require_usable(prune(source.graph, fed, tensors, targets))
        run = session.prepare(fed, tensors, targets, [spec.shape for spec in specs], source.graph)
        request = CheckedRequest(run, list(map(_Feed, feeds, specs)), session.resources.lock)
        if not gaps:
            return request

        def with_targets(values: Mapping[str, object], timeout: float | None) -> Results:
            results = request(values, timeout)
            for position in gaps:
                results.insert(position, None)
            return results

        return with_targets


class CheckedRequest:
    """A request that converts its inputs, unless they are just what it needs."""

    def __init__(self, run: Run, feeds: list[_Feed], lock: Lock) -> None:
        self._run, self._keys, self._lock = run, [feed.key for feed in feeds], lock
        self.specs = {feed.key: feed.spec for feed in feeds}
        self._checks = [(feed.key, feed.spec.dtype, feed.good_shapes, feed.accept) for feed in feeds]

    def __call__(self, values: Mapping[str, object], timeout: float | None) -> Results:
        deadline = None if timeout is None else _deadline(timeout)
        arrays = []
        for key, dtype, good_shapes, accept in self._checks:
            x = values[key]
            if (
                type(x) is not np.ndarray
                or (x.dtype is not dtype and x.dtype != dtype)  # An unpickled array has a dtype of its own.
                or x.shape not in good_shapes
                or x.flags.num & _CONTIGUOUS_AND_ALIGNED != _CONTIGUOUS_AND_ALIGNED
            ):
                x = accept(x)
            arrays.append(x)
        try:
            if deadline is None:
                return self._run(arrays, None)  # type: ignore[return-value]
            with deadlines.until(deadline):
                return self._run(arrays, deadline)  # type: ignore[return-value]
        except BaseException as error:
            self._lock.release_all()
            if isinstance(error, OpError) or not isinstance(error, Exception):
                raise
            raise as_op_error(error) from error

    def precompile(self, feeds: Mapping[str, Declared], for_this_process: bool) -> list[Deferred]:
        from tensorkiln.runtime.precompiling import precompile  # Most processes never need it.

        with only_op_errors():
            return precompile(self._run, {key: feeds[key] for key in self._keys}, for_this_process=for_this_process)

    def shortcut(self, values: Mapping[str, object], result_keys: Sequence[str] | None) -> Shortcut | None:
        """Inputs that had to be converted match no program's route, and so get none."""
        arrays = [x for key in self._keys if type(x := values[key]) is np.ndarray]
        if isinstance(self._run, Dispatcher) and len(arrays) == len(self._keys):
            return self._run.shortcut(self._keys, arrays, result_keys)
        return None


def _deadline(timeout: object) -> float:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise InvalidArgumentError(f"timeout is {timeout!r}, but must be None or a number of seconds")
    return time.monotonic() + float(timeout)


def feed_spec(source: Source, tensor: NamedTensor, request: Function, argument: str) -> TensorSpec:
    """Works out what a feed must be. The graph overrides a signature, which may have been written by hand."""
    node = source.node(tensor.name)
    spec = declared_spec(node) if node.op in FEEDABLE else replace(tensor.spec, shape=tensor.spec.shape or None)
    if tensor.takes_any_shape:
        spec = replace(spec, shape=None)
    if node.op in FEEDABLE:
        return spec
    candidates = _expected_dtypes(source, source.tensor(tensor.name), request, Endpoint(argument))
    return replace(spec, dtype=next((dtype for dtype in candidates if dtype is not None), spec.dtype))


def _expected_dtypes(source: Source, tensor: Endpoint, request: Function, argument: Endpoint) -> Iterator[DType | None]:
    yield source.output_dtype(tensor)
    # What lies behind a feed need not be supported, and then only the feed's users can tell.
    for node in request.nodes.values():
        if argument in node.inputs and (definition := ops.lookup(node.op)):
            yield from (dtype for x, dtype in zip(node.inputs, definition.input_dtypes(node.attrs)) if x == argument)
