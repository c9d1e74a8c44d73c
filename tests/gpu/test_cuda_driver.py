"""The CUDA driver's own logic, against a stand-in for CuPy."""

import importlib
import sys

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, tensor, traced
from support.fake_cupy import CUBLASError, CUDADriverError, CUDARuntimeError, FakeCupy
from support.hlo_testing import random_arguments

from tensorkiln import dtypes, errors, hlo
from tensorkiln.backends.gpu import GpuBackend
from tensorkiln.backends.gpu.kernels import matmul

pytestmark = pytest.mark.usefixtures("opencl_device")

DRIVER = "tensorkiln.backends.gpu.cuda"


@pytest.fixture
def open_cuda(monkeypatch):
    def open_cuda(number=1, **options):
        cupy = FakeCupy(**options)
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
        return GpuBackend(importlib.import_module(DRIVER).CudaDriver(number)), cupy.counts

    monkeypatch.setattr(matmul, "_LEAST_LIBRARY_PRODUCTS", 1 << 18)
    yield open_cuda
    sys.modules.pop(DRIVER, None)


def normalize(x):
    for axis in (0, 1):
        x = x - hlo.broadcast(hlo.reduce_max(x, [axis]), x.shape, [1 - axis])
    return x


def test_a_call_that_comes_again_is_replayed_as_a_graph(open_cuda):
    backend, counts = open_cuda()
    computation = traced(normalize, "f32[300,400]")
    run = backend.compile(computation).bind([], [])
    launches = set()
    for seed in range(5):
        arguments = random_arguments(computation, seed)
        np.testing.assert_array_equal(run(arguments, None), hlo.evaluate(computation, arguments))
        launches.add(counts["launch"])
    assert (counts["capture"], counts["replay"], len(launches)) == (1, 4, 1)


def test_a_graph_is_not_replayed_on_other_memory(open_cuda):
    backend, counts = open_cuda()
    computation = traced(normalize, "f32[300,400]")
    run = backend.compile(computation).bind([], [])
    held = [backend.hold(*random_arguments(computation, seed)) for seed in range(2)]
    for x in held * 3:
        np.testing.assert_array_equal(run([x], None), hlo.evaluate(computation, [x.read()]))
    assert counts["capture"] == 2


def test_each_iteration_of_a_large_loop_is_one_graph_and_one_copy(open_cuda):
    backend, counts = open_cuda()
    computation = traced(lambda x, n: hlo.for_loop(n, lambda i, y: normalize(y + x), [x]), "f32[300,400]", "s32[]")
    arguments = [random_arguments(computation)[0], np.array(20, dtypes.I32)]
    assert_compiles_right(computation, arguments, backend=backend)
    assert counts["replay"] == 19 and counts["memcpy"] <= 20 + 6


