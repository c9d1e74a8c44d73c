import numpy as np
import pytest
from support.differential import Row, floats, rejected, table
from support.engine_testing import constant, node, run_nodes

from tensorkiln.dtypes import F16, F32, F64
from tensorkiln.ops.special import quantiles

TOLERANCES = {F32: 3e-5, F64: 1e-11}
BESSELS = [f"Bessel{name.format(n)}" for name in ("I{}", "I{}e", "J{}", "Y{}", "K{}", "K{}e") for n in (0, 1)]
EDGES = np.array([np.nan, np.inf, -np.inf, 0, 1, 2, -1, -2, 0.5, -0.5, -2.5, 3])
FINITE_EDGES = EDGES[3:]
POSITIVE = np.geomspace(1e-3, 80, 41)
LINE = np.concatenate([POSITIVE, floats(40, low=-25, high=25)])
PROBABILITIES = np.concatenate([np.geomspace(1e-30, 0.5, 30), floats(30, low=0, high=1), [1 - 1e-6]])


def rows(op, *inputs, single=TOLERANCES[F32]):
    """The op on every combination of the inputs' values, in both precisions."""
    grids = np.meshgrid(*inputs)
    return [Row(op, *(x.astype(t) for x in grids), tolerance=limit) for t, limit in {**TOLERANCES, F32: single}.items()]


test_one_argument = table(
    *(row for op in ["Lgamma", "Digamma", *BESSELS] for row in rows(op, LINE)),
    *(
        row
        for op in ["Lgamma", "Digamma", *BESSELS]
        for row in rows(op, EDGES[EDGES != 0] if op == "BesselY1" else EDGES)
    ),
    *(row for op in ("Lgamma", "Digamma", "BesselI0e", "BesselK1e") for row in rows(op, [1e-20, 1e5, 1e30])),
    *(Row(op, floats(9, dtype=F16, low=0.1)) for op in ("Lgamma", "Digamma", "BesselI1e")),
    *(row for x in (PROBABILITIES, EDGES) for row in rows("Ndtri", x) + rows("Erfinv", x) + rows("Erfinv", -x)),
    Row("Ndtri", np.array([1e-100, 1e-300])),
    Row("Lgamma", floats(0, 2)),
)

test_integrals = table(
    *(row for op in ("Dawsn", "Expint", "Spence") for x in (LINE, EDGES) for row in rows(op, x)),
    *(row for op in ("FresnelCos", "FresnelSin") for x in (LINE, EDGES) for row in rows(op, x)),
    *(row for op in ("Dawsn", "Spence", "FresnelCos") for row in rows(op, [1e-20, 1e5, 1e30])),
)

test_zeta = table(
    *rows("Zeta", [1.01, 1.5, 2, 7.3, 40], POSITIVE[15:]),
    # In float32, TensorFlow's own sum is wrong for these.
    Row("Zeta", np.array([[2.0], [3.0], [4.0]]), np.array([-0.3, -7.6, -40.25])),
    *rows("Zeta", EDGES, EDGES),
    *rows("Polygamma", [0, 1, 2, 5, 10], [*POSITIVE[10:], -0.3, -4.25]),
    *rows("Polygamma", EDGES, EDGES),
    Row("Zeta", floats(3, 1, low=2, high=4), floats(2, low=1, high=3)),
    rejected("Zeta", floats(3), floats(2)),
)

GAMMAS = ["Igamma", "Igammac", "IgammaGradA", "RandomGammaGrad"]

test_incomplete = table(
    *(row for op in GAMMAS[:3] for row in rows(op, POSITIVE, POSITIVE, single=1e-4)),
    *rows("RandomGammaGrad", POSITIVE[:32], POSITIVE[:38], single=1e-4),
    *(row for op in GAMMAS for row in rows(op, [np.nan, *FINITE_EDGES], EDGES) + rows(op, [np.inf], [2])),
    *(Row(op, 2.0, floats(0)) for op in GAMMAS),
    *rows("Betainc", POSITIVE[::4], POSITIVE[::4], PROBABILITIES[25::3], single=2e-4),
    *rows("Betainc", EDGES, EDGES, EDGES),
    Row("Betainc", 2.0, floats(3, low=1), 0.25),
    rejected("Betainc", floats(3, 1), floats(3), 0.25),
)


def test_a_lowering_may_compute_with_denormals_while_the_executor_flushes_them():
    quantiles._fit.cache_clear()
    nodes = [constant("p", 1e-300), node("z", "Ndtri", "p", T=F64)]
    assert run_nodes(nodes, "z", "dataflow") == pytest.approx(-37.0470962993612, rel=1e-11)
