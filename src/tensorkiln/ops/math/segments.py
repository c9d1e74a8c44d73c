"""Reductions over segments, whose number is given."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Operand, Value
from tensorkiln.ops.element_checks import check_values
from tensorkiln.ops.operands import INDEX_TYPES, highest_finite, lowest_finite, size_scalar, unless_empty, valid_shape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)


def _segment_reduction(
    kind: str, combiner: Callable[[Value, Value], Value], identity: Callable[[DType], Operand], types: Collection[DType]
) -> None:
    signature = Signature(
        inputs=["data: T", "segment_ids: Tindices", "num_segments: Tnumsegments"],
        outputs=["output: T"],
        attrs={"Tnumsegments": I32},
        constants=["num_segments"],
        sizes=["num_segments"],
        T=types,
        Tindices=INDEX_TYPES,
    )

    @op(f"Segment{kind}V2", signature)
    def dropping(data: Value, ids: Value, num_segments: Array) -> Value:
        fits = data.shape[: ids.rank] == ids.shape
        require(fits, f"the shape of data, {list(data.shape)}, must start with that of segment_ids, {list(ids.shape)}")
        shape = valid_shape("the result's shape", [size_scalar("num_segments", num_segments), *data.shape[ids.rank :]])
        return hlo.scatter(hlo.full(shape, identity(data.dtype), data.dtype), [ids], data, combiner)

    @op(f"UnsortedSegment{kind}", signature)
    def checking(data: Value, ids: Value, num_segments: Array) -> Value:
        result = dropping(data, ids, num_segments)
        count = result.shape[0]
        holds = unless_empty(data.size, hlo.convert(ids, dtypes.I64) < count, True)  # negative ids are dropped
        check_values(holds, "segment_ids", ids, f"which is not in [0, {count})")
        return result


_segment_reduction("Sum", hlo.add, lambda dtype: 0, NUMBERS)
_segment_reduction("Prod", hlo.multiply, lambda dtype: 1, NUMBERS)
_segment_reduction("Max", hlo.maximum, lowest_finite, REALS)
_segment_reduction("Min", hlo.minimum, highest_finite, REALS)
