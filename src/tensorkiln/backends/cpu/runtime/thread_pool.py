"""The thread pool, as generated code over pthreads. A block of zeros is a pool with no threads yet.

A caller opens its job in the lowest free slot. The job has a seat for each participant, with a range of the tasks
and a part of the thread memory. A participant takes from the others' ranges when its own is done, so the caller,
who has seat 0, can finish alone, and a worker can leave between any two pieces.

The plan says how many slots were in use lately, and how many workers fit on the CPUs beside that many callers.
Those workers are dealt out over the slots in turn. Each has a fixed seat, its home, so the same core meets the same
data from call to call. While its home stays quiet, a worker takes a spare seat elsewhere. Those that do not fit sleep.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import overload

from tensorkiln.backends.cpu.abi import Context, nanoseconds
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8

PARALLEL_FOR = "tensorkiln_parallel_for"
_WORKER, _REPLAN = "tensorkiln_worker", "tensorkiln_replan"
MAX_THREADS = 256
MAX_JOBS = 64  # further callers work alone


@overload
def _seats_in(slot: int) -> int: ...
@overload
def _seats_in(slot: k.Number) -> k.Number: ...
def _seats_in(slot: int | k.Number) -> int | k.Number:
    """Bounds a job's participants by its fair share, since all lower slots were taken when it opened."""
    return MAX_THREADS // (slot + 1) if isinstance(slot, int) else k.constant(MAX_THREADS) // (slot + 1)


# Offsets in 64-bit words. What different threads write lies on different pairs of cache lines.
_LINE = 16
# Of a seat.
_CURSOR, _IS_TAKEN = range(2)
# Of a job. Its epoch is odd while it is open, and changes whenever workers should look at it again.
_EPOCH, _KERNEL, _BUFFERS, _TASKS, _GRAIN, _PARTS, _CONTEXT, _FIRST_SEAT = range(8)
_VISITORS = _LINE  # the workers that may be reading the job
_JOB_WORDS = 2 * _LINE
# Of the pool. Its owner may set CPUS before the first job; 0 stands for as many as the widest job has asked for.
CPUS, _PLAN, _REPLAN_AT, _WIDEST, _WORKERS, _PROCESS = range(6)  # written under the mutex
_SLEEPERS, _STARTED = _LINE, _LINE + 1
_MUTEX, _NEW_JOB, _MORE_ROOM = 2 * _LINE, 3 * _LINE, 4 * _LINE  # the last two are conditions
_IN_USE_UNTIL = 5 * _LINE  # for each slot, a time or _HELD
_JOBS = _IN_USE_UNTIL + MAX_JOBS
_SEATS = _JOBS + MAX_JOBS * _JOB_WORDS
_THREAD_IDS = _SEATS + sum(map(_seats_in, range(MAX_JOBS))) * _LINE
POOL_WORDS = _THREAD_IDS + MAX_THREADS

_HELD = 2**63 - 1
_STOP = -1  # in place of a plan
_LINGER_NANOSECONDS = 1_000_000  # a caller needs its CPU between jobs too, so it counts for this long after one
_SPINS_BETWEEN_YIELDS = 512
_SPINS_BEFORE_LENDING = 4 * _SPINS_BETWEEN_YIELDS  # longer than most gaps between one caller's jobs
_SPINS_BEFORE_SLEEP = 32 * _SPINS_BETWEEN_YIELDS  # a few hundred microseconds

_WORDS = k.pointer_to(I64)


class _Plan:
    """The current numbers of callers and of workers that may help. They share a word, so they change together."""

    def __init__(self, pool: k.Pointer) -> None:
        self._address = pool + _PLAN
        self.word = self._address.atomic("load")
        self.callers, self.helpers = self.word & 0xFFFF, self.word >> 16

    def has_changed(self) -> k.Number:
        return self._address.atomic("load").ne(self.word)

    def replace(self, callers: k.Number, helpers: k.Number) -> None:
        self._address.atomic("store", callers | helpers << 16)


def _job(pool: k.Pointer, slot: k.Number) -> k.Pointer:
    return pool + (_JOBS + slot * _JOB_WORDS)


def _seat(job: k.Pointer, number: k.Number) -> k.Pointer:
    return job.address(_FIRST_SEAT, I64) + number * _LINE


def _wrapped(index: k.Number, count: k.Number) -> k.Number:
    """Computes `index % count` for an index below twice the count."""
    return k.select(index < count, index, index - count)


