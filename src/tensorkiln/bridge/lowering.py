"""Lowers a function, for the arguments and variables at hand, to one HLO computation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln import hlo
from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.constants import is_shape_like
from tensorkiln.bridge.control_flow import failing_at_run_time
from tensorkiln.bridge.plans import plan
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.tracer import Lessons, Tracer
from tensorkiln.bridge.variables import ModelVariable, Replacement
from tensorkiln.dtypes import Array
from tensorkiln.graph.nodes import Function, Node
from tensorkiln.hlo import Computation, Origin, RefType, Shape, TensorType, Value
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.sizes import is_fixed
from tensorkiln.hlo.types import tensor_type
from tensorkiln.limits import MAX_COMPILED_NODES
from tensorkiln.ops.control.functional import BRANCHES, CALLS, LOOPS
from tensorkiln.ops.filters import OpFilter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.symbolic import NotCompilableError, Stacked


class VariableGuard(NamedTuple):
    """What a computation assumes of a variable."""

    variable: Variable
    shape: Shape | None  # None if it has no value
    contents: bytes | None  # None if any will do

    def holds(self) -> bool:
        value = self.variable.value
        if value is None or self.shape is None:
            return value is None and self.shape is None
        return value.shape == self.shape and (self.contents is None or value.tobytes() == self.contents)


@dataclass(frozen=True, eq=False)
class Lowered:
    """A computation, what it assumes, and how to call it. Its parameters are those of the next five fields in turn."""

    computation: Computation
    arguments: list[int]  # positions among the function's arguments
    updated: list[Variable]  # refs to their own arrays
    replacements: list[Replacement]  # a ref and a flag each
    read: list[Variable]  # weights
    constants: dict[Node, Array]  # weights
    variable_guards: list[VariableGuard]
    argument_guards: list[tuple[int, bytes]]  # the positions and contents of the arguments that it is specialised on
    handles: list[tuple[int, Variable]]  # results that are variables, not tensors, and their positions
    has_xla_op: bool

    def guards_hold(self, arguments: Sequence[Any]) -> bool:
        has_arguments = all(arguments[position].tobytes() == contents for position, contents in self.argument_guards)
        return has_arguments and all(guard.holds() for guard in self.variable_guards)


def lower(
    function: Function,
    arguments: Sequence[Any],
    resources: Resources,
    op_filter: OpFilter,
    shapes: Sequence[Shape] | None = None,
    lessons: Lessons | None = None,
) -> Lowered:
    """`arguments` holds arrays and live resources, and `shapes` theirs if some sizes are to stay open.

    The caller holds the lock of `resources`.

    Raises NotCompilableError. Any other error that a node is sure to raise is raised by the computation.
    """
    if (size := Survey(()).of_function(function).size) > MAX_COMPILED_NODES:
        raise NotCompilableError(f"cannot compile {size} nodes as one program, since the limit is {MAX_COMPILED_NODES}")
    lessons = lessons or Lessons()
    while True:
        tracer = Tracer(resources, op_filter, lessons)
        try:
            lowered = _trace(tracer, function, arguments, shapes or shapes_of(arguments))
        except NotCompilableError:
            if not tracer.is_stale:
                raise
        else:
            if not tracer.is_stale:
                return lowered


def shapes_of(arguments: Sequence[Any]) -> list[Shape]:
    return [x.shape if isinstance(x, TENSORS) else () for x in arguments]


def _trace(tracer: Tracer, function: Function, arguments: Sequence[Any], shapes: Sequence[Shape]) -> Lowered:
    # A lone op has nowhere else to get its constants from.
    nodes = [node for node in plan(function).nodes if node.op != "Const"]
    is_lone = len(nodes) == 1 and nodes[0].op not in CALLS | BRANCHES | LOOPS
    given = zip(function.arguments, arguments, shapes)
    inputs = [_input(tracer, function.nodes[name], x, shape, is_lone) for name, x, shape in given]
    results: list[Value] = []
    handles = []
    with hlo.scope() as effects, failing_at_run_time():
        for position, result in enumerate(tracer.inline(function, inputs)):
            if isinstance(result, ModelVariable):
                handles.append((position, result.variable))
            else:
                results.append(_output(tracer, result, function.nodes[function.results[position].node]))

    live, pinned = set(post_order([effects.token, *results])), tracer.constants.pinned
    fed = {position: x for position, x in enumerate(inputs) if isinstance(x, Value)}
    used = {position: x for position, x in fed.items() if x in live}
    traced, replacements = tracer.variables.traced.values(), tracer.variables.replacements
    storage = {x.variable: x.parameter for x in traced if x.parameter is not None and x.parameter in live}
    updated = {variable: x for variable, x in storage.items() if isinstance(x.type, RefType)}
    read = {variable: x for variable, x in storage.items() if variable not in updated}
    weights = {node: weight for node, weight in tracer.weights.items() if weight[0] in live}
    parameters = [
        *used.values(),
        *updated.values(),
        *(ref for replacement in replacements for ref in (replacement.ref, replacement.flag)),
        *read.values(),
        *(parameter for parameter, _ in weights.values()),
    ]
    return Lowered(
        Computation(parameters, results, effects.token),
        list(used),
        list(updated),
        replacements,
        list(read),
        {node: array for node, (_, array) in weights.items()},
        [_guard(variable, pinned) for variable in traced],
        [(position, arguments[position].tobytes()) for position, x in fed.items() if x in pinned],
        handles,
        tracer.has_xla_op,
    )


def _input(tracer: Tracer, node: Node, argument: Any, shape: Shape, is_lone: bool) -> Any:
    if isinstance(argument, Variable):
        return tracer.variables.handle(argument)
    if not isinstance(argument, TENSORS):
        return argument
    with hlo.origin(Origin(node.name, node.op)):
        parameter = hlo.parameter(TensorType(argument.dtype, shape))
    may_decide_a_shape = is_lone or is_shape_like(argument) or not argument.ndim
    if may_decide_a_shape and is_fixed(*shape) and not argument.dtype.hasobject:
        tracer.constants.offer(parameter, argument)
    return parameter


def _output(tracer: Tracer, result: Any, node: Node) -> Value:
    try:
        return result.items if isinstance(result, Stacked) else tracer.tensor(result)
    except NotCompilableError as error:
        error.path = (node.name,)
        raise error.blame(node) from None


def _guard(traced: ModelVariable, pinned: set[Value]) -> VariableGuard:
    if traced.initial is None:
        return VariableGuard(traced.variable, None, None)
    is_pinned = traced.initial_read is not None and traced.initial_read in pinned
    return VariableGuard(traced.variable, traced.initial.shape, traced.initial.tobytes() if is_pinned else None)


def string_user(computation: Computation) -> Value | None:
    """An instruction that holds strings or variants, which no backend does; if possible, one that comes from an op."""
    found = [x for x in computation.walk() if (tensor := tensor_type(x.type)) and tensor.dtype.hasobject]
    return min(found, key=lambda instruction: instruction.opcode is hlo.Opcode.PARAMETER, default=None)
