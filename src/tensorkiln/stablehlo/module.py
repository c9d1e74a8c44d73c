"""A StableHLO module as plain data, in which no op has a version."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import TypeAlias

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError
from tensorkiln.hlo.types import PartialShape
from tensorkiln.limits import MAX_COMPILED_DEPTH, MAX_COMPILED_NODES
from tensorkiln.support.records import dataclass

_MAX_CALLEES = 16


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: PartialShape


@dataclass(frozen=True, eq=False)
class Tuple:
    elements: tuple[Type, ...]
    count: int  # of the types in it, at any depth
    depth: int


@dataclass(frozen=True)
class Unsupported:
    """A type that HLO does not have, or a tensor of such."""

    name: str


class Mark(Enum):
    TOKEN = "token"  # both the type and its one value: effects stay in the order in which they are written
    FOREIGN = "foreign"  # another dialect's name for a type, which only ops that hand a value on use


Type: TypeAlias = Tensor | Tuple | Unsupported | Mark
# An enumeration's value is its name. None stands for what cannot change an answer, such as a sharding.
Attribute: TypeAlias = "bool | int | float | str | Array | tuple[Attribute, ...] | Mapping[str, Attribute] | None"


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """Operands and results are the numbers of values, which are unique in the module."""

    name: str  # such as "add", or with its dialect "sdy.reshard"
    target: str  # of a custom call or a composite
    operands: Sequence[int]
    results: Mapping[int, Type]
    attributes: Mapping[str, Attribute]
    regions: Sequence[Region]

    @property
    def title(self) -> str:
        return f"{self.name} {self.target!r}" if self.target else self.name

    @property
    def callees(self) -> list[str]:
        key = {"call": "callee", "composite": "decomposition", "custom_call": "called_computations"}.get(self.name)
        found = self.attributes.get(key, ()) if key else ()
        names = found if isinstance(found, tuple) else (found,)
        if len(names) > _MAX_CALLEES or not all(isinstance(name, str) for name in names):
            raise damaged(f"a {self.name} does not name its functions")
        return list(map(str, names))


@dataclass(frozen=True, eq=False)
class Region:
    """A function's body, a reducer or the like. It may use the values of the regions around it."""

    arguments: Mapping[int, Type]
    operations: Sequence[Operation]
    returned: Sequence[int]

    def walk(self) -> Iterator[Region]:
        yield self
        for operation in self.operations:
            for region in operation.regions:
                yield from region.walk()


def damaged(fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"its StableHLO module is damaged: {fault}")


def require_depth(depth: int) -> None:
    if depth > MAX_COMPILED_DEPTH:
        limit = MAX_COMPILED_DEPTH
        raise ResourceExhaustedError(f"its StableHLO module is recursive, or nested more than {limit} levels deep")


def require_count(count: int) -> None:
    if count > MAX_COMPILED_NODES:
        raise ResourceExhaustedError(f"its StableHLO module has over {MAX_COMPILED_NODES} ops, with its calls inlined")


class Module:
    """Functions, of which `main` and all that it calls are known to exist and to be within the limits."""

    def __init__(self, functions: Mapping[str, Region]) -> None:
        self._functions = functions
        self.main = self.function("main")
        self._measure(self.main, 0, {})

    def function(self, name: str) -> Region:
        if name not in self._functions:
            raise damaged(f"it has no function {name!r}")
        return self._functions[name]

    def _measure(self, region: Region, level: int, known: dict[Region, tuple[int, int]]) -> tuple[int, int]:
        """Counts the ops and the levels of a region, with its calls inlined."""
        if region not in known:
            require_depth(level)
            nested = [x for it in region.operations for x in (*it.regions, *map(self.function, it.callees))]
            counts, depths = zip((len(region.operations), 0), *(self._measure(x, level + 1, known) for x in nested))
            known[region] = sum(counts), 1 + max(depths)
            require_count(sum(counts))
            require_depth(max(depths))
        return known[region]
