"""Runs trials in a child process, so that a crash or a hang is one more result and not the end of the run."""

import faulthandler
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

Case = TypeVar("Case")
Result = TypeVar("Result")

_BLOCKED_SECONDS = 600


@dataclass(frozen=True)
class Crash:
    """A trial that raised, was killed by a signal or never ended."""

    description: str


def isolated(
    trial: Callable[[Case], Result], cases: Iterable[Case], *, cpu_seconds: float = 60
) -> Iterator[tuple[Case, Result | Crash]]:
    """Yields each case with what `trial` made of it. One child serves case after case, until one of them kills it.

    `trial`, the cases and the results are pickled. The limit is on CPU time, so a busy machine causes no false hang.
    """
    child = None
    try:
        for case in cases:
            if child is None or not child.process.is_alive():
                child = _Child(trial, cpu_seconds)
            yield case, child.ask(case)
    finally:
        if child is not None:
            child.stop()


class _Child:
    def __init__(self, trial: Callable, cpu_seconds: float) -> None:
        context = multiprocessing.get_context("spawn")  # The parent may hold TensorFlow, which does not survive a fork.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(trial, theirs, cpu_seconds))
        self.process.start()
        theirs.close()

    def ask(self, case: object) -> object:
        self.pipe.send(case)
        if not self.pipe.poll(_BLOCKED_SECONDS):
            self.stop()
            return Crash("hang: blocked without using the CPU")
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
        status = self.process.exitcode
        if status == -signal.SIGPROF:
            return Crash("hang: ran out of CPU time")
        return Crash(f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(trial: Callable, pipe: Connection, cpu_seconds: float) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # Prints where the trial hangs, and then dies of the signal.
    while True:
        case = pipe.recv()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            pipe.send(trial(case))
        except Exception:
            pipe.send(Crash(traceback.format_exc()))
