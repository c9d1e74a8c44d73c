"""Runs the server in several processes that share its ports, and lets one of them ask the others."""

from __future__ import annotations

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from subprocess import Popen

from tensorkiln.errors import UnavailableError
from tensorkiln.serving import children
from tensorkiln.serving.options import Options
from tensorkiln.serving.status import detached
from tensorkiln.support.records import dataclass

_log = logging.getLogger("tensorkiln")


@dataclass(frozen=True)
class Worker:
    """One process's place among the workers."""

    index: int = 0
    count: int = 1
    folder: str = ""  # of their sockets. Only this user can enter it, so what comes through them is trusted.

    def answer(self, methods: Mapping[str, Callable[..., object]]) -> None:
        """Answers the other workers from now on."""

        def reply(connection: Connection) -> None:
            with connection, suppress(OSError, EOFError):
                name, arguments = connection.recv()
                try:
                    outcome = methods[name](*arguments)
                except Exception as error:
                    outcome = detached(error)
                connection.send(outcome)

        def accept(listener: Listener) -> None:
            while True:
                threading.Thread(target=reply, args=[listener.accept()], daemon=True).start()

        if self.count > 1:
            listener = Listener(self._address(self.index), backlog=128)
            threading.Thread(target=accept, args=[listener], daemon=True).start()

    def ask_others(self, name: str, *arguments: object) -> list[object]:
        """Calls a method of each other worker in turn, and gives its result or its error."""
        outcomes = []
        for index in (index for index in range(self.count) if index != self.index):
            try:
                with Client(self._address(index)) as connection:
                    connection.send((name, arguments))
                    outcomes.append(connection.recv())
            except (OSError, EOFError):
                outcomes.append(UnavailableError(f"worker {index} is starting or stopping"))
        return outcomes

    def _address(self, index: int) -> str:
        return os.path.join(self.folder, str(index))


def supervise(serve: Callable[[Options, Worker], object], options: Options, count: int) -> int:
    """Runs `serve` in each worker, and returns an exit code. Once one worker ends, the others are drained."""
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        running: dict[int, Popen[bytes]] = {}

        def stop(*signal_and_frame: object) -> None:
            for pid in list(running):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

        for index in range(count):
            child = children.start(serve, options, Worker(index, count, folder))
            running[child.pid] = child
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        has_failed = False
        while running:
            pid, status = os.wait()
            if running.pop(pid, None):  # As a container's first process, this one also inherits orphans.
                if (code := os.waitstatus_to_exitcode(status)) not in (0, -signal.SIGTERM):
                    _log.error("The worker %d ended with %d", pid, code)
                    has_failed = True
                stop()
        return int(has_failed)


def require_free_port(host: str, port: int) -> None:
    """Raises if the port is taken. Workers share theirs, and so would not notice another server's workers there."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise UnavailableError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
