"""Lowers a call to one static program, or says why it cannot be one."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes
from tensorkiln.bridge.lowering import Lowered, lower, string_user
from tensorkiln.bridge.tracer import Lessons
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tensorkiln.export.calls import Call
from tensorkiln.export.program import Port, State, StaticProgram
from tensorkiln.graph.nodes import Function
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo import Opcode, Shape, TensorType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.limits import MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.model.inputs import TensorSpec, declared_spec, fits, shape_text
from tensorkiln.model.requests import feed_spec, output_dtype
from tensorkiln.model.source import Source
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.variables import snapshot
from tensorkiln.runtime.engines import fully_structured
from tensorkiln.runtime.session import runnable


def lower_call(call: Call, source: Source, resources: Resources) -> StaticProgram:
    """Gives the call's own variables values in `resources`."""
    feeds, fetches = ([source.tensor(x.name) for x in side.values()] for side in (call.inputs, call.outputs))
    pruned = prune(source.graph, feeds, fetches, call.targets)
    inputs = _input_types(call, source, pruned)
    passed = {key: resources.variable(x.node) for key, x in call.variables.items()}
    for key, variable in passed.items():
        variable.assign(np.zeros(inputs[key].shape, inputs[key].dtype))
    arguments = [np.broadcast_to(np.zeros((), inputs[key].dtype), inputs[key].shape) for key in call.inputs]
    try:
        request = fully_structured(runnable(pruned))
        lessons = Lessons(written=set(passed.values()), pins_only_weights=True)
        with resources.lock:
            lowered = lower(request, arguments, resources, cpu_filter, lessons=lessons)
    except UnimplementedError as error:
        error.hint = "an exported model is one compiled program, so feed or fetch tensors that leave this node out"
        raise
    _require_static(lowered)

    keys = list(call.outputs)
    referred = {keys[position]: variable for position, variable in lowered.handles}
    for key in referred:
        if output_dtype(source, source.tensor(call.outputs[key].name)) == dtypes.RESOURCE:
            raise InvalidArgumentError("a resource cannot be fetched", node=source.node(call.outputs[key].name))
    computed = dict(zip((key for key in keys if key not in referred), lowered.computation.results))
    for key, result in computed.items():
        if not isinstance(result.type, TensorType):
            message = f"the length of the output {key!r} depends on the data, but export needs static shapes"
            raise UnimplementedError(message, node=source.node(call.outputs[key].name))
    referred |= {key: passed[key] for key, x in call.variables.items() if not x.is_read_only}

    states = {x: _state(x, resources) for x in (*lowered.updated, *passed.values(), *referred.values())}
    outputs = {key: x.type for key, x in computed.items()}
    outputs |= {key: TensorType(x.dtype, states[x].value.shape) for key, x in referred.items()}
    for side, types, promises in ("input", inputs, call.input_promises), ("output", outputs, call.output_promises):
        for key, promise in promises.items():
            _require_kept(promise, types[key], f"the {side} {key!r}")
    input_keys, output_keys = sorted(inputs), sorted(outputs)
    for key, variable in passed.items():
        states[variable].input = input_keys.index(key)
    for key, variable in referred.items():
        states[variable].outputs.append(output_keys.index(key))
    fed = [input_keys.index(key) for key in call.inputs]
    return StaticProgram(
        lowered.computation,
        [Port(key, inputs[key]) for key in input_keys],
        [Port(key, outputs[key]) for key in output_keys],
        list(states.values()),
        [*(fed[position] for position in lowered.arguments), *(states[x] for x in lowered.updated)],
        [*(np.asarray(x.value) for x in lowered.read), *lowered.constants.values()],
        [output_keys.index(key) for key in computed],
    )


def _state(variable: Variable, resources: Resources) -> State:
    value = snapshot(variable, resources)
    return State(np.zeros_like(value) if variable.starts_at_random else value, variable.starts_at_random)


def _input_types(call: Call, source: Source, pruned: Function) -> dict[str, TensorType]:
    # For each input, what the graph says of it, and what the signature or the configuration does.
    specs = {
        key: (feed_spec(source, x, pruned, argument), x.spec)
        for (key, x), argument in zip(call.inputs.items(), pruned.arguments)
    } | {key: (declared_spec(x.node), x.spec) for key, x in call.variables.items()}
    types, unknown = {}, {}
    for key, (declared, stated) in specs.items():
        if declared.dtype not in dtypes.PLAIN:
            node = call.variables[key].node if key in call.variables else source.node(call.inputs[key].name)
            raise UnimplementedError(f"the input {key!r} is {declared}, but only numbers can be exported", node=node)
        shape = _shape_of(key, call.shapes.get(key), declared, stated)
        if shape is None:
            unknown[key] = declared
        elif len(shape) > MAX_RANK or math.prod(filter(None, shape)) * declared.dtype.itemsize > MAX_TENSOR_BYTES:
            raise ResourceExhaustedError(f"the input {key!r} cannot be as large as {shape_text(shape)}")
        else:
            types[key] = TensorType(declared.dtype, shape)
    if unknown:
        described = " and ".join(f"{key!r} ({spec})" for key, spec in unknown.items())
        options = " ".join(f"--shape={key}={_suggested(spec)}" for key, spec in unknown.items())
        raise InvalidArgumentError(f"export needs every size of the input {described}", hint=f"give {options}")
    return types


def _shape_of(key: str, given: Shape | None, declared: TensorSpec, stated: TensorSpec) -> Shape | None:
    if given is not None and not fits(given, declared.shape):
        needed = shape_text(declared.shape)
        raise InvalidArgumentError(f"the input {key!r} is given the shape {shape_text(given)}, but must have {needed}")
    for candidate in given, declared.shape, stated.shape:
        sizes = tuple(size for size in candidate or () if size is not None)
        if sizes == candidate and fits(sizes, declared.shape):
            return sizes
    return None


def _suggested(spec: TensorSpec) -> str:
    return "N,..." if spec.shape is None else ",".join("N" if size is None else str(size) for size in spec.shape)


def _require_static(lowered: Lowered) -> None:
    last = lowered.computation.token
    if last and last.opcode is Opcode.CHECK and len(last.operands) == 2:
        holds = last.operands[1]
        if holds.opcode is Opcode.CONSTANT and not holds.value:  # Every run would fail so.
            raise check_failure(last.error, last.message, last.origin, ())
    if strings := string_user(lowered.computation):
        raise UnimplementedError("cannot compile strings", node=strings.origin)
    for variable, ref, _ in lowered.replacements:
        change = "gives its first value to" if variable.value is None else "changes the shape of"
        hint = "give --checkpoint" if variable.value is None else None
        raise UnimplementedError(f"cannot export a call that {change} {variable.name!r}", node=ref.origin, hint=hint)


def _require_kept(promise: TensorSpec, type: TensorType, what: str) -> None:
    if (promise.dtype is not None and promise.dtype != type.dtype) or not fits(type.shape, promise.shape):
        raise InvalidArgumentError(f"{what} is {TensorSpec(type.dtype, type.shape)}, not {promise} as --config says")
