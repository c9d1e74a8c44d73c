"""Eigenvalues of general matrices, on the host."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.linalg.batches import TYPES
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape

host_op = HostKernels(__name__)


@host_op(
    "Eig", inputs=["input: T"], outputs=["e: Tout", "v: Tout"], attrs={"compute_v": True}, T=TYPES, Tout=dtypes.COMPLEX
)
def eig(matrices: Array, *, compute_v: bool, Tout: DType) -> list[Array]:
    """Finds eigenvalues and eigenvectors.

    TensorFlow sorts a complex matrix's by magnitude; all other orders and every phase are arbitrary.
    """
    shape = list(matrices.shape)
    require(len(shape) >= 2 and shape[-1] == shape[-2], f"the input must hold square matrices, but has shape {shape}")
    require(np.isfinite(matrices).all(), "the input holds a value that is not finite")
    values, vectors = np.linalg.eig(matrices) if compute_v else (np.linalg.eigvals(matrices), matrices)
    if matrices.dtype in dtypes.COMPLEX:
        order = np.argsort(np.abs(values), axis=-1, kind="stable")
        values, vectors = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    return [values.astype(Tout), vectors.astype(Tout) if compute_v else np.zeros((), Tout)]


@host_op.shapes("Eig")
def eig_shapes(matrices: Value, *, compute_v: bool) -> tuple[ResultShape, ResultShape]:
    return matrices.shape[:-1], matrices.shape if compute_v else ()