def _work(job: k.Pointer, me: k.Operand, before_piece: Callable[[], None]) -> None:
    """Runs tasks from seat `me` until none is left to start."""
    tasks, grain, parts = job[_TASKS], job[_GRAIN], job[_PARTS]
    kernel, buffers = job.address(_KERNEL), job.address(_BUFFERS)
    context = job.address(_CONTEXT, I64)
    memory = context.address(Context.THREAD_MEMORY) + me * context[Context.THREAD_BYTES]
    for turn in k.loop(parts):
        part = _wrapped(me + turn, parts)
        cursor, end = _seat(job, part) + _CURSOR, (part + 1) * tasks // parts
        with k.forever():
            left = end - cursor.atomic("load")
            k.leave_if(left <= 0)
            before_piece()
            # Few large pieces at first, and small ones at the end, where a slower core would keep the others waiting.
            piece = k.maximum(left >> 1, grain)
            begin = cursor.atomic("add", piece)
            k.leave_if(begin >= end)
            k.call(kernel, buffers, begin, k.minimum(begin + piece, end), memory)


def _spin(spins: k.NumberVariable) -> None:
    k.spin_hint()
    spins.value = spins.value + 1
    with k.when((spins.value % _SPINS_BETWEEN_YIELDS).eq(0)):
        k.call("sched_yield")  # the thread that we wait for may need this core


@contextmanager
def _locked(pool: k.Pointer) -> Iterator[None]:
    k.call("pthread_mutex_lock", pool + _MUTEX)
    yield
    k.call("pthread_mutex_unlock", pool + _MUTEX)


def _announce(pool: k.Pointer, job: k.Pointer, step: int) -> None:
    """Advances a job's epoch, and wakes the workers that sleep for want of a job."""
    (job + _EPOCH).atomic("add", step)
    with k.when((pool + _SLEEPERS).atomic("load") > 0):
        with _locked(pool):
            pass  # whoever has counted itself and missed the epoch is now waiting
        k.call("pthread_cond_broadcast", pool + _NEW_JOB)


def _process() -> k.Number:
    return k.convert(k.call("getpid", returns=I32), I64)


class _Helper:
    """Emits what a worker does for as long as one plan holds."""

    def __init__(self, pool: k.Pointer, plan: _Plan, number: k.Number) -> None:
        self._pool, self._plan = pool, plan
        self._home, self._home_seat = number % plan.callers, number // plan.callers + 1
        self._seen = k.stack_array(I64, MAX_JOBS)  # for each slot, the epoch that was last looked at
        k.zero_bytes(self._seen, 8 * MAX_JOBS)
        self._spins, self._spins_since_home = k.Variable(0), k.Variable(0)

    def serve(self) -> None:
        plan, spins = self._plan, self._spins
        with k.forever():
            k.leave_if(plan.has_changed())
            slot = self._find_new_job(k.select(self._spins_since_home.value < _SPINS_BEFORE_LENDING, 1, plan.callers))
            with k.when(slot >= 0):
                self._visit(slot, *self._seats_to_try(slot))
                spins.value = 0
            with k.otherwise():
                _spin(spins)
                self._spins_since_home.value = self._spins_since_home.value + 1
            with k.when((spins.value > _SPINS_BEFORE_SLEEP) & (plan.callers > 1)):
                # A seat that is still free was dealt to a worker that a long piece of another job holds up.
                for other in k.loop(plan.callers):
                    self._visit(other, 1, MAX_THREADS)
            with k.when(spins.value > _SPINS_BEFORE_SLEEP):
                self._sleep()
                spins.value = 0

    def _has_new_job(self, slot: k.Number) -> k.Number:
        epoch = (_job(self._pool, slot) + _EPOCH).atomic("load")
        return epoch.ne(self._seen[slot]) & (epoch & 1).ne(0)

    def _find_new_job(self, slots: k.Number) -> k.Number:
        """Searches that many slots, starting at home, and gives the first that has a new job, or -1."""
        found = k.Variable(-1)
        for turn in k.loop(slots):
            slot = _wrapped(self._home + turn, self._plan.callers)
            found.value = k.select(self._has_new_job(slot), slot, -1)
            k.leave_if(found.value >= 0)
        return found.value

    def _sleep(self) -> None:
        pool = self._pool
        with _locked(pool):
            (pool + _SLEEPERS).atomic("add", 1)
            with k.when(~self._plan.has_changed() & (self._find_new_job(self._plan.callers) < 0)):
                k.call("pthread_cond_wait", pool + _NEW_JOB, pool + _MUTEX)
            (pool + _SLEEPERS).atomic("add", -1)

    def _seats_to_try(self, slot: k.Number) -> tuple[k.Number, k.Number]:
        """Gives a range: the worker's own seat at home, and elsewhere those that are dealt to nobody."""
        first, stop = k.Variable(self._home_seat), k.Variable(self._home_seat + 1)
        with k.when(slot.ne(self._home)):
            callers, helpers = self._plan.callers, self._plan.helpers
            first.value, stop.value = (helpers - slot + callers - 1) // callers + 1, MAX_THREADS
        return first.value, stop.value

    def _visit(self, slot: k.Number, first_seat: k.Operand, stop_seat: k.Operand) -> None:
        """Helps the slot's job from the first free seat of a range."""
        job = _job(self._pool, slot)
        (job + _VISITORS).atomic("add", 1)
        # The job may have closed before we were counted, and then it is no longer ours to read.
        self._seen[slot] = epoch = (job + _EPOCH).atomic("load")
        with k.when((epoch & 1).ne(0)):
            for seat in k.loop(first_seat, k.minimum(stop_seat, job[_PARTS])):
                is_free = (_seat(job, seat) + _IS_TAKEN).atomic("exchange", 1).eq(0)
                with k.when(is_free):
                    self._help(job, seat, slot.eq(self._home) & seat.eq(self._home_seat))
                k.leave_if(is_free)
        (job + _VISITORS).atomic("add", -1)

    def _help(self, job: k.Pointer, seat: k.Number, is_home: k.Number) -> None:
        self._spins.value, self._spins_since_home.value = 0, k.select(is_home, 0, self._spins_since_home.value)
        with k.escapable() as leave:

            def leave_if_needed_elsewhere() -> None:
                is_needed = k.Variable(self._plan.has_changed())
                with k.when(~is_home):
                    is_needed.value = is_needed.value | self._has_new_job(self._home)
                with k.when(is_needed.value, likely=False):
                    (_seat(job, seat) + _IS_TAKEN).atomic("store", 0)
                    _announce(self._pool, job, 2)  # to those who found the seat taken
                    leave()

            _work(job, seat, leave_if_needed_elsewhere)


