import itertools

import numpy as np
import pytest
from support.hlo_testing import assert_arrays_match, assert_rewrites, outcome, random_arguments

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BOOL, C64, C128, F32, I32
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.hlo import RefType, TensorType
from tensorkiln.hlo.passes.complex import expand_complex
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.verifier import verify


def expanded_outcome(computation, arguments):
    """Runs the expansion on the same bytes, and reads its outputs as the original's types."""
    expanded = expand_complex(computation)
    verify(expanded)
    assert not any(name in to_text(expanded) for name in ("c64", "c128"))
    parts = [np.stack([x.real, x.imag], -1) if x.dtype in dtypes.COMPLEX else x for x in arguments]
    types = [getattr(x.type, "element", x.type).dtype for x in computation.results] + [x.dtype for x in arguments]
    arrays = zip(outcome(expanded, parts), types)
    return [np.ascontiguousarray(x).view(dtype)[..., 0] if dtype in dtypes.COMPLEX else x for x, dtype in arrays]


def apply(function, *arrays):
    computation = hlo.trace(function, *(TensorType(x.dtype, x.shape) for x in arrays))
    return expanded_outcome(computation, arrays)[0]


def test_arithmetic_is_done_on_the_parts():
    before = """
        x = f32[3] parameter(0)
        y = f32[3] parameter(1)
        z = c64[3] complex(x, y)
        square = c64[3] multiply(z, z)
        ROOT r = f32[3] real(square)
    """
    after = """
        x = f32[3] parameter(0)
        y = f32[3] parameter(1)
        xx = f32[3] multiply(x, x)
        yy = f32[3] multiply(y, y)
        ROOT r = f32[3] subtract(xx, yy)
    """
    assert_rewrites(expand_complex, before, after)


def test_a_real_computation_is_returned_as_it_is():
    computation = hlo.trace(lambda x: hlo.for_loop(2, lambda _, y: y * x, [x]), TensorType(F32, (2,)))
    assert expand_complex(computation) is computation


def effects(z, w, at, cell):
    def step(i, items, total):
        hlo.store(cell, hlo.load(cell) * w)
        return hlo.list_set(items, i, total), total + hlo.list_get(items, i - 1)

    local = hlo.new_ref(hlo.list_from_tensor(z))
    items, total = hlo.for_loop(3, step, [hlo.list_new(z.type, 3), z])
    chosen = hlo.cond(hlo.reduce_sum(at) > 0, lambda: total * 1j, lambda: w)
    return [items, *chosen, hlo.list_to_tensor(hlo.load(local), 5)]


def largest(a, i, b, j):
    wins = (abs(a) > abs(b)) | (hlo.equal(a, b) & (i < j))
    return hlo.select(wins, a, b), hlo.select(wins, i, j)


UNARY = "negate absolute sqrt rsqrt exp expm1 log log1p logistic tanh sin cos tan".split()  # noqa: SIM905
PROGRAMS = {
    "unary": lambda z, *_: [getattr(hlo, name)(z) for name in UNARY],
    "binary": lambda z, w, *_: [z + w, z - w, z * w, z / w, hlo.power(z, w), z * (2 - 1j) + np.arange(4) * 1j],
    "compare": lambda z, w, *_: [hlo.equal(z, hlo.select(hlo.real(z) > 0, z, w)), hlo.not_equal(z, w)],
    "convert": lambda z, w, at, _: [
        *(hlo.convert(z * 3, t) for t in (BOOL, I32, F32, C64, C128)),
        hlo.convert(at, C64),
    ],
    "movement": lambda z, w, *_: [
        result
        for x in (z, z + w)
        for result in (
            hlo.broadcast(x, [3, 2, 4], [0, 2]),
            hlo.reshape(hlo.transpose(x, [1, 0]), [12]),
            hlo.reverse(hlo.slice(x, [1, 0], [3, 4], [1, 2]), [1]),
            hlo.pad(hlo.concatenate([x, w], 1), 1 + 2j, [1, -1], [0, 2], [1, 0]),
        )
    ],
    "indexing": lambda z, w, at, _: [
        hlo.gather(z, [at], 1),
        hlo.dynamic_update_slice(z, hlo.dynamic_slice(w, [hlo.index_axis(at, 0, 0), 1], [2, 2]), [1, 2]),
    ],
    "scatter": lambda z, w, at, _: [
        hlo.scatter(z, indices, hlo.gather(w, [9 - at] * len(indices)), combiner)
        for combiner in (None, hlo.add, hlo.subtract, hlo.multiply, hlo.divide)
        for indices in ([at / 2], [at & 1, at / 2])
    ],
    "dot": lambda z, w, *_: [hlo.dot(hlo.stack([z, w]), hlo.transpose(hlo.stack([w, z * z]), [0, 2, 1]))],
    "reduce": lambda z, *_: [
        hlo.reduce_sum(z, [1]),
        hlo.reduce_product(z),
        *hlo.reduce([z, hlo.iota(I32, z.shape)], [0, 9], [0], largest),
        *hlo.reduce_window([z], [1], hlo.multiply, [2, 2], padding=[(1, 0), (0, 0)]),
    ],
    "scan": lambda z, *_: [
        hlo.scan(z, *options) for options in itertools.product((0, 1), (hlo.add, hlo.multiply), (False, True))
    ],
    "sort": lambda z, w, *_: [
        *hlo.sort([z], lambda a, b: hlo.imag(a) < hlo.imag(b) * -hlo.constant(-1, hlo.imag(b).dtype)),
        *hlo.sort([hlo.real(w), z, w], lambda a, b, c, d, *_: a + abs(c) < b + abs(d)),
    ],
    "call": lambda z, w, *_: hlo.call(hlo.trace(lambda a, b: (a * b, abs(a)), z.type, w.type), z, w),
    "effects": effects,
}


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_expansion_agrees_with_the_evaluator(name, dtype):
    matrix = TensorType(dtype, (3, 4))
    computation = hlo.trace(PROGRAMS[name], matrix, matrix, TensorType(I32, (11,)), RefType(matrix))
    arguments = random_arguments(computation)
    assert_arrays_match(expanded_outcome(computation, arguments), outcome(computation, arguments))


