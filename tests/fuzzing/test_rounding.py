import numpy as np
import pytest

from fuzz import rounding
from fuzz.rounding.problems import PROBLEMS
from fuzz.rounding.trial import excess


def test_our_error_is_of_the_order_of_tensorflows(capsys, opencl_device):
    assert list(rounding.run(range(3 * len(PROBLEMS)))) == []
    totals = capsys.readouterr().out
    assert all(label in totals for label in ("in OpenCL", "with a tiled product", *(x.__name__ for x in PROBLEMS)))


@pytest.mark.parametrize(
    ("found", "is_right"),
    [
        ([1.00002, 1.0000002e20, np.inf], True),
        ([1.01, 1e20, np.inf], False),  # The outlier is no term of this output.
        ([1, 1.001e20, np.inf], False),
        ([1, np.nan, np.inf], False),
        ([1, 1e20, np.nan], False),
        ([1, 1e20, -np.inf], False),
        ([1, 1e20, 3e38], False),
    ],
)
def test_each_output_is_judged_by_its_own_terms(found, is_right):
    exact, terms = np.array([1, 1e20, np.inf]), np.array([100, 1e20, np.inf])
    theirs = np.float32([1.00001, 1e20, np.inf])
    assert (excess(np.float32(found), theirs, exact, terms) is None) == is_right
