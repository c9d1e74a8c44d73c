"""Keeps the running request's deadline in a context variable, so that code at any depth can check it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.errors import DeadlineExceededError

# A `time.monotonic()` value, or None.
current: ContextVar[float | None] = ContextVar("deadline", default=None)


def timed_out() -> DeadlineExceededError:
    return DeadlineExceededError("the request ran past its timeout")


@contextmanager
def until(deadline: float | None) -> Iterator[None]:
    """Sets the deadline for the block."""
    previous = current.set(deadline)
    try:
        yield
    finally:
        current.reset(previous)


def check() -> None:
    """Raises DeadlineExceededError if the deadline has passed."""
    if (deadline := current.get()) is not None and time.monotonic() > deadline:
        raise timed_out()


def lock_timeout(deadline: float | None) -> float:
    """Converts a deadline to the timeout that a lock's `acquire` takes."""
    return -1 if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)


class _Extended(float):
    """A deadline that already includes the grace period."""


class GracePeriod:
    """A grace period, for which a compilation may go on past the deadline.

    One that is cut short is lost. So the next gets twice as long, and calls with a timeout succeed in the end.
    """

    def __init__(self) -> None:
        self._seconds = 0.5

    @contextmanager
    def granted(self) -> Iterator[None]:
        deadline = current.get()
        if deadline is None or isinstance(deadline, _Extended):
            yield
            return
        try:
            with until(_Extended(deadline + self._seconds)):
                yield
        except DeadlineExceededError:
            self._seconds *= 2
            hint = "the first call of a shape compiles it, so make that call with a longer timeout"
            raise DeadlineExceededError("the request ran past its timeout while it was compiled", hint=hint) from None
