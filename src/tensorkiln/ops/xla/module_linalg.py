"""The linear algebra of a StableHLO module: its own two ops, and the calls that JAX makes to LAPACK and to XLA.

A LAPACK call has its options in attributes if its name ends in `_ffi`. An older one has them in leading operands,
beside sizes that the shapes tell too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX, I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import householder, stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS
from tensorkiln.hlo.routines.linalg import Cholesky, Eigh, Lu, Svd, solve_triangular
from tensorkiln.hlo.sizes import maximum, minimum
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_same_rows, require_square
from tensorkiln.ops.linalg.tridiagonal import tridiagonal_solve
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_shape
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import custom_call, rule

_TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


def _lapack(real: str, complex: str | None = None, *, library: str = "lapack") -> list[str]:
    """Names a routine in its four precisions."""
    complex = complex or real
    return [f"{library}_{name}" for name in (f"s{real}", f"d{real}", f"c{complex}", f"z{complex}")]


def _computed(function: Callable[..., Value | Sequence[Value]], site: Site, *matrices: Value) -> list[Value]:
    """Gives the results in their declared types, and zeros for those that are left: statuses and workspaces."""
    require(all(x.dtype in dtypes.INEXACT for x in matrices), "the matrices must hold floats or complex numbers")
    results, types = on_stacks(function, *matrices), map(site.result_type, range(len(site.result_types)))
    return [
        hlo.zeros(site.result_shape(at), type.dtype)
        if at >= len(results)
        else hlo.convert(results[at] if type.dtype in COMPLEX else stacks.real_part(results[at]), type.dtype)
        for at, type in enumerate(types)
    ]


def _cholesky(a: Value, lower: bool) -> list[Value]:
    require_square(a)
    factor, failed = Cholesky((a if lower else hlo.adjoint(a),)).results()
    return [factor if lower else hlo.adjoint(factor), hlo.convert(failed, I32)]


@rule("cholesky")
def cholesky(a: Value, *, lower: bool, site: Site) -> list[Value]:
    return _computed(lambda a: _cholesky(a, lower)[0], site, a)


@custom_call(*_lapack("potrf_ffi"))
def potrf(a: Value, *, uplo: int, site: Site) -> list[Value]:
    def factorize(a: Value) -> list[Value]:
        factor, status = _cholesky(a, lower := uplo == ord("L"))
        return [(stacks.lower_triangle if lower else stacks.upper_triangle)(factor, a), status]

    return _computed(factorize, site, a)


@custom_call(*_lapack("potrf"))
def old_potrf(lower: Value, count: Value, size: Value, a: Value, *, site: Site) -> list[Value]:
    return potrf(a, uplo=ord("L" if site.size(lower) else "U"), site=site)


@custom_call(*_lapack("trsm_ffi"))
def trsm(a: Value, b: Value, *scale: Value, side: int, uplo: int, trans_x: int, diag: int, site: Site) -> list[Value]:
    def solve(a: Value, b: Value) -> Value:
        # On the right, x a = b is the adjoint of a system on the left.
        on_left = side == ord("L")
        a, b = hlo.conjugate(a) if trans_x == ord("T") else a, b if on_left else hlo.adjoint(b)
        require_square(a)
        require_same_rows(a, b)
        adjoint = (trans_x != ord("N")) == on_left
        x = solve_triangular(a, b, lower=uplo == ord("L"), adjoint=adjoint, unit_diagonal=diag == ord("U"))
        return x if on_left else hlo.adjoint(x)

    return _computed(solve, site, a, b * scale[0] if scale else b)


@custom_call(*_lapack("trsm", library="blas"))
def old_trsm(*operands: Value, site: Site) -> list[Value]:
    require(len(operands) == 10, f"there are {len(operands)} operands, but it needs 10")
    choices = zip(["RL", "UL", "NTC", "NU"], map(site.size, operands[:4]))
    side, uplo, trans_x, diag = (ord(letters[int(choice) % len(letters)]) for letters, choice in choices)
    scale, a, b = operands[-3:]
    return trsm(a, b, scale, side=side, uplo=uplo, trans_x=trans_x, diag=diag, site=site)


@rule("triangular_solve")
def triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str, site: Site
) -> list[Value]:
    require_choice("transpose_a", transpose_a, _TRANSPOSES)
    side, uplo, trans_x, diag = map(ord, ("RL"[left_side], "UL"[lower], _TRANSPOSES[transpose_a], "NU"[unit_diagonal]))
    return trsm(a, b, side=side, uplo=uplo, trans_x=trans_x, diag=diag, site=site)


def _lu(a: Value) -> list[Value]:
    """Gives the factors, the row that each step exchanges its own with, and the order that the rows end in."""
    count, rows, columns = a.shape
    steps, size = minimum(rows, columns), maximum(rows, columns)
    # A row of zeros never becomes a pivot, and a column of them changes nothing to its left.
    factors, order, _ = Lu((hlo.pad(a, 0, [0] * 3, [0, size - rows, size - columns]),)).results()
    wanted, start = hlo.expand_dims(order, ROWS), hlo.iota(I32, (count, 1, size), COLUMNS)

    def exchange(k: Value, present: Value, pivots: Value) -> list[Value]:
        found = stacks.total(hlo.select(hlo.equal(present, stacks.line(wanted, COLUMNS, k)), start, 0), COLUMNS)
        return [stacks.swap(present, COLUMNS, k, found), stacks.with_line(pivots, COLUMNS, k, found)]

    _, pivots = stacks.repeat(steps, exchange, [start, hlo.zeros((count, 1, steps), I32)])
    return [
        hlo.slice(factors, [0] * 3, a.shape),
        hlo.reshape(pivots, (count, steps)),
        hlo.slice_axis(order, 1, 0, rows),
    ]


@custom_call("LuDecomposition")
def lu_decomposition(a: Value, *, site: Site) -> list[Value]:
    return _computed(_lu, site, a)


@custom_call(*_lapack("getrf_ffi"), *_lapack("getrf"))
def getrf(first: Value, *others: Value, site: Site) -> list[Value]:
    def factorize(a: Value) -> list[Value]:
        factors, pivots, _ = _lu(a)
        # The status is the first step whose pivot is zero. LAPACK counts from 1.
        diagonal, none = stacks.diagonal(factors), dtypes.highest(I32)
        step = hlo.reduce_min(hlo.select(hlo.equal(diagonal, 0), stacks.positions(diagonal, COLUMNS), none), [1, 2])
        return [factors, pivots + 1, hlo.select(step < none, step + 1, 0)]

    return _computed(factorize, site, [first, *others][-1])


@custom_call(*_lapack("geqrf_ffi"), *_lapack("geqrf"), "Qr")
def geqrf(first: Value, *others: Value, site: Site) -> list[Value]:
    """Gives R with the reflections' vectors below its diagonal, and their factors."""

    def factorize(a: Value) -> list[Value]:
        r, _, vectors, factors = householder.reflections(a)
        below = hlo.pad(vectors, 0, [0] * 3, [0, 0, a.shape[COLUMNS] - vectors.shape[COLUMNS]])
        return [stacks.upper_triangle(r, below), hlo.conjugate(hlo.index_axis(factors, ROWS, 0))]

    return _computed(factorize, site, [first, *others][-1])


