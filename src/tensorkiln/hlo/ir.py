"""Instructions and computations.

Instructions are immutable and form a graph through their operands. A computation is whatever its results
and its last token depend on, so dead code vanishes by itself and a pass builds a new computation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import shapes
from tensorkiln.hlo.opcodes import EFFECTS, ELEMENTWISE, Opcode
from tensorkiln.hlo.sizes import as_extent, identical, is_fixed, is_recording
from tensorkiln.hlo.types import Shape, TupleType, Type
from tensorkiln.support.locks import cached_property


class Origin(NamedTuple):
    """The node of the user's graph that an instruction comes from."""

    name: str
    op: str


current_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_serials = itertools.count()


@contextmanager
def origin(source: Origin | None) -> Iterator[None]:
    """Marks the instructions made inside as coming from `source`."""
    previous = current_origin.set(source)
    try:
        yield
    finally:
        current_origin.reset(previous)


def next_serial() -> int:
    """A number above that of every instruction made so far."""
    return next(_serials)


def _operator(opcode: Opcode, reflected: bool = False, **attrs: str) -> Callable[[Instruction, Operand], Instruction]:
    def apply(this: Instruction, other: Operand) -> Instruction:
        return Instruction(opcode, unify(other, this) if reflected else unify(this, other), **attrs)

    return apply


class Instruction:
    """One operation and the value that it gives. Its attributes read as Python attributes.

    The operators broadcast as NumPy's do and accept Python scalars. `==` is identity: use `hlo.equal`.
    """

    __slots__ = ("attrs", "opcode", "operands", "origin", "serial", "type")
    __array_ufunc__ = None  # so that `array * value` comes to __rmul__

    def __init__(self, opcode: Opcode, operands: Iterable[Instruction] = (), /, **attrs: Any) -> None:
        self.opcode = opcode
        self.operands = tuple(operands)
        self.attrs = attrs
        # Any, since nearly all code knows from the opcode which kind of type it has.
        self.type: Any = shapes.infer(opcode, [operand.type for operand in self.operands], attrs)
        self.origin = current_origin.get()
        self.serial = next(_serials)

    def __getattr__(self, name: str) -> Any:
        if name in Instruction.__slots__ or name not in self.attrs:
            raise AttributeError(name)
        return self.attrs[name]

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def computations(self) -> list[Computation]:
        """The computations among the attributes."""
        if self.opcode is Opcode.CONDITIONAL:
            return list(self.branches)
        return [value for value in self.attrs.values() if isinstance(value, Computation)]

    def replace(self, operands: Iterable[Instruction] | None = None, /, **attrs: Any) -> Instruction:
        """A copy with other operands or attributes, and the same origin."""
        operands = self.operands if operands is None else tuple(operands)
        if attrs or [id(x.type) for x in operands] != [id(x.type) for x in self.operands]:
            copy = Instruction(self.opcode, operands, **{**self.attrs, **attrs})
        else:  # Passes copy all that follows a change, and inferring its type again would take most of their time.
            copy = object.__new__(Instruction)
            copy.opcode, copy.operands, copy.attrs, copy.type = self.opcode, operands, self.attrs, self.type
            copy.serial = next(_serials)
        copy.origin = self.origin
        return copy

    def unpack(self) -> list[Instruction]:
        """The results, however many there are."""
        if isinstance(self.type, TupleType):
            return [Instruction(Opcode.GET, [self], index=i) for i in range(len(self.type.elements))]
        return [self]

    def __repr__(self) -> str:
        return f"<{self.type} {self.opcode} #{self.serial}>"

    def __neg__(self) -> Instruction:
        return Instruction(Opcode.NEGATE, [self])

    def __invert__(self) -> Instruction:
        return Instruction(Opcode.NOT, [self])

    def __abs__(self) -> Instruction:
        return Instruction(Opcode.ABS, [self])

    __add__, __radd__ = _operator(Opcode.ADD), _operator(Opcode.ADD, True)
    __sub__, __rsub__ = _operator(Opcode.SUBTRACT), _operator(Opcode.SUBTRACT, True)
    __mul__, __rmul__ = _operator(Opcode.MULTIPLY), _operator(Opcode.MULTIPLY, True)
    __truediv__, __rtruediv__ = _operator(Opcode.DIVIDE), _operator(Opcode.DIVIDE, True)
    __and__, __rand__ = _operator(Opcode.AND), _operator(Opcode.AND, True)
    __or__, __ror__ = _operator(Opcode.OR), _operator(Opcode.OR, True)
    __xor__, __rxor__ = _operator(Opcode.XOR), _operator(Opcode.XOR, True)
    __lshift__, __rlshift__ = _operator(Opcode.SHIFT_LEFT), _operator(Opcode.SHIFT_LEFT, True)
    __rshift__, __rrshift__ = _operator(Opcode.SHIFT_RIGHT), _operator(Opcode.SHIFT_RIGHT, True)
    __lt__, __le__ = _operator(Opcode.COMPARE, direction="lt"), _operator(Opcode.COMPARE, direction="le")
    __gt__, __ge__ = _operator(Opcode.COMPARE, direction="gt"), _operator(Opcode.COMPARE, direction="ge")


