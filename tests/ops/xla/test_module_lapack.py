"""JAX's calls to LAPACK, in both their forms. TensorFlow cannot run them, so the factors are multiplied out."""

import numpy as np
import pytest
from support.differential import floats
from support.stablehlo_text import call_module, type_of
from support.twins import tf, twins

from tensorkiln.dtypes import C64, F32

both_forms = pytest.mark.parametrize(("dtype", "is_old"), [(F32, False), (F32, True), (C64, False), (C64, True)])


def call(name, is_old, inputs, results, *, leading, library="lapack", **letters):
    """`leading` are the old form's first operands, and `letters` the attributes of the new. T is the inputs' type."""
    is_complex = inputs[0].dtype == C64
    name = name.split("/")[-1 if is_complex else 0]
    target = f"{library if is_old else 'lapack'}_{'sc'[is_complex]}{name}{'' if is_old else '_ffi'}"
    operands = [np.asarray(x, np.int32 if isinstance(x, int) else None) for x in [*(leading * is_old), *inputs]]
    types, results = list(map(type_of, operands)), results.replace("T", "c64" if is_complex else "f32")
    lines = [f"%k{i} = s.constant dense<{x}> : i32[]" for i, x in enumerate(leading * is_old) if isinstance(x, int)]
    fed = operands[len(lines) :]
    names = [*(f"%k{i}" for i in range(len(lines))), *(f"%{name}" for name, _ in zip("abcd", fed))]
    options, count = ", ".join(f"{key} = {ord(x)} : ui8" for key, x in letters.items()), results.count("[")
    lines += [
        f"%r:{count} = s.custom_call @{target}({', '.join(names)}) {{mhlo.backend_config = {{{options}}}}}",
        f": ({', '.join(types)}) -> ({results})",
        f"return {', '.join(f'%r#{i}' for i in range(count))} : {results}",
    ]
    with twins() as both:
        return both.ours(call_module("\n".join(lines), list(map(tf.constant, fed))))


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


@both_forms
def test_cholesky(dtype, is_old):
    x = floats(2, 5, 5, dtype=dtype)
    a = x @ adjoint(x) * np.float32([[[1]], [[-1]]])
    given = np.triu(a) + np.tril(x, -1)
    factor, status = call("potrf", is_old, [given], "T[2,5,5], i32[2]", leading=[0, 2, 5], uplo="U")
    assert_close(adjoint(np.triu(factor[0])) @ np.triu(factor[0]), a[0])
    np.testing.assert_array_equal(np.tril(factor, -1), np.tril(x, -1))
    assert status.tolist() == [0, 1]


@both_forms
def test_triangular_solve(dtype, is_old):
    a, b = floats(4, 4, dtype=dtype), floats(2, 4, dtype=dtype)
    leading, letters = [0, 1, 2, 1, 2, 4, 1, dtype.type(1)], {"side": "R", "uplo": "L", "trans_x": "C", "diag": "U"}
    (x,) = call("trsm", is_old, [a, b], "T[2,4]", leading=leading, library="blas", **letters)
    assert_close(x @ adjoint(np.tril(a, -1) + np.eye(4)), b)


@pytest.mark.parametrize(("m", "n"), [(6, 6), (5, 3), (3, 5)])
@both_forms
def test_lu(dtype, is_old, m, n):
    a, k = floats(2, m, n, dtype=dtype), min(m, n)
    a[1, :, 1] = 0
    factors, pivots, status = call("getrf", is_old, [a], f"T[2,{m},{n}], i32[2,{k}], i32[2]", leading=[2, m, n])
    for matrix, exchanges in zip(a, pivots - 1):
        for row, other in enumerate(exchanges):
            matrix[[row, other]] = matrix[[other, row]]
    assert_close((np.tril(factors, -1) + np.eye(m, n))[..., :k] @ np.triu(factors)[:, :k], a)
    assert status.tolist() == [0, 2]


@both_forms
def test_qr(dtype, is_old):
    a, unused = floats(5, 3, dtype=dtype), ", i32[], T[7]" * is_old
    packed, factors, *_ = call("geqrf", is_old, [a], f"T[5,3], T[3]{unused}", leading=[1, 5, 3, 7])
    q, *_ = call("orgqr/ungqr", is_old, [packed, factors], f"T[5,3]{unused}", leading=[1, 5, 3, 3, 7])
    for found, expected in zip((q, np.triu(packed[:3])), np.linalg.qr(a)):
        assert_close(found, expected)


@both_forms
def test_eigenvalues(dtype, is_old):
    x = floats(4, 4, dtype=dtype)
    a, results = x + adjoint(x), "T[4,4], f32[4], i32[]" + ", T[9], i32[9]" * is_old
    vectors, values, status, *_ = call("syevd/heevd", is_old, [np.triu(a)], results, leading=[0, 1, 4], uplo="U")
    assert_close(values, np.linalg.eigvalsh(a))
    assert_close(vectors * values @ adjoint(vectors), a)
    assert not status


@pytest.mark.parametrize("mode", "ASN")
@both_forms
def test_singular_values(dtype, is_old, mode):
    a, leading = floats(3, 4, dtype=dtype), [int(mode == "A"), int(mode != "N"), 1, 3, 4, 9]
    results = f"T[3,4], f32[3], T[3,3], T[{4 if mode == 'A' else 3},4], i32[]"
    _, values, u, vt, status = call("gesdd", is_old, [a], results, leading=leading, mode=mode)
    assert_close(values, np.linalg.svdvals(a))
    assert_close(u * values @ vt[:3], a * (mode != "N"))
    assert not status


def test_tridiagonal_solve():
    (below, diagonal, above), b = floats(3, 5), floats(5, 2)
    *_, x, _ = call("gtsv", False, [below, diagonal, above, b], "T[5], T[5], T[5], T[5,2], i32[]", leading=[])
    assert_close((np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1)) @ x, b)
