"""TF1's dataflow primitives. The executor gives meaning to those that have no kernel here."""

from __future__ import annotations

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import AbortedError, InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.resources import HostValue

op = Lowerings(__name__)
host_op = HostKernels(__name__)

for _prefix, _type in (("", "T"), ("Ref", "Ref(T)")):
    op.declare(
        f"{_prefix}Switch",
        Signature(
            inputs=[f"data: {_type}", "pred: bool"],
            outputs=[f"output_false: {_type}", f"output_true: {_type}"],
            host_memory=["pred"],
        ),
    )
    op.declare(
        f"{_prefix}Merge",
        Signature(
            inputs=[f"inputs: N * {_type}"],
            outputs=[f"output: {_type}", "value_index: int32"],
            host_memory=["value_index"],
        ),
    )
    op.declare(
        f"{_prefix}Enter",
        Signature(
            inputs=[f"data: {_type}"],
            outputs=[f"output: {_type}"],
            attrs={"is_constant": False, "parallel_iterations": 10},
        ),
    )
    op.declare(f"{_prefix}Exit", Signature(inputs=[f"data: {_type}"], outputs=[f"output: {_type}"]))
    op.declare(f"{_prefix}NextIteration", Signature(inputs=[f"data: {_type}"], outputs=[f"output: {_type}"]))
op.declare("ControlTrigger", Signature())


@host_op("LoopCond")
@op("LoopCond", inputs=["input: bool"], outputs=["output: bool"], host_memory=["input", "output"])
def loop_cond(predicate: Value | Array) -> Value | Array:
    return predicate


@host_op("_ScalarPredicate")
@op("_ScalarPredicate", inputs=["pred: bool"], outputs=["output: bool"], host_memory=["pred", "output"])
def scalar_predicate(predicate: Value | HostValue) -> Value | HostValue:
    """Checks a Switch's predicate. The If or While that replaces the Switch would accept any tensor."""
    if getattr(predicate, "dtype", None) != dtypes.BOOL:
        raise InvalidArgumentError("the predicate must be a boolean")
    if shape := getattr(predicate, "shape", ()):
        raise InvalidArgumentError(f"the predicate must be a scalar, but has shape {list(shape)}")
    return predicate


@host_op("RefSelect", inputs=["index: int32", "inputs: N * Ref(T)"], outputs=["output: Ref(T)"], host_memory=["index"])
def ref_select(index: Array, variables: list[HostValue]) -> HostValue:
    require_rank("the index", index, 0)
    require(0 <= index < len(variables), f"the index must be in [0, {len(variables)}), but is {index}")
    return variables[int(index)]


@host_op("Abort", attrs={"error_msg": "", "exit_without_error": False}, stateful=True)
def abort(*, error_msg: str, exit_without_error: bool) -> None:
    error = AbortedError(error_msg or "the graph aborted")
    error.exit_without_error = exit_without_error
    raise error
