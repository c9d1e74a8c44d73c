"""TensorFlow graphs and functions as plain, immutable data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.types import PartialShape
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

# The op of the nodes that stand for a function's arguments and for a request's feeds.
ARGUMENT = "_Arg"
PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
FEEDABLE = PLACEHOLDERS | {"PlaceholderWithDefault"}  # the ops that are there to be fed
REFERENCE_VARIABLES = frozenset({"Variable", "VariableV2"})
VARIABLES = REFERENCE_VARIABLES | {"VarHandleOp"}
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
# The attribute with a PartialShape for each output. Only feeds and nodes that may run on the host have it.
OUTPUT_SHAPES = "_output_shapes"
# The attribute with a dtype for each output. Only a node has it whose op the file describes, and the registry lacks.
OUTPUT_DTYPES = "_output_dtypes"
# A checkpoint tells quantized dtypes from plain ones. So the ops whose tensors go to one keep, in this attribute,
# TensorFlow's number for each dtype that is quantized.
QUANTIZED = "_quantized"
# The attribute with the name of what is taken to be the only output, or list of them, of an op that nothing describes.
ASSUMED_OUTPUT = "_assumed_output"

# An attribute's value. Its type depends on the op and on the attribute's name; `Node` lists the possible ones.
AttrValue: TypeAlias = Any


class Endpoint(NamedTuple):
    """One output of a node: what TensorFlow calls a tensor name."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


def parse_endpoint(name: str) -> Endpoint:
    """Reads "node:1", or "node" for its first output."""
    node, colon, port = name.rpartition(":")
    return Endpoint(node, int(port)) if colon and port.isdecimal() and len(port) < 10 else Endpoint(name)


def partial_shape(attribute: object) -> PartialShape:
    """Converts a shape attribute, in which -1 is an unknown size."""
    return tuple(None if size < 0 else size for size in attribute) if isinstance(attribute, tuple) else None


def missing_attribute(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the attribute {name!r} is missing")


class Attributes(dict[str, AttrValue]):
    """The attributes of a node from a file. Looking up a missing one raises InvalidArgumentError."""

    __slots__ = ()

    def __missing__(self, name: str) -> NoReturn:
        raise missing_attribute(name)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An op in a graph. `attrs` has the registry's defaults filled in, and holds Python values:

    bool, int, float, `str` (UTF-8 with surrogateescape), a NumPy dtype, a read-only array for a tensor, a tuple
    for a shape (-1 is an unknown size, None an unknown rank), a `Callee` for a function, or a list of these.
    A StableHLO module is an `Artifact`.
    """

    name: str
    op: str
    inputs: tuple[Endpoint, ...] = ()
    controls: tuple[str, ...] = ()
    attrs: Mapping[str, AttrValue] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Function:
    """A graph with arguments and results: a library function, a pruned request, a cluster or a loop's body."""

    name: str
    nodes: Mapping[str, Node]
    arguments: tuple[str, ...] = ()  # names of ARGUMENT nodes
    results: tuple[Endpoint, ...] = ()
    targets: tuple[str, ...] = ()  # nodes that must run even if no result needs them
    # Higher layers' cached analyses, by type. They live here because a cache elsewhere could keep the function alive.
    analyses: dict[type, Any] = field(default_factory=dict, init=False, repr=False)


@dataclass(eq=False, repr=False)
class Callee:
    """The value of a function attribute. Saved libraries are mostly unused, so a body is read when it is needed."""

    name: str
    read: Callable[[], Function]

    @cached_property
    def function(self) -> Function:
        return self.read()

    @classmethod
    def of(cls, function: Function) -> Callee:
        return cls(function.name, lambda: function)


def callees_of(node: Node) -> list[Callee]:
    return [callee for attribute in node.attrs.values() for callee in callees_in(attribute)]


def callees_in(attribute: object) -> list[Callee]:
    if isinstance(attribute, list):
        return attribute if attribute and isinstance(attribute[0], Callee) else []
    return [attribute] if isinstance(attribute, Callee) else []


def port_ranges(counts: Iterable[tuple[str, int]]) -> dict[str, range]:
    """Assigns ports to named inputs or outputs, given how many tensors each has."""
    ports, start = {}, 0
    for name, count in counts:
        ports[name] = range(start, start + count)
        start += count
    return ports


class OpSignature(Protocol):
    """What graph analyses need to know of an op."""

    @property
    def defaults(self) -> Mapping[str, AttrValue]: ...

    @property
    def stateful(self) -> bool: ...

    @property
    def host(self) -> object:
        """Returns the op's host kernel, or None."""

    def check_attrs(self, attrs: Mapping[str, AttrValue]) -> None:
        """Raises if an attribute is of the wrong kind."""

    def output_ports(self, attrs: Mapping[str, AttrValue]) -> dict[str, range]:
        """Returns the ports of each named output."""

    def carried_dtypes(self, attrs: Mapping[str, AttrValue]) -> list[DType | None]:
        """Returns the dtype of each output, with RESOURCE for a Ref."""


SignatureLookup = Callable[[str], OpSignature | None]
