"""Instructions and computations, with the few primitives that their operators and their order need.

Instructions are immutable and form a graph through their operands. A computation is whatever its results
and its last token depend on, so dead code vanishes by itself and a pass builds a new computation.

Each primitive is a class. Its fields are its attributes, and `infer` is its shape rule. Every primitive without a
token is total: it cannot fail or touch memory out of bounds, whatever its operands hold. The evaluator is the
definition of what is not said here.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field, fields
from enum import Enum, StrEnum
from typing import ClassVar, NamedTuple, Self, TypeAlias, cast, dataclass_transform

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.sizes import Dim, Size, agree, as_dim, identical, in_order, is_fixed, natural, product
from tensorkiln.hlo.types import (
    TOKEN,
    Axes,
    ListType,
    RefType,
    Shape,
    TensorType,
    TupleType,
    Type,
    shapes_agree,
    types_agree,
)
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass


class Origin(NamedTuple):
    """The node of the user's graph that an instruction comes from."""

    name: str
    op: str


current_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_serials = itertools.count()
# By the names that HLO's text gives them.
PRIMITIVES: dict[str, type[Instruction]] = {}
FUNCTIONS: dict[str, Function] = {}


@contextmanager
def origin(source: Origin | None) -> Iterator[None]:
    """Marks the instructions made inside as coming from `source`."""
    previous = current_origin.set(source)
    try:
        yield
    finally:
        current_origin.reset(previous)


def next_serial() -> int:
    """Gives a number above that of every instruction made so far."""
    return next(_serials)


def need(holds: object, message: str, *values: object) -> None:
    """Raises InvalidArgumentError, because a misfit in a shape rule nearly always comes from the user's graph."""
    if not holds:
        shown = (f"[{', '.join(map(format, v))}]" if isinstance(v, tuple | list) else v for v in values)
        raise InvalidArgumentError(message.format(*shown))


def need_axes(axes: Sequence[int], rank: int) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < rank for axis in axes)
    need(valid, "axes {} must be distinct, increasing and below the rank {}", axes, rank)


def checked_shape(sizes: Shape) -> Shape:
    need(all(in_order(0, size) for size in sizes), "the shape {} has a negative size", sizes)
    return sizes if is_fixed(*sizes) else tuple(map(natural, sizes))


class Direction(StrEnum):
    EQ = "eq"
    NE = "ne"
    LT = "lt"
    LE = "le"
    GT = "gt"
    GE = "ge"


def _operator(name: str, reflected: bool = False) -> Callable[[Instruction, Operand], Instruction]:
    return lambda this, other: FUNCTIONS[name](other, this) if reflected else FUNCTIONS[name](this, other)


