"""Constants of variants, such as a list that was made eagerly and captured by a function."""

from __future__ import annotations

from tensorkiln.dtypes import VARIANT, Array
from tensorkiln.formats import messages, tensors
from tensorkiln.formats.tensors import StoredVariant
from tensorkiln.ops.containers.host_list_items import PersistentList
from tensorkiln.ops.containers.host_lists import HostList
from tensorkiln.ops.containers.optionals import HostOptional
from tensorkiln.ops.host_arrays import elements, unboxed, variants
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue
from tensorkiln.support.encoding import read_varint, read_varints

host_op = HostKernels(__name__)


def _list(metadata: bytes, held: list[HostValue]) -> HostList:
    """The metadata holds the places of the unwritten elements, the dtype, the limit and the element shape."""
    count, position = read_varint(metadata, 0)
    (*unwritten, dtype, limit), position = read_varints(metadata, count + 2, position)
    shape = tensors.to_shape(messages.parse(messages.TensorShapeProto, metadata[position:]))
    places = sorted(set(range(count + len(held))).difference(unwritten))
    require(len(places) == len(held), "the stored list's unwritten elements do not fit its length")
    empty = HostList(tensors.to_dtype(dtype), shape, PersistentList(), limit if limit < 2**31 else -1)
    return empty.resized(count + len(held)).with_items(zip(places, held))


def _decoded(stored: StoredVariant | None) -> object:
    """Any kind but a list or an optional stays as it is stored, and can only be passed on."""
    if stored is None:
        return None
    held = list(map(decoded_constant, stored.tensors))
    if stored.type_name == b"tensorflow::TensorList":
        return _list(stored.metadata, held)
    if stored.type_name == b"tensorflow::data::Optional":
        return HostOptional(tuple(held) if any(stored.metadata) else None)
    return stored


def decoded_constant(x: Array) -> HostValue:
    return unboxed(variants(map(_decoded, elements(x["variant"]))).reshape(x.shape)) if x.dtype == VARIANT else x


@host_op("_VariantConst", outputs=["output: dtype"])
def variant_constant(*, value: Array) -> HostValue:
    """The importer puts this op in place of a Const of variants."""
    return decoded_constant(value)
