"""Native code as a part of a Python process: signals, forks, the GIL and memory."""

import ctypes
import gc
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.backend_testing import traced

from tensorkiln import errors, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.cpu.llvm import jit
from tensorkiln.support import target


def executable(function, *types):
    return CpuBackend(threads=2).compile(traced(function, *types)).bind([], [])


def halve_while_positive(x):
    return hlo.while_loop(lambda y: y >= 0, lambda y: y * 0.5, [x])


def test_an_interrupt_stops_an_endless_loop_which_holds_no_gil_and_stays_usable():
    run = executable(halve_while_positive, "f32[]")
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run([np.array(1, np.float32)], time.monotonic() + 60)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert run([np.array(-4, np.float32)], None)[0] == -4
    with pytest.raises(errors.DeadlineExceededError):
        run([np.array(1, np.float32)], time.monotonic())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_thread_pool_of_its_own():
    run, x = executable(lambda x: hlo.exp(x), "f32[400000]"), np.zeros(400_000, np.float32)
    run([x], None)
    if (child := os.fork()) == 0:
        is_right = (run([x], None)[0] == 1).all()
        os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_compiling_leaks_nothing():
    class Statistics(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    def bytes_in_use_after(modules):
        for number in range(modules):
            jit.object_code(f"define i64 @f() {{ ret i64 {number} }}", target.host())
        gc.collect()
        return ctypes.CFUNCTYPE(Statistics)(("mallinfo2", ctypes.CDLL(None)))().in_use

    # The least of three, since the process has other threads.
    sizes = [bytes_in_use_after(100) for _ in range(4)]
    assert min(np.diff(sizes)) < 100 * 100


def test_a_program_that_is_dropped_gives_its_code_back():
    def code_bytes():
        gc.collect()
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    executable(lambda x: -x, "f32[3]")
    before = code_bytes()
    kept = [executable(lambda x: -x, "f32[3]") for _ in range(20)]
    assert code_bytes() > before
    kept.clear()
    assert code_bytes() <= before
