"""Triangular systems. They are halved until they are small, so that most of the work is products."""

from __future__ import annotations

from tensorkiln.backends.cpu.kernels.kernel import Kernel, one_if_above
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, View, strip, strip_width, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.products import Extents, subtract_product, tile_rows
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import BOOL
from tensorkiln.hlo.routines.linalg import TriangularSolve
from tensorkiln.hlo.sizes import at_most, identical
from tensorkiln.support.target import Target

_STRIPS_A_TASK = 4


def _substitute(on: Machine, a: View, b: Matrix, size: k.Number, columns: k.Number, is_unit: k.Number) -> None:
    """Solves for a strip of at most a tile's rows in registers."""
    height = tile_rows(on)
    reciprocals = k.stack_array(on.dtype, height)
    for row in k.loop(size):
        reciprocals[row] = k.select(is_unit, 1, 1 / a.element(row, row))
    for j in strips(on, 0, columns):
        solved: list[k.Number] = []
        with k.escapable() as done:
            for i in range(height):
                with k.when(size <= i):
                    done()
                rest = strip(on, b.row(i), j)
                for earlier, x in enumerate(solved):
                    rest = k.fma(-x, a.element(i, earlier), rest)
                solved.append(rest * reciprocals[i])
                b.row(i)[j] = solved[-1]


@Subroutine
def _solve_columns(on: Machine, a: View, b: Matrix, size: k.Number, columns: k.Number, is_unit: k.Number) -> None:
    height = tile_rows(on)
    with k.when(size <= height):
        _substitute(on, a, b, size, columns, is_unit)
    with k.otherwise():
        half = (size + height) // (2 * height) * height
        _solve_columns(on, a, b, half, columns, is_unit)
        subtract_product(on, b.at(half, 0), a.at(half, 0), b, Extents(size - half, columns, half))
        _solve_columns(on, a.at(half, half), b.at(half, 0), size - half, columns, is_unit)


@Subroutine
def _solve_tasks(
    on: Machine, a: View, b: Matrix, shape: tuple[k.Number, k.Number], is_unit: k.Number, begin: k.Number, end: k.Number
) -> None:
    (size, columns), span = shape, _STRIPS_A_TASK * strip_width(on)
    _solve_columns(on, a, b.at(0, begin * span), size, k.minimum(end * span, columns) - begin * span, is_unit)


def solve_lower(on: Machine, a: View, b: Matrix, size: k.Number, columns: k.Number, is_unit: bool = False) -> None:
    """Replaces B by the solution. The threads take some columns each, or else share the products."""
    span, unit = _STRIPS_A_TASK * strip_width(on), k.constant(is_unit, BOOL)
    with k.when(columns <= span):
        _solve_columns(on, a, b, size, columns, unit)
    with k.otherwise():
        cycles = size * size * columns // (2 * strip_width(on))
        _solve_tasks.share_out(on, (columns + (span - 1)) // span, cycles, a, b, (size, columns), unit)


def _solve_vector(on: Machine, it: TriangularSolve, a: Matrix, x: k.Pointer, size: k.Number) -> None:
    """Reads each row of the triangle once, where it lies."""
    width = 2 * strip_width(on)
    for step in k.loop(size):
        i = step if it.lower != it.adjoint else size - 1 - step
        first, stop = (k.constant(0), i) if it.lower else (i + 1, size)
        row, whole = a.row(i), first + ((stop - first) & -width)
        pivot = k.constant(1, on.dtype) if it.unit_diagonal else row[i]
        if it.adjoint:
            x[i] = solved = x[i] / pivot
            for lanes, *bounds in ((width, first, whole), (1, whole, stop)):
                for j in k.loop(bounds[0], bounds[1], lanes):
                    x[j] = k.fma(-solved, row.load(j, lanes), x.load(j, lanes))
            continue
        rest = k.Variable(x[i])
        with k.when(whole > first):
            total = k.Variable(k.constant(0, on.dtype, width))
            for j in k.loop(first, whole, width):
                total.value = k.fma(row.load(j, width), x.load(j, width), total.value)
            rest.value = rest.value - matrices.fold_lanes(total.value)
        for j in k.loop(whole, stop):
            rest.value = k.fma(-row[j], x[j], rest.value)
        x[i] = rest.value / pivot


@kernel(TriangularSolve)
def triangular_solve(it: TriangularSolve, target: Target) -> Kernel:
    (_, size, columns), batch = it.shape, Batch(it, target)
    solution = batch.area(size * one_if_above(columns, 1), columns)
    # Each strip of the right side passes over the triangle, which had better lie in rows then.
    transposes = one_if_above(columns, batch.strip_width) if it.adjoint else 0
    transposed = batch.area(size * transposes, size)

    def solve_matrix(on: Machine, memory: k.Pointer, a: Matrix, rhs: k.Pointer, result: k.Pointer) -> None:
        rows, width, x = k.as_number(size), k.as_number(columns), solution.matrix(memory)
        triangle = a.view
        if it.adjoint:
            copy, is_copied = transposed.matrix(memory), k.as_number(transposes) > 0
            with k.when(is_copied):
                matrices.transpose(on, copy, a, rows, rows)
            data, down = k.select(is_copied, copy.data, a.data), k.select(is_copied, copy.stride, 1)
            triangle = View(data, down, k.select(is_copied, 1, a.stride))
        matrices.load(on, x, dense(rhs, columns), rows, width)
        if it.lower != it.adjoint:
            solve_lower(on, triangle, x, rows, width, it.unit_diagonal)
        else:
            # With its rows and columns in reverse order, an upper triangle is a lower one.
            backward = View(triangle.at(rows - 1, rows - 1).data, -triangle.down, -triangle.along)
            solve_lower(on, backward, Matrix(x.row(rows - 1), -x.stride), rows, width, it.unit_diagonal)
        matrices.store(on, dense(result, columns), x, rows, width)

    def emit(on: Machine, memory: k.Pointer, a: k.Pointer, rhs: k.Pointer, result: k.Pointer) -> None:
        if not identical(columns, 1):
            with k.when(k.as_number(columns) > 1):
                solve_matrix(on, memory, dense(a, size), rhs, result)
        if not at_most(2, columns):
            with k.when(k.as_number(columns).eq(1)):
                k.copy_bytes(result, rhs, size * on.dtype.itemsize)
                _solve_vector(on, it, dense(a, size), result, k.as_number(size))

    return batch.kernel(size * size * columns // 2, emit)
