"""Lowers a module op by op, with its calls inlined. Shapes follow from the arguments', so they may be open."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.general.scalar_functions import OnScalars, straight_line
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.sizes import as_dim
from tensorkiln.limits import MAX_RANK, MAX_TENSOR_BYTES
from tensorkiln.stablehlo.module import Mark, Module, Operation, Region, Tensor, Tuple, Type, Unsupported
from tensorkiln.stablehlo.registry import Datum, rule_for
from tensorkiln.support import deadlines
from tensorkiln.support.records import dataclass

_PLACE = "in its StableHLO module, "


class Host(Protocol):
    """What a lowering needs of the trace that it is part of."""

    def known(self, value: Value, *, may_be_open: bool = False) -> Array | None:
        """Returns what `value` holds, if that follows from constants and shapes alone."""

    def constant(self, value: Value, *, may_be_open: bool = False) -> Array:
        """Returns what `value` holds, even if the program must be specialised on it."""

    def embed(self, array: Array, key: Hashable = None) -> Value:
        """Makes a constant, or a weight if it is large."""

    def region(self) -> AbstractContextManager[None]:
        """Surrounds the tracing of a branch, or of a loop's condition or body."""


def tensors(data: Iterable[Datum]) -> list[Value]:
    values = list(data)
    need(all(isinstance(x, Value) for x in values), "there is a token or a tuple where a tensor must be")
    return [x for x in values if isinstance(x, Value)]


def _conformed(x: Datum, declared: Type) -> Datum:
    """Checks a value against its declared type, and gives it the sizes that are stated there."""
    match declared:
        case Unsupported(name):
            raise UnimplementedError(f"its StableHLO module has the type {name}, which is not supported")
        case Tensor(dtype, shape) if isinstance(x, Value):
            stated = (None,) * x.rank if shape is None else shape
            fits = x.dtype == dtype and x.rank == len(stated)
            if not (fits and all(wanted is None or wanted == size for wanted, size in zip(stated, x.shape))):
                needed = f"{dtypes.name(dtype)} of shape {['?' if size is None else size for size in stated]}"
                found = f"{dtypes.name(x.dtype)} of shape {list(x.shape)}"
                raise InvalidArgumentError(f"a tensor is {found}, but must be {needed}".replace("'", ""))
            if x.rank > MAX_RANK or x.nbytes > MAX_TENSOR_BYTES:
                limits = f"{MAX_RANK} axes and {MAX_TENSOR_BYTES >> 30} GiB"
                raise ResourceExhaustedError(f"{_PLACE}a tensor is {x.type}, but the limits are {limits}")
            return hlo.reshape(x, [size if wanted is None else wanted for wanted, size in zip(stated, x.shape)])
        case Tuple(elements) if isinstance(x, tuple) and len(x) == len(elements):
            return tuple(map(_conformed, x, elements))
    is_token = x is declared is Mark.TOKEN
    need(is_token or (declared is Mark.FOREIGN and not isinstance(x, tuple)), "a value is not of its declared kind")
    return x


@dataclass(frozen=True)
class Lowerer:
    module: Module
    host: Host
    checks_shapes: bool = True

    def run(self, region: Region, arguments: Sequence[Datum], values: dict[int, Datum] | None = None) -> list[Datum]:
        """Lowers a region in place. `values` has those of the regions around it."""
        values = {} if values is None else values
        need(len(arguments) == len(region.arguments), "{} arguments go to {}", len(arguments), len(region.arguments))
        values.update(zip(region.arguments, map(_conformed, arguments, region.arguments.values())))
        for operation in region.operations:
            deadlines.check()
            try:
                values.update(zip(operation.results, self._lower(Site(self, operation, values))))
            except InvalidArgumentError as error:
                if not error.message.startswith(_PLACE):
                    error.message = f"{_PLACE}at a {operation.title}: {error.message}"
                raise
        return [values[number] for number in region.returned]

    def _lower(self, site: Site) -> list[Datum]:
        operation, types = site.operation, list(site.operation.results.values())
        if (rule := rule_for(operation)) is None:
            raise UnimplementedError(f"its StableHLO module has a {operation.title}, which is not supported")
        results = rule(operation, site.operands, site)
        if operation.name == "custom_call" and len(types) == 1 and isinstance(types[0], Tuple):
            results = [tuple(results)]
        need(len(results) == len(types), "there are {} results, but it declares {}", len(results), len(types))
        return list(map(_conformed, results, types))


