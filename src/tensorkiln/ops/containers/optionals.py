"""Optionals: a value or none. Gradients keep the tensors of a branch in them."""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.ops.symbolic import UNSET, OptionalValue, Traced
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)
host_op = HostKernels(__name__)


@dataclass(frozen=True)
class HostOptional(Variant):
    components: tuple[HostValue, ...] | None


@op("OptionalNone", outputs=["optional: variant"])
def optional_none() -> OptionalValue:
    return OptionalValue(hlo.constant(False), UNSET)


@op("OptionalFromValue", inputs=["components: list(Toutput_types)"], outputs=["optional: variant"])
def optional_from_value(components: list[Traced]) -> OptionalValue:
    return OptionalValue(hlo.constant(True), tuple(components))


@op("OptionalHasValue", inputs=["optional: variant"], outputs=["has_value: bool"])
def optional_has_value(optional: OptionalValue) -> Value:
    require(isinstance(optional, OptionalValue), "the input is not an optional")
    return optional.present


@op("OptionalGetValue", inputs=["optional: variant"], outputs=["components: list(output_types)"])
def optional_get_value(optional: OptionalValue, *, output_types: list[DType]) -> list[Traced]:
    hlo.check(optional_has_value(optional), "the optional has no value")
    if optional.components is UNSET:
        raise InvalidArgumentError("the optional has no value")
    found, needed = len(optional.components), len(output_types)
    require(found == needed, f"the optional has {found} components, but {needed} are needed")
    return list(optional.components)


@host_op("OptionalNone")
def optional_none_on_host() -> HostOptional:
    return HostOptional(None)


@host_op("OptionalFromValue")
def optional_from_value_on_host(components: list[HostValue]) -> HostOptional:
    return HostOptional(tuple(components))


def _components(optional: HostValue) -> tuple[HostValue, ...] | None:
    if not isinstance(optional, HostOptional):
        raise InvalidArgumentError("the input is not an optional")
    return optional.components


@host_op("OptionalHasValue")
def optional_has_value_on_host(optional: HostValue) -> Array:
    return np.array(_components(optional) is not None)


@host_op("OptionalGetValue")
def optional_get_value_on_host(optional: HostValue) -> list[HostValue]:
    if (components := _components(optional)) is None:
        raise InvalidArgumentError("the optional has no value")
    return list(components)
