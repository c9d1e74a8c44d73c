"""The cache of specialisations, the evaluator that stands in for cold code, and threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensorkiln.runtime.programs import CACHE_SIZE, Programs
from tensorkiln.runtime.tiering import TieredProgram

from tensorkiln import dtypes, flags, ops
from tensorkiln.errors import DeadlineExceededError, UnimplementedError
from tensorkiln.graph.nodes import ARGUMENT, Callee, Endpoint, Function, Node
from tensorkiln.ops.filters import cpu_filter, gpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.symbolic import NotCompilableError


class Backend:
    """Counts what it is asked to do, and calls `during_run` before it runs anything."""

    def __init__(self):
        self.compiled, self.bound, self.during_run = 0, 0, lambda: None

    def compile(self, computation):
        self.compiled += 1
        return Program(self, TieredProgram(computation, None))


class Program:
    def __init__(self, backend, evaluated):
        self._backend, self._evaluated = backend, evaluated

    def bind(self, weights, identities):
        self._backend.bound += 1
        executable = self._evaluated.bind(weights, identities)

        def run(arrays, deadline):
            self._backend.during_run()
            return executable(arrays, deadline)

        return run


@pytest.fixture
def programs():
    return Programs(Resources(), Backend)


def lone(op, **attrs):
    definition = ops.lookup(op)
    names = tuple(argument.name for argument in definition.inputs)
    node = Node("op", op, tuple(map(Endpoint, names)), attrs={**definition.defaults, **attrs})
    results = tuple(Endpoint("op", port) for port in range(len(definition.outputs)))
    return Function(op, {"op": node, **{name: Node(name, ARGUMENT) for name in names}}, names, results, ("op",))


def counter():
    return Variable("counter", dtypes.I32, np.zeros(2, np.int32))


ONES = np.ones(2, np.int32)


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    programs = Programs(Resources(), Backend, native_only=True)
    negate = programs.runner(lone("Neg", T=dtypes.F32), lazy=True)
    for size in range(2, 2 + 2 * CACHE_SIZE):
        for x in (np.ones(1, np.float32), np.ones(size, np.float32)):
            np.testing.assert_array_equal(negate([x])[0], -x)
    assert negate.cached_count == CACHE_SIZE
    assert programs.backend.compiled == 1 + 2 * CACHE_SIZE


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


def test_a_lone_op_is_compiled_once_it_is_hot_or_if_it_is_large(programs):
    negate, small = programs.runner(lone("Neg", T=dtypes.F32), lazy=True), np.ones(3, np.float32)
    negate([small])
    assert programs.backend.compiled == 0
    negate([np.ones(10**7, np.float32)])
    assert programs.backend.compiled == 1
    for _ in range(20_000):
        if programs.backend.compiled == 1:
            negate([small])
    assert programs.backend.compiled == 2


def test_an_xla_op_is_always_compiled(programs):
    programs.runner(lone("XlaSort", T=dtypes.I32), lazy=True)([ONES])
    assert programs.backend.compiled == 1


def test_what_the_backend_declines_stays_in_the_evaluator_if_it_may(programs):
    def decline(computation):
        raise UnimplementedError("no")

    programs.backend.compile = decline
    function, large = lone("Neg", T=dtypes.F32), np.ones(10**7, np.float32)
    assert programs.runner(function, lazy=True)([large])[0][0] == -1
    with pytest.raises(NotCompilableError):
        programs.runner(function)([large])


def test_a_lone_op_takes_strings_views_and_large_constant_inputs(programs):
    words = np.array([b"a", b"b"], object)
    assert programs.runner(lone("Add", T=dtypes.STRING), lazy=True)([words, words[::-1]])[0].tolist() == [b"ab", b"ba"]
    reshape = programs.runner(lone("Reshape", T=dtypes.I32), lazy=True)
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
            return Programs(Resources(), Backend, op_filter=op_filter).runner(function)([ONES])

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
