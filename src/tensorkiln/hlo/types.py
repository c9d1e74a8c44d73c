"""The types of HLO values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo.sizes import Dim, agree, product
from tensorkiln.support.records import dataclass

Shape: TypeAlias = tuple[Dim, ...]
Axes: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...] | None  # None stands for an unknown size or rank.
Item = TypeVar("Item")

DTYPE_NAMES: dict[DType, str] = {
    dtypes.BOOL: "pred",
    dtypes.BF16: "bf16",
    dtypes.STRING: "string",
    **{d: f"{d.kind.replace('i', 's')}{8 * d.itemsize}" for d in dtypes.NUMBERS - {dtypes.BF16}},
}


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dense, row-major array. A GPU holds no strings, and only the evaluator holds variants."""

    dtype: DType
    shape: Shape = ()

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{DTYPE_NAMES.get(self.dtype) or dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class ListType:
    """A sequence of tensors of one type, whose length is known only at run time. It is a value."""

    element: TensorType

    def __str__(self) -> str:
        return f"list<{self.element}>"


@dataclass(frozen=True, slots=True)
class BoxType(ListType):
    """Holds the bytes of a tensor of any shape. `element` is a string if the tensor's are, and else a byte."""

    def __str__(self) -> str:
        return f"box<{self.element}>"


@dataclass(frozen=True, slots=True)
class RefType:
    """A mutable cell. Two different refs never share storage."""

    content: TensorType | ListType

    def __str__(self) -> str:
        return f"ref<{self.content}>"


@dataclass(frozen=True, slots=True)
class TokenType:
    """A point in the sequence of a computation's effects."""

    def __str__(self) -> str:
        return "token"


@dataclass(frozen=True, slots=True)
class TupleType:
    """The type of an instruction with several results. Only `get` may use it."""

    elements: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


Type: TypeAlias = TensorType | ListType | RefType | TokenType | TupleType
TOKEN = TokenType()


def replaced(items: Iterable[Item], axis: int, *new: Item) -> tuple[Item, ...]:
    """A shape, or whatever else has an item for each axis, with any number of others in place of that at `axis`."""
    old = tuple(items)
    return (*old[:axis], *new, *old[axis + 1 :])


def tensor_type(type: Type) -> TensorType | None:
    """That of a tensor, or of the tensors in a list or ref."""
    type = type.content if isinstance(type, RefType) else type
    type = type.element if isinstance(type, ListType) else type
    return type if isinstance(type, TensorType) else None


def holds(type: Type, *allowed: DType) -> bool:
    """Tells whether a tensor, a list or a ref has elements of one of these dtypes."""
    tensor = tensor_type(type)
    return tensor is not None and tensor.dtype in allowed


def shapes_agree(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(agree, a, b))


def types_agree(a: Type, b: Type) -> bool:
    """Tells whether types that must be equal are, in the sense of `sizes.agree`."""
    if a is b or a == b:
        return True
    match a, b:
        case TensorType(), TensorType():
            return a.dtype == b.dtype and shapes_agree(a.shape, b.shape)
        case (ListType(x), ListType(y)) | (RefType(x), RefType(y)):
            return types_agree(x, y)
    return False


def fits(shape: tuple[int, ...], pattern: PartialShape) -> bool:
    """Tells whether `shape` agrees with all that `pattern` says."""
    if pattern is None or shape == pattern:
        return True
    for size, needed in zip(shape, pattern):  # A loop takes half the time of `all`, and every call comes here.
        if needed is not None and needed != size:
            return False
    return len(shape) == len(pattern)
