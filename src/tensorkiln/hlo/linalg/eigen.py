"""Eigenvalues of self-adjoint matrices, by the implicit QR algorithm (Golub and Van Loan, section 8.3).

The signs of the eigenvectors follow from the exact sequence of reflections and rotations, so that is TensorFlow's.
"""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.householder import Reflection
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, largest, line, pick
from tensorkiln.hlo.sizes import at_most

MAX_STEPS_A_ROW = 30


def _next(vector: Value) -> Value:
    """Returns each entry's successor in a row vector, and zero after the last."""
    return hlo.pad(vector, 0, [0, 0, -1], [0, 0, 1])


def _tridiagonalize(a: Value, basis: Value) -> tuple[Value, Value, Value]:
    """Computes the real diagonal, the subdiagonal followed by a zero, and the basis in which `a` has them."""

    def clear(k: Value, a: Value, basis: Value) -> list[Value]:
        reflection = Reflection.clearing(line(a, COLUMNS, k), k + 1)
        return [reflection.adjoint_on_right(reflection.times(a)), reflection.adjoint_on_right(basis)]

    reduced, basis = stacks.repeat(a.shape[ROWS] - 1, clear, [a, basis])
    reduced = stacks.real_part(reduced)
    main, below = stacks.diagonal(reduced), stacks.diagonal(hlo.pad(reduced, 0, [0, -1, 0], [0, 1, 0]))
    size = a.shape[ROWS]
    if a.dtype in dtypes.FLOATS and not at_most(size, 2) and not at_most(4, size):
        # TensorFlow has a closed form for 3 rows, whose first subdiagonal entry is positive.
        is_closed = hlo.equal(hlo.constant(size), 3)
        flipped = is_closed & (line(below, COLUMNS, 0) < 0) & hlo.not_equal(line(line(a, ROWS, 2), COLUMNS, 0), 0)
        later = stacks.positions(a, COLUMNS) > 0
        below, basis = hlo.select(flipped & ~later, -below, below), hlo.select(flipped & later, -basis, basis)
    return main, below, basis


def _deflated(main: Value, below: Value) -> Value:
    relative = below / dtypes.finfo(below.dtype).eps
    return hlo.select(relative * relative > abs(main) + abs(_next(main)), below, 0)


def _wilkinson_shift(main: Value, below: Value, end: Value) -> Value:
    corner, coupling = pick(main, COLUMNS, end), pick(below, COLUMNS, end - 1)
    half_gap = (pick(main, COLUMNS, end - 1) - corner) * 0.5
    radius = hlo.sqrt(half_gap * half_gap + coupling * coupling)
    return corner - coupling * coupling / (half_gap + hlo.select(half_gap < 0, -radius, radius))


def _qr_step(main: Value, below: Value, vectors: Value) -> list[Value]:
    """Chases a bulge down the last unreduced block of each matrix. The eigenvectors are the rows of `vectors`."""
    at, coupled = stacks.positions(main, COLUMNS), hlo.not_equal(below, 0)
    end = largest(hlo.select(coupled, at + 1, 0))
    start = largest(hlo.select(~coupled & (at < end), at + 1, 0))

    def rotate(k: Value, x: Value, bulge: Value, main: Value, below: Value, vectors: Value) -> list[Value]:
        active = (k >= start) & (k < end) & hlo.not_equal(bulge, 0)
        size = hlo.maximum(abs(x), abs(bulge))
        length = size * hlo.sqrt(stacks.squared(x / size) + stacks.squared(bulge / size))
        cos, sin = hlo.select(active, x / length, 1), hlo.select(active, -bulge / length, 0)

        def turned(first: Value, second: Value) -> tuple[Value, Value]:
            c, s = hlo.convert(cos, first.dtype), hlo.convert(sin, first.dtype)
            return c * first - s * second, s * first + c * second

        coupling, following = line(below, COLUMNS, k), line(below, COLUMNS, k + 1)
        left, right = turned(line(main, COLUMNS, k), coupling), turned(coupling, line(main, COLUMNS, k + 1))
        (first, _), (coupling, second) = turned(left[0], right[0]), turned(left[1], right[1])
        below = hlo.select(active & (k > start) & hlo.equal(at, k - 1), length, below)
        rows = turned(line(vectors, ROWS, k), line(vectors, ROWS, k + 1))
        return [
            k + 1,
            hlo.select(active, coupling, x),
            hlo.select(active, -sin * following, bulge),
            stacks.with_line(main, COLUMNS, k, hlo.concatenate([first, second], COLUMNS)),
            stacks.with_line(below, COLUMNS, k, hlo.concatenate([coupling, cos * following], COLUMNS)),
            stacks.with_line(vectors, ROWS, k, hlo.concatenate(rows, ROWS)),
        ]

    x = pick(main, COLUMNS, start) - _wilkinson_shift(main, below, end)
    first, last = hlo.reduce_min(hlo.select(end > 0, start, main.shape[COLUMNS])), hlo.reduce_max(end)
    state = [first, x, pick(below, COLUMNS, start), main, below, vectors]
    *_, main, below, vectors = hlo.while_loop(lambda k, *_: k < last, rotate, state)
    return [main, _deflated(main, below), vectors]


def eigenpairs(a: Value, with_vectors: bool) -> list[Value]:
    """Computes ascending eigenvalues and their vectors, from the lower triangle of `a`, and which converged."""
    count, size, _ = a.shape
    basis = stacks.identity((count, size if with_vectors else 0, size), a.dtype)
    if at_most(size, 1):
        return [hlo.reshape(stacks.real_part(a), (count, size)), basis, hlo.full([count], True, dtypes.BOOL)]
    a, scale = stacks.normalized(stacks.lower_triangle(a, hlo.adjoint(a)))
    main, below, basis = _tridiagonalize(a, basis)

    def unfinished(steps: Value, main: Value, below: Value, vectors: Value) -> Value:
        return hlo.reduce_any(hlo.not_equal(below, 0)) & (steps < MAX_STEPS_A_ROW * size)

    def step(steps: Value, *state: Value) -> list[Value]:
        return [steps + 1, *_qr_step(*state)]

    start = [hlo.constant(0, dtypes.I32), main, _deflated(main, below), hlo.swap_last_axes(basis)]
    _, main, below, vectors = hlo.while_loop(unfinished, step, start)
    order = stacks.sorting_order(main)
    values = hlo.reshape(pick(main, COLUMNS, order) * scale, (count, size))
    converged = hlo.reduce_all(hlo.equal(below, 0), [ROWS, COLUMNS])
    return [values, pick(hlo.swap_last_axes(vectors), COLUMNS, order), converged]
