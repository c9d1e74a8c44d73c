"""The registry: each TensorFlow op's signature, and what it means as HLO or as a host kernel."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node, missing_attribute, port_ranges
from tensorkiln.limits import MAX_ARGUMENT_LENGTH
from tensorkiln.ops import attribute_kinds
from tensorkiln.ops.attribute_kinds import Kind
from tensorkiln.support.locks import cached_property

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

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

    def count(self, attrs: Mapping[str, Any]) -> int:
        if self.is_type_list:
            return len(_attribute(attrs, self.type))
        return _attribute(attrs, self.count_attr) if self.count_attr else 1

    def dtypes(self, attrs: Mapping[str, Any]) -> list[DType | None]:
        """The dtype of each tensor; None where the node leaves out the attribute."""
        if self.is_type_list:
            return list(_attribute(attrs, self.type))
        return [_NAMED_DTYPES.get(self.type, attrs.get(self.type))] * self.count(attrs)


def _attribute(attrs: Mapping[str, Any], name: str) -> Any:
    if name not in attrs:
        raise missing_attribute(name)
    return attrs[name]


def _ports(arguments: Sequence[Argument], attrs: Mapping[str, Any]) -> dict[str, range]:
    return port_ranges((argument.name, argument.count(attrs)) for argument in arguments)


@dataclass(eq=False)
class OpDef:
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    constraints: Mapping[str, Collection[DType]] = field(default_factory=dict)  # by type attribute
    constants: frozenset[str] = frozenset()  # inputs whose values the lowering needs at compile time
    host_memory: frozenset[str] = frozenset()  # inputs and outputs that stay on the host, whatever the device
    shape_only: frozenset[str] = frozenset()  # inputs of which only the shape matters
    stateful: bool = False
    lower: Callable[..., Any] | None = None
    host: Callable[..., Any] | None = None
    families: list[str] = field(default_factory=list)  # the modules under `ops` that register its parts

    @cached_property
    def argument_attrs(self) -> dict[str, Kind]:
        """The attributes that give the dtypes and the lengths of inputs and outputs."""
        arguments = self.inputs + self.outputs
        types = {x.type: Kind("type", x.is_type_list) for x in arguments if x.type not in _NAMED_DTYPES}
        return types | {x.count_attr: Kind("int") for x in arguments if x.count_attr}

    @cached_property
    def attr_kinds(self) -> dict[str, Kind]:
        constrained = dict.fromkeys(self.constraints, Kind("type"))
        return constrained | attribute_kinds.infer(self.defaults, self.lower, self.host) | self.argument_attrs

    def check_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Refuses an attribute of the wrong kind. Newer writers add attributes, so unknown ones pass."""
        kinds = self.attr_kinds
        for name, value in attrs.items():
            if name in kinds:
                attribute_kinds.check(name, value, kinds[name])
                if type(value) is int and name in self.argument_attrs and not 0 <= value <= MAX_ARGUMENT_LENGTH:
                    raise InvalidArgumentError(f"{name} is {value}, but must be from 0 to {MAX_ARGUMENT_LENGTH}")

    def input_ports(self, attrs: Mapping[str, Any]) -> dict[str, range]:
        return _ports(self.inputs, attrs)

    def output_ports(self, attrs: Mapping[str, Any]) -> dict[str, range]:
        return _ports(self.outputs, attrs)

    def typed_inputs(self, attrs: Mapping[str, Any]) -> list[tuple[Argument, DType | None]]:
        """For each input port, the argument that it belongs to and its dtype."""
        return [(argument, dtype) for argument in self.inputs for dtype in argument.dtypes(attrs)]

    def input_dtypes(self, attrs: Mapping[str, Any]) -> list[DType | None]:
        return [dtype for _, dtype in self.typed_inputs(attrs)]

    def output_dtypes(self, attrs: Mapping[str, Any]) -> list[DType | None]:
        return [dtype for argument in self.outputs for dtype in argument.dtypes(attrs)]

    def carried_dtypes(self, attrs: Mapping[str, Any]) -> list[DType | None]:
        return [dtypes.RESOURCE if a.is_ref else dtype for a in self.outputs for dtype in a.dtypes(attrs)]

    def constant_ports(self, attrs: Mapping[str, Any]) -> list[int]:
        if not self.constants:
            return []
        return [port for name, ports in self.input_ports(attrs).items() if name in self.constants for port in ports]

    def check_types(self, attrs: Mapping[str, Any]) -> None:
        for name, allowed in self.constraints.items():
            found = attrs.get(name, [])
            for dtype in found if isinstance(found, list) else [found]:
                if dtype not in allowed:
                    needed = ", ".join(sorted(map(dtypes.name, allowed)))
                    raise InvalidArgumentError(f"{name} is {dtypes.name(dtype)}, but must be one of {needed}")

    def invoke(self, function: Callable[..., Any], node: Node, inputs: Sequence[Any], context: object) -> list[Any]:
        """Calls `lower` or `host` on one value for each input port, and returns one for each output port."""
        self.check_types(node.attrs)
        ports = self.input_ports(node.attrs).values()
        if (needed := sum(map(len, ports))) != len(inputs):
            raise InvalidArgumentError(f"has {len(inputs)} inputs, but needs {needed}")
        grouped = [list(inputs[p.start : p.stop]) if a.is_list else inputs[p.start] for a, p in zip(self.inputs, ports)]
        optional = function.__kwdefaults__ or {}
        keywords = {
            name: context if name == "context" else _attribute(node.attrs, name)
            for name in attribute_kinds.keyword_names(function)
            if name in node.attrs or name == "context" or name not in optional
        }
        returned = function(*grouped, **keywords)
        results = [returned] if len(self.outputs) == 1 else returned or ()
        return [x for a, result in zip(self.outputs, results, strict=True) for x in (result if a.is_list else [result])]


