"""Measures how long after a timeout, and after Ctrl-C, a call into an endless loop returns.

    python benchmarks/stopping.py

Each figure is the worst of four kinds of loop and three moments.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import tensorkiln

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.endless_loops import FOREVER, LOOPS, build
from support.saved_files import write_graph

MOMENTS = 0.03, 0.11, 0.26


def delay(model, loop, moment, by_signal):
    due = time.monotonic() + moment
    try:
        if by_signal:
            threading.Timer(moment, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.run(loop, FOREVER, timeout=60 if by_signal else moment)
    except (KeyboardInterrupt, tensorkiln.errors.DeadlineExceededError):
        return time.monotonic() - due


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with tempfile.TemporaryDirectory() as folder:
        path = write_graph(Path(folder, "loops.pb"), build)
        print("| engine | timeout, ms | Ctrl-C, ms |\n| --- | --- | --- |")
        for engine in ("compiled", "auto", "dataflow"):
            model = tensorkiln.load(path, engine=engine)
            for loop in LOOPS:
                model.run(loop, {"n": 2})
            worst = [
                max(delay(model, x, at, by_signal) for x in LOOPS for at in MOMENTS) for by_signal in (False, True)
            ]
            print(f"| `{engine}` | {worst[0] * 1e3:.0f} | {worst[1] * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