def _comparison(direction: Direction) -> Callable[[Instruction, Operand], Instruction]:
    return lambda this, other: Compare(unify(this, other), direction)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Instruction:
    """One operation and the value that it gives. Change its attributes with `dataclasses.replace`.

    The operators broadcast as NumPy's do and accept Python scalars. `==` is identity: use `hlo.equal`.
    """

    operands: tuple[Instruction, ...]
    origin: Origin | None = field(default_factory=current_origin.get, kw_only=True)
    type: Type = field(init=False)
    serial: int = field(init=False)

    attribute_names: ClassVar[tuple[str, ...]] = ()
    primitive_name: ClassVar[str]
    __array_ufunc__ = None  # so that `array * value` comes to __rmul__

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)
        cls.attribute_names = tuple(x.name for x in fields(cls)[len(fields(Instruction)) :])
        cls.primitive_name = re.sub("(?<=.)(?=[A-Z])", "-", cls.__name__).lower()
        PRIMITIVES[cls.primitive_name] = cls

    def __post_init__(self) -> None:
        self.type = self.infer()
        self.serial = next(_serials)

    def infer(self) -> Type:
        """Checks the operands and attributes, and gives the type of the result."""
        raise NotImplementedError

    @property
    def opcode(self) -> str:
        return self.primitive_name

    @property
    def attributes(self) -> dict[str, object]:
        return {name: self.__dict__[name] for name in self.attribute_names}

    @property
    def tensor(self) -> TensorType:
        """The type, where that is known to be a tensor's."""
        return cast(TensorType, self.type)

    @property
    def dtype(self) -> DType:
        return self.type.dtype  # type: ignore[union-attr]

    @property
    def shape(self) -> Shape:
        return self.type.shape  # type: ignore[union-attr]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.tensor.nbytes

    @property
    def element(self) -> TensorType:
        """The type of a list's elements."""
        return cast(ListType, self.type).element

    @property
    def content(self) -> TensorType | ListType:
        """The type of what a ref holds."""
        return cast(RefType, self.type).content

    @property
    def result_types(self) -> tuple[Type, ...]:
        return self.type.elements if isinstance(self.type, TupleType) else (self.type,)

    @property
    def computations(self) -> Sequence[Computation]:
        """The computations among the attributes."""
        return ()

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        """Makes a copy with others in the place of `computations`, and with operands that fit those."""
        return self.with_operands(operands)

    def with_operands(self, operands: Iterable[Value]) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        new.operands, new.serial = tuple(operands), next(_serials)
        # Passes copy all that follows a change, and inferring its type again would take most of their time.
        if [id(x.type) for x in new.operands] != [id(x.type) for x in self.operands]:
            new.type = new.infer()
        return new

    def unpack(self) -> list[Instruction]:
        """Gives the results, however many there are."""
        if isinstance(self.type, TupleType):
            return [Get((self,), i) for i in range(len(self.type.elements))]
        return [self]

    def __repr__(self) -> str:
        return f"<{self.type} {self.opcode} #{self.serial}>"

    def __neg__(self) -> Instruction:
        return FUNCTIONS["negate"](self)

    def __invert__(self) -> Instruction:
        return FUNCTIONS["not"](self)

    def __abs__(self) -> Instruction:
        return FUNCTIONS["abs"](self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shift-left"), _operator("shift-left", True)
    __rshift__, __rrshift__ = _operator("shift-right"), _operator("shift-right", True)
    __lt__, __le__ = _comparison(Direction.LT), _comparison(Direction.LE)
    __gt__, __ge__ = _comparison(Direction.GT), _comparison(Direction.GE)


Value: TypeAlias = Instruction
Literal: TypeAlias = complex | bytes | Size | np.generic | Array | Sequence["Literal"]
# A value, or what becomes a constant of the other operands' dtype.
Operand: TypeAlias = Instruction | Literal


class Parameter(Instruction):
    declared: Type
    weight: bool = False  # it seldom changes between calls

    def infer(self) -> Type:
        return self.declared


class Constant(Instruction):
    value: Array

    def infer(self) -> Type:
        return TensorType(self.value.dtype, self.value.shape)


class Sizes(Instruction):
    """An s64 tensor of fixed shape, whose elements are sizes."""

    values: tuple[Dim, ...]
    sizes: Shape

    def infer(self) -> Type:
        return TensorType(dtypes.I64, self.sizes)


class Get(Instruction):
    """One of an instruction's several results."""

    index: int

    def infer(self) -> Type:
        return self.operands[0].result_types[self.index]


class Token(Instruction):
    """The start of a computation's effects."""

    def infer(self) -> Type:
        return TOKEN


class Effect(Instruction):
    """Takes a token as its first operand, and gives the next one as its first result."""


class Load(Instruction):
    """(token, ref): what the ref holds at that token."""

    def infer(self) -> Type:
        return self.operands[1].content


class Elementwise(Instruction):
    """Has operands of one shape. f16 and bf16 are computed in f32 and rounded.

    Each rounds its own result: ops rely on a multiply and an add never becoming an FMA.
    """


class Cost(Enum):
    SIMPLE = 1  # one instruction of any vector unit
    DIVISION = 2
    TRANSCENDENTAL = 3


@dataclass(frozen=True, eq=False)
class Function:
    """An elementwise function of operands that have one dtype. Calling it builds an instruction."""

    name: str
    arity: int
    domain: frozenset[DType]
    evaluate: Callable[..., Array]
    cost: Cost = Cost.SIMPLE
    result: Callable[[DType], DType] | None = None  # if that is not the operands' dtype

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    def __call__(self, *operands: Operand) -> Value:
        return Apply(unify(*operands), self)

    def __reduce__(self) -> tuple[object, ...]:
        return _function_named, (self.name,)


def _function_named(name: str) -> Function:
    return FUNCTIONS[name]


class Apply(Elementwise):
    function: Function

    @property
    def opcode(self) -> str:
        return self.function.name

    def infer(self) -> Type:
        function, types = self.function, [x.tensor for x in self.operands]
        valid = len(types) == function.arity and types_agree(types[0], types[-1])
        need(valid, "{} needs {} operands of one type, not {}", function.name, function.arity, types)
        need(types[0].dtype in function.domain, "{} is not defined for {}", function.name, types[0])
        return TensorType(function.result(types[0].dtype), types[0].shape) if function.result else types[0]


def applies(x: Value, *functions: Function) -> bool:
    return isinstance(x, Apply) and x.function in functions


class Convert(Elementwise):
    """A float becomes an integer by truncating and saturating, and NaN becomes 0."""

    to: DType

    def infer(self) -> Type:
        (x,) = self.operands
        valid = x.dtype in dtypes.PLAIN and self.to in dtypes.PLAIN
        need(valid, "cannot convert {} to {}", x.type, dtypes.name(self.to))
        return TensorType(self.to, x.shape)


class Compare(Elementwise):
    direction: Direction

    def infer(self) -> Type:
        left, right = self.operands
        need(types_agree(left.type, right.type), "cannot compare {} with {}", left.type, right.type)
        is_defined = self.direction in (Direction.EQ, Direction.NE) or left.dtype not in dtypes.COMPLEX
        need(is_defined, "cannot compare {} by {}", left.type, self.direction)
        return TensorType(dtypes.BOOL, left.shape)


class View(Instruction):
    """Only looks at its operand differently."""


class Broadcast(View):
    sizes: Shape
    axes: Axes  # where the operand's axes go, in increasing order

    def infer(self) -> Type:
        (x,) = self.operands
        need_axes(self.axes, len(self.sizes))
        valid = shapes_agree(tuple(self.sizes[axis] for axis in self.axes), x.shape)
        need(valid, "cannot broadcast shape {} to {}", x.shape, self.sizes)
        return TensorType(x.dtype, checked_shape(self.sizes))


class Reshape(View):
    sizes: Shape

    def infer(self) -> Type:
        (x,) = self.operands
        need(
            agree(product(self.sizes), x.size),
            "cannot reshape {} values of shape {} to {}",
            x.size,
            x.shape,
            self.sizes,
        )
        return TensorType(x.dtype, checked_shape(self.sizes))


def parameter(type: Type, *, weight: bool = False) -> Parameter:
    return Parameter((), type, weight)


def _open_sizes(value: Literal) -> Sizes | None:
    if isinstance(value, Size | list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        array = np.asarray(value)
        if array.dtype == object and not is_fixed(*array.flat):
            return Sizes((), tuple(map(as_dim, array.flat)), array.shape)
    return None


def constant(value: Literal, dtype: DType | None = None) -> Value:
    """Makes a constant, which may hold open sizes. The array is not copied, and must not change afterwards."""
    if sizes := _open_sizes(value):
        return sizes if dtype is None or dtype == sizes.dtype else Convert((sizes,), dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtypes.STRING if isinstance(value, bytes) else dtype)
    except OverflowError:  # Attributes have 64 bits, and what is computed from them may have more.
        raise InvalidArgumentError(f"{value!r} is out of range for {dtype}") from None
    return Constant((), array)


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    """Broadcasts by NumPy's rule. An open size is taken to be 1 only if it differs from the size that it meets."""
    shape = tuple(map(as_dim, shape))
    if identical(x.shape, shape):
        return x
    extra = len(shape) - x.rank
    kept = [
        identical(wanted, 1) if identical(size, 1) else agree(size, wanted)
        for size, wanted in zip(x.shape, shape[extra:])
    ]
    if extra < 0 or not all(is_kept or size == 1 for is_kept, size in zip(kept, x.shape)):
        raise InvalidArgumentError(f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    if not extra and all(kept):
        return x
    if not all(kept):
        x = Reshape((x,), tuple(itertools.compress(x.shape, kept)))
    return Broadcast((x,), shape, tuple(itertools.compress(range(extra, len(shape)), kept)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        common: Dim = 1
        for size in sizes:
            if identical(common, 1):
                common = size
            elif not identical(size, 1) and not agree(size, common) and size != 1:
                if common != 1:
                    raise InvalidArgumentError(f"incompatible shapes: {' and '.join(str(list(x)) for x in shapes)}")
                common = size
        result.append(common)
    return tuple(reversed(result))


def unify(*operands: Operand) -> tuple[Value, ...]:
    """Makes values of one shape from values, scalars and arrays."""
    dtype = next((x.dtype for x in operands if isinstance(x, Instruction)), None)
    values = tuple([x if isinstance(x, Instruction) else constant(x, dtype) for x in operands])
    if all(identical(x.shape, values[0].shape) for x in values[1:]):
        return values
    shape = broadcast_shapes(*(x.shape for x in values))
    return tuple([broadcast_to(x, shape) for x in values])


def post_order(roots: Iterable[Value], inputs: Callable[[Value], Sequence[Value]] | None = None) -> list[Value]:
    """Lists `roots` and what they depend on, each after its inputs (by default, its operands)."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        user, pending = stack[-1]
        for value in pending:
            if value not in seen:
                seen.add(value)
                stack.append((value, iter(inputs(value) if inputs else value.operands)))
                break
        else:
            stack.pop()
            if user is not None:
                order.append(user)
    return order


class Computation:
    """A function. It uses no value from outside but through its parameters.

    `token` is the end of its one chain of effects, or None if it has no effects.
    """

    def __init__(self, parameters: Iterable[Value], results: Iterable[Value], token: Value | None = None) -> None:
        self.parameters = tuple(parameters)
        self.results = tuple(results)
        self.token = None if isinstance(token, Token) else token

    def __getstate__(self) -> dict[str, object]:
        # With the instructions first and in order, pickle need not recurse along a chain of them.
        return {"instructions": self.instructions} | {x: vars(self)[x] for x in ("parameters", "results", "token")}

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.results if self.token is None else (self.token, *self.results)

    @property
    def weights(self) -> list[Value]:
        return [x for x in self.parameters if isinstance(x, Parameter) and x.weight]

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Every live instruction, in an order in which they can run."""
        order = post_order([*self.parameters, *self.roots])
        loads: dict[Value, list[Value]] = {}
        for instruction in order:
            if isinstance(instruction, Load):
                loads.setdefault(instruction.operands[0], []).append(instruction)
        if not loads:
            return order

        def inputs(value: Value) -> Sequence[Value]:
            # A load must run before the effect that follows its token.
            if isinstance(value, Effect):
                return (value.operands[0], *loads.get(value.operands[0], ()), *value.operands[1:])
            return value.operands

        return post_order([*self.parameters, *self.roots], inputs)

    @cached_property
    def users(self) -> dict[Value, list[Instruction]]:
        """The distinct instructions that use each value. Being a result is not counted."""
        users: dict[Value, list[Instruction]] = {instruction: [] for instruction in self.instructions}
        for instruction in self.instructions:
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return users

    @property
    def is_elementwise(self) -> bool:
        """Whether it is arithmetic on scalars, which may then be done on whole tensors instead."""
        return all(isinstance(x, Elementwise | Parameter | Constant) and not x.shape for x in self.instructions)

    def walk(self) -> Iterator[Instruction]:
        """Yields every instruction, those of nested computations included."""
        for instruction in self.instructions:
            yield instruction
            for nested in instruction.computations:
                yield from nested.walk()