OPS: dict[str, OpDef] = {}
_declarers: dict[str, dict[str, Any]] = {}  # the globals of the module that declared each op


def declare(
    name: str,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Mapping[str, Any] | None = None,
    constants: Collection[str] = (),
    host_memory: Collection[str] = (),
    shape_only: Collection[str] = (),
    stateful: bool = False,
    **constraints: Collection[DType],
) -> OpDef:
    """Registers a signature. `attrs` holds the defaults; other keywords give the dtypes of a type attribute."""
    module, earlier = _importing(), _declarers.get(name)
    # A module runs again, with new globals, if Ctrl-C cut its import short.
    assert not earlier or (earlier is not module and earlier["__name__"] == module["__name__"]), f"two ops are {name}"
    _declarers[name] = module
    taken = tuple(map(Argument.parse, inputs))
    constraints = {x.type: dtypes.INDICES | {dtypes.I16} for x in taken if x.type in _INTEGER_ATTRS} | constraints
    OPS[name] = OpDef(
        name,
        taken,
        tuple(map(Argument.parse, outputs)),
        attrs or {},
        constraints,
        frozenset(constants),
        frozenset({*host_memory, *constants}),
        frozenset(shape_only),
        stateful,
    )
    _note_family(OPS[name])
    return OPS[name]


def _importing() -> dict[str, Any]:
    """The globals of the module that is being imported, whichever helpers it registers its ops through."""
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals


def _note_family(definition: OpDef) -> None:
    if (family := _importing()["__name__"].removeprefix(f"{__package__}.")) not in definition.families:
        definition.families.append(family)


def _implementing(role: str, name: str, signature: dict[str, Any]) -> Callable[[Implementation], Implementation]:
    def register(function: Implementation) -> Implementation:
        setattr(declare(name, **signature) if signature else OPS[name], role, function)
        _note_family(OPS[name])
        return function

    return register


def op(name: str, **signature: Any) -> Callable[[Implementation], Implementation]:
    """Registers a lowering to HLO, with `declare`'s arguments unless the op is already declared.

    The function takes one positional argument for each input: an HLO value, a list of them for a list input, or
    NumPy arrays for an input in `constants`. Its keyword-only parameters receive the attributes of those names,
    and `context` a `LoweringContext`. It returns its one output, or a tuple with an item for each.
    """
    return _implementing("lower", name, signature)


def host_op(name: str, **signature: Any) -> Callable[[Implementation], Implementation]:
    """Registers a host kernel: as `op`, but on NumPy arrays and live resources, and with a `HostContext`.

    It must not write to its inputs. Where an op has both, the executor uses this one and the compiler the lowering.
    """
    return _implementing("host", name, signature)
