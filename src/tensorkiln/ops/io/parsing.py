"""The ops that parse and write a TensorProto."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, U8, Array, DType
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages, tensors, wire
from tensorkiln.graph.nodes import OUTPUT_SHAPES
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.tensor_protos import WriteTensor
from tensorkiln.hlo.sizes import DEFAULT_HINT
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import elements, string
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.shape_rules import (
    LikelyRank,
    ResultShape,
    Unknown,
)
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.support import memory
from tensorkiln.support.buffers import aligned_copy

op = Lowerings(__name__, cpu_only=True)
host_op = HostKernels(__name__)


def parse_records(kind: type[messages.Message], serialized: Array) -> list[messages.Message]:
    try:
        return [messages.parse(kind, record) for record in elements(serialized)]
    except DataLossError as error:
        raise InvalidArgumentError(error.message) from None


@host_op("ParseTensor", inputs=["serialized: string"], outputs=["output: out_type"], out_type=ALL)
def parse_tensor(serialized: Array, *, out_type: DType) -> Array:
    require_rank("serialized", serialized, 0)
    head, trailing = wire.split_content(serialized.item())
    (proto,) = parse_records(messages.TensorProto, string(head))
    dtype, shape = tensors.to_element_dtype(proto.dtype), tensors.to_known_shape(proto.tensor_shape)
    require(dtype == out_type, f"the tensor is {dtypes.name(dtype)}, not {dtypes.name(out_type)}")
    if content := trailing or proto.tensor_content:
        return aligned_copy(tensors.from_content(np.frombuffer(content, U8), dtype, shape))
    memory.require_array((2, *shape), dtype)  # A few values may be listed for a tensor of any size.
    return np.require(tensors.to_array(proto), requirements="W")  # Only what is writable counts as the request's.


def tensor_proto(x: Value, *, lists_strings: bool) -> Value:
    parts = hlo.stack([hlo.real(x), hlo.imag(x)], x.rank) if x.dtype in dtypes.COMPLEX else x
    return WriteTensor((parts,), tensors.NUMBER_OF_DTYPE[x.dtype], x.rank, lists_strings)


@op("SerializeTensor", inputs=["tensor: T"], outputs=["serialized: string"], T=ALL)
def serialize_tensor(tensor: Value) -> Value:
    return tensor_proto(tensor, lists_strings=True)


@host_op.shapes("ParseTensor")
def parsed_shape(serialized: Value, *, context: LoweringContext) -> ResultShape:
    declared = next(iter(context.node.attrs.get(OUTPUT_SHAPES, [])), None)
    if declared is None:
        raise NotCompilableError("the rank of its result comes from data")
    return LikelyRank(Unknown(size or DEFAULT_HINT) for size in declared)
