"""The thread pool, as generated code over pthreads. A block of zeros is a pool with no threads yet.

Each participant has a range of the tasks, so the same core meets the same data from call to call, and takes from
the others' ranges when its own is done. The caller takes part and can finish alone. It also works alone if
another caller has the pool.
"""

from __future__ import annotations

from tensorkiln.backends.cpu.abi import Context, address_at
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8

PARALLEL_FOR = "tensorkiln_parallel_for"
MAX_THREADS = 256

# Offsets in 64-bit words. What different threads write lies on different pairs of cache lines.
_LINE = 16
_EPOCH, _KERNEL, _BUFFERS, _TASKS, _GRAIN, _PARTS, _CONTEXT, _STOPPING = range(8)  # the epoch is odd during a job
_BUSY, _WORKERS, _PROCESS = range(_LINE, _LINE + 3)
_ACTIVE = 2 * _LINE
_SLEEPERS, _STARTED = 3 * _LINE, 3 * _LINE + 1
_MUTEX, _CONDITION = 4 * _LINE, 5 * _LINE
_CURSORS = 6 * _LINE
_THREAD_IDS = _CURSORS + MAX_THREADS * _LINE
POOL_WORDS = _THREAD_IDS + MAX_THREADS

_SPINS_BETWEEN_YIELDS = 512
_SPINS_BEFORE_SLEEP = 32 * _SPINS_BETWEEN_YIELDS  # a few hundred microseconds

_WORDS = k.pointer_to(I64)


def _cursor(pool: k.Pointer, part: k.Number) -> k.Pointer:
    return pool + (_CURSORS + part * _LINE)


def _work(pool: k.Pointer, me: k.Operand) -> None:
    tasks, grain, parts = pool[_TASKS], pool[_GRAIN], pool[_PARTS]
    kernel, buffers = address_at(pool, _KERNEL), address_at(pool, _BUFFERS)
    context = address_at(pool, _CONTEXT, I64)
    memory = address_at(context, Context.THREAD_MEMORY) + me * context[Context.THREAD_BYTES]
    for turn in k.loop(parts):
        part = k.select(me + turn < parts, me + turn, me + turn - parts)
        end = (part + 1) * tasks // parts
        with k.forever():
            left = end - _cursor(pool, part).atomic("load")
            k.leave_if(left <= 0)
            # Few large pieces at first, and small ones at the end, where a slower core would keep the others waiting.
            piece = k.maximum(left >> 1, grain)
            begin = _cursor(pool, part).atomic("add", piece)
            k.leave_if(begin >= end)
            k.call(kernel, buffers, begin, k.minimum(begin + piece, end), memory)


def _spin(spins: k.Variable) -> None:
    k.spin_hint()
    spins.value = spins.value + 1
    with k.when((spins.value % _SPINS_BETWEEN_YIELDS).eq(0)):
        k.call("sched_yield")  # the thread that we wait for may need this core


def _wake_sleepers(pool: k.Pointer) -> None:
    with k.when((pool + _SLEEPERS).atomic("load") > 0):
        k.call("pthread_mutex_lock", pool + _MUTEX)
        k.call("pthread_mutex_unlock", pool + _MUTEX)
        k.call("pthread_cond_broadcast", pool + _CONDITION)


def _process() -> k.Number:
    return k.convert(k.call("getpid", returns=I32), I64)


def _worker() -> k.Function:
    with k.function("tensorkiln_worker", [_WORDS]) as function:
        (pool,) = function.parameters
        me = (pool + _STARTED).atomic("add", 1) + 1
        k.flush_denormals()
        seen, spins = k.Variable(0), k.Variable(0)
        with k.forever():
            epoch = (pool + _EPOCH).atomic("load")
            with k.when(epoch.ne(seen.value) & (epoch & 1).ne(0)):
                seen.value = epoch
                (pool + _ACTIVE).atomic("add", 1)
                # The job may have closed before we were counted, and then it is no longer ours to read.
                with k.when((pool + _EPOCH).atomic("load").eq(epoch)), k.when(me < pool[_PARTS]):
                    _work(pool, me)
                (pool + _ACTIVE).atomic("add", -1)
                spins.value = 0
            with k.otherwise():
                k.leave_if((pool + _STOPPING).atomic("load").ne(0))
                _spin(spins)
                with k.when(spins.value > _SPINS_BEFORE_SLEEP):
                    k.call("pthread_mutex_lock", pool + _MUTEX)
                    (pool + _SLEEPERS).atomic("add", 1)
                    with k.when((pool + _EPOCH).atomic("load").eq(epoch)):
                        k.call("pthread_cond_wait", pool + _CONDITION, pool + _MUTEX)
                    (pool + _SLEEPERS).atomic("add", -1)
                    k.call("pthread_mutex_unlock", pool + _MUTEX)
                    spins.value = 0
    return function


def _parallel_for(worker: k.Function) -> k.Function:
    with k.function(PARALLEL_FOR, [_WORDS, k.pointer_to(U8), k.pointer_to(U8), I64, I64, I64]) as function:
        context, kernel, buffers, tasks, grain, threads = function.parameters
        pool = address_at(context, Context.POOL, I64)
        parts = k.minimum(k.minimum(threads, tasks), MAX_THREADS)
        is_alone = k.Variable(parts < 2)
        with k.when(~is_alone.value):
            is_alone.value = (pool + _BUSY).atomic("exchange", 1).ne(0)
        with k.when(is_alone.value):
            k.call(kernel, buffers, 0, tasks, address_at(context, Context.THREAD_MEMORY))
            k.return_()

        for count in k.loop(pool[_WORKERS], parts - 1):
            arguments = pool + (_THREAD_IDS + count), k.null(), k.function_address(worker.name), pool
            k.leave_if(k.call("pthread_create", *arguments, returns=I32).ne(0))
            pool[_WORKERS], pool[_PROCESS] = count + 1, _process()
        for part in k.loop(parts):
            _cursor(pool, part)[0] = part * tasks // parts
        addresses = pool.cast(k.ADDRESS)
        addresses[_KERNEL], addresses[_BUFFERS], addresses[_CONTEXT] = kernel, buffers, context
        pool[_TASKS], pool[_GRAIN], pool[_PARTS] = tasks, grain, parts
        (pool + _EPOCH).atomic("add", 1)
        _wake_sleepers(pool)

        _work(pool, 0)
        (pool + _EPOCH).atomic("add", 1)
        spins = k.Variable(0)
        with k.forever():
            k.leave_if((pool + _ACTIVE).atomic("load").eq(0))
            _spin(spins)
        (pool + _BUSY).atomic("store", 0)
    return function


def forget_threads_if_forked(pool: k.Pointer) -> None:
    """For an owner that is not told of a fork, after which the pool's threads are gone. No job may be open."""
    with k.when(pool[_WORKERS] > 0), k.when(pool[_PROCESS].ne(_process())):
        k.zero_bytes(pool, 8 * POOL_WORDS)


def join_threads(pool: k.Pointer) -> None:
    """Ends the pool. No job may be open."""
    forget_threads_if_forked(pool)
    (pool + _STOPPING).atomic("store", 1)
    (pool + _EPOCH).atomic("add", 2)  # so that nobody goes to sleep on the old one
    _wake_sleepers(pool)
    for worker in k.loop(pool[_WORKERS]):
        k.call("pthread_join", pool[_THREAD_IDS + worker], k.null())


def functions() -> list[k.Function]:
    worker = _worker()
    return [worker, _parallel_for(worker)]
