"""The vector math functions against higher precision. `pytest -s` prints the errors that docs/math.md lists."""

import itertools

import mpmath
import numpy as np
import pytest
from support.kernel_testing import FOREIGN, RUNNABLE, apply_lanewise, lanewise_function, object_code

from tensorkiln.backends.cpu.llvm import jit, llvm_printer
from tensorkiln.codegen import math
from tensorkiln.dtypes import F32, F64
from tensorkiln.support.target import AVX2

# The largest error in units of the last place, for f32 and f64.
BOUNDS = {
    "exp": (3, 2),
    "expm1": (2.5, 2.5),
    "log": (2, 2),
    "log1p": (2.5, 2.5),
    "logistic": (4, 3),
    "tanh": (6, 3),
    "erf": (7, 2.5),
    "erfc": (8, 9),
    "sin": (3, 3),
    "cos": (3, 3),
    "tan": (5, 5),
    "power": (0.51, 1.5),
    "atan2": (2.5, 2.5),
}
EMITTERS = {function.name: emit for function, emit in math.FUNCTIONS.items()}
BINARY = ("power", "atan2")
each_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
each_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)


def precisely(function):
    def apply(x):
        if np.isnan(x):
            return x
        with mpmath.workprec(70):
            return np.longdouble(str(function(float(np.clip(x, -30, 30))))) if x else np.longdouble(function(0)) - -x

    return np.vectorize(apply, [np.longdouble])


REFERENCES = {
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.copysign(precisely(mpmath.erf)(x), x),
    "erfc": precisely(mpmath.erfc),
    "atan2": np.arctan2,
}


def reference(name, arguments):
    with np.errstate(all="ignore"):
        return (REFERENCES.get(name) or getattr(np, name))(*(x.astype(np.longdouble) for x in arguments))


def evaluate(name, arguments, target, lanes=8):
    return apply_lanewise(EMITTERS[name], arguments, arguments[0].dtype, target, lanes)


