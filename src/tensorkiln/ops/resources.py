"""What flows between nodes in the executor, and the state that lasts between requests."""

from __future__ import annotations

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.device_arrays import Tensor
from tensorkiln.dtypes import I64, VARIANT, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node, partial_shape
from tensorkiln.hlo.table_layout import Block, Column, build
from tensorkiln.hlo.types import PartialShape
from tensorkiln.support.buffers import aligned_copy
from tensorkiln.support.locks import Lock, StateLock
from tensorkiln.support.records import dataclass

_Kind = TypeVar("_Kind")


class Resource:
    """An object with state, such as a variable or a table. In the executor, a resource or Ref tensor is the object."""


class Store(Resource, ABC):
    """A resource that holds tensors in Python, such as a queue or an accumulator."""

    def __init__(self) -> None:
        self.lock = Lock()

    @abstractmethod
    def contents(self) -> list[object]:
        """Lists the arrays and plain values that make up its state, or nothing if it is as it was made."""


class Variant:
    """A list, an optional or a map in the executor. To other ops, it is a scalar."""

    dtype: ClassVar[DType] = VARIANT
    shape: ClassVar[tuple[()]] = ()


# What an edge carries in the executor.
HostValue: TypeAlias = Tensor | Variant | Resource


@dataclass(eq=False)
class Variable(Resource):
    """A resource variable or a TF1 reference variable."""

    name: str
    dtype: DType
    # C-contiguous and owned by the variable, since compiled code updates it in place. None until it is assigned.
    value: Tensor | None = None
    version: int = 0  # grows with every write, so that what was prepared from the value can be redone
    starts_at_random: bool = False  # any bits will do, and no two loads or processes should have the same
    declared_shape: PartialShape = ()  # Programs leave open the sizes that this does. By default there are none.

    def assign(self, value: Tensor | None) -> None:
        """Takes `value` over: nobody else may keep it."""
        self.value = value
        self.version += 1

    def duplicate(self, value: Array) -> Array:
        """Copies a value of this variable, so that a program can write to one and leave the other alone."""
        return aligned_copy(value)


class TableContents(Variable):
    """Holds the cell of a hash table. No op gets it as a handle, since it holds an address."""

    def duplicate(self, value: Array) -> Array:
        return Block(value).copy()


class DenseOptions(NamedTuple):
    """Of a table that checkpoints hold as the buckets of TensorFlow's open-addressed table, unused ones included."""

    empty_key: Array
    deleted_key: Array
    initial_buckets: int
    max_load: float


@dataclass(eq=False)
class Table(Resource):
    """A lookup table. Programs read and write its contents as they do a variable."""

    name: str
    key_dtype: DType
    value_dtype: DType
    key_shape: tuple[int, ...] = ()
    value_shape: tuple[int, ...] = ()
    is_static: bool = False  # It is filled once, and its contents have no value before that.
    dense: DenseOptions | None = None

    def __post_init__(self) -> None:
        self.key = Column(self.key_dtype, math.prod(self.key_shape))
        self.value = Column(self.value_dtype, math.prod(self.value_shape))
        # What has an open shape is no weight, so a write to it does not have the other weights prepared again.
        self.contents = TableContents(self.name, I64, declared_shape=() if self.is_static else None)
        self.clear()

    def clear(self) -> None:
        self.contents.assign(
            None if self.is_static else build([], self.dense.initial_buckets if self.dense else 0).cell
        )

    def require_dtypes(self, key_dtype: DType, value_dtype: DType) -> None:
        if (key_dtype, value_dtype) != (self.key_dtype, self.value_dtype):
            raise InvalidArgumentError(
                f"the table maps {dtypes.name(self.key_dtype)} to {dtypes.name(self.value_dtype)}, "
                f"not {dtypes.name(key_dtype)} to {dtypes.name(value_dtype)}"
            )


class Resources:
    """A model's variables, tables and per-node state."""

    def __init__(self) -> None:
        self.items: dict[Hashable, Any] = {}  # whoever makes a key knows the type of its item
        self.lock = StateLock()
        self.critical_section = Lock()  # A request that locks any mutex holds this until it ends.
        self.hold: Callable[[Array], Tensor] | None = None  # copies an array to the model's GPU, if it has one
        # For each program that is running without the lock, the variables whose arrays it reads.
        self.being_read: list[tuple[Variable, ...]] = []
        _all.add(self)

    def get(self, key: Hashable, create: Callable[[], _Kind]) -> _Kind:
        if (resource := self.items.get(key)) is None:
            resource = self.items.setdefault(key, create())
        return resource

    def named_by(self, node: Node, kind: type[_Kind], create: Callable[[], _Kind]) -> _Kind:
        """Returns the resource that the container and shared_name of a node such as VarHandleOp identify."""
        resource = self.get(shared_key(node), create)
        if not isinstance(resource, kind):
            raise InvalidArgumentError(f"{resource_name(node)!r} is already another kind of resource", node=node)
        return resource

    def variable(self, node: Node) -> Variable:
        """Returns the variable of a VarHandleOp, VariableV2 or Variable node."""
        shape = partial_shape(node.attrs.get("shape", ()))
        return self.named_by(
            node, Variable, lambda: Variable(resource_name(node), node.attrs["dtype"], declared_shape=shape)
        )

    def node_state(self, node: Node, initial: Callable[[], Array], *, is_random: bool = False) -> Variable:
        """Returns a hidden variable that belongs to a node, such as the position of its random stream."""

        def create() -> Variable:
            value = np.array(initial(), order="C")
            return Variable(node.name, value.dtype, value, starts_at_random=is_random)

        # Pruning and clustering copy a node, but every copy shares its attributes.
        return self.get(("state", node.name, id(node.attrs)), create)

    def table(self, node: Node, create: Callable[[], Table]) -> Table:
        table = self.named_by(node, Table, create)
        # Stored programs find the contents by this key, so it says all that their code assumes of the layout.
        layout = repr((table.key, table.value, table.is_static, table.dense))
        self.get((*shared_key(node), layout), lambda: table.contents)
        return table

    def unseeded_streams(self) -> list[Variable]:
        return [item for item in self.items.copy().values() if isinstance(item, Variable) and item.starts_at_random]


def resource_as(kind: type[_Kind], handle: object) -> _Kind:
    if not isinstance(handle, kind):
        raise InvalidArgumentError("the handle refers to another kind of resource")
    return handle


def resource_name(node: Node) -> str:
    return node.attrs.get("shared_name") or node.name


def shared_key(node: Node) -> tuple[str, str]:
    return node.attrs.get("container", ""), resource_name(node)


def _after_fork() -> None:
    """Resets a forked child, which has none of the reading threads and must not repeat its parent's random numbers."""
    for resources in _all:
        resources.being_read.clear()
        for stream in resources.unseeded_streams():
            assert stream.value is not None
            bits = bytearray(os.urandom(stream.value.nbytes))
            stream.assign(np.frombuffer(bits, stream.dtype).reshape(stream.value.shape))


_all: weakref.WeakSet[Resources] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