@dataclass(frozen=True)
class Site:
    """One op as it is being lowered: what its rule may ask beyond operands and attributes."""

    lowerer: Lowerer
    operation: Operation
    values: dict[int, Datum]

    @property
    def host(self) -> Host:
        return self.lowerer.host

    @property
    def _shape_operands(self) -> list[int]:
        """The positions of those operands of a custom call that only give its results' shapes."""
        found = self.operation.attributes.get("indices_of_shape_operands")
        if not isinstance(found, np.ndarray):
            return []
        count = len(self.operation.operands)
        fits = found.dtype == dtypes.I64 and found.size <= count and all(0 <= at < count for at in found.flat)
        need(fits, "indices_of_shape_operands must name operands")
        return list(map(int, found.flat))

    @property
    def operands(self) -> list[Datum]:
        skipped = set(self._shape_operands)
        return [self.values[number] for at, number in enumerate(self.operation.operands) if at not in skipped]

    @property
    def result_types(self) -> Sequence[Type]:
        """The declared ones. An old custom call has them in one tuple."""
        match list(self.operation.results.values()):
            case [Tuple(elements)]:
                return elements
            case types:
                return types

    def result_type(self, position: int = 0) -> Tensor:
        return _tensor_type(self.result_types, position)

    def result_shape(self, position: int = 0) -> Shape:
        """The shape of a result that is declared in full, or that a custom call is given."""
        if position < len(given := self._shape_operands):
            return self.sizes(*tensors([self.values[self.operation.operands[given[position]]]]))
        shape = self.result_type(position).shape
        fixed = tuple(size for size in shape or () if size is not None)
        need(fixed == shape, "the result must have a fixed shape")
        return fixed

    def sizes(self, x: Value) -> Shape:
        """Reads integers that follow from shapes, in row-major order."""
        need(x.dtype in dtypes.INTEGERS and x.size <= 2 * MAX_RANK, "{} cannot be a shape", x.type)
        return tuple(map(as_dim, self.host.constant(x, may_be_open=True).flat))

    def size(self, x: Value) -> Dim:
        need(not x.shape, "{} cannot be a size", x.type)
        return self.sizes(x)[0]

    def known_size(self, x: Value) -> Dim | None:
        """Returns what an integer scalar holds, if that follows from constants and shapes alone."""
        found = None if x.shape or x.dtype not in dtypes.INTEGERS else self.host.known(x, may_be_open=True)
        return None if found is None else as_dim(found.item())

    def body(self, position: int = 0) -> Region:
        """Returns one of the op's regions, or of the functions that it names."""
        bodies = [*map(self.lowerer.module.function, self.operation.callees), *self.operation.regions]
        need(position < len(bodies), "a region or a function is missing")
        return bodies[position]

    def run(self, position: int, *arguments: Datum) -> list[Datum]:
        is_function = position < len(self.operation.callees)
        return self.lowerer.run(self.body(position), arguments, None if is_function else self.values)

    def argument_dtypes(self, count: int, position: int = 0) -> list[DType]:
        types = list(self.body(position).arguments.values())
        return [_tensor_type(types, at).dtype for at in range(count)]

    def on_scalars(self, position: int = 0) -> OnScalars:
        """Makes a comparator, reducer or combiner of a region. It may use the constants around it."""
        body, values = self.body(position), {}
        for region in body.walk():
            for number in (*region.returned, *(x for operation in region.operations for x in operation.operands)):
                if (x := self.values.get(number)) is not None:
                    known = self.host.known(x) if isinstance(x, Value) else None
                    values[number] = x if known is None else hlo.constant(known)
        return straight_line(lambda *scalars: tensors(self.lowerer.run(body, scalars, values)))


def _tensor_type(types: Sequence[Type], position: int) -> Tensor:
    match types[position : position + 1]:
        case [Tensor() as tensor]:
            return tensor
        case [Unsupported(name)]:
            raise UnimplementedError(f"its StableHLO module has the type {name}, which is not supported")
    raise InvalidArgumentError("a tensor must be declared here")
