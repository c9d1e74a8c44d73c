"""Shows long work on a terminal, in one line that vanishes when the work ends."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tensorkiln.support.helper_threads import HelperThread

# Seconds of work, in all, before anything is shown.
_SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_BETWEEN_FRAMES = 0.1
_BAR_WIDTH = 24


class ProgressBar:
    """Draws progress from a thread of its own, so that it moves even while a single step takes long."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._worked = 0.0
        self._is_active = False
        self._stage: tuple[str, int, int | None] = "", 0, None

    @contextmanager
    def activity(self, title: str) -> Iterator[None]:
        if self._is_active:
            yield
            return
        self._is_active, self._stage = True, ("", 0, None)
        ended, start = threading.Event(), time.monotonic()
        painter = HelperThread(target=self._paint, args=(title, start - self._worked, ended))
        painter.start()
        try:
            yield
        finally:
            ended.set()
            painter.join()
            self._is_active, self._worked = False, self._worked + time.monotonic() - start

    def advance(self, stage: str, done: int, total: int) -> None:
        self._stage = stage, done, total

    def _paint(self, title: str, start: float, ended: threading.Event) -> None:
        if ended.wait(max(start + _SECONDS_BEFORE_SHOWING - time.monotonic(), _SECONDS_BETWEEN_FRAMES)):
            return
        # Imported only now, so that quick commands do not pay for it.
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        console = Console(file=self._terminal)
        if console.is_dumb_terminal:
            return
        columns = "{task.description}", BarColumn(_BAR_WIDTH), "{task.fields[detail]}"
        with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=None, detail="")
            while not ended.is_set():
                stage, done, total = self._stage
                detail = f"{time.monotonic() - start:.0f} s" + (f", {stage}: {done:,} of {total:,}" if total else "")
                bar.update(task, completed=done, total=total, detail=detail, refresh=True)
                ended.wait(_SECONDS_BETWEEN_FRAMES)
