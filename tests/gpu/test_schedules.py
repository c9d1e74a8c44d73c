"""Loops, branches, checks, refs and lists on a GPU: inside one kernel if they are small, else run by the host."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, tensor, traced
from support.gpu_testing import compile_for_sm_90, nested, opencl, outline, plan_of, push_then_pop

from tensorkiln import dtypes, errors, hlo
from tensorkiln.backends.gpu import dialects
from tensorkiln.backends.gpu.printer import print_module

pytestmark = pytest.mark.usefixtures("opencl_device")

SMALL, LARGE = 300, 140_000
sizes = pytest.mark.parametrize("size", [1, SMALL, LARGE])


def count_up(ref, limit):
    def step(i):
        new = hlo.load(ref) + 1
        with hlo.origin(hlo.Origin("guard", "Assert")):
            hlo.check(
                i < limit, "stopped at ", i, " with ", hlo.convert(i, dtypes.F16) / 2, error=errors.OutOfRangeError
            )
        hlo.store(ref, new)
        return []

    return hlo.for_loop(10, step, [])


def test_the_host_runs_only_the_loops_that_are_large():
    assert outline(plan_of(traced(nested, f"f32[{SMALL}]", "s32[]")).steps) == ["resumable"]
    kind, body = outline(plan_of(traced(nested, f"f32[{LARGE}]", "s32[]")).steps)[1]
    assert kind == "loop" and body[1][0] == "branch"


@sizes
def test_nested_loops_and_branches(size):
    assert_compiles_right(traced(nested, f"f32[{size}]", "s32[]"), backend=opencl())


@pytest.mark.parametrize(("size", "count"), [(1, 9), (SMALL, 1500), (LARGE, 9)])
def test_lists_outgrow_their_heap_inside_a_branch(size, count):
    arguments = [np.arange(size, dtype=np.float32), np.array(count, dtypes.I32)]
    assert_compiles_right(traced(push_then_pop, f"f32[{size}]", "s32[]"), arguments, backend=opencl())


@sizes
@pytest.mark.parametrize("function", [nested, push_then_pop, count_up])
def test_a_schedule_compiles_for_cuda(function, size):
    plan = plan_of(traced(function, f"{'ref ' * (function is count_up)}f32[{size}]", "s32[]"))
    assert ".entry kernel_" in compile_for_sm_90(print_module(dialects.CUDA, plan.sources.values()))


@sizes
def test_a_failed_check_keeps_earlier_writes_and_prevents_later_ones(size):
    counter = np.zeros(size, np.float32)
    with pytest.raises(errors.OutOfRangeError, match=r"'guard' \(Assert\): stopped at 3 with 1.5"):
        run_natively(
            traced(count_up, f"ref f32[{size}]", "s32[]"), [counter, np.array(3, dtypes.I32)], backend=opencl()
        )
    assert (counter == 3).all()


@pytest.mark.parametrize("size", [1, 8])
def test_a_long_loop_pauses_and_goes_on(size):
    def count(x, n):
        return hlo.for_loop(n, lambda i, y: hlo.for_loop(n, lambda j, z: z + (i ^ j), [y]), [x])

    arguments = [np.zeros(size, dtypes.I32), np.array(300, dtypes.I32)]
    (total,) = run_natively(traced(count, f"s32[{size}]", "s32[]"), arguments, backend=opencl())
    assert (total == np.bitwise_xor.outer(np.arange(300), np.arange(300)).sum()).all()


@sizes
def test_an_endless_loop_stops_at_its_deadline(size):
    endless = traced(lambda x: hlo.while_loop(lambda y: hlo.reduce_min(y) >= 0, lambda y: y * 0.5, [x]), f"f32[{size}]")
    with pytest.raises(errors.DeadlineExceededError):
        run_natively(endless, [np.ones(size, np.float32)], time.monotonic() + 0.05, opencl())


def test_the_memory_limit_holds_for_lists_and_for_tensors():
    def grow(n):
        return hlo.for_loop(n, lambda i, items: hlo.list_resize(items, i), [hlo.list_new(tensor("f32[1000]"), 0)])

    with pytest.raises(errors.ResourceExhaustedError, match="lists need more"):
        run_natively(traced(grow, "s32[]"), [np.array(10**6, dtypes.I32)], backend=opencl(4 << 20))
    with pytest.raises(errors.ResourceExhaustedError, match="memory limit is 1,048,576"):
        opencl(1 << 20).compile(traced(lambda x: x + 1, "f32[1000000]"))


def test_exhausted_device_memory_is_named_and_leaves_the_device_usable():
    reserve = traced(lambda n: hlo.list_new(tensor("f32[100000]"), n), "s32[]")
    run = opencl().compile(reserve).bind([], [])
    with pytest.raises(errors.ResourceExhaustedError, match=r"'opencl:0' .* is out of memory"):
        run([np.array(2**31 - 1, dtypes.I32)], None)
    assert run([np.array(2, dtypes.I32)], None)[0].shape == (2, 100000)


def test_a_kernel_may_read_more_variables_than_it_can_have_parameters():
    computation = traced(lambda *refs: sum(map(hlo.load, refs[1:]), hlo.load(refs[0])), *["ref s32[3]"] * 140)
    calls = [call for batch in plan_of(computation).steps for call in batch.calls]
    assert max(len(call.blocks) + len(call.scalars) for call in calls) * 8 <= 1024
    assert_compiles_right(computation, backend=opencl())


def test_threads_share_a_program():
    run = opencl().compile(traced(nested, f"f32[{LARGE}]", "s32[]")).bind([], [])

    def call(number):
        return run([np.full(LARGE, number, np.float32), np.array(number, dtypes.I32)], None)[0]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, range(8))), list(map(call, range(8))))


def test_one_threads_work_may_lie_between_that_of_a_group():
    def mixed(ref, x, n):
        def inner(j, total):
            hlo.store(ref, hlo.load(ref) * 3 + (total := hlo.remainder(total * 5 + j + 1, 101)))
            return total

        def outer(i, total, y):
            total = hlo.remainder(total * 7 + i, 103)
            return [*hlo.for_loop(hlo.remainder(total, 4), inner, [total]), y * 2]

        return hlo.for_loop(n, outer, [n, x])

    arguments = [np.array(1, dtypes.I32), np.ones(12, np.float32), np.array(9, dtypes.I32)]
    assert_compiles_right(traced(mixed, "ref s32[]", "f32[12]", "s32[]"), arguments, backend=opencl())