def grid(*magnitudes):
    parts = np.array([*magnitudes, *(-x for x in magnitudes)], F32)
    return np.array(list(itertools.product(parts, parts))).view(C64)[:, 0]


@pytest.mark.parametrize("name", UNARY)
def test_functions_keep_their_relative_accuracy_at_every_scale(name):
    z = grid(0.0, 1e-30, 1e-5, 0.3, 1.5, 30, 89, 3e38)
    wide = hlo.trace(getattr(hlo, name), TensorType(C128, z.shape))
    (expected,) = hlo.evaluate(wide, [z.astype(C128)])
    if name == "log1p":  # NumPy's adds 1 first
        expected = np.where(abs(z) < 1e-8, z, expected)
    representable = (abs(expected) < 3e38) & (abs(expected) > 1e-30)
    np.testing.assert_allclose(apply(getattr(hlo, name), z)[representable], expected[representable], rtol=2e-6)


def test_division_does_not_overflow_on_the_way():
    z = grid(1e-30, 1e30)
    np.testing.assert_allclose(apply(hlo.divide, z, z * (1 + 1j)), np.full(len(z), 0.5 - 0.5j), rtol=1e-6)


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (hlo.absolute, [(NAN, -INF)], (INF, 0)),
        (hlo.sqrt, [(-4, -0.0)], (0, -2)),
        (hlo.sqrt, [(0, 0)], (0, 0)),
        (hlo.sqrt, [(-INF, 1)], (0, INF)),
        (hlo.sqrt, [(NAN, INF)], (INF, INF)),
        (hlo.log, [(0, 0)], (-INF, 0)),
        (hlo.log, [(-1, -0.0)], (0, -np.pi)),
        (hlo.exp, [(INF, 0)], (INF, 0)),
        (hlo.exp, [(-INF, INF)], (0, 0)),
        (hlo.sin, [(0, INF)], (0, INF)),
        (hlo.cos, [(0, -INF)], (INF, 0)),
        (hlo.tanh, [(-INF, NAN)], (-1, 0)),
        (hlo.divide, [(1, -1), (0, 0)], (INF, -INF)),
        (hlo.divide, [(1, 1), (INF, 0)], (0, 0)),
        (hlo.power, [(0, 0), (0, 0)], (np.nan, np.nan)),
        (hlo.power, [(0, 0), (-2, 0)], (np.inf, np.nan)),
        (hlo.power, [(0, 0), (2, 1)], (0, 0)),
    ],
)
def test_special_values(function, arguments, expected):
    result = apply(function, *(np.array(complex(*parts)) for parts in arguments))
    np.testing.assert_allclose([result.real, result.imag], expected)


def test_a_check_shows_both_parts():
    def checked(z):
        hlo.check(abs(z) < 1, "got ", z, " and ", abs(z), "!")
        return z

    with pytest.raises(InvalidArgumentError, match=r"got \(3.0, 4.0\) and 5.0!"):
        apply(checked, np.array(3 + 4j))


def test_a_scan_that_mixes_the_parts_in_an_unknown_way_is_refused():
    with pytest.raises(UnimplementedError, match="complex"):
        apply(lambda z: hlo.scan(z, 0, lambda a, b: a * b + a + b), grid(1.0))
