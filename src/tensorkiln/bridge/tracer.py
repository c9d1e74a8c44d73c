"""Lowers a function's nodes one by one. The tracer is the context that their lowerings receive."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from functools import partial
from typing import cast

import numpy as np

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge import control_flow, stretching
from tensorkiln.bridge.constants import Constants
from tensorkiln.bridge.host_calls import HostCalls, HostOps, can_call
from tensorkiln.bridge.late_sizes import LateSizes
from tensorkiln.bridge.plans import plan
from tensorkiln.bridge.symbols import Symbols
from tensorkiln.bridge.variables import ModelVariable, TemporaryVariable, TracedVariable, Variables
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, OpError, ResourceExhaustedError, UnimplementedError
from tensorkiln.graph.nodes import CALLS, Callee, Endpoint, Function, Node, callees_of
from tensorkiln.hlo import Origin, TensorType, Value
from tensorkiln.hlo.evaluator.open_sizes import as_integers, holds_sizes
from tensorkiln.hlo.ir import Convert
from tensorkiln.hlo.sizes import Dim, as_dim, hint, is_fixed, is_recording, maximum
from tensorkiln.limits import MAX_COMPILED_DEPTH, MAX_COMPILED_NODES, MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.ops.attribute_kinds import keyword_names
from tensorkiln.ops.containers.lists import VARIANT_LOWERINGS
from tensorkiln.ops.control.basic import identity
from tensorkiln.ops.control.functional import BRANCHES, LOOPS
from tensorkiln.ops.filters import OpFilter
from tensorkiln.ops.registry import Argument, OpDef
from tensorkiln.ops.resources import Resource, Resources, Table, Variable
from tensorkiln.ops.symbolic import (
    UNSET,
    Facts,
    NeedsHostError,
    NotCompilableError,
    OptionalValue,
    RequestResource,
    Stacked,
    TableHandle,
    TensorList,
    Traced,
)
from tensorkiln.support import deadlines
from tensorkiln.support.records import dataclass

# A constant with more elements than this is a weight.
_LARGEST_LITERAL = 64
# These hand on whatever they get, so a list need not become a tensor for them.
_FORWARDING = {"Identity", "IdentityN", "OptionalFromValue", *CALLS, *BRANCHES, *LOOPS}
# What these give for sizes is a size. That cannot be read off their lowerings, which go by truncating.
_ON_SIZES: dict[str, Callable[[Dim, Dim], Dim]] = {"FloorDiv": operator.floordiv, "FloorMod": operator.mod}
# To these a negative size is an error. To others it may mean something, as -1 does to Reshape.
_OF_NATURAL_SIZES = {
    *("Fill", "Empty", "Range", "LinSpace", "Tile", "BroadcastTo", "OneHot", "Pad", "PadV2", "MirrorPad", "TopKV2"),
    *("ScatterNd", "SparseToDense", "Bincount", "DenseBincount", "RandomUniform", "RandomStandardNormal"),
    *(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")),
    *(
        f"SparseSegment{kind}{form}"
        for kind in ("Sum", "Mean", "SqrtN")
        for form in ("WithNumSegments", "Grad", "GradV2")
    ),
}
_LIST_RESOURCE_OPS = ("TensorArray", "_TensorArray", "Stack")


@dataclass
class KnownFacts:
    """What one trace of a request tells the next."""

    written: set[Variable] = field(default_factory=set)
    of_nodes: dict[Hashable, object] = field(default_factory=dict)
    followed: set[tuple[Node, ...]] = field(default_factory=set)  # conditionals, each after the calls that lead to it
    late_numbers: dict[Hashable, int] = field(default_factory=dict)
    # Set once late sizes have led to a refusal, in places where a program for each outcome would do too.
    specializes: bool = False
    stretches: bool = False  # whether a late size may be 1 where it meets another in a broadcast
    pins_only_weights: bool = False  # for a program that must serve whatever it is fed, and whatever it writes


class Tracer:
    def __init__(
        self,
        resources: Resources,
        op_filter: OpFilter,
        facts: KnownFacts,
        symbols: Symbols,
        host_ops: HostOps | None = None,
    ) -> None:
        self._resources, self._op_filter, self._facts = resources, op_filter, facts
        self.symbols = symbols
        self._nodes: list[Node] = []  # the node being lowered, after the calls that lead to it
        self.late = symbols.conditions.late = LateSizes(facts.late_numbers, self._nodes, facts.specializes)
        self.constants = Constants(symbols, self.late, facts.pins_only_weights)
        self.variables = Variables(self.constants, symbols, facts.written)
        self.weights: dict[Hashable, tuple[Value, Array]] = {}
        self.host_calls = HostCalls(host_ops, self.late) if host_ops else None
        self.has_xla_op = False
        self.taken: dict[tuple[Value, int], int] = {}
        self._functions: list[Function] = []
        self._count = 0
        self._is_stale = False

    @property
    def is_stale(self) -> bool:
        return self._is_stale or self.variables.is_stale

    def inline(self, function: Function, arguments: Sequence[Traced]) -> list[Traced]:
        """Lowers the function's nodes. Raises the error of the first that is sure to fail."""
        if len(arguments) != len(function.arguments):
            needed = len(function.arguments)
            raise InvalidArgumentError(f"passes {len(arguments)} arguments to {function.name!r}, which takes {needed}")
        if function in self._functions or len(self._functions) > MAX_COMPILED_DEPTH:
            raise NotCompilableError(f"cannot compile {function.name!r}, which is recursive or nested too deeply")
        outputs = {name: [value] for name, value in zip(function.arguments, arguments)}

        def output(source: Endpoint, user: Node | None = None) -> Traced:
            if source.port >= len(outputs.get(source.node, ())):
                raise InvalidArgumentError(f"there is no tensor {str(source)!r}", node=user)
            return self.late.settled(outputs[source.node][source.port])

        self._functions.append(function)
        try:
            for node in plan(function).nodes:
                outputs[node.name] = self._lower(node, [output(source, node) for source in node.inputs])
        finally:
            self._functions.pop()
        return [output(result) for result in function.results]

    def _lower(self, node: Node, inputs: list[Traced]) -> list[Traced]:
        deadlines.check()
        self._nodes.append(node)
        try:
            with hlo.origin(Origin(node.name, node.op)):
                outputs = self._invoke_for_late_sizes(node, inputs) if is_recording() else self._invoke(node, inputs)
                _require_within_limits(outputs)
                # So that one entry of a shape does not seem to depend on the others.
                return [self.constants.shared(x) or x for x in outputs] if is_recording() else outputs
        except UnimplementedError as error:
            refusal = NotCompilableError.of(error)
            refusal.path = refusal.path or tuple(step.name for step in self._nodes)
            raise refusal.blame(node) from None
        except OpError as error:
            raise error.blame(node) from None
        finally:
            self._nodes.pop()

    def _invoke_for_late_sizes(self, node: Node, inputs: list[Traced]) -> list[Traced]:
        definition = ops.lookup(node.op)
        if definition is None or callees_of(node):
            return self._invoke(node, inputs)
        has_state = definition.stateful or any(isinstance(x, TracedVariable) for x in inputs)
        undo = self.variables.checkpoint() if has_state else lambda: None
        return self.late.lower(partial(self._invoke, node, inputs), undo, may_repeat=not has_state)

    def _invoke(self, node: Node, inputs: list[Traced]) -> list[Traced]:
        if self.host_calls and node.op in self.host_calls.custom_ops:
            return self._custom_call(node, inputs)
        definition = ops.lookup(node.op)
        if definition is None:
            raise NotCompilableError("this op is not supported")
        if definition.lower is None or not definition.lowers(node.attrs):
            return self._folded(definition, node, inputs) or self._host_call(definition, node, inputs)
        if definition.cpu_only and not is_recording() and (results := self._evaluated(definition, node, inputs)):
            return results
        if reason := self._op_filter(node):
            raise NotCompilableError(reason)
        self._count += 1
        if self._count > MAX_COMPILED_NODES:
            raise NotCompilableError(f"cannot compile more than {MAX_COMPILED_NODES} nodes as one program")
        self.has_xla_op |= node.op.startswith("Xla")
        ports = definition.typed_inputs(node.attrs)
        if len(ports) != len(inputs):
            raise InvalidArgumentError(f"has {len(inputs)} inputs, but needs {len(ports)}")
        if node.op in VARIANT_LOWERINGS and node.attrs.get("T") == dtypes.VARIANT:
            return [VARIANT_LOWERINGS[node.op](self, *inputs)]
        if (lower_late := definition.lower_late) and is_recording():
            as_tensors = replace(definition, constants=frozenset(), sizes=frozenset())
            tensors = [self._operand(as_tensors, argument, dtype, x) for (argument, dtype), x in zip(ports, inputs)]
            if any(self._comes_late(definition, argument, x) for (argument, _), x in zip(ports, tensors)):
                return definition.invoke(lower_late, node, tensors, self)
        operands = [self._operand(definition, argument, dtype, x) for (argument, dtype), x in zip(ports, inputs)]
        if node.op in _ON_SIZES and is_recording() and (result := self._divided_sizes(node, operands)):
            return [result]
        if self._facts.stretches and stretching.broadcasts(definition, node):
            operands = [*stretching.stretched(cast(list[Value], operands), self.late)]
        try:
            return definition.invoke(definition.lower, node, operands, self)
        except NeedsHostError:
            if self.host_calls is None:
                raise
        return self._host_call(definition, node, inputs)

    def _comes_late(self, definition: OpDef, argument: Argument, x: object) -> bool:
        if argument.name not in definition.constants or not isinstance(x, Value):
            return False
        may_be_open = argument.name in definition.sizes
        return not (may_be_open and self._cast_sizes(x) is not None) and self.constants.is_left_to_program(
            x, may_be_open
        )

    def _divided_sizes(self, node: Node, operands: Sequence[object]) -> Value | None:
        x, y = (self.constants.shared(operand) for operand in operands)
        if x is None or y is None or x.dtype not in dtypes.INDICES:
            return None
        a, b = np.broadcast_arrays(
            *(self.constants.require(z, may_be_open=True).astype(object) for z in hlo.unify(x, y))
        )
        if is_fixed(*a.flat, *b.flat) or not all(divisor > 0 for divisor in b.flat):
            return None
        result = as_integers(np.asarray(np.frompyfunc(_ON_SIZES[node.op], 2, 1)(a, b), object), x.dtype)
        return None if result is None else hlo.constant(result, x.dtype)

    def _folded(self, definition: OpDef, node: Node, inputs: list[Traced]) -> list[Traced] | None:
        """Runs a host op now, if it has only constants for inputs."""
        arrays = [self.known(x) if isinstance(x, Value) and x.dtype in dtypes.PLAIN else None for x in inputs]
        is_pure = not definition.stateful and dtypes.PLAIN.issuperset(definition.carried_dtypes(node.attrs))
        # One that takes a context may call functions or read files, and only the executor can give it that.
        stands_alone = definition.host and "context" not in keyword_names(definition.host)
        if not (definition.host and stands_alone and is_pure and arrays and all(x is not None for x in arrays)):
            return None
        return [hlo.constant(x) for x in definition.invoke(definition.host, node, arrays, None)]

    def _host_call(self, definition: OpDef, node: Node, inputs: list[Traced]) -> list[Traced]:
        if not can_call(node):
            raise NotCompilableError("this op runs only in the executor")
        host_calls = self._callable()
        ports = [(argument, definition.dtype_in_call(x)) for argument, x in definition.typed_inputs(node.attrs)]
        operands = [self._host_operand(self._operand(definition, *port, x)) for port, x in zip(ports, inputs)]
        return host_calls.builtin(definition, node, operands, self)

    def _custom_call(self, node: Node, inputs: list[Traced]) -> list[Traced]:
        return self._callable().custom(node, list(map(self._host_operand, inputs)), self._functions[-1])

    def _callable(self) -> HostCalls:
        # A reducer or a comparator can have no effects.
        if self.host_calls is None or not all(caller.op in _FORWARDING for caller in self._nodes[:-1]):
            raise NotCompilableError("this op runs in Python, and has no native code")
        return self.host_calls

    def _host_operand(self, x: Traced | Array) -> Value:
        value = hlo.constant(x) if isinstance(x, np.ndarray) else self.tensor(x)
        if value.dtype not in dtypes.ALL:
            raise NotCompilableError("a program cannot hand a list or a resource to Python")
        return value

    def _evaluated(self, definition: OpDef, node: Node, inputs: list[Traced]) -> list[Traced]:
        """Folds an op on constants, such as the ListDiff of a tensordot, for a program that can have no late sizes."""
        arrays = [self.known(x) if isinstance(x, Value) and x.dtype in dtypes.PLAIN else None for x in inputs]
        constants = [hlo.constant(x) for x in arrays if x is not None]
        is_pure = not definition.stateful and dtypes.PLAIN.issuperset(definition.carried_dtypes(node.attrs))
        ports = definition.typed_inputs(node.attrs)
        if not (definition.lower and is_pure and 0 < len(constants) == len(inputs) == len(ports)):
            return []
        with hlo.scope() as effects:
            operands = [self._operand(definition, argument, dtype, x) for (argument, dtype), x in zip(ports, constants)]
            results = definition.invoke(definition.lower, node, operands, self)
        return [hlo.constant(x) for x in hlo.evaluate(hlo.Computation([], results, effects.token), [])]

    def _operand(self, definition: OpDef, argument: Argument, dtype: DType | None, x: Traced) -> Traced | Array:
        """Converts `x` to the form that the lowering takes for this input."""
        if definition.name in _FORWARDING:
            return x.read() if isinstance(x, TracedVariable) and dtype != dtypes.RESOURCE else x
        x = control_flow.chosen(self, x)
        if x is UNSET:
            raise NotCompilableError(f"{argument.name} stands in for a tensor of a branch that did not run")
        if dtype == dtypes.RESOURCE and argument.type != "resource" and definition.lower is not identity:
            raise NotCompilableError("cannot compile this op for resources")
        if argument.name in ("table_handle", "vocab_lookup_table"):
            if isinstance(x, TracedVariable | Resource):
                raise InvalidArgumentError("the handle refers to another kind of resource")
            if not isinstance(x, TableHandle):
                raise NotCompilableError("cannot tell at compile time which table this is")
            return x
        if argument.is_ref or dtype == dtypes.RESOURCE:
            if not isinstance(x, RequestResource if definition.name.startswith(_LIST_RESOURCE_OPS) else TracedVariable):
                raise NotCompilableError(f"cannot tell at compile time what {argument.name} refers to")
            return x
        if dtype == dtypes.VARIANT and isinstance(x, TensorList | OptionalValue):
            if argument.type != "variant":
                raise NotCompilableError("cannot compile this op for lists or optionals")
            return x
        value = self.tensor(x)
        if argument.type == "variant" and value.dtype == dtypes.VARIANT:
            raise NotCompilableError(f"cannot tell at compile time what {argument.name} holds")
        if dtype is not None and value.dtype != dtype:
            found, needed = dtypes.name(value.dtype), dtypes.name(dtype)
            raise InvalidArgumentError(f"{argument.name} is {found}, but must be {needed}")
        if argument.name in definition.sizes:
            return self._sizes(value)
        return self.constant(value) if argument.name in definition.constants else value

    def _sizes(self, value: Value) -> Array:
        """Finds what a size input holds."""
        whole = self._cast_sizes(value)
        return self.constant(value, may_be_open=True) if whole is None else whole

    def _cast_sizes(self, value: Value) -> Array | None:
        """Keeps sizes open through a cast to floats, if that is exact."""
        if isinstance(value, Convert) and value.dtype in dtypes.FLOATS:
            (source,), limit = value.operands, 2 ** int(dtypes.finfo(value.dtype).nmant)
            whole = self.known(source, may_be_open=True)
            if whole is not None and holds_sizes(source, whole) and all(-limit <= x <= limit for x in whole.flat):
                return whole
        return None

    def tensor(self, x: Traced) -> Value:
        if isinstance(x, TracedVariable):
            return x.read()
        if isinstance(x, Stacked):
            return hlo.list_to_tensor(x.items, maximum(self.constants.require(x.length, may_be_open=True).item(), 0))
        if not isinstance(x, Value):
            raise NotCompilableError("cannot compile this use of a list, an optional or a resource")
        return x

    @property
    def node(self) -> Node:
        return self._nodes[-1]

    @property
    def depth(self) -> int:
        return len(self.variables.regions) - 1

    def known(self, value: Value, *, may_be_open: bool = False) -> Array | None:
        contents = self.constants.known(value)
        return None if contents is None or (holds_sizes(value, contents) and not may_be_open) else contents

    def constant(self, value: Value, *, may_be_open: bool = False) -> Array:
        return self.constants.require(value, may_be_open, is_natural=self.node.op in _OF_NATURAL_SIZES)

    def comes_from_data(self, value: Value) -> bool:
        return self.constants.is_left_to_program(value, may_be_open=True)

    def late_size(self, value: Value, likely: Dim, key: Hashable = None) -> Dim:
        if (known := self.known(value, may_be_open=True)) is not None:
            return as_dim(known.item())
        if not self.late.are_allowed and self.constants.follows_from_sizes(value):
            return int(self.constant(value))
        return self.late.define(value, max(hint(likely), 1), key)

    def shared_constant(self, value: Traced) -> Value | None:
        return self.constants.shared(value)

    def embed(self, array: Array, key: Hashable = None) -> Value:
        if array.size <= _LARGEST_LITERAL:
            return hlo.constant(np.asarray(array, order="C"))
        if array.dtype != dtypes.STRING and _is_splat(array):
            return hlo.full(array.shape, array.flat[0], array.dtype)
        if (name := (self.node, key)) not in self.weights:
            weight = hlo.parameter(TensorType(array.dtype, array.shape), weight=True)
            self.weights[name] = weight, np.require(array, requirements=["C", "A"])
            self.constants.define(weight, array)
        return self.weights[name][0]

    @contextmanager
    def region(self) -> Iterator[None]:
        self.variables.enter_region()
        try:
            with self.late.region():
                yield
        finally:
            self.variables.forget(self.variables.leave_region().stored)

    def variable(self) -> ModelVariable:
        return self.variables.handle(self._resources.variable(self.node))

    def table(self, create: Callable[[], Table]) -> TableHandle:
        return self.variables.table(self._resources.table(self.node, create))

    def temporary(self, dtype: DType) -> TemporaryVariable:
        return TemporaryVariable(self.variables, self.node.name, dtype)

    def node_state(self, initial: Callable[[], Array], *, is_random: bool = False) -> ModelVariable:
        state = self.variables.handle(self._resources.node_state(self.node, initial, is_random=is_random))
        state.may_be_pinned = False  # it differs in every request
        return state

    def call(self, callee: Callee, arguments: Sequence[Traced]) -> list[Traced]:
        return self.inline(callee.function, arguments)

    def branch(self, selector: Value, branches: Sequence[Callee], arguments: Sequence[Traced]) -> list[Traced]:
        return control_flow.branch(self, selector, branches, arguments)

    def loop(
        self, condition: Callable[[Sequence[Traced]], Value], body: Callee, state: Sequence[Traced]
    ) -> list[Traced]:
        return control_flow.loop(self, condition, body, state)

    def facts(self, create: Callable[[], Facts]) -> Facts:
        key = tuple(self._nodes)
        if key not in self._facts.of_nodes:
            self._facts.of_nodes[key] = create()
        return cast(Facts, self._facts.of_nodes[key])

    def follow(self, selector: Value) -> bool:
        if self.is_followed() or not self.constants.follows_from_sizes(selector):
            return False
        self._facts.followed.add(tuple(self._nodes))
        return True

    def is_followed(self) -> bool:
        return tuple(self._nodes) in self._facts.followed

    def assume_less(self) -> None:
        """Asks for a trace that stretches late sizes, unless this is one."""
        if not self._facts.stretches:
            self._facts.stretches = True
            self._facts.of_nodes.clear()
            self.symbols.conditions.forget()  # Some follow only from what was assumed.
            self.trace_again()

    def trace_again(self) -> None:
        self._is_stale = True


def _require_within_limits(outputs: Sequence[Traced]) -> None:
    for x in outputs:
        if isinstance(x, Value) and isinstance(type := x.type, TensorType) and type.shape:
            if len(type.shape) > MAX_RANK:
                raise ResourceExhaustedError(f"gives a tensor of {len(type.shape)} axes, but the limit is {MAX_RANK}")
            if type.nbytes > MAX_TENSOR_BYTES:
                raise ResourceExhaustedError(f"gives {type}, but a tensor's limit is {MAX_TENSOR_BYTES >> 30} GiB")


def _is_splat(array: Array) -> bool:
    if not any(array.strides):
        return True
    first = array.flat[:1].tobytes()
    return array.flat[:_LARGEST_LITERAL].tobytes() == first * _LARGEST_LITERAL and array.tobytes() == first * array.size