Value: TypeAlias = Instruction
# A value, or a Python scalar or NumPy array that becomes a constant of the other operands' dtype.
Operand: TypeAlias = Any


def _holds_open_sizes(array: Array) -> bool:
    return array.dtype == object and not is_fixed(*array.flat) and all(hasattr(x, "__index__") for x in array.flat)


def constant(value: Any, dtype: DType | None = None) -> Value:
    """A constant. The array is not copied, and must not change afterwards."""
    if is_recording() and _holds_open_sizes(array := np.asarray(value)):
        sizes = Instruction(Opcode.SIZES, value=array)
        return sizes if dtype is None or dtype == sizes.dtype else Instruction(Opcode.CONVERT, [sizes], to=dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtypes.STRING if isinstance(value, bytes) else dtype)
    except OverflowError:  # Attributes have 64 bits, and what is computed from them may have more.
        raise InvalidArgumentError(f"{value} is out of range for {dtype}") from None
    return Instruction(Opcode.CONSTANT, value=array)


def _is_kept(size: int, wanted: int) -> bool:
    return identical(wanted, 1) if identical(size, 1) else size == wanted


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    """Broadcasts by NumPy's rule."""
    shape = tuple(map(as_extent, shape))
    if identical(x.shape, shape):
        return x
    extra = len(shape) - x.rank
    if extra < 0 or any(
        not identical(size, 1) and size not in (wanted, 1) for size, wanted in zip(x.shape, shape[extra:])
    ):
        raise InvalidArgumentError(f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    axes = tuple(extra + axis for axis, size in enumerate(x.shape) if _is_kept(size, shape[extra + axis]))
    if len(axes) < x.rank:
        x = Instruction(Opcode.RESHAPE, [x], sizes=tuple(shape[axis] for axis in axes))
    return Instruction(Opcode.BROADCAST, [x], sizes=shape, axes=axes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        common = 1
        for size in sizes:
            if identical(common, 1):
                common = size
            elif not identical(size, 1) and size not in (common, 1):
                if common != 1:
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise InvalidArgumentError(f"incompatible shapes: {listed}")
                common = size
        result.append(common)
    return tuple(reversed(result))


def unify(*operands: Operand) -> list[Value]:
    """Makes values of one shape from values, scalars and arrays."""
    dtype = next((x.dtype for x in operands if isinstance(x, Instruction)), None)
    values = [x if isinstance(x, Instruction) else constant(x, dtype) for x in operands]
    if all(identical(x.shape, values[0].shape) for x in values):
        return values
    shape = broadcast_shapes(*(x.shape for x in values))
    return [broadcast_to(x, shape) for x in values]


def post_order(roots: Iterable[Value], inputs: Callable[[Value], Sequence[Value]] | None = None) -> list[Value]:
    """`roots` and what they depend on, each after its inputs (by default, its operands)."""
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
        self.token = None if token is None or token.opcode is Opcode.TOKEN else token

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.results if self.token is None else (self.token, *self.results)

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Every live instruction, in an order in which they can run."""
        order = post_order([*self.parameters, *self.roots])
        loads: dict[Value, list[Value]] = {}
        for instruction in order:
            if instruction.opcode is Opcode.LOAD:
                loads.setdefault(instruction.operands[0], []).append(instruction)
        if not loads:
            return order

        def inputs(value: Value) -> Sequence[Value]:
            # A load must run before the effect that follows its token.
            if value.opcode in EFFECTS:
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
        allowed = ELEMENTWISE | {Opcode.PARAMETER, Opcode.CONSTANT}
        return all(x.opcode in allowed and not x.shape for x in self.instructions)

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, those of nested computations included."""
        for instruction in self.instructions:
            yield instruction
            for nested in instruction.computations:
                yield from nested.walk()


def parameter(type: Type, *, weight: bool = False) -> Value:
    if weight:
        return Instruction(Opcode.PARAMETER, type=type, weight=True)
    return Instruction(Opcode.PARAMETER, type=type)
