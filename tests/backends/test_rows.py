"""The routines on rows stay in bounds and agree with their definitions, whatever the data."""

import numpy as np
import pytest
from support.kernel_testing import guarded_backend

from tensorkiln import hlo
from tensorkiln.dtypes import F16, I64
from tensorkiln.hlo.routines.rows import CountRows, ExpandRows
from tensorkiln.hlo.routines.sparse_dot import SparseDot


def test_rows_and_ends_out_of_range():
    def both(x):
        return [y for n in (0, 5, 43) for y in (*CountRows((x,), n).unpack(), ExpandRows((x,), n))]

    computation = hlo.trace(both, hlo.TensorType(I64, (12,)))
    run, random = guarded_backend().compile(computation).bind([], []), np.random.default_rng(0)
    for _ in range(30):
        x = random.integers(-2, random.integers(0, 60), 12)
        x[random.random(12) < 0.05] = random.choice([-(2**63), 2**63 - 1])
        for data in x, np.sort(x):
            np.testing.assert_equal(run([data], None), hlo.evaluate(computation, [data]))


@pytest.mark.parametrize(("width", "dtype", "outer"), [(1, I64, 0), (75, F16, 1)])
def test_a_sparse_product_drops_entries_out_of_range(width, dtype, outer):
    random = np.random.default_rng(0)
    indices = np.sort(random.integers(-1, 8, (3, 20, 2)), axis=1).reshape(-1, 2)
    indices[[7, 33], [0, 1]] = 2**62
    operands = [indices, *(random.integers(-5, 6, shape).astype(dtype) for shape in (60, (7, width)))]
    computation = hlo.trace(lambda *x: SparseDot(x, 6, outer), *(hlo.TensorType(x.dtype, x.shape) for x in operands))
    found = guarded_backend().compile(computation).bind([], [])(operands, None)
    np.testing.assert_equal(found, hlo.evaluate(computation, operands))
