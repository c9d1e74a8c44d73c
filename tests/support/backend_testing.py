"""Runs a computation as native code and in the evaluator, and compares the two."""

import itertools

import numpy as np

from support.hlo_testing import assert_arrays_match, random_arguments
from tensorkiln import hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.hlo.sizes import parse_size
from tensorkiln.hlo.types import DTYPE_NAMES

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def tensor(text):
    """The type that "f32[2,3]" or "f32[2*n0+1,3]" spells."""
    name, sizes = text.rstrip("]").split("[")
    return hlo.TensorType(_DTYPES[name], tuple(parse_size(size) for size in sizes.split(",") if size))


def traced(function, *types):
    """A type is "f32[2]", or that after "ref " or "weight "."""

    def parameter(text):
        role, _, type = text.rpartition(" ")
        return hlo.parameter(hlo.RefType(tensor(type)) if role == "ref" else tensor(type), weight=role == "weight")

    with hlo.scope() as scope:
        parameters = [parameter(text) for text in types]
        results = function(*parameters)
    return hlo.Computation(parameters, [results] if isinstance(results, hlo.Value) else results, scope.token)


def bound(module, computation, arguments):
    """The module with the weights among `arguments`, and the other arguments."""
    is_weight = [x in computation.weights for x in computation.parameters]
    weights = list(itertools.compress(arguments, is_weight))
    return module.bind(weights, range(len(weights))), [x for x, skipped in zip(arguments, is_weight) if not skipped]


def run_natively(computation, arguments, deadline=None, backend=None, sizes=(), **options):
    executable, others = bound((backend or CpuBackend(**options)).compile(computation), computation, arguments)
    return executable(others, deadline, sizes)


def assert_compiles_right(computation, arguments=None, tolerance=None, **options):
    """Compares the results, and the arguments as each run leaves them. `tolerance` is relative to the largest value."""
    arguments = random_arguments(computation) if arguments is None else arguments
    ours, theirs = ([np.array(x) for x in arguments] for _ in range(2))
    found = [*run_natively(computation, ours, **options), *ours]
    expected = [*hlo.evaluate(computation, theirs), *theirs]
    if tolerance is None:
        assert_arrays_match(found, expected)
    else:
        assert_arrays_near(found, expected, tolerance)


def assert_arrays_near(found, expected, tolerance):
    for x, wanted in zip(found, expected, strict=True):
        assert (x.dtype, x.shape) == (wanted.dtype, wanted.shape)
        x, wanted = x.astype(complex), wanted.astype(complex)
        np.testing.assert_allclose(
            x, wanted, rtol=0, atol=tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        )
