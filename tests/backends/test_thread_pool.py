"""The thread pool by itself. Most kernels here are Python functions, whose tasks wait for each other."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue

import numpy as np
import pytest

from tensorkiln.backends.cpu.abi import Context
from tensorkiln.backends.cpu.llvm import jit, linker, llvm_printer
from tensorkiln.backends.cpu.runtime import thread_pool
from tensorkiln.backends.cpu.runtime.library import Library
from tensorkiln.backends.cpu.runtime.thread_pool import MAX_JOBS, MAX_THREADS, PARALLEL_FOR
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.support import target
from tensorkiln.support.buffers import aligned_empty

PATIENCE = 60  # seconds, which only a failing test uses up
WORDS = k.pointer_to(I64)
Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
MOST_TASKS, MOST_THREADS = 40, 6
FAULTS, THREADS, RUNS = 0, 1, 2  # the words of the stress kernel's buffer


def stress_functions():
    """Builds a caller of many small jobs, which counts the faults that it and its kernel see."""
    with k.function("count", [WORDS, I64, I64, WORDS]) as count:
        buffer, begin, end, memory = count.parameters
        is_in_use, index = memory.atomic("exchange", 1), memory[1]
        (buffer + FAULTS).atomic("add", is_in_use + k.select(index < buffer[THREADS], 0, 1))
        with k.when((begin % 7).eq(3)):
            k.call("sched_yield")  # lets the others in, however few CPUs there are
        for task in k.loop(begin, end):
            (buffer + RUNS + task).atomic("add", 1)
        memory.atomic("store", 0)
    with k.function("stress", [WORDS, WORDS, I64]) as stress:
        context, buffer, jobs = stress.parameters
        for job in k.loop(jobs):
            tasks, buffer[THREADS] = job % (MOST_TASKS + 1), job % MOST_THREADS + 1
            k.call(PARALLEL_FOR, context, k.function_address("count"), buffer, tasks, job % 5 + 1, buffer[THREADS])
            for task in k.loop(MOST_TASKS):
                runs = (buffer + RUNS + task).atomic("exchange", 0)
                (buffer + FAULTS).atomic("add", k.select(runs.eq(k.select(task < tasks, 1, 0)), 0, 1))
    return [count, stress]


@cache
def library():
    with k.function("join", [WORDS]) as join:
        thread_pool.join_threads(*join.parameters)
    functions, machine = [*thread_pool.functions(), *stress_functions(), join], target.host()
    code = jit.object_code(llvm_printer.print_module(functions, machine), machine)
    return Library(linker.link([code], [function.name for function in functions]))


def call(name, *arguments):
    words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(library().address(name))(*words)


class Pool:
    def __init__(self, cpus):
        library()
        self._words = aligned_empty((thread_pool.POOL_WORDS,), I64)
        self._words[...] = 0
        self._words[thread_pool.CPUS] = cpus
        self.callers = ThreadPoolExecutor(2 * MAX_JOBS)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.callers.shutdown()
        call("join", self._words)

    def context(self, thread_memory, thread_bytes):
        context = np.zeros(len(Context), I64)
        context[Context.POOL] = self._words.ctypes.data
        context[Context.THREAD_MEMORY], context[Context.THREAD_BYTES] = thread_memory, thread_bytes
        return context

    def run(self, tasks, threads, on_piece=lambda index: None):
        """Runs a job, checks that each task ran once, and gives each piece's participant, start and thread."""
        pieces, done, errors = [], [], []

        @Kernel
        def kernel(_, begin, end, index):  # with parts of one byte from address 0, the memory is the index
            pieces.append((index, begin, threading.get_native_id()))
            try:
                on_piece(index)
            except Exception as error:
                errors.append(error)
            done.extend(range(begin, end))

        call(PARALLEL_FOR, self.context(0, 1), ctypes.cast(kernel, ctypes.c_void_p).value, 0, tasks, 1, threads)
        assert not errors
        assert sorted(done) == list(range(tasks))
        return pieces

    def meet(self, threads):
        """Runs a job that ends only if it gets all of its threads at once."""
        barrier = threading.Barrier(threads, timeout=PATIENCE)
        return self.run(threads, threads, lambda index: barrier.wait())


class HeldJob:
    """A job on a thread of its own, whose participants wait in each piece until they are let go."""

    def __init__(self, pool, threads):
        self._arrivals, self._is_released = SimpleQueue(), False
        self._permits = [threading.Semaphore(0) for _ in range(threads)]
        self._pieces = pool.callers.submit(pool.run, 64 * threads, threads, self._wait)

    def _wait(self, index):
        self._arrivals.put(index)
        assert self._is_released or self._permits[index].acquire(timeout=PATIENCE)

    def arrivals(self, count):
        return {self._arrivals.get(timeout=PATIENCE) for _ in range(count)}

    def end_pieces(self, indices):
        for index in indices:
            self._permits[index].release()

    def finish(self):
        self._is_released = True
        self.end_pieces(range(len(self._permits)))
        return self._pieces.result()


