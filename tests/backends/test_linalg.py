"""The kernels of linear algebra are backward stable and stay in bounds, at every size and on awkward matrices."""

import time
from functools import cache

import numpy as np
import pytest
from support.kernel_testing import FOREIGN, guarded_backend

from tensorkiln import flags, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.cpu.compiler import compile_image
from tensorkiln.dtypes import F32, F64
from tensorkiln.errors import DeadlineExceededError
from tensorkiln.hlo.passes.routines import expand_routines
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.eigenvalues import Eigenvalues
from tensorkiln.hlo.routines.linalg import Cholesky, Eigh, Lu, Qr, Svd, TriangularSolve
from tensorkiln.hlo.sizes import symbol
from tensorkiln.hlo.specialization import specialize
from tensorkiln.hlo.verifier import verify

COUNT, ROWS, COLUMNS = map(symbol, range(3))
SQUARE, RECTANGLE = (COUNT, ROWS, ROWS), (COUNT, ROWS, COLUMNS)
TRIANGLES = [(lower, adjoint) for lower in (False, True) for adjoint in (False, True)]
# The shapes of the operands, and what is made of them.
PROGRAMS = {
    "cholesky": ([SQUARE], lambda *x: [Cholesky(x)]),
    "lu": ([SQUARE], lambda *x: [Lu(x)]),
    "solve": ([SQUARE, RECTANGLE], lambda *x: [TriangularSolve(x, *how, False) for how in TRIANGLES]),
    "qr": ([RECTANGLE], lambda *x: [Qr(x, full) for full in (False, True)]),
    "eigh": ([SQUARE], lambda *x: [Eigh(x, with_vectors) for with_vectors in (True, False)]),
    "eig": ([SQUARE], lambda *x: [Eigenvalues(x)]),
    "svd": ([RECTANGLE], lambda *x: [Svd(x, True, False), Svd(x, True, True), Svd(x, False, False)]),
}
SIDES = [0, 1, 2, 3, 7, 16, 17, 33, 65, 101]
RECTANGLES = [(0, 3), (3, 0), (1, 9), (9, 1), (4, 4), (60, 15), (7, 70), (16, 16), (65, 65), (131, 53), (35, 99)]
each_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def traced(name, dtype):
    types = [hlo.TensorType(dtype, shape) for shape in PROGRAMS[name][0]]
    return hlo.trace(lambda *x: [y for it in PROGRAMS[name][1](*x) for y in it.unpack()], *types)


@cache
def program(name, dtype, backend):
    executable = backend.compile(traced(name, dtype)).bind([], [])
    return lambda *x, deadline=None: executable([np.ascontiguousarray(a, dtype) for a in x], deadline, x[-1].shape)


@cache
def guarded():
    return guarded_backend()


