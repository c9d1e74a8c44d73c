"""Every kind of GPU kernel: run through OpenCL against the evaluator, and compiled for CUDA."""

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, traced
from support.gpu_testing import EXACT, ROUNDED, compile_for_sm_90, every_function, kernel_case, opencl, plan_of
from support.hlo_testing import random_arguments

from fuzz.programs.builder import Program
from fuzz.recipes import Recipe
from tensorkiln import dtypes, hlo
from tensorkiln.backends.gpu import dialects
from tensorkiln.backends.gpu.printer import print_module
from tensorkiln.hlo.routines.linalg import Cholesky, solve_triangular

pytestmark = pytest.mark.usefixtures("opencl_device")


def ptx_of(computation, **abilities):
    return compile_for_sm_90(print_module(dialects.CUDA, plan_of(computation, **abilities).sources.values()))


@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_a_kernel_agrees_with_the_evaluator(name):
    computation, tolerance = kernel_case(name)
    arguments = random_arguments(computation)
    if tolerance:
        assert_compiles_right(computation, arguments, tolerance, backend=opencl())
        return
    for ours, wanted in zip(
        run_natively(computation, arguments, backend=opencl()), hlo.evaluate(computation, arguments)
    ):
        np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_a_kernel_compiles_for_cuda(name):
    assert ".entry kernel_" in ptx_of(kernel_case(name)[0])


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_equals_the_evaluator(seed):
    program = Program(Recipe(seed))
    assert_compiles_right(program.computation, program.arguments(), tolerance=0, backend=opencl())


def test_cuda_neither_contracts_nor_approximates():
    ptx = ptx_of(traced(lambda a, b, c: hlo.sqrt(a * b + c) / b, *["f32[70000]"] * 3))
    # The assembler leaves an instruction alone if it names its rounding.
    assert all(f"{name}.rn.ftz.f32" in ptx for name in ("mul", "add", "sqrt", "div"))
    assert "fma" not in ptx and "approx" not in ptx


@pytest.mark.parametrize(("dtype", "small"), [("f32", 1e-30), ("f64", 1e-300)])
def test_denormals_are_flushed(dtype, small):
    computation = traced(lambda x, y: [x * 1e-10, y * 1e10, y > 0], *[f"{dtype}[9]"] * 2)
    x = np.full(9, small, computation.parameters[0].dtype)
    assert not any(
        np.frombuffer(y, np.uint8).any() for y in run_natively(computation, [x, x * 1e-10], backend=opencl())
    )


def test_linear_algebra_becomes_loops():
    def solve(a):
        factor, failed = Cholesky((a,)).results()
        hlo.check(~hlo.reduce_any(failed), "not positive definite")
        return solve_triangular(factor, a, lower=True)

    a = np.random.default_rng(0).standard_normal((2, 6, 6), dtypes.F32) + 9 * np.eye(6, dtype=dtypes.F32)
    assert_compiles_right(traced(solve, "f32[2,6,6]"), [a], 1e-5, backend=opencl())


def test_f32_functions_need_no_f64():
    sources = plan_of(traced(every_function, "f32[200]", "f32[200]"), has_f64=False).sources
    assert sources and not any("f64" in source for source in sources.values())


def test_nan_and_zeros_sort_as_in_the_evaluator():
    x = np.random.default_rng(0).choice(np.array([np.nan, -np.inf, np.inf, 0.0, -0.0, 1], dtypes.F32), (2, 3000))
    assert_compiles_right(traced(lambda x: hlo.top_k(x, 2900), "f32[2,3000]"), [x], backend=opencl())


def test_layers_that_are_alike_share_a_kernel():
    def layers(x, *weights):
        for w in weights:
            x = hlo.maximum(hlo.dot(x, w), 0)
        return x

    plan = plan_of(traced(layers, "f32[128,128]", *["weight f32[128,128]"] * 8))
    assert len(plan.steps[0].calls) == 8 and len(plan.sources) <= 3