@pytest.mark.parametrize(("tasks", "threads"), [(0, 4), (1, 4), (9, 1), (3, 8), (100, 3), (600, MAX_THREADS + 9)])
def test_participants_have_indices_of_their_own_within_the_limit(tasks, threads):
    with Pool(cpus=0) as pool:
        participants = {(index, thread) for index, _, thread in pool.run(tasks, threads)}
    assert len(participants) == len(dict(participants))
    assert all(index < min(threads, max(tasks, 1), MAX_THREADS) for index, _ in participants)
    assert all((index == 0) == (thread == threading.get_native_id()) for index, thread in participants)


def test_a_lone_caller_gets_all_its_threads_and_each_starts_on_the_same_range_every_time():
    with Pool(cpus=2) as pool:
        first = sorted(pool.meet(4))
        assert [(index, begin) for index, begin, _ in first] == [(i, i) for i in range(4)]
        for threads in (4, 2, 3, 4):
            assert sorted(pool.meet(threads)) == first[:threads]


def test_concurrent_callers_all_get_helpers():
    barrier = threading.Barrier(9, timeout=PATIENCE)
    with Pool(cpus=9) as pool:
        jobs = [pool.callers.submit(pool.run, 3, 3, lambda index: barrier.wait()) for _ in range(3)]
        assert len({thread for job in jobs for _, _, thread in job.result()}) == 9


def test_a_job_that_has_all_the_workers_gives_half_to_a_second_and_gets_them_back():
    with Pool(cpus=6) as pool:
        first = HeldJob(pool, 6)
        assert first.arrivals(6) == {0, 1, 2, 3, 4, 5}
        second = HeldJob(pool, 6)
        assert second.arrivals(1) == {0}
        for index, (job, new_index) in enumerate([(first, 1), (second, 1), (first, 2), (second, 2)], 1):
            first.end_pieces([index])
            assert job.arrivals(1) == {new_index}
        first.end_pieces([5])  # whose CPU the second caller has taken
        assert {index for index, _, _ in second.finish()} == {0, 1, 2}
        assert first.arrivals(2) == {3, 4}
        first.finish()


def test_workers_that_a_narrow_job_leaves_help_a_wide_one_until_they_are_needed():
    with Pool(cpus=8) as pool:
        narrow = HeldJob(pool, 2)
        assert narrow.arrivals(2) == {0, 1}
        wide = HeldJob(pool, 8)
        assert wide.arrivals(6) == {0, 1, 2, 3, 4, 5}
        narrow.finish()
        assert wide.arrivals(1) == {6}
        third = HeldJob(pool, 8)
        assert third.arrivals(1) == {0}
        wide.end_pieces(range(1, 7))
        assert len(third.arrivals(3)) == 3
        third.finish()
        wide.finish()


@pytest.mark.parametrize(("cpus", "callers"), [(3, 3), (3, MAX_JOBS + 2), (MAX_THREADS, MAX_JOBS)])
def test_workers_stand_aside_while_callers_may_need_every_cpu_and_then_return(cpus, callers):
    with Pool(cpus) as pool:
        held = []
        for _ in range(callers - 1):
            held.append(HeldJob(pool, 2))
            while held[-1].arrivals(1) != {0}:
                pass
        for _ in range(20):
            assert {index for index, _, _ in pool.run(64, 3)} == {0}
        for job in held:
            job.finish()
        helped = threading.Event()
        for _ in range(PATIENCE * 100):
            pool.run(3, 3, lambda index: helped.set() if index else helped.wait(0.005))
            if helped.is_set():
                break
        assert helped.is_set()


@pytest.mark.parametrize(("cpus", "callers"), [(0, 1), (0, 3), (2, 4), (8, 2), (12, 5)])
def test_every_task_runs_once_and_before_its_job_returns(cpus, callers):
    def count_faults(jobs):
        memory, buffer = np.array([(0, index) for index in range(MOST_THREADS)], I64), np.zeros(RUNS + MOST_TASKS, I64)
        call("stress", pool.context(memory.ctypes.data, memory.strides[0]), buffer, jobs)
        return buffer[FAULTS]

    with Pool(cpus) as pool:
        for _ in range(3):  # callers come and go, so the plan changes under open jobs
            assert not any(pool.callers.map(count_faults, [200 * (i + 1) for i in range(callers)]))
