"""Locks that respect the request's deadline, and that are safe across a fork."""

from __future__ import annotations

import _thread
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from tensorkiln.support import deadlines

Owner = TypeVar("Owner")
Value = TypeVar("Value")

# A lock that is held for longer guards a long call, whose end a fork does not wait for.
_FORK_WAIT_SECONDS = 1.0
_FORK_RETRY_SECONDS = 0.01


def _is_owned(lock: _thread.RLock) -> bool:
    """Tells whether this thread holds the lock."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock. `with` raises DeadlineExceededError rather than wait past the deadline."""

    def __init__(self) -> None:
        hold_across_forks(self)

    def __enter__(self) -> bool:  # type: ignore[override]
        while not (self.acquire(False) or self.acquire(True, _FORK_RETRY_SECONDS)):
            deadlines.check()
            pause_for_fork()  # The holder may be waiting for a fork, which waits for this thread.
        return True

    def release_all(self) -> None:
        """Releases every hold of this thread. Ctrl-C can come between taking a lock and the `try` that frees it."""
        while _is_owned(self):
            self.release()


class StateLock(Lock):  # type: ignore[misc]
    """Guards state that is written in place. A fork waits until its holder releases it or calls `pause_for_fork`."""

    def __enter__(self) -> bool:  # type: ignore[override]
        pause_for_fork()  # Writers that follow each other closely would never let a fork have the lock.
        return super().__enter__()


class cached_property(Generic[Owner, Value]):
    """Caches a property as functools does, but without Python 3.11's one lock for all instances.

    Threads that race each compute it, and all get the first value that was stored.
    """

    def __init__(self, compute: Callable[[Owner], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Owner, owner: type | None = None) -> Value:
        values: dict[str, Value] = vars(instance)
        return values.setdefault(self._compute.__name__, self._compute(instance))


class _Forks:
    """Makes a fork wait until no thread is in the middle of something that the child could not finish."""

    def __init__(self) -> None:
        self.locks: set[weakref.ref[_thread.RLock]] = set()
        self._reset([])

    def _reset(self, busy: list[int]) -> None:
        self.changed = threading.Condition()
        self.busy = busy  # the threads that a fork waits for, once for each reason
        self.waiting: list[int] = []  # the threads that are about to fork
        self.paused: set[StateLock] = set()  # those whose holders cannot go on before the fork is over
        self.wants_pause = False

    def is_due(self) -> bool:
        """Tells whether a waiting fork could go ahead now."""
        return any(set(self.busy) <= {thread} for thread in self.waiting)

    def before(self) -> None:
        me = threading.get_ident()
        self.changed.acquire()
        self._taken: dict[_thread.RLock, bool] = {}
        self.waiting.append(me)
        try:
            self.changed.wait_for(lambda: set(self.busy) <= {me})
        finally:
            self.waiting.remove(me)
        self._take_locks(_FORK_WAIT_SECONDS)
        while any(isinstance(x, StateLock) and not (taken or x in self.paused) for x, taken in self._taken.items()):
            self.wants_pause = True
            self._release()  # The writer may need one of them to reach a pause.
            time.sleep(_FORK_RETRY_SECONDS)
            self._take_locks(_FORK_RETRY_SECONDS)

    def _take_locks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._taken = {lock: lock.acquire(True, deadlines.lock_timeout(deadline)) for lock in self._live_locks()}

    @contextmanager
    def between_forks(self) -> Iterator[None]:
        """Holds `changed`. While this thread waits for that, a fork may copy the state that it has locked."""
        held = {lock for lock in self._live_locks() if isinstance(lock, StateLock) and _is_owned(lock)}
        try:
            self.paused |= held
            with self.changed:
                yield
                self.paused -= held  # before another fork can begin
        except BaseException:
            self.paused -= held
            raise

    def _live_locks(self) -> list[_thread.RLock]:
        return [lock for reference in self.locks.copy() if (lock := reference()) is not None]

    def after_in_parent(self) -> None:
        self.wants_pause = False
        self._release()
        self.changed.notify_all()
        self.changed.release()

    def after_in_child(self) -> None:
        for lock in self._live_locks():
            if not _is_owned(lock):
                lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._release()
        self._reset([thread for thread in self.busy if thread == threading.get_ident()])

    def _release(self) -> None:
        while self._taken:
            lock, is_taken = self._taken.popitem()
            if is_taken:
                lock.release()


_forks = _Forks()
os.register_at_fork(before=_forks.before, after_in_parent=_forks.after_in_parent, after_in_child=_forks.after_in_child)


def hold_across_forks(lock: _thread.RLock) -> None:
    """Makes every fork take `lock` first, so that what it guards is consistent in the child."""
    _forks.locks.add(weakref.ref(lock, _forks.locks.discard))


def pause_for_fork() -> None:
    """Lets a fork that has waited long go ahead. Call it now and then, where nothing is half written."""
    if _forks.wants_pause:
        with _forks.between_forks():
            pass


@contextmanager
def forks_postponed() -> Iterator[None]:
    """Makes forks wait for the end of the block. A child could not finish an import or a run of LLVM."""
    me = threading.get_ident()
    try:
        with _forks.between_forks():
            _forks.changed.wait_for(lambda: not _forks.is_due())
            _forks.busy.append(me)
        yield
    finally:
        with _forks.changed:
            if me in _forks.busy:
                _forks.busy.remove(me)
            _forks.changed.notify_all()
