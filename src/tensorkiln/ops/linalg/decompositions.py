"""The QR factorisation, the eigenvalues of self-adjoint matrices, and singular values."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.routines.linalg import Eigh, Qr, Svd
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_square
from tensorkiln.ops.operands import is_zero
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_EIGH = Signature(inputs=["input: T"], outputs=["e: T", "v: T"], attrs={"compute_v": True})
_SVD = Signature(
    inputs=["input: T"], outputs=["s: T", "u: T", "v: T"], attrs={"compute_uv": True, "full_matrices": False}
)


@op("Qr", inputs=["input: T"], outputs=["q: T", "r: T"], attrs={"full_matrices": False}, T=TYPES | {dtypes.F16})
def qr(matrices: Value, *, full_matrices: bool) -> list[Value]:
    return on_stacks(lambda a: Qr((a,), full_matrices).results(), matrices)


def _eigenpairs(a: Value, with_vectors: bool) -> list[Value]:
    require_square(a)
    values, vectors, converged = Eigh((a,), with_vectors).results()
    hlo.check(hlo.reduce_all(converged), "the eigenvalues did not converge")
    return [values, vectors]


@op("BatchSelfAdjointEigV2", _EIGH, T=TYPES)
@op("SelfAdjointEigV2", _EIGH, T=TYPES)
def self_adjoint_eig(matrices: Value, *, compute_v: bool) -> list[Value]:
    def decompose(a: Value) -> list[Value]:
        # TensorFlow's iteration never converges on NaN, and a lone number needs none.
        has_nan = hlo.reduce_any(hlo.is_nan(abs(stacks.lower_triangle(a))))
        hlo.check(~has_nan | is_zero(natural(a.shape[-1] - 1)), "the matrix holds NaN, so it has no eigenvalues")
        return _eigenpairs(a, compute_v)

    values, vectors = on_stacks(decompose, matrices)
    return [values, vectors if compute_v else hlo.zeros((), matrices.dtype)]


@op("XlaSelfAdjointEig", inputs=["a: T"], outputs=["w: T", "v: T"], T=dtypes.INEXACT)
def xla_self_adjoint_eig(matrices: Value, *, lower: bool) -> list[Value]:
    """Decomposes to full precision, whatever `max_iter` and `epsilon` allow."""
    return on_stacks(lambda a: _eigenpairs(a if lower else hlo.adjoint(a), with_vectors=True), matrices)


@op("BatchSvd", _SVD, T=TYPES)
@op("Svd", _SVD, T=TYPES)
def svd(matrices: Value, *, compute_uv: bool, full_matrices: bool) -> list[Value]:
    results = on_stacks(lambda a: Svd((a,), compute_uv, full_matrices and compute_uv).results(), matrices)
    return results if compute_uv else [*results, *[hlo.zeros((), matrices.dtype)] * 2]


@op("XlaSvd", inputs=["a: T"], outputs=["s: T", "u: T", "v: T"], T=dtypes.INEXACT)
def xla_svd(matrices: Value) -> list[Value]:
    """Decomposes to full precision, whatever `max_iter` and `epsilon` allow."""
    return svd(matrices, compute_uv=True, full_matrices=True)
