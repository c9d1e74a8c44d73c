"""Reductions whose reducer is a function of the graph's library."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import INDICES, PLAIN, Array
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import windows
from tensorkiln.hlo.primitives import Window
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import int_vector
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.xla.dimensions import padding_pairs
from tensorkiln.ops.xla.scalar_functions import scalar_function

op = Lowerings(__name__)


@op("XlaVariadicReduce", inputs=["input: N * T", "init_value: N * T"], outputs=["output: N * T"], T=PLAIN)
@op("XlaVariadicReduceV2", inputs=["inputs: list(T)", "init_values: list(T)"], outputs=["outputs: list(T)"], T=PLAIN)
def variadic_reduce(
    xs: list[Value], initial: list[Value], *, dimensions_to_reduce: list[int], reducer: Callee, context: LoweringContext
) -> list[Value]:
    require(xs, "needs at least one operand")
    return hlo.reduce(xs, initial, dimensions_to_reduce, scalar_function(context, reducer))


@op("XlaReduce", inputs=["input: T", "init_value: T"], outputs=["output: T"], T=PLAIN)
def reduce(
    x: Value, initial: Value, *, dimensions_to_reduce: list[int], reducer: Callee, context: LoweringContext
) -> Value:
    return hlo.reduce([x], [initial], dimensions_to_reduce, scalar_function(context, reducer))[0]


_WINDOW = ["window_dimensions", "window_strides"]
_DILATED_WINDOW = [*_WINDOW, "base_dilations", "window_dilations"]


@op(
    "XlaReduceWindow",
    inputs=["input: T", "init_value: T", *(f"{name}: Tindices" for name in _DILATED_WINDOW), "padding: Tindices"],
    outputs=["output: T"],
    constants=[*_DILATED_WINDOW, "padding"],
    sizes=["padding"],
    T=PLAIN,
    Tindices=INDICES,
)
def reduce_window(x: Value, initial: Value, *geometry: Array, computation: Callee, context: LoweringContext) -> Value:
    window, strides, spacing, dilation = (int_vector(name, v, x.rank) for name, v in zip(_DILATED_WINDOW, geometry))
    padding = tuple((low, high) for low, high in padding_pairs(geometry[-1], x.rank))
    sliding = Window(tuple(window), tuple(strides), padding, tuple(dilation))
    return windows.reduce_window([x], [initial], scalar_function(context, computation), sliding, spacing)[0]


@op(
    "XlaSelectAndScatter",
    inputs=[
        "operand: T",
        *(f"{name}: Tindices" for name in _WINDOW),
        "padding: Tindices",
        "source: T",
        "init_value: T",
    ],
    outputs=["output: T"],
    constants=[*_WINDOW, "padding"],
    sizes=["padding"],
    T=PLAIN,
    Tindices=INDICES,
)
def select_and_scatter(
    x: Value,
    window: Array,
    strides: Array,
    padding: Array,
    source: Value,
    initial: Value,
    *,
    select: Callee,
    scatter: Callee,
    context: LoweringContext,
) -> Value:
    sizes, steps = (int_vector(name, vector, x.rank) for name, vector in zip(_WINDOW, (window, strides)))
    functions = scalar_function(context, select), scalar_function(context, scatter)
    return windows.select_and_scatter(x, source, initial, sizes, steps, padding_pairs(padding, x.rank), *functions)
