"""The cycle collector's pause, the C library and /proc."""

import ctypes
import errno
import mmap
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tensorkiln import errors
from tensorkiln.support import libc, procfs

PRELUDE = """
import gc, os, threading
from tensorkiln.support import collector, locks
from tensorkiln.support.helper_threads import HelperThread
done = threading.Event()
"""


def run_alone(script):
    """Runs in a new process, because pytest has threads of its own."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_a_lone_thread_pauses_the_collector_and_restores_it():
    run_alone("""
        HelperThread(target=done.wait, daemon=True).start()
        with collector.paused():
            with collector.paused():
                assert not gc.isenabled()
            assert not gc.isenabled()
        assert gc.isenabled()
        gc.disable()
        with collector.paused():
            pass
        assert not gc.isenabled()
    """)


def test_the_collector_stays_on_under_other_threads():
    run_alone("""
        seen = []
        def look():
            with collector.paused():
                seen.append(gc.isenabled())
        (worker := threading.Thread(target=look)).start()
        worker.join()
        (waiter := threading.Thread(target=done.wait, daemon=True)).start()
        look()
        done.set()
        waiter.join()
        look()
        assert seen == [True, True, False], seen
    """)


def test_a_fork_waits_for_the_end_of_another_thread_s_pause():
    run_alone("""
        entered = threading.Event()
        def work():
            with collector.paused():
                entered.set()
                while not locks._forks.waiting:
                    os.sched_yield()
                done.set()
        threading.Thread(target=work, daemon=True).start()
        entered.wait()
        if (pid := os.fork()) == 0:
            os._exit(0 if done.is_set() and gc.isenabled() else 1)
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_executable_memory_is_not_writable():
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        libc.make_executable(address, len(page))
        mappings = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
    bounds = {tuple(int(end, 16) for end in span.split("-")): mode for span, mode in mappings}
    assert [mode for (start, end), mode in bounds.items() if start <= address < end] == ["r-xp"]


@pytest.mark.parametrize(
    ("code", "error"), [(errno.EACCES, errors.PermissionDeniedError), (errno.ENOMEM, errors.ResourceExhaustedError)]
)
def test_a_refusal_to_make_memory_executable_is_named(monkeypatch, code, error):
    def refuse(*arguments):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(libc.process, "mprotect", refuse)
    with pytest.raises(error, match="executable"):
        libc.make_executable(0, mmap.PAGESIZE)


def test_a_function_is_found_by_its_name():
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(libc.address_of("abs"))(-3) == 3


def test_memory_usage_is_in_bytes():
    size = 64 << 20
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        mapped = procfs.memory_usage()
    assert mapped.peak_bytes >= mapped.resident_bytes > size
    assert mapped.resident_bytes - procfs.memory_usage().resident_bytes > size // 2
