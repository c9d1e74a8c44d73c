"""Dispatchers and their programs: what is kept, what is bound again, and who waits for whom."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorkiln import dtypes, flags, ops
from tensorkiln.errors import DeadlineExceededError, InternalError, InvalidArgumentError, UnimplementedError
from tensorkiln.graph.nodes import ARGUMENT, Callee, Endpoint, Function, Node
from tensorkiln.ops.filters import cpu_filter, gpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.compiler import Compiler, Role
from tensorkiln.runtime.dispatcher import MAX_PROGRAMS, Dispatcher
from tensorkiln.runtime.evaluated import EvaluatedModule
from tensorkiln.support.locks import Lock


class Backend:
    """Counts what it is asked to do, and calls `during_compile` and `during_run` first."""

    takes_open_sizes = True

    def __init__(self):
        self.compiled = self.bound = 0
        self.during_compile = self.during_run = lambda: None

    def compile(self, computation):
        self.compiled += 1
        self.during_compile()
        return Module(self, EvaluatedModule(computation, None))


class Module:
    def __init__(self, backend, evaluated):
        self._backend, self._evaluated = backend, evaluated

    def bind(self, weights, identities):
        self._backend.bound += 1
        executable = self._evaluated.bind(weights, identities)

        def run(arrays, deadline, sizes):
            self._backend.during_run()
            return executable(arrays, deadline, sizes)

        return run


class Programs(Compiler):
    def __init__(self, **options):
        super().__init__(Resources(), Backend, **options)

    def runner(self, function, role=Role.REQUEST):
        return Dispatcher(self, lambda: function, [()] * len(function.arguments), role)


class WatchedLock(Lock):
    """Lets a test wait until so many threads have asked for it."""

    def __init__(self):
        super().__init__()
        self._threads, self._changed = set(), threading.Condition()

    def __enter__(self):
        with self._changed:
            self._threads.add(threading.get_ident())
            self._changed.notify_all()
        return super().__enter__()

    def wait_for_threads(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self._threads) >= count, 300)


@pytest.fixture
def programs():
    return Programs()


def lone(op, **attrs):
    definition = ops.lookup(op)
    names = tuple(argument.name for argument in definition.inputs)
    node = Node("op", op, tuple(map(Endpoint, names)), attrs={**definition.defaults, **attrs})
    results = tuple(Endpoint("op", port) for port in range(len(definition.outputs)))
    return Function(op, {"op": node, **{name: Node(name, ARGUMENT) for name in names}}, names, results, ("op",))


def counter():
    return Variable("counter", dtypes.I32, np.zeros(2, np.int32))


ONES = np.ones(2, np.int32)


def test_a_backend_of_fixed_shapes_keeps_a_bounded_number_of_programs(programs):
    programs.backend.takes_open_sizes = False
    negate = programs.runner(lone("Neg", T=dtypes.F32))
    for size in range(2 * MAX_PROGRAMS):
        np.testing.assert_array_equal(negate([np.ones(size, np.float32)])[0], -np.ones(size))
    assert len(negate.programs) == MAX_PROGRAMS


def test_twelve_cold_threads_with_different_sizes_compile_once(programs):
    negate = programs.runner(lone("Neg", T=dtypes.I32))
    negate._lock = WatchedLock()
    programs.backend.during_compile = lambda: negate._lock.wait_for_threads(12)
    with ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda size: negate([np.ones(size, np.int32)])[0].tolist(), range(12)))
    assert found == [[-1] * size for size in range(12)]
    assert programs.backend.compiled == 1


def test_no_call_waits_for_a_compilation_that_it_does_not_need(programs):
    negate, square = (programs.runner(lone(op, T=dtypes.I32)) for op in ("Neg", "Square"))
    started, may_end = threading.Event(), threading.Event()
    negate([ONES])

    def pause_the_first():
        if not started.is_set():
            started.set()
            assert may_end.wait(300)

    programs.backend.during_compile = pause_the_first
    with ThreadPoolExecutor(1) as pool:
        other_rank = pool.submit(negate, [ONES[None]])
        assert started.wait(300)
        assert negate([np.ones(5, np.int32)])[0].tolist() == [-1] * 5
        assert square([ONES * 3])[0].tolist() == [9, 9]
        assert not other_rank.done()
        may_end.set()
    assert other_rank.result()[0].tolist() == [[-1, -1]]


def test_a_failed_compilation_fails_only_the_calls_that_waited_for_it(programs):
    negate, started = programs.runner(lone("Neg", T=dtypes.I32)), threading.Event()
    negate._lock = WatchedLock()

    def fail_the_first():
        if not started.is_set():
            started.set()
            negate._lock.wait_for_threads(3)
            raise InternalError("out of registers")

    programs.backend.during_compile = fail_the_first
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(negate, [ONES])
        assert started.wait(300)
        same_program, other_rank = (pool.submit(negate, [x]) for x in (np.ones(7, np.int32), ONES[None]))
    assert [str(x.exception()) for x in (first, same_program)] == ["out of registers"] * 2
    assert other_rank.result()[0].tolist() == [[-1, -1]]
    assert negate([ONES])[0].tolist() == [-1, -1]


def test_a_bad_value_does_not_fail_a_call_of_the_same_shapes_that_waits_behind_it(programs, monkeypatch):
    reshape, started, lower = programs.runner(lone("Reshape", T=dtypes.I32)), threading.Event(), programs.lower
    reshape._lock = WatchedLock()

    def lower_late(*arguments):
        started.set()
        reshape._lock.wait_for_threads(2)
        return lower(*arguments)

    monkeypatch.setattr(programs, "lower", lower_late)
    with ThreadPoolExecutor(2) as pool:
        bad = pool.submit(reshape, [ONES, np.int32([5, 5])])
        assert started.wait(300)
        good = pool.submit(reshape, [ONES, np.int32([2, 1])])
    assert isinstance(bad.exception(), InvalidArgumentError)
    assert good.result()[0].shape == (2, 1)


def test_weights_are_bound_again_only_when_they_change(programs):
    variable, read = counter(), programs.runner(lone("ReadVariableOp", dtype=dtypes.I32))
    (before,), _ = read([variable]), read([variable])
    assert programs.backend.bound == 1
    variable.assign(ONES * 5)
    assert (read([variable])[0].tolist(), before.tolist()) == ([5, 5], [0, 0])
    assert (programs.backend.compiled, programs.backend.bound) == (1, 2)


def test_a_variable_is_updated_in_place_and_a_reference_comes_back(programs):
    variable = counter()
    storage = variable.value
    assert programs.runner(lone("AssignAdd", T=dtypes.I32))([variable, ONES]) == [variable]
    assert variable.value is storage
    assert storage.tolist() == [1, 1]


def test_threads_lose_no_update(programs):
    variable, add = counter(), programs.runner(lone("AssignAddVariableOp", dtype=dtypes.I32))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add([variable, ONES]), range(400)))
    assert variable.value.tolist() == [400, 400]


def test_a_reader_blocks_nobody_and_sees_no_later_write(programs):
    variable, started, written = counter(), threading.Event(), threading.Event()
    read, add = (programs.runner(lone(op, dtype=dtypes.I32)) for op in ("ReadVariableOp", "AssignAddVariableOp"))

    def pause_the_first():
        if not started.is_set():
            started.set()
            assert written.wait(30)

    programs.backend.during_run = pause_the_first
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(read, [variable])
        assert started.wait(30)
        add([variable, ONES])
        assert read([variable])[0].tolist() == [1, 1]
        written.set()
    assert slow.result()[0].tolist() == [0, 0]


def test_what_the_backend_declines_stays_in_the_evaluator_if_it_may(programs):
    def decline(computation):
        raise UnimplementedError("no")

    programs.backend.compile = decline
    function, x = lone("Neg", T=dtypes.F32), np.ones(3, np.float32)
    assert programs.runner(function, Role.LONE_OP)([x])[0][0] == -1
    with pytest.raises(NotCompilableError):
        programs.runner(function)([x])


def test_a_lone_op_takes_strings_and_large_constant_inputs(programs):
    words = np.array([b"a", b"b"], object)
    assert programs.runner(lone("Add", T=dtypes.STRING), Role.LONE_OP)([words, words[::-1].copy()])[0].tolist() == [
        b"ab",
        b"ba",
    ]
    reshape = programs.runner(lone("Reshape", T=dtypes.I32), Role.LONE_OP)
    (result,) = reshape([ONES, np.array([1] * 20 + [2], np.int32)])
    assert result.ndim == 21
    assert not np.shares_memory(result, ONES)


def test_a_request_gives_up_waiting_for_a_writer_at_its_deadline(programs):
    variable, add = counter(), programs.runner(lone("AssignAddVariableOp", dtype=dtypes.I32))
    add([variable, ONES])
    with programs.resources.lock, ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(add, [variable, ONES], time.monotonic()).exception(30), DeadlineExceededError)


@pytest.mark.parametrize("name", ["RandomUniform", "RandomStandardNormal", "TruncatedNormal"])
def test_a_gpu_declines_random_ops_only_if_told_to(name):
    def run(op_filter, enabled):
        function = lone(name, T=dtypes.I32, dtype=dtypes.F32)
        with flags.overridden(flags.Flags(tf_enable_prng_ops_gpu=enabled)):
            return Programs(op_filter=op_filter).runner(function)([ONES])

    assert run(gpu_filter, True)[0].shape == run(cpu_filter, False)[0].shape == (1, 1)
    with pytest.raises(NotCompilableError, match=f"{name}.*--tf_enable_prng_ops_gpu"):
        run(gpu_filter, False)


def test_calls_that_double_at_each_level_are_refused_before_they_are_inlined(programs):
    function = Function("leaf", {})
    for _ in range(40):
        attrs = {"f": Callee.of(function), "Tin": [], "Tout": []}
        function = Function("twice", {x: Node(x, "PartitionedCall", attrs=attrs) for x in "ab"}, targets=("a", "b"))
    with pytest.raises(NotCompilableError, match="limit"):
        programs.runner(function)([])


def test_recursion_is_refused(programs):
    callee = Callee("again", lambda: function)
    node = Node("call", "PartitionedCall", attrs={"f": callee, "Tin": [], "Tout": []})
    function = Function("again", {"call": node}, targets=("call",))
    with pytest.raises(NotCompilableError, match="recursive"):
        programs.runner(function)([])
