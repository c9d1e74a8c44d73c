"""Calls a function in a new process, which has this one's flags and ends when this one does."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tensorkiln import flags


def start(function: Callable[..., object], *arguments: object) -> subprocess.Popen[bytes]:
    # Not a fork, which gRPC's threads do not survive. -P keeps the current folder off the module path, and the session
    # keeps a terminal's Ctrl-C to the parent.
    command = [sys.executable, "-P", "-m", __name__]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert child.stdin
    with suppress(BrokenPipeError):
        pickle.dump((flags.current(), function, arguments), child.stdin)
        child.stdin.flush()
    return child


def run(function: Callable[..., object], *arguments: object) -> None:
    with start(function, *arguments) as child:
        child.wait()


def exit_now(code: int) -> NoReturn:
    """Ends the process without waiting for threads, which may be in the middle of a long call or a compilation."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    parents_flags, function, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with flags.overridden(parents_flags):
        function(*arguments)
    exit_now(0)


if __name__ == "__main__":
    _main()
