"""The registry: each TensorFlow op's signature, and what it means as HLO or as a host kernel."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import Any, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node, missing_attribute, port_ranges
from tensorkiln.limits import MAX_ARGUMENT_LENGTH
from tensorkiln.ops import attribute_kinds
from tensorkiln.ops.attribute_kinds import AttrKind, Attrs, AttrValue, OpFunction
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

Implementation = TypeVar("Implementation", bound=OpFunction)

_NAMED_DTYPES = {dtypes.name(dtype): dtype for dtype in dtypes.ALL | {dtypes.RESOURCE, dtypes.VARIANT}}
# Whichever op has a type attribute of one of these names, it is that of sizes or indices.
_INTEGER_ATTRS = {
    *("Index", "Taxis", "Tblock_shape", "Tcrops", "Tidx", "Tindices", "Tnumsegments", "Tpaddings", "Tseed"),
    *("Tsegmentids", "Tshape", "shape_dtype", "shape_type"),
}
_ARGUMENT = re.compile(r"(\w+): (?:(\w+) \* )?(?:(Ref|list)\()?(\w+)\)?")


@dataclass(frozen=True, slots=True)
class Argument:
    """An input or output: "x: T", "axis: int32", "values: N * T", "ref: Ref(T)" or "args: list(Tin)"."""

    name: str
    type: str  # a dtype's name or an attribute's
    count_attr: str | None
    is_ref: bool
    is_type_list: bool

    @classmethod
    def parse(cls, text: str) -> Argument:
        match = _ARGUMENT.fullmatch(text)
        assert match, text
        name, count, wrapper, type = match.groups()
        return cls(name, type, count, wrapper == "Ref", wrapper == "list")

    @property
    def is_list(self) -> bool:
        return self.is_type_list or self.count_attr is not None

    def count(self, attrs: Attrs) -> int:
        if self.is_type_list:
            return len(_attribute(attrs, self.type))
        return _attribute(attrs, self.count_attr) if self.count_attr else 1

    def dtypes(self, attrs: Attrs) -> list[DType | None]:
        """Returns the dtype of each tensor; None where the node leaves out the attribute."""
        if self.is_type_list:
            return list(_attribute(attrs, self.type))
        return [_NAMED_DTYPES.get(self.type, attrs.get(self.type))] * self.count(attrs)


def _attribute(attrs: Attrs, name: str) -> AttrValue:
    if name not in attrs:
        raise missing_attribute(name)
    return attrs[name]


def _ports(arguments: Sequence[Argument], attrs: Attrs) -> dict[str, range]:
    return port_ranges((argument.name, argument.count(attrs)) for argument in arguments)


@dataclass(eq=False)
class OpDef:
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defaults: Attrs = field(default_factory=dict)
    constraints: Mapping[str, Collection[DType]] = field(default_factory=dict)  # by type attribute
    constants: frozenset[str] = frozenset()  # inputs whose values the lowering needs at compile time
    host_memory: frozenset[str] = frozenset()  # inputs and outputs that stay on the host, whatever the device
    shape_only: frozenset[str] = frozenset()  # inputs of which only the shape matters
    sizes: frozenset[str] = frozenset()  # those of `constants` that may arrive as object arrays, which hold open sizes
    stateful: bool = False
    broadcasts: bool = False  # all its inputs against each other
    cpu_only: bool = False  # its lowering needs routines or late sizes, which no GPU has
    lower: OpFunction | None = None
    lower_late: OpFunction | None = None  # for when some of `constants` come from data
    host: OpFunction | None = None
    result_shapes: OpFunction | None = None  # with this rule, a program can call `host`
    needs_host: Callable[[Attrs], bool] | None = None  # tells for which attributes `lower` will not do
    verify: Callable[[Attrs], None] | None = None  # raises for attributes with which no engine could run it
    is_repeatable: bool = False  # though it is stateful, running `host` again changes nothing
    libraries: tuple[str, ...] = ()  # the optional ones that `lower` or `host` imports
    names_resource: bool = False  # its handles are strings, so that a program can carry them to `host`
    modules: list[str] = field(default_factory=list)  # those under `ops` that register its parts, its declarer first

    @cached_property
    def argument_attrs(self) -> dict[str, AttrKind]:
        """Returns the attributes that give the dtypes and the lengths of inputs and outputs."""
        arguments = self.inputs + self.outputs
        types = {x.type: AttrKind("type", x.is_type_list) for x in arguments if x.type not in _NAMED_DTYPES}
        return types | {x.count_attr: AttrKind("int") for x in arguments if x.count_attr}

    @cached_property
    def attr_kinds(self) -> dict[str, AttrKind]:
        constrained = dict.fromkeys(self.constraints, AttrKind("type"))
        return constrained | attribute_kinds.infer(self.defaults, self.lower, self.host) | self.argument_attrs

    def lowers(self, attrs: Attrs) -> bool:
        """Tells whether there is a lowering for these attributes."""
        return self.lower is not None and not (self.needs_host and self.needs_host(attrs))

    def prefers_host(self, attrs: Attrs) -> bool:
        """Tells whether the executor runs the host kernel."""
        return self.host is not None and not (self.needs_host and self.lowers(attrs))

    def check_attrs(self, attrs: Attrs) -> None:
        """Refuses an attribute of the wrong kind. Newer writers add attributes, so unknown ones pass."""
        kinds = self.attr_kinds
        for name, value in attrs.items():
            if name in kinds:
                attribute_kinds.check(name, value, kinds[name])
                if type(value) is int and name in self.argument_attrs and not 0 <= value <= MAX_ARGUMENT_LENGTH:
                    raise InvalidArgumentError(f"{name} is {value}, but must be from 0 to {MAX_ARGUMENT_LENGTH}")

    def input_ports(self, attrs: Attrs) -> dict[str, range]:
        return _ports(self.inputs, attrs)

    def output_ports(self, attrs: Attrs) -> dict[str, range]:
        return _ports(self.outputs, attrs)

    def typed_inputs(self, attrs: Attrs) -> list[tuple[Argument, DType | None]]:
        """Returns, for each input port, the argument that it belongs to and its dtype."""
        return [(argument, dtype) for argument in self.inputs for dtype in argument.dtypes(attrs)]

    def input_dtypes(self, attrs: Attrs) -> list[DType | None]:
        return [dtype for _, dtype in self.typed_inputs(attrs)]

    def output_dtypes(self, attrs: Attrs) -> list[DType | None]:
        return [dtype for argument in self.outputs for dtype in argument.dtypes(attrs)]

    def carried_dtypes(self, attrs: Attrs) -> list[DType | None]:
        return [dtypes.RESOURCE if a.is_ref else dtype for a in self.outputs for dtype in a.dtypes(attrs)]

    def dtype_in_call(self, dtype: DType | None) -> DType | None:
        """Returns the dtype that an input or output has in a program that calls the host kernel."""
        return dtypes.STRING if self.names_resource and dtype == dtypes.RESOURCE else dtype

    def constant_ports(self, attrs: Attrs) -> list[int]:
        if not self.constants:
            return []
        return [port for name, ports in self.input_ports(attrs).items() if name in self.constants for port in ports]

    def check_types(self, attrs: Attrs) -> None:
        for name, allowed in self.constraints.items():
            found = attrs.get(name, [])
            for dtype in found if isinstance(found, list) else [found]:
                if dtype not in allowed:
                    needed = ", ".join(sorted(map(dtypes.name, allowed)))
                    raise InvalidArgumentError(f"{name} is {dtypes.name(dtype)}, but must be one of {needed}")

    def invoke(self, function: OpFunction, node: Node, inputs: Sequence[object], context: object) -> list[Any]:
        """Calls `lower` or `host` on one value for each input port, and returns one for each output port."""
        self.check_types(node.attrs)
        ports = self.input_ports(node.attrs).values()
        if (needed := sum(map(len, ports))) != len(inputs):
            raise InvalidArgumentError(f"has {len(inputs)} inputs, but needs {needed}")
        grouped = [list(inputs[p.start : p.stop]) if a.is_list else inputs[p.start] for a, p in zip(self.inputs, ports)]
        names = attribute_kinds.keyword_names(function)
        optional = (function.__kwdefaults__ if names else None) or {}
        keywords = {
            name: context if name == "context" else _attribute(node.attrs, name)
            for name in names
            if name in node.attrs or name == "context" or name not in optional
        }
        returned: Any = function(*grouped, **keywords)
        results = [returned] if len(self.outputs) == 1 else returned or ()
        return [x for a, result in zip(self.outputs, results, strict=True) for x in (result if a.is_list else [result])]


class Signature:
    """An op's arguments and attributes, or a part of them that several ops share.

    It adds to the `shared` signatures. `attrs` holds the defaults, and any other keyword gives the dtypes that a type
    attribute may have. `OpDef` explains the rest.
    """

    def __init__(
        self,
        *shared: Signature,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        attrs: Mapping[str, object] | None = None,
        constants: Collection[str] = (),
        host_memory: Collection[str] = (),
        shape_only: Collection[str] = (),
        sizes: Collection[str] = (),
        stateful: bool = False,
        broadcasts: bool = False,
        **constraints: Collection[DType],
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.attrs: Mapping[str, object] = attrs or {}
        self.constraints: Mapping[str, Collection[DType]] = constraints
        self.constants, self.host_memory = frozenset(constants), frozenset(host_memory)
        self.shape_only, self.stateful = frozenset(shape_only), stateful
        self.sizes, self.broadcasts = frozenset(sizes), broadcasts
        for part in reversed(shared):
            self.inputs, self.outputs = part.inputs + self.inputs, part.outputs + self.outputs
            self.attrs, self.constraints = {**part.attrs, **self.attrs}, {**part.constraints, **self.constraints}
            self.constants |= part.constants
            self.host_memory |= part.host_memory
            self.shape_only |= part.shape_only
            self.sizes |= part.sizes
            self.stateful |= part.stateful
            self.broadcasts |= part.broadcasts

    @classmethod
    def constraining(cls, type_attr: str, allowed: Collection[DType]) -> Signature:
        """Restricts a type attribute whose name is computed."""
        signature = cls()
        signature.constraints = {type_attr: allowed}
        return signature


OPS: dict[str, OpDef] = {}
_declared: dict[str, set[str]] = {}  # for each module, the ops that its latest import has declared


class Registrar(ABC):
    """Registers the ops of one module, which passes its `__name__` before it declares any."""

    def __init__(self, module: str) -> None:
        self._module = module.removeprefix(f"{__package__}.")
        # A module runs again if Ctrl-C cut its import short, and then declares its ops again.
        _declared[self._module] = set()

    def __call__(
        self,
        name: str,
        *shared: Signature,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        attrs: Mapping[str, object] | None = None,
        constants: Collection[str] = (),
        host_memory: Collection[str] = (),
        shape_only: Collection[str] = (),
        sizes: Collection[str] = (),
        stateful: bool = False,
        broadcasts: bool = False,
        **constraints: Collection[DType],
    ) -> Callable[[Implementation], Implementation]:
        """Returns a decorator that registers a function. Give it `Signature`'s arguments for a new op."""

        def register(function: Implementation) -> Implementation:
            if shared or inputs or outputs or attrs or stateful:
                signature = Signature(
                    *shared,
                    inputs=inputs,
                    outputs=outputs,
                    attrs=attrs,
                    constants=constants,
                    host_memory=host_memory,
                    shape_only=shape_only,
                    sizes=sizes,
                    stateful=stateful,
                    broadcasts=broadcasts,
                    **constraints,
                )
                self.declare(name, signature)
            definition = OPS[name]
            self._attach(definition, function)
            if self._module not in definition.modules:
                definition.modules.append(self._module)
            return function

        return register

    def needs(self, library: str, *names: str) -> None:
        """Notes that these ops import one of the optional `libraries`, so that `inspect` can tell if it is missing."""
        for definition in map(OPS.__getitem__, names):
            definition.libraries += (library,)

    def declare(self, name: str, signature: Signature) -> None:
        """Registers an op that has no lowering or kernel yet."""
        declared = _declared[self._module]
        assert name not in OPS or (OPS[name].modules[0] == self._module and name not in declared), f"two ops are {name}"
        declared.add(name)
        inputs = tuple(map(Argument.parse, signature.inputs))
        integers = {x.type: dtypes.INDICES | {dtypes.I16} for x in inputs if x.type in _INTEGER_ATTRS}
        OPS[name] = OpDef(
            name,
            inputs,
            tuple(map(Argument.parse, signature.outputs)),
            signature.attrs,
            {**integers, **signature.constraints},
            signature.constants,
            signature.host_memory | signature.constants,
            signature.shape_only,
            signature.sizes,
            signature.stateful,
            signature.broadcasts,
            modules=[self._module],
        )

    @abstractmethod
    def _attach(self, definition: OpDef, function: OpFunction) -> None: ...


