"""Lowers an interface to one static program, or says why it cannot be one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.bridge.lowered import Lowered, first_holding
from tensorkiln.bridge.lowering import lower
from tensorkiln.bridge.tracer import KnownFacts
from tensorkiln.dtypes import STRING, VARIANT
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.export.interface import Interface
from tensorkiln.export.ports import input_types, require_promises
from tensorkiln.export.program import Port, State, StaticProgram
from tensorkiln.export.unused_results import without_unused_results
from tensorkiln.frontends.source import Source
from tensorkiln.graph.nodes import Endpoint, Function
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.hlo.ir import Constant
from tensorkiln.hlo.routines import StatefulRoutine
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.hlo.structure import Check
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.state.variables import snapshot
from tensorkiln.runtime.engines import fully_structured
from tensorkiln.runtime.planning import runnable


def lower_interface(interface: Interface, source: Source, resources: Resources) -> StaticProgram:
    """Lowers the request. On the way it gives the caller's variables values in `resources`."""
    feeds = [source.tensor(x.name) for x in interface.inputs.values()]
    fetches = {key: source.tensor(name) for key, name in interface.outputs.items()}
    request = prune(source.graph, feeds, list(fetches.values()), interface.targets)
    inputs = input_types(interface, source, request)
    passed = {key: resources.variable(x.node) for key, x in interface.variables.items()}
    for key, variable in passed.items():
        variable.assign(np.zeros(fixed_shape(inputs[key].shape), inputs[key].dtype))
    lowered = _lower(request, [inputs[key] for key in interface.inputs], resources, set(passed.values()))
    bound = lowered.bindings

    computed, referred = _outputs(lowered, fetches, source)
    referred |= {key: passed[key] for key, x in interface.variables.items() if not x.is_read_only}
    states = {x: _state(x, resources) for x in (*bound.updated, *passed.values(), *referred.values())}
    outputs = computed | {key: TensorType(x.dtype, states[x].value.shape) for key, x in referred.items()}
    require_promises(interface, inputs, outputs)

    input_at, output_at = ({key: i for i, key in enumerate(sorted(side))} for side in (inputs, outputs))
    for key, variable in passed.items():
        states[variable].input = input_at[key]
    for key, variable in referred.items():
        states[variable].outputs.append(output_at[key])
    fed = [input_at[key] for key in interface.inputs]
    return StaticProgram(
        lowered.computation,
        [Port(key, inputs[key]) for key in input_at],
        [Port(key, outputs[key]) for key in output_at],
        list(states.values()),
        [*(fed[position] for position in bound.arguments), *(states[x] for x in bound.updated)],
        [*(np.asarray(x.value) for x in bound.read), *bound.constants.values()],
        [output_at[key] for key in computed],
    )


def _lower(request: Function, types: Sequence[TensorType], resources: Resources, changing: set[Variable]) -> Lowered:
    arguments = [np.broadcast_to(np.zeros((), type.dtype), fixed_shape(type.shape)) for type in types]
    try:
        request = fully_structured(without_unused_results(runnable(request)))
        with resources.lock:
            lowered = lower(request, arguments, resources, cpu_filter, KnownFacts(changing, pins_only_weights=True))
        if strings := first_holding(lowered.computation, STRING, VARIANT):
            raise UnimplementedError("cannot compile strings", node=strings.origin)
        if lookup := next((x for x in lowered.computation.walk() if isinstance(x, StatefulRoutine)), None):
            raise UnimplementedError("cannot export a table", node=lookup.origin)
    except UnimplementedError as error:
        error.hint = "an exported model is one compiled program, so feed or fetch tensors that leave this node out"
        raise
    _refuse_certain_failure(lowered.computation)
    bound = lowered.bindings
    # Each has two parameters, of which the first is the ref to its new array.
    refs = lowered.computation.parameters[len(bound.arguments) + len(bound.updated) :: 2]
    for (variable, _), ref in zip(bound.replaced, refs):
        change = "gives its first value to" if variable.value is None else "changes the shape of"
        hint = "give --checkpoint" if variable.value is None else None
        raise UnimplementedError(f"cannot export a call that {change} {variable.name!r}", node=ref.origin, hint=hint)
    return lowered


def _refuse_certain_failure(computation: Computation) -> None:
    """Raises an error that tracing has found, which ends the computation with a check that never holds."""
    last = computation.token
    if last is not None and isinstance(last, Check):
        _, holds, *shown = last.operands
        if isinstance(holds, Constant) and not holds.value and not shown:
            raise check_failure(last.error, last.message, last.origin, ())


def _outputs(
    lowered: Lowered, fetches: Mapping[str, Endpoint], source: Source
) -> tuple[dict[str, TensorType], dict[str, Variable]]:
    """Sorts the outputs into the computation's results, in order, and variables that are read once it has run."""
    computed, referred = {}, {}
    results, handles = iter(lowered.computation.results), dict(lowered.bindings.handles)
    for position, (key, tensor) in enumerate(fetches.items()):
        node = source.nodes[tensor.node]
        if position in handles:
            if source.output_dtype(tensor) == dtypes.RESOURCE or not isinstance(handle := handles[position], Variable):
                raise InvalidArgumentError("a resource cannot be fetched", node=node)
            referred[key] = handle
        elif isinstance(type := next(results).type, TensorType):
            computed[key] = type
        else:
            message = f"the length of the output {key!r} depends on the data, but export needs static shapes"
            raise UnimplementedError(message, node=node)
    return computed, referred


def _state(variable: Variable, resources: Resources) -> State:
    value = snapshot(variable, resources)
    return State(np.zeros_like(value) if variable.starts_at_random else value, variable.starts_at_random)
