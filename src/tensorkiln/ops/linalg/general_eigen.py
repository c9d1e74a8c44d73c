"""Eigenvalues of general matrices. Eigenvectors and complex matrices are left to the host."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import Shape, Value
from tensorkiln.hlo.routines.eigenvalues import Eigenvalues
from tensorkiln.ops.linalg.batches import TYPES
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.shape_rules import ResultShape
from tensorkiln.ops.symbolic import NeedsHostError

op = Lowerings(__name__, cpu_only=True)
host_op = HostKernels(__name__)

_NOT_FINITE = "the input holds a value that is not finite"


def _require_squares(shape: Shape) -> None:
    is_square = len(shape) >= 2 and shape[-1] == shape[-2]
    require(is_square, f"the input must hold square matrices, but has shape {list(shape)}")


@host_op(
    "Eig", inputs=["input: T"], outputs=["e: Tout", "v: Tout"], attrs={"compute_v": True}, T=TYPES, Tout=dtypes.COMPLEX
)
def eig(matrices: Array, *, compute_v: bool, Tout: DType) -> list[Array]:
    """Finds eigenvalues and eigenvectors.

    TensorFlow sorts a complex matrix's by magnitude; all other orders and every phase are arbitrary.
    """
    _require_squares(matrices.shape)
    require(np.isfinite(matrices).all(), _NOT_FINITE)
    values, vectors = np.linalg.eig(matrices) if compute_v else (np.linalg.eigvals(matrices), matrices)
    if matrices.dtype in dtypes.COMPLEX:
        order = np.argsort(np.abs(values), axis=-1, kind="stable")
        values, vectors = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    return [values.astype(Tout), vectors.astype(Tout) if compute_v else np.zeros((), Tout)]


@op("Eig")
def real_eigenvalues(matrices: Value, *, compute_v: bool, Tout: DType) -> list[Value]:
    if compute_v or matrices.dtype in dtypes.COMPLEX:
        raise NeedsHostError("finding eigenvectors, or the eigenvalues of a complex matrix, runs in Python")
    _require_squares(matrices.shape)
    hlo.check(hlo.reduce_all(hlo.is_finite(matrices)), _NOT_FINITE)
    stack = hlo.reshape(matrices, (math.prod(matrices.shape[:-2]), *matrices.shape[-2:]))
    real, imaginary, converged = Eigenvalues((stack,)).unpack()
    hlo.check(hlo.reduce_all(converged), "the eigenvalues did not converge")
    values = hlo.convert(hlo.make_complex(real, imaginary), Tout)
    return [hlo.reshape(values, matrices.shape[:-1]), hlo.zeros((), Tout)]


@host_op.shapes("Eig")
def eig_shapes(matrices: Value, *, compute_v: bool) -> tuple[ResultShape, ResultShape]:
    return matrices.shape[:-1], matrices.shape if compute_v else ()