def special_values(dtype):
    info = np.finfo(dtype)
    edges = np.log(np.array([info.max, info.tiny], dtype))
    whole = 2.0**info.nmant
    sizes = [0, info.tiny, 1e-30, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3, whole - 0.5, whole + 1, 2 * whole]
    sizes += [info.max, np.inf, np.nan, *edges, *np.nextafter(edges, 0), *np.nextafter(edges, 2 * edges)]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def samples(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def signed_sizes(low, high):
        return np.exp2(rng.uniform(low, high, count)) * rng.choice([-1, 1], count)

    anywhere, moderate = signed_sizes(info.minexp, info.maxexp - 0.01), signed_sizes(-8, np.log2(info.maxexp))
    x = np.concatenate([anywhere, moderate, rng.uniform(-10, 10, count), 1 + signed_sizes(-20, -1)])
    if name in ("sin", "cos", "tan"):
        turns = np.concatenate([np.arange(5000), np.rint(signed_sizes(12, 40))])
        x = np.concatenate([x, turns * np.arccos(np.longdouble(0))])
    if name == "power":
        x = x.astype(dtype)
        y = rng.uniform(-1.05, 1.05, len(x)) * info.maxexp / (np.log2(np.abs(x)) + 1e-9)
        return [x, np.where(x < 0, np.rint(y), y).astype(dtype)]
    return [x.astype(dtype), rng.permutation(x).astype(dtype)][: 1 + (name in BINARY)]


def errors_in_ulp(found, wanted):
    """Infinite unless NaNs, infinities and signs agree. What lies below the normal numbers must be flushed."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = wanted.astype(found.dtype)
        rounded = np.where(np.abs(rounded) < info.tiny, 0 * rounded, rounded)
        ulp = np.ldexp(np.longdouble(info.epsneg), np.frexp(wanted)[1])
        errors = np.where((found == rounded) & ~(np.isfinite(found) & (found != 0)), 0, np.abs(found - wanted) / ulp)
    errors[np.isnan(errors) | (np.signbit(found) != np.signbit(wanted))] = np.inf
    errors[np.isnan(found) & np.isnan(wanted)] = 0
    return errors


def assert_within_bound(name, arguments, target):
    found, wanted = evaluate(name, arguments, target), reference(name, arguments)
    errors = errors_in_ulp(found, wanted)
    at = errors.argmax()
    bound = BOUNDS[name][found.dtype == F64]
    assert errors[at] <= bound, f"{name}{[x[at] for x in arguments]} is {found[at]}, not {wanted[at]}"
    return errors[at]


@each_target
@each_dtype
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_its_bound(name, dtype, target):
    specials = np.array(list(itertools.product(special_values(dtype), repeat=1 + (name in BINARY)))).T
    count = 400 if name.startswith("erf") else 20_000
    arguments = [np.concatenate(parts) for parts in zip(specials, samples(name, dtype, count))]
    print(f"{name} {dtype} {target.cpu}: {assert_within_bound(name, arguments, target):.2f}")


@each_target
def test_the_f64_nearest_to_a_multiple_of_half_pi(target):
    assert_within_bound("cos", [np.array([6381956970095103 * 2.0**797])], target)


@each_target
@each_dtype
@pytest.mark.parametrize(("name", "start", "low"), [("tanh", 20, -1), ("erf", 6, -1), ("logistic", 710, 0)])
def test_sigmoids_saturate_exactly_and_never_overshoot(name, start, low, dtype, target):
    x = np.concatenate([np.linspace(-40, 40, 200_000), np.geomspace(start, 1e38), -np.geomspace(start, 1e38)])
    y = evaluate(name, [x.astype(dtype)], target)
    assert (y[x >= start] == 1).all() and (y[x <= -start] == low).all()
    assert y.min() == low and y.max() == 1


@each_target
@each_dtype
@pytest.mark.parametrize(("name", "x", "y"), [("exp", 0, 1), ("cos", 0, 1), ("erfc", 0, 1), ("logistic", 0, 0.5)])
def test_exact_values(name, x, y, dtype, target):
    assert evaluate(name, [np.array([x], dtype)], target) == y


@each_target
@each_dtype
def test_powers_that_a_float_can_hold_are_exact(dtype, target):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(2000)] + [(2, y, 2.0**y) for y in range(-126, 128)]
    x, y, wanted = np.array(cases, dtype).T
    np.testing.assert_array_equal(evaluate("power", [x, y], target), wanted)


@each_dtype
@pytest.mark.parametrize("name", BOUNDS)
def test_a_result_depends_on_neither_the_lane_count_nor_the_other_lanes(name, dtype):
    arguments = [np.random.default_rng(1).permutation(x) for x in samples(name, dtype, 100)]
    alone, together = (evaluate(name, arguments, RUNNABLE["host"], lanes) for lanes in (1, 5))
    np.testing.assert_array_equal(alone, together)


@each_dtype
def test_denormal_arguments_count_as_zero(dtype):
    x = np.array([np.finfo(dtype).smallest_subnormal, -np.finfo(dtype).tiny / 2], dtype)
    assert (evaluate("log", [x], RUNNABLE["host"]) == -np.inf).all()
    assert (evaluate("power", [x, np.full(2, -2, dtype)], RUNNABLE["host"]) == np.inf).all()


def test_sin_and_cos_of_one_value_share_their_reduction():
    def multiplications(emit):
        text = llvm_printer.print_module([lanewise_function(emit, [F32], F32, 8)], AVX2)
        return sum(
            line.split()[0].startswith(("vfm", "vfnm")) for line in jit.assembly(text, AVX2).splitlines() if line
        )

    assert multiplications(lambda x: EMITTERS["sin"](x) / EMITTERS["cos"](x)) == multiplications(EMITTERS["sin"]) > 0


@each_dtype
@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_everything_compiles_without_library_calls(dtype, target):
    def everything(x):
        for name in BOUNDS:
            x = EMITTERS[name](*([x, x + 1] if name in BINARY else [x]))
        return x

    code = object_code([lanewise_function(everything, [dtype], dtype, target.vector_bytes // dtype.itemsize)], target)
    assert not any(name in code for name in (b"rint", b"floor", b"fma", b"memcpy"))