def _worker() -> k.Function:
    with k.function(_WORKER, [_WORDS]) as function:
        (pool,) = function.parameters
        number = (pool + _STARTED).atomic("add", 1)
        k.flush_denormals()
        with k.forever():
            plan = _Plan(pool)
            k.leave_if(plan.word.eq(_STOP))
            with k.when(number < plan.helpers):
                _Helper(pool, plan, number).serve()
            with k.otherwise(), _locked(pool), k.when(~plan.has_changed()):
                k.call("pthread_cond_wait", pool + _MORE_ROOM, pool + _MUTEX)
    return function


def _count_callers(pool: k.Pointer, now: k.Number) -> k.Number:
    """Counts the slots up to the last one in use."""
    count = k.Variable(1)
    for slot in k.loop(1, MAX_JOBS):
        count.value = k.select((pool + (_IN_USE_UNTIL + slot)).atomic("load") > now, slot + 1, count.value)
    return count.value


def _room_for_helpers(pool: k.Pointer, callers: k.Number) -> k.Number:
    """Gives a lone caller all that it asks for, and several callers the CPUs that they leave free."""
    widest = pool[_WIDEST]
    cpus = k.select(pool[CPUS] > 0, k.minimum(pool[CPUS], MAX_THREADS), widest)
    free = k.select(callers < MAX_JOBS, k.maximum(cpus - callers, 0), 0)  # full slots hide any number of callers
    return k.select(callers.eq(1), widest - 1, k.minimum(callers * (widest - 1), free))


def _start_workers(pool: k.Pointer, wanted: k.Number) -> k.Number:
    """Gives how many of the wanted workers exist."""
    for count in k.loop(pool[_WORKERS], wanted):
        arguments = pool + (_THREAD_IDS + count), k.null(), k.function_address(_WORKER), pool
        k.leave_if(k.call("pthread_create", *arguments, returns=I32).ne(0))
        pool[_WORKERS], pool[_PROCESS] = count + 1, _process()
    with k.when(pool[_WORKERS] < wanted):  # so that the next job that lacks workers tries again
        (pool + _WIDEST).atomic("store", k.minimum(pool[_WIDEST], pool[_WORKERS] + 1))
    return k.minimum(pool[_WORKERS], wanted)


