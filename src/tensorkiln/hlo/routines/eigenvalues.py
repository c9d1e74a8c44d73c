"""The eigenvalues of real matrices that need not be symmetric."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import BOOL, F32, F64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import agree
from tensorkiln.hlo.types import TensorType, TupleType, Type

SWEEPS_A_ROW = 40  # after which it gives up
# So many sweeps that split nothing off may be in a cycle, which a made-up shift breaks. Its factors are EISPACK's.
STALLED_SWEEPS, ODD_CENTRE, ODD_PRODUCT = 10, 0.75, -0.4375


def _reflect(a: Array, first: int, x: Array) -> None:
    """Changes the basis from `first` on, so that `x` would have zeros after its first element."""
    q, part = np.linalg.qr(x[:, None], "complete")[0], slice(first, first + len(x))
    a[part] = q.T @ a[part]
    a[:, part] = a[:, part] @ q


def _pair(block: Array) -> list[complex]:
    (a, b), (c, d) = block
    half = (a - d) / 2
    square = half * half + b * c
    root = np.sqrt(abs(square))
    if square < 0:
        return [complex(d + half, root), complex(d + half, -root)]
    far = half + (root if half >= 0 else -root)
    return [d + far, d - b * c / far if far else d]


def _sweep(h: Array, is_stalled: bool) -> None:
    """Takes Francis's step, whose two shifts are the eigenvalues of the last two rows."""
    x, y, product = h[-1, -1], h[-2, -2], h[-1, -2] * h[-2, -1]
    if is_stalled:
        size = abs(h[-1, -2]) + abs(h[-2, -3])
        x = y = x + ODD_CENTRE * size
        product = ODD_PRODUCT * size * size
    r, s = x - h[0, 0], y - h[0, 0]
    _reflect(h, 0, np.array([(r * s - product) / h[1, 0] + h[0, 1], h[1, 1] - h[0, 0] - r - s, h[2, 1]]))
    for j in range(1, len(h) - 1):
        _reflect(h, j, h[j : j + 3, j - 1])
        h[j + 1 :, j - 1] = 0


def _eigenvalues(a: Array, values: Array) -> bool:
    """Makes a Hessenberg matrix of `a`, and splits values off its end. Tells whether it found them all."""
    for j in range(1, len(a) - 1):
        _reflect(a, j, a[j:, j - 1])
        a[j + 1 :, j - 1] = 0
    eps, stop, sweeps, left = np.finfo(a.dtype).eps, len(a), 0, SWEEPS_A_ROW * len(a)
    while stop and left:
        main, below = abs(a.diagonal()[:stop]), abs(a.diagonal(-1)[: stop - 1])
        is_negligible = below <= eps * np.maximum(main[1:] + main[:-1], eps * len(a))
        start = 1 + int(np.flatnonzero(is_negligible).max(initial=-1))
        if start:
            a[start, start - 1] = 0
        block = a[start:stop, start:stop]
        if len(block) > 2:
            _sweep(block, sweeps > 0 and sweeps % STALLED_SWEEPS == 0)
            sweeps, left = sweeps + 1, left - 1
        else:
            values[start:stop] = block[0] if len(block) == 1 else _pair(block)
            stop, sweeps = start, 0
    return not stop


class Eigenvalues(Routine):
    """([count, size, size]) -> (real parts, imaginary parts, converged), in the order of the Schur form's diagonal.

    Roundings may change that order. What is not found is NaN, as are the values of a matrix that is not finite.
    """

    def infer(self) -> Type:
        (a,) = self.operands
        need(a.rank == 3 and a.dtype in (F32, F64) and agree(*a.shape[1:]), "{} cannot take {}", self.opcode, a.type)
        parts = TensorType(a.dtype, a.shape[:2])
        return TupleType((parts, parts, TensorType(BOOL, a.shape[:1])))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        (stack,) = operands
        values, converged = np.full(stack.shape[:2], complex(np.nan, np.nan)), np.zeros(len(stack), BOOL)
        scales = abs(stack).max((1, 2), initial=0)
        for i in np.flatnonzero(np.isfinite(scales)):
            converged[i] = _eigenvalues(stack[i] / (scales[i] or 1), values[i])
        return [*(part.astype(stack.dtype) * scales[:, None] for part in (values.real, values.imag)), converged]
