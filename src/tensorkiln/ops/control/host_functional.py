"""Calls, branches and loops in the executor."""

from __future__ import annotations

import numpy as np

import tensorkiln.ops.control.functional  # noqa: F401 - declares these ops
from tensorkiln.backends.device_arrays import on_host
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Callee
from tensorkiln.ops.containers.host_list_items import rows_of, stacked
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import boxed, scalar, unboxed
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Variable
from tensorkiln.ops.state.variables import dereferenced

host_op = HostKernels(__name__)


@host_op("PartitionedCall")
@host_op("StatefulPartitionedCall")
def call(arguments: list[HostValue], *, f: Callee, context: HostContext) -> list[HostValue]:
    return context.call(f, arguments)


def _is_true(x: HostValue) -> bool:
    if not isinstance(x, np.ndarray):
        raise InvalidArgumentError("the condition must be a tensor")
    return x.size > 0 if x.ndim else bool(x[()])


@host_op("If")
@host_op("StatelessIf")
@host_op("XlaIf")
def if_(
    condition: Array, arguments: list[HostValue], *, then_branch: Callee, else_branch: Callee, context: HostContext
) -> list[HostValue]:
    return context.call(then_branch if _is_true(condition) else else_branch, arguments)


@host_op("Case")
@host_op("StatelessCase")
def case(index: Array, arguments: list[HostValue], *, branches: list[Callee], context: HostContext) -> list[HostValue]:
    require_rank("branch_index", index, 0)
    require(branches, "there must be at least one branch")
    return context.call(branches[int(index) if 0 <= index < len(branches) else -1], arguments)


@host_op("While")
@host_op("StatelessWhile")
@host_op("XlaWhile")
def while_(state: list[HostValue], *, cond: Callee, body: Callee, context: HostContext) -> list[HostValue]:
    holds_tensor = [type(x) is not Variable for x in state]

    while True:
        results = context.call(cond, state)
        require(len(results) == 1, f"the loop's condition must return one value, but returns {len(results)}")
        if not _is_true(on_host(dereferenced(results[0], context.resources))):
            return state
        results = context.call(body, state)
        require(len(results) == len(state), f"has {len(state)} loop variables, but its body returns {len(results)}")
        state = [dereferenced(x, context.resources) if is_tensor else x for x, is_tensor in zip(results, holds_tensor)]


@host_op(
    "MapDefun",
    inputs=["arguments: list(Targuments)", "captured_inputs: list(Tcaptured)"],
    outputs=["output: list(output_types)"],
    attrs={"Tcaptured": [], "max_intra_op_parallelism": 1},
)
def map_rows(
    arguments: list[Array],
    captured: list[HostValue],
    *,
    f: Callee,
    output_types: list[DType],
    output_shapes: list[PartialShape],
    context: HostContext,
) -> list[Array]:
    columns = [rows_of(boxed(x)) for x in arguments]
    require(len(set(map(len, columns))) == 1, "the arguments must have the same number of rows")
    rows = [context.call(f, [*map(unboxed, row), *captured]) for row in zip(*columns)]
    fits = all([getattr(x, "dtype", None) for x in row] == output_types for row in rows)
    require(fits and len(output_shapes) == len(output_types), "the function's results differ from output_types")
    return [
        stacked([on_host(row[place]) for row in rows], shape, dtype)
        for place, (shape, dtype) in enumerate(zip(output_shapes, output_types))
    ]


@host_op(
    "For",
    inputs=["start: int32", "limit: int32", "delta: int32", "input: list(T)"],
    outputs=["output: list(T)"],
)
def for_(
    start: Array, limit: Array, delta: Array, state: list[HostValue], *, body: Callee, context: HostContext
) -> list[HostValue]:
    first, end, step = scalar("start", start), scalar("limit", limit), scalar("delta", delta)
    require(first == end or (end - first) * step > 0, f"steps of {step} do not lead from {first} to {end}")
    for index in range(first, end, step or 1):
        state = context.call(body, [np.array(index, start.dtype), *state])
    return state
