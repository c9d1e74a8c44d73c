"""The QR factorisation. It works on the transpose, so that the columns that it reflects lie in rows."""

from __future__ import annotations

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import householder, matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.subroutines import Machine
from tensorkiln.codegen import loops as k
from tensorkiln.hlo.routines.linalg import Qr
from tensorkiln.hlo.sizes import maximum, minimum
from tensorkiln.support.target import Target


@kernel(Qr)
def qr(it: Qr, target: Target) -> Kernel:
    (_, rows, columns), inner, batch = it.operands[0].shape, it.unpack()[0].shape[-1], Batch(it, target)
    steps, most_rows = minimum(rows, columns), maximum(columns, inner)
    transposed = batch.area(most_rows, rows)  # of the matrix, then of R, and then of Q
    reflections_in = householder.plan_reflections(batch, steps, rows, most_rows)

    def emit(on: Machine, memory: k.Pointer, a: k.Pointer, q: k.Pointer, r: k.Pointer) -> None:
        x, reflections = transposed.matrix(memory), reflections_in(memory)
        height, width, middle = map(k.as_number, (rows, columns, inner))
        matrices.load_transposed(on, x, dense(a, columns), height, width)
        householder.triangularize(on, reflections, x, width)
        matrices.transpose(on, dense(r, columns), x, width, middle)
        householder.multiply_out(on, reflections, k.as_number(steps), x, middle)
        matrices.transpose(on, dense(q, inner), x, middle, height)

    return batch.kernel(rows * steps * (columns + inner), emit)
