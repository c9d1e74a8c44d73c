"""Lets long work report its progress. Only the command line listens, so the library prints nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Listener(Protocol):
    def activity(self, title: str) -> AbstractContextManager[None]:
        """Surrounds a piece of work. One inside another is a part of that."""

    def advance(self, stage: str, done: int, total: int) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    previous = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(previous)


def activity(title: str) -> AbstractContextManager[None]:
    return listener.activity(title) if (listener := _listener.get()) else nullcontext()


def counted(items: Collection[Item], stage: str) -> Iterable[Item]:
    """Iterates over `items`, and reports each as one step of a stage of the current activity."""
    return _counted(items, stage, listener) if (listener := _listener.get()) else items


def _counted(items: Collection[Item], stage: str, listener: Listener) -> Iterator[Item]:
    for done, item in enumerate(items):
        listener.advance(stage, done, len(items))
        yield item
    listener.advance(stage, len(items), len(items))
