"""Calls, and control flow whose branches and bodies are functions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import TensorType, Value
from tensorkiln.ops.context import LoweringContext, TracingContext
from tensorkiln.ops.control.basic import to_bool
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.symbolic import Traced

op = Lowerings(__name__)


BRANCHES = frozenset({"If", "StatelessIf", "XlaIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile", "XlaWhile"})

_CALL = Signature(
    inputs=["args: list(Tin)"],
    outputs=["output: list(Tout)"],
    attrs={"config": "", "config_proto": "", "executor_type": ""},
)
_BRANCH = Signature(outputs=["output: list(Tout)"], attrs={"output_shapes": []})
_IF = Signature(_BRANCH, inputs=["cond: Tcond", "input: list(Tin)"], host_memory=["cond"])
_CASE = Signature(_BRANCH, inputs=["branch_index: int32", "input: list(Tin)"], host_memory=["branch_index"])
_LOOP = Signature(inputs=["input: list(T)"], outputs=["output: list(T)"])
_LOOP_HINTS = {"output_shapes": [], "parallel_iterations": 10}


@op("PartitionedCall", _CALL)
@op("StatefulPartitionedCall", _CALL, stateful=True)
def call(arguments: list[Traced], *, f: Callee, context: LoweringContext) -> list[Traced]:
    return context.call(f, arguments)


@op("If", _IF, stateful=True)
@op("StatelessIf", _IF)
@op("XlaIf", inputs=["cond: Tcond", "inputs: list(Tin)"], outputs=["output: list(Tout)"], stateful=True)
def if_(
    condition: Traced, arguments: list[Traced], *, then_branch: Callee, else_branch: Callee, context: TracingContext
) -> list[Traced]:
    return context.branch(to_bool(context.tensor(condition)), [then_branch, else_branch], arguments)


@op("Case", _CASE, stateful=True)
@op("StatelessCase", _CASE)
def case(index: Traced, arguments: list[Traced], *, branches: list[Callee], context: TracingContext) -> list[Traced]:
    index = context.tensor(index)
    require(index.type == TensorType(dtypes.I32), f"branch_index must be an int32 scalar, but is {index.type}")
    require(branches, "there must be at least one branch")
    return context.branch(index, branches, arguments)


@op("While", _LOOP, attrs=_LOOP_HINTS, stateful=True)
@op("StatelessWhile", _LOOP, attrs=_LOOP_HINTS)
@op("XlaWhile", _LOOP, stateful=True)
def while_(state: list[Traced], *, cond: Callee, body: Callee, context: TracingContext) -> list[Traced]:
    def goes_on(values: Sequence[Traced]) -> Value:
        results = context.call(cond, values)
        require(len(results) == 1, f"the loop's condition must return one value, but returns {len(results)}")
        return to_bool(context.tensor(results[0]))

    return context.loop(goes_on, body, state)
