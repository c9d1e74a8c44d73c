"""A rule for each of StableHLO's ops. Those that share a lowering with TensorFlow's own ops are in `ops/xla`."""

from tensorkiln.stablehlo.rules import (
    control_flow,
    devices,
    elementwise,
    idioms,
    indexing,
    movement,
    products,
    reductions,
    shapes,
    sorting,
)
