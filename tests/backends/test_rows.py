"""The routines on rows stay in bounds and agree with their definitions, whatever the data."""

import numpy as np
from support.kernel_testing import guarded_backend

from tensorkiln import hlo
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines.rows import CountRows, ExpandRows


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