@custom_call(*_lapack("orgqr_ffi", "ungqr_ffi"), *_lapack("orgqr", "ungqr"), "ProductOfElementaryHouseholderReflectors")
def orgqr(first: Value, second: Value, *others: Value, site: Site) -> list[Value]:
    def multiply(a: Value, factors: Value) -> Value:
        require(a.dtype == factors.dtype, f"cannot reflect {a.type} by {factors.type}")
        packed = hlo.slice_axis(a, COLUMNS, 0, factors.shape[COLUMNS])
        is_diagonal = hlo.equal(stacks.positions(packed, ROWS), stacks.positions(packed, COLUMNS))
        vectors = hlo.select(is_diagonal, 1, stacks.lower_triangle(packed))
        return householder.product_of_adjoints(vectors, hlo.conjugate(factors), a.shape[COLUMNS])

    a, factors = [first, second, *others][-2:]
    require_min_rank("the reflections' factors", factors, 1)
    return _computed(multiply, site, a, hlo.expand_dims(factors, factors.rank - 1))


@custom_call(*_lapack("syevd_ffi", "heevd_ffi"))
def syevd(a: Value, *, uplo: int, site: Site) -> list[Value]:
    def decompose(a: Value) -> list[Value]:
        require_square(a)
        values, vectors, converged = Eigh((a if uplo == ord("L") else hlo.adjoint(a),), with_vectors=True).results()
        return [vectors, values, hlo.convert(~converged, I32)]

    return _computed(decompose, site, a)


@custom_call(*_lapack("syevd", "heevd"))
def old_syevd(lower: Value, count: Value, size: Value, a: Value, *, site: Site) -> list[Value]:
    return syevd(a, uplo=ord("L" if site.size(lower) else "U"), site=site)


@custom_call("Eigh")
def eigh(a: Value, *, backend_config: str, site: Site) -> list[Value]:
    return syevd(a, uplo=ord("U" if backend_config.startswith("0") else "L"), site=site)


@custom_call(*_lapack("gesdd_ffi"), *_lapack("gesvd_ffi"))
def gesdd(a: Value, *, mode: int, site: Site) -> list[Value]:
    def decompose(a: Value) -> list[Value]:
        values, *vectors = Svd((a,), with_vectors=mode != ord("N"), full=mode == ord("A")).results()
        return [a, values, *vectors[:1], *map(hlo.adjoint, vectors[1:])]

    return _computed(decompose, site, a)


@custom_call(*_lapack("gesdd"))
def old_gesdd(full: Value, with_vectors: Value, first: Value, *others: Value, site: Site) -> list[Value]:
    mode = "N" if not site.size(with_vectors) else "A" if site.size(full) else "S"
    return gesdd([first, *others][-1], mode=ord(mode), site=site)


@custom_call(*_lapack("gtsv_ffi"))
def gtsv(below: Value, diagonal: Value, above: Value, b: Value, *, site: Site) -> list[Value]:
    require_min_rank("the right side", b, 2)
    require(b.dtype in TYPES and b.dtype == diagonal.dtype, f"cannot solve for {b.type} with {diagonal.type}")
    for band in (below, diagonal, above):
        require_shape("each diagonal", band, b.shape[:-1])
    bands = hlo.stack([above, diagonal, below], b.rank - 2)
    x = tridiagonal_solve(bands, b, partial_pivoting=True, perturb_singular=False)
    return [below, diagonal, above, x, hlo.zeros(b.shape[:-2], I32)]