class Lowerings(Registrar):
    """Registers lowerings to HLO: `op = Lowerings(__name__)`, and then `@op("Relu", inputs=...)`.

    A lowering takes one positional argument for each input: an HLO value, a list of them for a list input, or
    NumPy arrays for an input in `constants`. Its keyword-only parameters receive the attributes of those names,
    and `context` a `LoweringContext`. It returns its one output, or a tuple with an item for each.
    """

    def __init__(self, module: str, *, cpu_only: bool = False) -> None:
        super().__init__(module)
        self._cpu_only = cpu_only

    def verifier(self, name: str) -> Callable[[Callable[[Attrs], None]], Callable[[Attrs], None]]:
        """Returns a decorator that registers a check of an op's attributes, which is made before any lowering."""

        def register(verify: Callable[[Attrs], None]) -> Callable[[Attrs], None]:
            OPS[name].verify = verify
            return verify

        return register

    def _attach(self, definition: OpDef, function: OpFunction) -> None:
        definition.lower, definition.cpu_only = function, self._cpu_only


class LateLowerings(Registrar):
    """Registers an op's second lowering, for when its `constants` come from data. It takes all inputs as HLO values."""

    def _attach(self, definition: OpDef, function: OpFunction) -> None:
        definition.lower_late = function


class HostKernels(Registrar):
    """Registers host kernels, which are like lowerings but work on `HostValue`s and take a `HostContext`.

    A kernel must not write to its inputs. Where an op has both, the executor uses it and the compiler the lowering,
    unless `shapes` says when it is needed.
    """

    def shapes(
        self,
        *names: str,
        when: Callable[[Attrs], bool] | None = None,
        is_repeatable: bool = False,
        names_resource: bool = False,
    ) -> Callable[[Implementation], Implementation]:
        """Returns a decorator that registers a rule as `shape_rules` describes, which makes these ops host calls.

        An op that has a lowering too needs `when`, which tells the attributes for which only the host kernel will do.
        """

        def register(rule: Implementation) -> Implementation:
            for definition in map(OPS.__getitem__, names):
                definition.result_shapes, definition.needs_host, definition.is_repeatable = rule, when, is_repeatable
                definition.names_resource = names_resource
            return rule

        return register

    def _attach(self, definition: OpDef, function: OpFunction) -> None:
        definition.host = function
