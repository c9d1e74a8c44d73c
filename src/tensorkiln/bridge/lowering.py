"""Lowers a function, for the arguments and variables at hand, to one HLO computation."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from typing import TypeVar, cast

from tensorkiln import hlo
from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.control_flow import failing_at_run_time
from tensorkiln.bridge.guards import ArgumentType, Guards, VariableGuard, resource_key
from tensorkiln.bridge.host_calls import HostOps
from tensorkiln.bridge.late_sizes import require_in_scope, require_restartable
from tensorkiln.bridge.lowered import Bindings, Lowered, Refusal
from tensorkiln.bridge.plans import plan
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.symbols import FixedAxes, Symbols
from tensorkiln.bridge.tracer import KnownFacts, Tracer
from tensorkiln.bridge.variables import ModelVariable
from tensorkiln.dtypes import Array
from tensorkiln.errors import OpError, UnimplementedError
from tensorkiln.graph.nodes import CALLS, Function, Node
from tensorkiln.hlo import Computation, Origin, RefType, TensorType, Value
from tensorkiln.hlo.ir import Parameter, post_order
from tensorkiln.hlo.sizes import Conditions, is_late, recording, split_sizes, value_of
from tensorkiln.limits import MAX_COMPILED_NODES
from tensorkiln.ops.control.functional import BRANCHES, LOOPS
from tensorkiln.ops.filters import OpFilter
from tensorkiln.ops.resources import HostValue, Resource, Resources, Table, Variable
from tensorkiln.ops.symbolic import NotCompilableError, Stacked, TableHandle, Traced

Failure = TypeVar("Failure", bound=OpError)

# Each round puts what the last has learnt of the sizes in their place. Stopping early costs only speed.
_MAX_ROUNDS = 4
_log = logging.getLogger("tensorkiln")


def lower(
    function: Function,
    arguments: Sequence[HostValue],
    resources: Resources,
    op_filter: OpFilter,
    facts: KnownFacts | None = None,
) -> Lowered:
    """Lowers for the shapes of these very arguments. Raises NotCompilableError."""
    lowered = _lower(function, arguments, resources, op_filter, Symbols(arguments, None), facts or KnownFacts())
    if isinstance(lowered, Refusal):
        raise lowered.error
    return lowered


def lower_open(
    function: Function,
    arguments: Sequence[HostValue],
    resources: Resources,
    op_filter: OpFilter,
    fixed_axes: Sequence[FixedAxes] | None,
    host_ops: HostOps | None = None,
    stretches: bool = False,
) -> Lowered | Refusal:
    """Lowers for all arguments that differ from these only in the sizes outside `fixed_axes`, as far as it can.

    Without `fixed_axes` all sizes are fixed. An error that a node is sure to raise is raised by the computation.
    Without `host_ops` it makes no host calls. Unless it `stretches`, it may assume late sizes to be equal.
    """
    facts = KnownFacts(stretches=stretches)
    try:
        return _lower(function, arguments, resources, op_filter, Symbols(arguments, fixed_axes), facts, host_ops)
    except (TypeError, AttributeError):
        # A lowering may hand a size to a library function that takes only an int.
        if fixed_axes is None:
            raise
        _log.debug("%r is lowered for one shape at a time", function.name, exc_info=True)
        return lower_open(function, arguments, resources, op_filter, None, host_ops, stretches)


def _lower(
    function: Function,
    arguments: Sequence[HostValue],
    resources: Resources,
    op_filter: OpFilter,
    symbols: Symbols,
    facts: KnownFacts,
    host_ops: HostOps | None = None,
) -> Lowered | Refusal:
    rounds = 1
    while True:
        tracer = Tracer(resources, op_filter, facts, symbols, host_ops)
        inputs: list[Traced] = []
        try:
            with recording(symbols.conditions if symbols.are_allowed else None):
                lowered = _trace(tracer, function, arguments, inputs)
        except UnimplementedError as error:
            if tracer.late.could_specialize and not tracer.is_stale:
                facts.specializes = True
                facts.of_nodes.clear()
            elif not tracer.is_stale:
                refusal = _with_values(NotCompilableError.of(error), symbols.conditions)
                return Refusal(refusal, _guards(tracer, arguments, inputs))
        else:
            if not tracer.is_stale:
                if lowered.failure or rounds == _MAX_ROUNDS or not symbols.conditions.solve():
                    return lowered
                rounds += 1
                facts.of_nodes.clear()  # They may hold sizes that have now been solved for.


def _trace(tracer: Tracer, function: Function, arguments: Sequence[HostValue], inputs: list[Traced]) -> Lowered:
    if (size := Survey(()).of_function(function).size) > MAX_COMPILED_NODES:
        raise NotCompilableError(f"cannot compile {size} nodes as one program, since the limit is {MAX_COMPILED_NODES}")
    # A lone op has nowhere else to get its constants from.
    nodes = [node for node in plan(function).nodes if node.op != "Const"]
    is_lone = len(nodes) == 1 and nodes[0].op not in CALLS | BRANCHES | LOOPS
    if is_lone:
        tracer.symbols.share_among_many()
    inputs += (
        _input(tracer, function.nodes[name], at, x, is_lone)
        for at, (name, x) in enumerate(zip(function.arguments, arguments))
    )
    results: list[Value] = []
    handles: list[tuple[int, Resource]] = []
    with hlo.scope() as effects, failing_at_run_time() as outcome:
        for position, result in enumerate(tracer.inline(function, inputs)):
            if isinstance(result, ModelVariable):
                handles.append((position, result.variable))
            elif isinstance(result, TableHandle):
                handles.append((position, result.table))
            else:
                results.append(_output(tracer, result, function.nodes[function.results[position].node]))

    live = set(post_order([effects.token, *results]))
    used = {position: x for position, x in enumerate(inputs) if isinstance(x, Value) and x in live}
    traced, replacements = tracer.variables.traced.values(), tracer.variables.replacements
    storage = {x.variable: x.parameter for x in traced if x.parameter is not None and x.parameter in live}
    updated = {variable: x for variable, x in storage.items() if isinstance(x.type, RefType)}
    read = {variable: x for variable, x in storage.items() if isinstance(x, Parameter) and x.weight}
    read_each_call = {variable: x for variable, x in storage.items() if not (variable in updated or variable in read)}
    weights = {name: weight for name, weight in tracer.weights.items() if weight[0] in live}
    parameters = [
        *used.values(),
        *updated.values(),
        *(ref for replacement in replacements for ref in (replacement.ref, replacement.flag)),
        *read_each_call.values(),
        *read.values(),
        *(parameter for parameter, _ in weights.values()),
    ]
    replaced = [(x.variable, cast(TensorType, x.ref.content)) for x in replacements]
    constants: dict[Hashable, Array] = {name: array for name, (_, array) in weights.items()}
    computation = Computation(parameters, results, effects.token)
    called = tracer.host_calls.called if tracer.host_calls else {}
    bindings = Bindings(
        list(used), list(updated), replaced, list(read_each_call), list(read), constants, handles, called
    )
    if tracer.late.are_used:
        require_in_scope(computation)
    if called or (tracer.late.are_used and bindings.writes):
        try:
            require_restartable(computation)
        except UnimplementedError:
            tracer.assume_less()
            raise
    if tracer.host_calls and bindings.writes:
        tracer.host_calls.require_no_custom_op()
    return Lowered(
        computation,
        _guards(tracer, arguments, inputs),
        bindings,
        tracer.has_xla_op,
        outcome.error and _with_values(outcome.error, tracer.symbols.conditions),
        tracer.symbols.pinned,
    )


def _with_values(error: Failure, conditions: Conditions) -> Failure:
    """Puts the sizes of the call at hand in the place of the open ones in a message."""
    with recording(conditions):
        pieces = split_sizes(error.message)
    texts = (x if isinstance(x, str) else "?" if is_late(x) else str(value_of(x, conditions.values)) for x in pieces)
    error.message = "".join(texts)
    return error


def _guards(tracer: Tracer, arguments: Sequence[HostValue], inputs: Sequence[Traced]) -> Guards:
    symbols, pinned = tracer.symbols, tracer.constants.pinned
    return Guards(
        [
            ArgumentType(x.dtype, symbols.declared(at, x.shape)) if isinstance(x, TENSORS) else resource_key(x)
            for at, x in enumerate(arguments)
        ],
        [
            (at, x.tobytes())
            for at, (x, traced) in enumerate(zip(arguments, inputs))
            if isinstance(x, TENSORS) and isinstance(traced, Value) and traced in pinned
        ],
        symbols.sources,
        list(symbols.conditions.found.values()),
        [_guard(tracer.variables.handle(variable), symbols, pinned) for variable in symbols.variables],
    )


def _input(tracer: Tracer, node: Node, position: int, argument: HostValue, is_lone: bool) -> Traced:
    if isinstance(argument, Variable):
        return tracer.variables.handle(argument)
    if isinstance(argument, Table):
        return tracer.variables.table(argument)
    if not isinstance(argument, TENSORS):
        return cast(Traced, argument)  # which only a node that hands it on can take
    with hlo.origin(Origin(node.name, node.op)):
        parameter = hlo.parameter(TensorType(argument.dtype, tracer.symbols.shape(position, argument.shape)))
    tracer.constants.offer(parameter, argument, position, is_any=is_lone)
    return parameter


def _output(tracer: Tracer, result: Traced, node: Node) -> Value:
    try:
        return result.items if isinstance(result, Stacked) else tracer.tensor(result)
    except NotCompilableError as error:
        error.path = (node.name,)
        raise error.blame(node) from None


def _guard(traced: ModelVariable, symbols: Symbols, pinned: set[Value]) -> VariableGuard:
    if traced.initial is None:
        return VariableGuard(traced.variable, None, None)
    is_pinned = traced.initial_read is not None and traced.initial_read in pinned
    shape = symbols.declared_for(traced.variable, traced.initial.shape)
    return VariableGuard(traced.variable, shape, traced.initial.tobytes() if is_pinned else None)
