"""Records where the time of a call goes. Only a model that is loaded and run under `recording` times its parts."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeVar

Result = TypeVar("Result")


class Work(NamedTuple):
    """Something that takes time. `flops` and `bytes` are for one run, and 0 where they are not known."""

    kind: Literal["kernel", "loop", "program", "host", "cluster", "call"]
    description: str
    nodes: tuple[str, ...] = ()  # the graph's nodes that it comes from, the most important first
    flops: int = 0
    bytes: int = 0


class Part(NamedTuple):
    work: Work
    cluster: Work | None  # the cluster that it ran in


class Profile:
    """Sums the time of each part, without that of the parts inside it. It is for one thread."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self.runs: Counter[Part] = Counter()
        self._accounted = 0.0
        self._cluster: Work | None = None

    def timed(self, work: Work, function: Callable[..., Result]) -> Callable[..., Result]:
        """Wraps `function` so that its time is recorded as `work`."""

        def run(*arguments: object) -> Result:
            outer, accounted = self._cluster, self._accounted
            if work.kind == "cluster":
                self._cluster = work
            start = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.add([(work, time.perf_counter() - start - (self._accounted - accounted), 1)])
                self._cluster = outer

        return run

    def add(self, timings: Iterable[tuple[Work, float, int]]) -> None:
        """Records the seconds and the number of runs of each piece of work."""
        start = time.perf_counter()
        for work, seconds, runs in timings:
            if runs:
                part = Part(work, self._cluster)
                self.seconds[part] += seconds
                self.runs[part] += runs
                self._accounted += seconds
        self._accounted += time.perf_counter() - start  # The bookkeeping is nobody's time.

    def clear(self) -> None:
        self.seconds.clear()
        self.runs.clear()


_current: ContextVar[Profile | None] = ContextVar("profile", default=None)
current = _current.get


@contextmanager
def recording() -> Iterator[Profile]:
    profile = Profile()
    previous = _current.set(profile)
    try:
        yield profile
    finally:
        _current.reset(previous)
