"""Takes lists, optionals and resources through branches and loops, which carry only HLO values.

A form says what is known of a value on every path. It looks like the value, with an HLO type in place of each part
that varies at run time. Only those parts are carried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensorkiln import hlo
from tensorkiln.bridge.constants import Constants
from tensorkiln.bridge.late_sizes import LateSizes
from tensorkiln.bridge.variables import ModelVariable
from tensorkiln.dtypes import I64, DType
from tensorkiln.hlo import Dim, ListType, TensorType, Value
from tensorkiln.hlo.ir import next_serial, post_order
from tensorkiln.hlo.sizes import DEFAULT_HINT, at_most, identical, is_late, symbols_in
from tensorkiln.hlo.specialization import open_sizes
from tensorkiln.hlo.structure import Box, Unbox
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.symbolic import (
    UNSET,
    Choice,
    NotCompilableError,
    OptionalValue,
    TableHandle,
    TensorList,
    Traced,
    common_element,
)
from tensorkiln.support.records import dataclass

# A `Traced` or a tuple of them, in which a type may stand for any HLO value, even in a field of a list or an optional.
# No static type can say that. A value is a form too: the one in which nothing varies.
Form: TypeAlias = Any
_Record = OptionalValue | Choice


@dataclass(frozen=True)
class Growing:
    """The form of a tensor whose shape varies. It is carried in a box, with the sizes that are None here."""

    dtype: DType
    shape: tuple[Dim | None, ...]


_Tensor = TensorType | Growing


class Forms:
    """Finds and joins the forms of what leaves one branch or loop, which has these `arguments`."""

    def __init__(
        self,
        constants: Constants,
        late: LateSizes,
        arguments: Sequence[Traced],
        may_grow: Callable[[], bool] = lambda: True,
    ) -> None:
        self._constants, self._late, self._arguments, self._may_grow = constants, late, arguments, may_grow
        self._start, self._outer_symbols = next_serial(), late.defined

    def of(self, x: Form) -> Form:
        if isinstance(x, Value):
            return x if x.serial < self._start else self._of_inner(x)
        if isinstance(x, TensorList):
            return replace(x, length=self.of(x.length), limit=self.of(x.limit), items=varying(x.items))
        if isinstance(x, _Record):
            return type(x)(*self.of(_fields(x)))
        if isinstance(x, tuple):
            return tuple(map(self.of, x))
        if (
            x is UNSET
            or isinstance(x, ModelVariable | TableHandle)
            or any(x is argument for argument in self._arguments)
        ):
            return x
        raise NotCompilableError("cannot compile a resource that leaves the branch or loop which made it")

    def _of_inner(self, x: Value) -> Form:
        if (shared := self._constants.shared(x)) is not None:
            return shared if all(self._lasts(size) for y in post_order([shared]) for size in open_sizes(y)) else x.type
        if isinstance(x.type, TensorType) and not all(map(self._lasts, x.shape)):
            return Growing(x.dtype, tuple(size if self._lasts(size) else None for size in x.shape))
        return x.type

    def _lasts(self, size: Dim) -> bool:
        """Tells whether a size still means something outside the branch or loop."""
        return not is_late(size) or all(x in self._outer_symbols for x in symbols_in(size) if x.is_late)

    def join(self, a: Form, b: Form) -> Form:
        """Finds the form that covers both. It is `a` itself if that covers `b`."""
        if a is UNSET or b is UNSET or a is b:
            return b if a is UNSET else a
        if isinstance(a, TensorList) and isinstance(b, TensorList) and a.dtype == b.dtype:
            return _updated(
                a,
                declared_shape=_common_shape(a.declared_shape, b.declared_shape),
                length=self.join(a.length, b.length),
                limit=self.join(a.limit, b.limit),
                items=self.join(a.items, b.items),
                repeated=common_element(a.repeated, b.repeated),
            )
        if isinstance(a, _Record) and type(a) is type(b):
            return _updated(a, **dict(zip(vars(a), self.join(_fields(a), _fields(b)))))
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            joined = tuple(map(self.join, a, b))
            return a if identical(joined, a) else joined
        shared = self._constants.shared(a)
        if shared is not None and shared is self._constants.shared(b):
            return a
        x, y = varying(a), varying(b)
        if isinstance(x, _Tensor) and isinstance(y, _Tensor) and (x.dtype, len(x.shape)) == (y.dtype, len(y.shape)):
            shape = tuple(map(_common_size, x.shape, y.shape))
            if identical(shape, x.shape):
                return x
            if self._late.are_allowed and self._may_grow():
                return Growing(x.dtype, shape)
        elif x == y:
            return x
        raise NotCompilableError(f"cannot compile a value that may be {_described(a)} or {_described(b)}")

    def unflatten(self, form: Form, parts: Iterator[Value]) -> Form:
        """Undoes `flatten`."""
        if isinstance(form, TensorType | ListType):
            return next(parts)
        if isinstance(form, Growing):
            box = next(parts)
            shape = [self._late.define(next(parts), DEFAULT_HINT) if size is None else size for size in form.shape]
            return Unbox((box,), TensorType(form.dtype, tuple(shape)))
        if isinstance(form, TensorList):
            length, limit, items = (self.unflatten(field, parts) for field in (form.length, form.limit, form.items))
            return replace(form, length=length, limit=limit, items=items)
        if isinstance(form, _Record):
            return type(form)(*self.unflatten(_fields(form), parts))
        if isinstance(form, tuple):
            return tuple(self.unflatten(item, parts) for item in form)
        return form


def _common_size(a: Dim | None, b: Dim | None) -> Dim | None:
    if a is None or b is None:
        return None
    if is_late(a, b) or at_most(a, b) or at_most(b, a):
        return a if identical(a, b) else None
    return a if a == b else None  # If they are equal in this call, they most likely are in all.


def varying(form: Form) -> Form:
    return form.type if isinstance(form, Value) else form


def _fields(record: _Record) -> tuple[Form, ...]:
    return tuple(vars(record).values())


def _updated(form: Form, **fields: Form) -> Form:
    return (
        form
        if all(identical(getattr(form, name), value) for name, value in fields.items())
        else replace(form, **fields)
    )


def _common_shape(a: PartialShape, b: PartialShape) -> PartialShape:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(size if size == other else -1 for size, other in zip(a, b))


def _described(form: Form) -> str:
    if isinstance(form, Value | TensorType | ListType):
        return str(varying(form))
    if isinstance(form, Growing):
        return f"a tensor of {len(form.shape)} axes"
    if isinstance(form, _Record | tuple):
        return "an optional"
    return "a list" if isinstance(form, TensorList) else "one of several resources"


def flatten(x: Form, form: Form) -> list[Value]:
    """Lists the parts of `x` that vary."""
    return list(map(filled, parts_of(x, form)))


def filled(part: Value | TensorType) -> Value:
    return hlo.zeros(part.shape, part.dtype) if isinstance(part, TensorType) else part


def parts_of(x: Form, form: Form) -> list[Value | TensorType]:
    """Lists the parts as `flatten` does, but gives only the type of a tensor that is unset."""
    if isinstance(form, TensorType):
        return [form if x is UNSET else x]
    if isinstance(form, Growing):
        tensor = hlo.zeros([0 if size is None else size for size in form.shape], form.dtype) if x is UNSET else x
        sizes = (hlo.constant(size, I64) for size, known in zip(tensor.shape, form.shape) if known is None)
        return [Box((tensor,)), *sizes]
    if isinstance(form, TensorList):
        length, limit, items = (UNSET,) * 3 if x is UNSET else (x.length, x.limit, x.items)
        parts = [*parts_of(length, form.length), *parts_of(limit, form.limit)]
        if isinstance(form.items, ListType):
            parts.append(hlo.list_new(form.items.element, 0 if x is UNSET else length) if items is UNSET else items)
        return parts
    if isinstance(form, _Record):
        return parts_of(x if x is UNSET else _fields(x), _fields(form))
    if isinstance(form, tuple):
        return [part for pair in zip([UNSET] * len(form) if x is UNSET else x, form) for part in parts_of(*pair)]
    return []
