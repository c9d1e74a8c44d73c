"""Helpers for tests of HLO passes and backends."""

import numpy as np

from support.differential import assert_same
from tensorkiln import dtypes, hlo
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.specialization import specialize
from tensorkiln.hlo.verifier import verify

_TOLERANCES = {dtypes.BF16: 2e-2, dtypes.F16: 2e-3, dtypes.F32: 1e-5, dtypes.F64: 1e-12}


def random_array(rng, type):
    """Floats near 0, and integers small enough to make both valid and invalid indices."""
    dtype, shape = type.dtype, type.shape
    if dtype == dtypes.BOOL:
        values = rng.random(shape) < 0.5
    elif dtype in dtypes.INTEGERS:
        values = rng.integers(-3 if dtype in dtypes.SIGNED else 0, 10, shape)
    elif dtype == dtypes.STRING:
        values = np.array([rng.bytes(2) for _ in range(type.size)], object).reshape(shape)
    else:
        values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype in dtypes.COMPLEX else 0)
    return np.asarray(values).astype(dtype)


def random_arguments(computation, seed=0):
    """An array for each parameter. A ref gets its content."""
    rng = np.random.default_rng(seed)
    return [random_array(rng, getattr(p.type, "content", p.type)) for p in computation.parameters]


def assert_arrays_match(actual, expected):
    """Two sequences of arrays are equal, but for the rounding of floats."""
    for found, wanted in zip(actual, expected, strict=True):
        assert_same(found, wanted, _TOLERANCES.get(dtypes.real_part(wanted.dtype)))


def outcome(computation, arguments):
    """The results, followed by the arguments as the run left them."""
    arguments = [argument.copy() for argument in arguments]
    return [*hlo.evaluate(computation, arguments), *arguments]


def assert_equivalent(first, second, arguments=None, sizes=()):
    """Both computations are valid, and have the same results and effects on refs. `sizes` are the symbols' values."""
    verify(first)
    verify(second)
    first, second = specialize(first, sizes), specialize(second, sizes)
    arguments = random_arguments(first) if arguments is None else arguments
    assert_arrays_match(outcome(second, arguments), outcome(first, arguments))


def assert_rewrites(transform, before, after, arguments=None, sizes=()):
    """`transform` turns the text `before` into the text `after`, which means the same."""
    original = parse(before)
    transformed = transform(original)
    assert to_text(transformed) == to_text(parse(after)), f"the pass gave:\n{to_text(transformed)}"
    assert_equivalent(original, transformed, arguments, sizes)


def assert_unchanged(transform, text):
    original = parse(text)
    assert to_text(transformed := transform(original)) == to_text(original), f"the pass gave:\n{to_text(transformed)}"
