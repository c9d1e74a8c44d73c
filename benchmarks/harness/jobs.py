"""Runs worker.py on one job, and turns its errors, crashes and hangs into a `Failure`."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

WORKER = Path(__file__).resolve().parents[1] / "worker.py"

Result = dict[str, Any]


class Failure(Exception):
    """A configuration that gives no timing. `status` is the word that the tables show."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def run_worker(
    python: str,
    job: Mapping[str, object],
    timeout: float,
    onednn: bool = False,
    cache: str | None = None,
    check: Callable[[Path], None] = lambda folder: None,
    recheck: Callable[[Path], None] = lambda folder: None,
) -> Result:
    """Runs a job in a fresh process. `check` sees its outputs before they are timed, and `recheck` after."""
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
    if cache:
        environment["XDG_CACHE_HOME"] = cache
    with tempfile.TemporaryDirectory() as name, open(Path(name) / "log", "w+", errors="replace") as log:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps({**job, "started": time.time()}))
        command = [python, WORKER, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
            try:
                if not select.select([process.stdout], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired(command, timeout)
                if process.stdout.readline():
                    check(folder)
                    process.communicate("time\n", timeout)
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                raise Failure("timeout", f"no answer in {timeout:g} s") from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if not (folder / "result.json").exists():
            log.seek(0)
            raise Failure("crashes", f"exit code {process.returncode}: {' '.join(log.read()[-300:].split())}")
        result = json.loads((folder / "result.json").read_text())
        if "error" in result:
            raise Failure("fails", result["error"])
        recheck(folder)
        return result
