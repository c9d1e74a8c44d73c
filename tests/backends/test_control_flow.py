"""Loops, branches, refs, lists and checks in native code."""

import time

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, tensor, traced

from tensorkiln import dtypes, errors, hlo


def rotate(a, b, c):
    return hlo.for_loop(11, lambda i, x, y, z: [y, z, x + a], [a, b, c])


def old_state_outlives_new(x):
    return hlo.for_loop(10, lambda i, a, b: [new := hlo.reverse(a, [0]) + 1, hlo.maximum(a * new, b)], [x, x])


def recurrence(x, w):
    return hlo.for_loop(9, lambda i, h: hlo.tanh(hlo.dot(h, hlo.transpose(w * 0.1, [1, 0]))), [x])


def branch_in_loop(x):
    def step(i, y):
        branches = [lambda: y * 2, lambda: hlo.dynamic_update_slice(y, hlo.slice(x, [0], [3]), [i]), lambda: y]
        return hlo.switch(hlo.remainder(i, 4) - 1, branches)

    return [*hlo.for_loop(9, step, [x + 1]), x]


def snapshot(ref, i, update):
    old = hlo.load(ref)
    hlo.store(ref, hlo.scatter(old, [i], update, hlo.add))
    return [old, hlo.load(ref) - old]


def swap(a, b):
    x, y = hlo.load(a), hlo.load(b)
    hlo.store(a, y)
    hlo.store(b, x)
    return []


def writes_in_loop(ref):
    before = hlo.load(ref)
    hlo.for_loop(3, lambda i: hlo.store(ref, hlo.load(ref) + before) or [], [])
    return [before, hlo.load(ref)]


def push_then_pop(x):
    stack = hlo.new_ref(hlo.list_new(x.type, 0))

    def push(i, y):
        hlo.store(stack, hlo.list_set(hlo.list_resize(hlo.load(stack), i + 1), i, y))
        return hlo.sin(y)

    def pop(i, total):
        items = hlo.load(stack)
        last = hlo.list_length(items) - 1
        hlo.store(stack, hlo.list_resize(items, last))
        return total * 0.5 + hlo.list_get(items, last)

    return [*hlo.for_loop(30, pop, hlo.for_loop(40, push, [x])), hlo.load(stack)]


def list_is_a_value(x, i):
    old = hlo.list_from_tensor(x)
    new = hlo.list_set(old, 1, hlo.list_get(old, i))
    return [old, hlo.list_to_tensor(hlo.list_resize(new, 4), 6), hlo.list_get(new, -1)]


CASES = [
    (rotate, "f32[50]", "f32[50]", "f32[50]"),
    (old_state_outlives_new, "f32[70]"),
    (recurrence, "f32[3,40]", "f32[40,40]"),
    (branch_in_loop, "f32[100]"),
    (snapshot, "ref f32[9,20]", "s32[4]", "f32[4,20]"),
    (swap, "ref s32[40]", "ref s32[40]"),
    (writes_in_loop, "ref f32[40]"),
    (push_then_pop, "f32[5]"),
    (list_is_a_value, "f32[3,2]", "s32[]"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_native_code_agrees_with_the_evaluator(case):
    assert_compiles_right(traced(*case))


def test_a_failed_check_keeps_earlier_writes_and_prevents_later_ones():
    def count_up(ref):
        def step(i):
            new = hlo.load(ref) + 1
            with hlo.origin(hlo.Origin("guard", "Assert")):
                hlo.check(i < 3, "stopped at ", i, error=errors.OutOfRangeError)
            hlo.store(ref, new)
            return []

        return hlo.for_loop(10, step, [])

    counter = np.zeros(20, np.float32)
    with pytest.raises(errors.OutOfRangeError, match=r"'guard' \(Assert\): stopped at 3"):
        run_natively(traced(count_up, "ref f32[20]"), [counter])
    assert (counter == 3).all()


def test_an_endless_loop_stops_at_its_deadline():
    endless = traced(lambda x: hlo.while_loop(lambda y: y >= 0, lambda y: y * 0.5, [x]), "f32[]")
    with pytest.raises(errors.DeadlineExceededError):
        run_natively(endless, [np.ones((), np.float32)], time.monotonic() + 0.05)


def test_a_list_stops_growing_at_the_memory_limit():
    def grow(n):
        return hlo.for_loop(n, lambda i, items: hlo.list_resize(items, i), [hlo.list_new(tensor("f32[1000]"), 0)])

    with pytest.raises(errors.ResourceExhaustedError):
        run_natively(traced(grow, "s32[]"), [np.array(10**6, dtypes.I32)], memory_limit=1 << 20)


def test_denormals_are_flushed_and_the_callers_mode_is_restored():
    x = np.full(100_000, 1e-30, np.float32)
    (result,) = run_natively(traced(lambda x: x * 1e-10, "f32[100000]"), [x])
    assert not result.view(np.uint32).any()
    assert (x * np.float32(1e-10)).all()