def _replan() -> k.Function:
    with k.function(_REPLAN, [_WORDS, I64]) as function:
        pool, width = function.parameters
        with _locked(pool):
            now = nanoseconds()
            (pool + _REPLAN_AT).atomic("store", now + _LINGER_NANOSECONDS)
            (pool + _WIDEST).atomic("store", k.maximum(pool[_WIDEST], width))
            with k.forever():
                old, callers = _Plan(pool), _count_callers(pool, now)
                helpers = _start_workers(pool, _room_for_helpers(pool, callers))
                k.leave_if(callers.eq(old.callers) & helpers.eq(old.helpers))
                old.replace(callers, helpers)
                k.call("pthread_cond_broadcast", pool + _NEW_JOB)
                with k.when(helpers > old.helpers):
                    k.call("pthread_cond_broadcast", pool + _MORE_ROOM)
                # Count again: a caller may just have taken a slot that the old plan covered and this one does not.
    return function


def _take_slot(pool: k.Pointer) -> tuple[k.Number, k.Pointer]:
    """Gives the lowest free slot, or MAX_JOBS, and its seats."""
    slot, seats = k.Variable(0), k.Variable(pool + _SEATS)
    with k.escapable() as done, k.forever():
        state = pool + (_IN_USE_UNTIL + slot.value)
        with k.when(state.atomic("load").ne(_HELD)), k.when(state.atomic("exchange", _HELD).ne(_HELD)):
            done()
        seats.value, slot.value = seats.value + _seats_in(slot.value) * _LINE, slot.value + 1
        k.leave_if(slot.value.eq(MAX_JOBS))
    return slot.value, seats.value


def _free_slot(pool: k.Pointer, slot: k.Number) -> None:
    until = k.Variable(0)
    with k.when(slot > 0):  # slot 0 always counts, so a lone caller never reads the clock
        until.value = nanoseconds() + _LINGER_NANOSECONDS
    (pool + (_IN_USE_UNTIL + slot)).atomic("store", until.value)


def _parallel_for() -> k.Function:
    with k.function(PARALLEL_FOR, [_WORDS, k.pointer_to(U8), k.pointer_to(U8), I64, I64, I64]) as function:
        context, kernel, buffers, tasks, grain, threads = function.parameters
        pool = context.address(Context.POOL, I64)
        width = k.minimum(k.minimum(threads, tasks), MAX_THREADS)

        def work_alone_if(condition: k.Number) -> None:
            with k.when(condition):
                k.call(kernel, buffers, 0, tasks, context.address(Context.THREAD_MEMORY))
                k.return_()

        def replan_if_callers_may_have_left() -> None:
            with k.when(_Plan(pool).callers > 1), k.when(nanoseconds() > (pool + _REPLAN_AT).atomic("load")):
                k.call(_REPLAN, pool, width)

        work_alone_if(width < 2)
        slot, seats = _take_slot(pool)
        work_alone_if(slot.eq(MAX_JOBS))
        with k.when((slot >= _Plan(pool).callers) | (width > (pool + _WIDEST).atomic("load")), likely=False):
            k.call(_REPLAN, pool, width)

        job, parts = _job(pool, slot), k.minimum(width, _seats_in(slot))
        for part in k.loop(parts):
            seat = seats + part * _LINE
            seat[_CURSOR], seat[_IS_TAKEN] = part * tasks // parts, 0
        addresses = job.cast(k.ADDRESS)
        addresses[_KERNEL], addresses[_BUFFERS] = kernel, buffers
        addresses[_CONTEXT], addresses[_FIRST_SEAT] = context, seats
        job[_TASKS], job[_GRAIN], job[_PARTS] = tasks, grain, parts
        _announce(pool, job, 1)

        _work(job, 0, replan_if_callers_may_have_left)
        (job + _EPOCH).atomic("add", 1)
        spins = k.Variable(0)
        with k.forever():
            k.leave_if((job + _VISITORS).atomic("load").eq(0))
            _spin(spins)
        _free_slot(pool, slot)
    return function


def forget_threads_if_forked(pool: k.Pointer) -> None:
    """For an owner that is not told of a fork, after which the pool's threads are gone. No job may be open."""
    with k.when(pool[_WORKERS] > 0), k.when(pool[_PROCESS].ne(_process())):
        k.zero_bytes(pool, 8 * POOL_WORDS)


def join_threads(pool: k.Pointer) -> None:
    """Ends the pool. No job may be open."""
    forget_threads_if_forked(pool)
    with _locked(pool):
        (pool + _PLAN).atomic("store", _STOP)
    for condition in (_NEW_JOB, _MORE_ROOM):
        k.call("pthread_cond_broadcast", pool + condition)
    for worker in k.loop(pool[_WORKERS]):
        k.call("pthread_join", pool[_THREAD_IDS + worker], k.null())


def functions() -> list[k.Function]:
    return [_worker(), _replan(), _parallel_for()]
