"""The float ranges that quantised values stand for."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_shape

WHOLE_TENSOR = -1


def other_axes(x: Value, axis: int) -> list[int]:
    """Returns the axes that one range covers."""
    require(WHOLE_TENSOR <= axis < x.rank, f"axis is {axis}, but must be -1 or below the input's rank, {x.rank}")
    return [other for other in range(x.rank) if other != axis]


def aligned(bound: Value, x: Value, axis: int) -> Value:
    """Reshapes one end of the range, or of each slice's range along `axis`, to broadcast against `x`."""
    other_axes(x, axis)
    if axis == WHOLE_TENSOR:
        require(bound.size == 1, f"each end of the range must be a scalar, but one has shape {list(bound.shape)}")
        return hlo.reshape(bound, ())
    require_shape("each end of the range", bound, (x.shape[axis],))
    return hlo.reshape(bound, bound.shape + (1,) * (x.rank - axis - 1))


def check_order(low: Value, high: Value) -> None:
    hlo.check(~hlo.reduce_any(low > high), "the range's minimum must not be above its maximum")


def largest_scale(level: int, bound: Value) -> Value:
    """Returns the factor that takes `bound` to `level`, or the largest float if they lie on different sides of zero."""
    return hlo.select(float(level) * bound > 0, float(level) / bound, dtypes.finfo(bound.dtype).max)