def run(name, *operands):
    return [x.astype(F64) for x in program(name, operands[0].dtype, guarded())(*operands)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def awkward(rows, columns, dtype, symmetric=False):
    """A stack of matrices: ordinary, ill-conditioned, rank-deficient, clustered, graded and sparse ones."""
    rank, eps = min(rows, columns), np.finfo(dtype).eps
    u, v = (np.linalg.qr(normal(side, rank))[0] for side in (rows, columns))
    v, steps = u if symmetric else v[::-1], np.arange(rank)
    spectra = [np.geomspace(1, eps, rank), np.geomspace(1, eps**3, rank), steps % 3, 1 + steps * eps, steps < 2]
    plain, grades = normal(rows, columns), np.geomspace(1, 1e-30, columns)
    others = [plain, plain * grades, plain * grades[::-1], plain * 0, plain * 0 + 1, plain * (abs(plain) > 2)]
    shift = np.eye(rows, columns, 1)
    stack = np.stack([*(u * values @ v.T for values in spectra), *others, shift, shift + np.eye(rows, columns) * eps])
    return (stack + stack.mT if symmetric else stack).astype(dtype)


def at_all_scales(stack):
    limits = np.finfo(stack.dtype)
    return np.concatenate([stack, stack[5:6] * limits.max**0.9, stack[5:6] * limits.tiny**0.7])


def assert_small(error, scale, dtype):
    """Each matrix's error is about one rounding of the largest element of `scale` for each row."""
    roundings = 32 + max(error.shape[-2:])
    error, scale = (abs(x.astype(F64)).max((-2, -1), initial=0) for x in (error, scale))
    assert (error <= scale * roundings * np.finfo(dtype).eps).all(), error / scale / np.finfo(dtype).eps


def assert_orthonormal(vectors, dtype):
    identity = np.eye(vectors.shape[-1])
    assert_small(vectors.mT @ vectors - identity, identity, dtype)


@each_dtype
def test_cholesky(dtype):
    for size in SIDES:
        roots = awkward(size, size, F64)
        gram = roots @ roots.mT
        least = 50 * size * np.finfo(dtype).eps * (1 + abs(gram).max((1, 2), initial=0, keepdims=True))
        a = at_all_scales((gram + least * np.eye(size)).astype(dtype))
        factor, failed = run("cholesky", np.where(np.tri(size, dtype=bool), a, np.nan))
        assert not failed.any() and not np.triu(factor, 1).any()
        assert_small(factor @ factor.mT - a, a, dtype)
    a[1, 90, 90] = -1
    factor, failed = run("cholesky", a)
    assert np.flatnonzero(failed).tolist() == [1]
    np.testing.assert_array_equal(factor[1], np.tril(np.full((size, size), np.nan)))


@each_dtype
def test_lu(dtype):
    for size in SIDES:
        a = at_all_scales(awkward(size, size, dtype))
        factors, order, sign = run("lu", a)
        lower, upper, permutation = (
            np.tril(factors, -1) + np.eye(size),
            np.triu(factors),
            np.eye(size)[order.astype(int)],
        )
        assert (abs(lower) <= 1).all()
        assert_small(lower @ upper - permutation @ a, upper, dtype)
        np.testing.assert_array_equal(sign, np.linalg.det(permutation))


@each_dtype
def test_triangular_systems(dtype):
    for size, width in [*RECTANGLES, (101, 1), (210, 2)]:
        a, b = (
            (normal(2, size, size) + np.eye(size) * (4 + size**0.5)).astype(dtype),
            normal(2, size, width).astype(dtype),
        )
        for (lower, adjoint), x in zip(TRIANGLES, run("solve", a, b), strict=True):
            triangle = np.tril(a) if lower else np.triu(a)
            triangle = triangle.mT if adjoint else triangle
            assert_small(triangle @ x - b, abs(triangle) @ abs(x), dtype)


@each_dtype
def test_qr(dtype):
    for shape in RECTANGLES:
        a = awkward(*shape, dtype)
        results = run("qr", a)
        for q, r in (results[:2], results[2:]):
            assert not np.tril(r, -1).any()
            assert_small(q @ r - a, r, dtype)
            assert_orthonormal(q, dtype)


@each_dtype
def test_eigenvalues(dtype):
    for size in SIDES:
        a = at_all_scales(awkward(size, size, dtype, symmetric=True))
        values, vectors, converged, alone, _, _ = run("eigh", np.where(np.tri(size, dtype=bool), a, np.nan))
        assert converged.all() and (np.diff(values) >= 0).all()
        np.testing.assert_array_equal(alone, values)
        assert_small(vectors * values[:, None] @ vectors.mT - a, values[:, None], dtype)
        assert_orthonormal(vectors, dtype)


@each_dtype
def test_general_eigenvalues(dtype):
    """Each belongs to a matrix within roundings of the given one, and together they have its trace."""
    for size in SIDES[1:-1]:
        cycle = np.roll(np.eye(size, dtype=dtype), 1, 0)  # on which the usual shifts make no progress
        a = at_all_scales(np.concatenate([awkward(size, size, dtype), cycle[None]]))
        definition = hlo.evaluate(specialize(traced("eig", dtype), a.shape), [a]) if size < 10 else None
        for real, imaginary, converged in filter(None, [run("eig", a), definition]):
            assert converged.all()
            scale = np.maximum(np.linalg.norm(a.astype(F64) / size, 2, (1, 2)), np.finfo(dtype).tiny)[:, None]
            values, scaled = (real / scale + imaginary / scale * 1j) / size, a / scale[..., None] / size
            distances = np.linalg.svdvals(scaled[:, None] - values[..., None, None] * np.eye(size))[..., -1:]
            assert_small(distances, np.ones((1, 1)), dtype)
            assert_small(abs(values.sum(1) - np.trace(scaled, 0, 1, 2))[:, None, None] / size, np.ones((1, 1)), dtype)


@each_dtype
def test_singular_values(dtype):
    for shape in RECTANGLES:
        a, rank = at_all_scales(awkward(*shape, dtype)), min(shape)
        *results, alone = run("svd", a)
        for values, u, v in (results[:3], results[3:]):
            assert (np.diff(values) <= 0).all() and (values >= 0).all()
            assert_small((alone - values)[:, None], values[:, None], dtype)
            assert_small(u[..., :rank] * values[:, None] @ v[..., :rank].mT - a, values[:, None], dtype)
            assert_orthonormal(u, dtype)
            assert_orthonormal(v, dtype)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_matrix_that_is_not_finite_spares_the_others(name):
    for size in (5, 70):
        a = (normal(3, size, size) + size * np.eye(size)).astype(F32)
        spoilt = a.copy()
        spoilt[0, 3, 2], spoilt[1, 2, 2] = np.nan, np.inf
        clean, found = (run(name, *[x] * len(PROGRAMS[name][0])) for x in (a, spoilt))
        np.testing.assert_equal([x[2] for x in found], [x[2] for x in clean])
        assert np.isnan(found[0][0]).any()


@cache
def on_threads(count):
    return CpuBackend(threads=count)


@pytest.mark.parametrize("name", PROGRAMS)
def test_threads_change_no_bit(name):
    operands = [normal(1, 290, 290 if shape is SQUARE else 211) for shape in PROGRAMS[name][0]]
    operands[0] += 50 * np.eye(*operands[0].shape[1:])
    alone, shared = (program(name, F64, on_threads(count))(*operands) for count in (1, 3))
    np.testing.assert_equal(shared, alone)
    assert all(np.isfinite(x).all() for x in alone)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_large_matrix_heeds_the_deadline(name):
    a, call = normal(1, 700, 700) + 100 * np.eye(700), program(name, F64, on_threads(3))
    with pytest.raises(DeadlineExceededError):
        call(*[a] * len(PROGRAMS[name][0]), deadline=time.monotonic() + 0.0005)


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_compiles_for_other_machines(target):
    def everything(a):
        routines = Cholesky((a,)), Lu((a,)), Eigh((a,), True), Eigenvalues((a,)), Svd((a,), True, False)
        return [x for it in routines for x in it.unpack()]

    computation = hlo.trace(everything, hlo.TensorType(F32, SQUARE))
    assert compile_image(computation, FOREIGN[target], flags.current()).code


def test_the_expander_threads_its_loops_among_other_effects():
    def step(i, a):
        hlo.check(i >= 0, "before")
        q, r = Qr((a,), False).unpack()
        hlo.check(hlo.reduce_all(hlo.is_finite(r)), "after")
        return Lu((hlo.dot(r, q),)).unpack()[0]

    a = normal(2, 5, 5)
    computation = hlo.trace(lambda x: hlo.for_loop(2, step, Lu((x,)).unpack()[:1]), hlo.TensorType(F64, a.shape))
    expanded = expand_routines(computation)
    verify(expanded)
    assert not any(isinstance(x, Routine) for x in expanded.walk())
    np.testing.assert_equal(hlo.evaluate(expanded, [a]), hlo.evaluate(computation, [a]))
