"""Extension types as variants, which is how they pass through ops that know only tensors."""

from __future__ import annotations

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages
from tensorkiln.ops.host_arrays import attribute_bytes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_COMPONENTS, _ENCODED = ["components: list(Tcomponents)"], ["encoded: variant"]


@dataclass(frozen=True)
class _Composite(Variant):
    spec_class: int
    components: list[HostValue]


def _spec_class(metadata: str) -> int:
    try:
        parsed = messages.parse(messages.CompositeTensorVariantMetadata, attribute_bytes(metadata))
    except DataLossError as error:
        raise InvalidArgumentError(f"cannot read metadata: {error}") from None
    return int(parsed.type_spec_proto.type_spec_class)


@host_op("CompositeTensorVariantFromComponents", inputs=_COMPONENTS, outputs=_ENCODED)
def from_components(components: list[HostValue], *, metadata: str) -> _Composite:
    return _Composite(_spec_class(metadata), components)


@host_op("CompositeTensorVariantToComponents", inputs=_ENCODED, outputs=_COMPONENTS)
def to_components(encoded: HostValue, *, metadata: str, Tcomponents: list[DType]) -> list[HostValue]:
    if not isinstance(encoded, _Composite):
        raise InvalidArgumentError("the input is not an encoded composite tensor")
    require(encoded.spec_class == _spec_class(metadata), "the input encodes another class of composite tensor")
    found = [dtypes.name(getattr(x, "dtype", dtypes.RESOURCE)) for x in encoded.components]
    needed = list(map(dtypes.name, Tcomponents))
    require(found == needed, f"the components are {found}, but must be {needed}")
    return encoded.components
