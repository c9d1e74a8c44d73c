"""XLA's sorts: by a comparator function, or by keys in their total order."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import REALS, Array
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import bits, sorting
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require_min_rank, require_one_shape, require_rank
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.xla.scalar_functions import scalar_function

op = Lowerings(__name__)

_VARIADIC = Signature(outputs=["outputs: list(T)"], attrs={"is_stable": False}, T=dtypes.PLAIN)


@op("XlaVariadicSort", _VARIADIC, inputs=["inputs: list(T)", "dimension: int32"], constants=["dimension"])
def variadic_sort(
    inputs: list[Value], dimension: Array, *, comparator: Callee, context: LoweringContext
) -> list[Value]:
    require_rank("dimension", dimension, 0)
    return sort_along(inputs, dimension=int(dimension), comparator=comparator, context=context)


@op("XlaVariadicSortLegacy", _VARIADIC, inputs=["inputs: list(T)"])
def sort_along(inputs: list[Value], *, dimension: int, comparator: Callee, context: LoweringContext) -> list[Value]:
    """Sorts along a dimension given as an attribute. The importer puts this op in place of an older XlaVariadicSort."""
    require_one_shape(inputs)
    axis = normalize_axis(dimension, inputs[0].rank, "dimension")
    return sorting.sort(inputs, axis, scalar_function(context, comparator))


def _sort_by_key(keys: Value, *payloads: Value) -> list[Value]:
    """Sorts in ascending order, and floats in IEEE's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    require_one_shape([keys, *payloads])
    require_min_rank("the keys", keys, 1)
    ordinals, *others = hlo.sort([bits.ordinals(keys), *payloads], lambda left, right, *_: left < right)
    return [bits.from_ordinals(ordinals, keys.dtype), *others]


@op("XlaSort", inputs=["input: T"], outputs=["output: T"], T=REALS | {dtypes.BOOL})
def xla_sort(x: Value) -> Value:
    return _sort_by_key(x)[0]


@op(
    "XlaKeyValueSort",
    inputs=["keys: K", "values: V"],
    outputs=["sorted_keys: K", "sorted_values: V"],
    K=REALS,
    V=dtypes.PLAIN,
)
def key_value_sort(keys: Value, values: Value) -> list[Value]:
    return _sort_by_key(keys, values)
