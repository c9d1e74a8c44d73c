"""The conversions between f32 and the narrow floats, against NumPy's and ml_dtypes' own."""

import numpy as np
import pytest
from support.kernel_testing import RUNNABLE, apply_lanewise

from tensorkiln.codegen import storage
from tensorkiln.dtypes import BF16, F16, F32, U16, U32

pytestmark = [
    pytest.mark.parametrize("dtype", [F16, BF16], ids=str),
    pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
EVERY_PATTERN = np.arange(1 << 16).astype(U16)


def assert_same_floats(found, wanted):
    nan = np.isnan(wanted)
    np.testing.assert_array_equal(np.isnan(found), nan)
    np.testing.assert_array_equal(found[~nan].view(U16), wanted[~nan].view(U16))


def test_every_value_decodes(dtype, target):
    found = apply_lanewise(lambda x: storage.decode(x, dtype), [EVERY_PATTERN], F32, target)
    assert_same_floats(found, EVERY_PATTERN.view(dtype).astype(F32))


def test_every_value_survives_a_round_trip_bit_for_bit(dtype, target):
    found = apply_lanewise(lambda x: storage.encode(storage.decode(x, dtype), dtype), [EVERY_PATTERN], U16, target)
    np.testing.assert_array_equal(found, EVERY_PATTERN)
    # In one kernel, `encode` may just hand back what was decoded.
    wide = apply_lanewise(lambda x: storage.decode(x, dtype), [EVERY_PATTERN], F32, target)
    found = apply_lanewise(lambda x: storage.encode(x, dtype), [wide], U16, target)
    np.testing.assert_array_equal(found, EVERY_PATTERN)


def test_every_rounding_boundary_encodes(dtype, target):
    # Every boundary is a multiple of 2**12, so these are all the boundaries and their neighbours.
    x = ((np.arange(1 << 20)[:, None] << 12) + [-1, 0, 1]).astype(U32).view(F32).ravel()
    found = apply_lanewise(lambda x: storage.encode(x, dtype), [x], U16, target)
    assert_same_floats(found.view(dtype), x.astype(dtype))
