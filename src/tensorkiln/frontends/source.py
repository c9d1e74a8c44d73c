"""What every front end makes of a model's files, whatever their format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensorkiln import ops
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import NotFoundError, OpError, UnimplementedError, nearest
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.frontends.state import NamedVariable, SavedState, SavePlan, SetupStep
from tensorkiln.graph.nodes import Endpoint, Function, Node, parse_endpoint
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.frontends.functions import SavedFunction


@dataclass(frozen=True)
class NamedTensor:
    """An input or output of a signature."""

    name: str
    spec: TensorSpec
    takes_any_shape: bool = False  # whatever the graph declares, as a feed does in TensorFlow's C++ session


@dataclass(frozen=True)
class SignatureSpec:
    """A signature's tensors by key, and the values of the inputs that may be left out."""

    inputs: Mapping[str, NamedTensor]
    outputs: Mapping[str, NamedTensor]
    defaults: Mapping[str, Array]
    call: str | None = None  # for a trace of a function, the node that `Source.including` adds to run it


class ModelCall(NamedTuple):
    """What `model(...)` stands for: a call of a signature."""

    signature: str
    inputs: Mapping[str, object]
    result: Callable[[Mapping[str, Array]], object]  # arranges the signature's outputs as the model returns them


@dataclass(frozen=True)
class Source(ABC):
    """A model's graph and signatures. A front end's subclass says where the state comes from and how it is saved."""

    path: Path  # the file that holds the graph
    format: str  # as `inspect` names it
    nodes: Mapping[str, Node]  # A node may be converted, and found malformed, only when it is looked up.
    node_ops: Mapping[str, str]  # each node's op, which is known without converting the node
    signatures: Mapping[str, SignatureSpec]
    checkpoint: Path | None
    fingerprint: Fingerprint

    @property
    @abstractmethod
    def variables(self) -> Mapping[str, NamedVariable]:
        """The graph's variables, by the names that a checkpoint has for them."""

    @abstractmethod
    def read_assets(self) -> Assets:
        """Reads the files that the model's ops are known to need."""

    @abstractmethod
    def read_state(self) -> SavedState | None:
        """Opens the checkpoint. Returns None if there is nothing to restore."""

    @abstractmethod
    def initializer(self) -> SetupStep | None:
        """Returns what must run once the checkpoint is restored."""

    @abstractmethod
    def initializer_nodes(self) -> list[str]:
        """Names the nodes that `initializer` stands for, without checking that they can run."""

    @abstractmethod
    def plan_save(self) -> SavePlan:
        """Works out what a checkpoint of this model holds. Raises if it cannot be saved."""

    @abstractmethod
    def saver_nodes(self) -> Collection[str]:
        """Names the nodes that the graph's own saving and restoring use."""

    @abstractmethod
    def separate_checkpoint(self) -> Path | None:
        """Returns the checkpoint if reading `path` alone might find another one."""

    def model_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ModelCall:
        """Matches the arguments of `model(...)`, for a model that has no function `__call__`."""
        hint = "call one of `model.signatures`" + " or `model.functions`" * bool(self.functions)
        raise UnimplementedError(f"this {self.format} has no `__call__`", hint=hint)

    @property
    def functions(self) -> Mapping[str, SavedFunction]:
        """The functions that can be called besides the signatures, by their attribute paths."""
        return {}

    def including(self, signature: SignatureSpec) -> Source:
        """Returns this source, with any further nodes that the tensors of `signature` need."""
        return self

    @property
    def graph(self) -> Function:
        return Function("graph", self.nodes)

    def nodes_of(self, op_names: Collection[str]) -> list[Node]:
        return [self.nodes[name] for name, op in self.node_ops.items() if op in op_names]

    def node(self, name: str) -> Node:
        """Finds the node for a name that the user gave, with or without a port."""
        if (node := self.nodes.get(parse_endpoint(name).node)) is None:
            raise NotFoundError(f"the graph has no tensor or op {name!r}", hint=nearest(name, self.nodes))
        return node

    def output_count(self, name: str) -> int | None:
        """Counts a node's outputs. Returns None if its op is not supported."""
        node = self.node(name)
        definition = ops.lookup(node.op)
        try:
            return sum(map(len, definition.output_ports(node.attrs).values())) if definition else None
        except OpError as error:
            raise error.blame(node) from None

    def tensor(self, name: str) -> Endpoint:
        """Finds the tensor for a name that the user gave."""
        endpoint, count = parse_endpoint(name), self.output_count(name)
        if count is not None and endpoint.port >= count:
            raise NotFoundError(f"there is no tensor {name!r}: the number of outputs is {count}", node=self.node(name))
        return Endpoint(self.node(name).name, endpoint.port)  # a plain `str`, whatever the user's was

    def output_dtype(self, tensor: Endpoint) -> DType | None:
        """Returns a tensor's dtype, or None if its op is not supported."""
        node = self.nodes[tensor.node]
        definition = ops.lookup(node.op)
        return definition.output_dtypes(node.attrs)[tensor.port] if definition else None