swapped = hlo.swap_last_axes
PRODUCTS = {
    "plain": (hlo.dot, "f32[70,80]", "weight f32[80,90]"),
    "transposed left": (lambda a, b: hlo.dot(swapped(a), b), "f32[80,70]", "f32[80,90]"),
    "transposed right": (lambda a, b: hlo.tanh(hlo.dot(a, swapped(b))), "f32[2,70,80]", "f32[2,90,80]"),
    "slices": (lambda a, b: hlo.dot(hlo.slice(a, [3, 5], [73, 85]), b), "f32[75,99]", "f32[80,90]"),
    "shared side": (lambda a, b: hlo.dot(hlo.broadcast_to(a, [3, 70, 80]), b), "f32[70,80]", "f32[3,80,90]"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_large_product_goes_to_cublas_at_full_precision(open_cuda, name):
    backend, counts = open_cuda()
    assert_compiles_right(traced(*PRODUCTS[name]), tolerance=1e-4, backend=backend)
    assert counts["gemm"] == counts["math mode 0"] == 1


@pytest.mark.parametrize("name", PRODUCTS)
def test_cublas_adds_up_blocks_of_the_depth_in_any_layout(open_cuda, monkeypatch, name):
    backend, counts = open_cuda()
    monkeypatch.setattr(matmul, "_LIBRARY_BLOCK_DEPTH", 48)
    assert_compiles_right(traced(*PRODUCTS[name]), tolerance=1e-4, backend=backend)
    assert counts["gemm"] == 2


def test_a_deep_product_is_accurate_in_cublas(open_cuda):
    backend, counts = open_cuda()
    x = np.full((30_000, 32), 0.1, np.float32)
    (product,) = run_natively(traced(lambda x: hlo.dot(swapped(x), x), "f32[30000,32]"), [x], backend=backend)
    np.testing.assert_allclose(product, 300, rtol=1e-5)
    assert counts["gemm"]


def test_graphs_lie_between_the_calls_of_cublas(open_cuda):
    backend, counts = open_cuda()
    computation = traced(lambda x, w: normalize(hlo.dot(normalize(x), w)), "f32[300,400]", "f32[400,400]")
    run, arguments = backend.compile(computation).bind([], []), random_arguments(computation)
    for _ in range(3):
        np.testing.assert_allclose(run(arguments, None), hlo.evaluate(computation, arguments), atol=0.01)
    assert (counts["gemm"], counts["capture"], counts["replay"]) == (3, 2, 4)


def test_cublas_writes_no_variable_after_a_failed_check(open_cuda):
    def update(ref, a, b, holds):
        hlo.check(holds, "no")
        hlo.store(ref, hlo.dot(a, b))
        return []

    backend, counts = open_cuda()
    computation = traced(update, *["ref f32[80,80]", "f32[80,80]", "f32[80,80]", "pred[]"])
    variable, ones = np.zeros((80, 80), np.float32), np.ones((80, 80), np.float32)
    with pytest.raises(errors.InvalidArgumentError):
        backend.compile(computation).bind([], [])([variable, ones, ones, np.array(False)], None)
    assert counts["gemm"] == 1 and not variable.any()


def test_exhausted_memory_names_the_card(open_cuda):
    backend, _ = open_cuda(capacity=4 << 20)
    run = backend.compile(traced(lambda n: hlo.list_new(tensor("f32[1000]"), n), "s32[]")).bind([], [])
    with pytest.raises(errors.ResourceExhaustedError, match=r"'cuda:1' \(Card B\) is out of memory"):
        run([np.array(2000, dtypes.I32)], None)
    assert run([np.array(400, dtypes.I32)], None)[0].shape == (400, 1000)


@pytest.mark.parametrize(
    ("call", "failure", "expected"),
    [
        ("create", CUBLASError(3), errors.ResourceExhaustedError),
        ("gemm", CUBLASError(3), errors.ResourceExhaustedError),
        ("load", CUDADriverError(2), errors.ResourceExhaustedError),
        ("memcpy", CUDARuntimeError(2), errors.ResourceExhaustedError),
        ("gemm", CUBLASError(13), errors.InternalError),
        ("load", CUDADriverError(3), errors.InternalError),
    ],
)
def test_each_library_has_its_own_status_for_exhausted_memory(open_cuda, call, failure, expected):
    with pytest.raises(expected, match=str(failure)):
        assert_compiles_right(traced(*PRODUCTS["transposed right"]), backend=open_cuda(failures={call: failure})[0])


def test_code_is_unloaded_once_no_program_has_it(open_cuda):
    backend, counts = open_cuda()
    computations = [traced(normalize, f"f32[{rows},400]") for rows in (300, 500)]
    first, twin, other = (backend.compile(computations[i]).bind([], []) for i in (0, 0, 1))
    arguments = random_arguments(computations[0])
    del first, other
    backend.driver.return_free_memory()
    assert (counts["load"], counts["unload"]) == (2, 1)
    np.testing.assert_array_equal(twin(arguments, None), hlo.evaluate(computations[0], arguments))
    del twin
    backend.compile(computations[1])
    assert (counts["load"], counts["unload"], counts["unload from another device"]) == (3, 2, 0)


def test_an_unknown_number_lists_the_cards(open_cuda):
    with pytest.raises(errors.UnavailableError, match=r"no device 'cuda:2'.* cuda:0 \(Card A\), cuda:1 \(Card B\)"):
        open_cuda(2)


def test_a_missing_driver_is_named(open_cuda):
    with pytest.raises(errors.UnavailableError, match=r"no driver or no device.*InsufficientDriver"):
        open_cuda(cards=())
