"""What TensorFlow's debugger leaves in a graph, and the clock. Nothing is sent to a debugger or written to a file."""

from __future__ import annotations

import time

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, F32, F64, I64, INEXACT, REALS, Array, DType
from tensorkiln.formats.tensors import NUMBER_OF_DTYPE
from tensorkiln.hlo import Value
from tensorkiln.ops.control.basic import identity
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.shape_rules import ResultShape, a_scalar

op = Lowerings(__name__)
host_op = HostKernels(__name__)

_UNARY = Signature(inputs=["input: T"], outputs=["output: T"])
_WATCH = Signature(attrs={"device_name": "", "tensor_name": "", "debug_urls": [], "gated_grpc": False})
_PASSING = {
    **dict.fromkeys(["Copy", "CopyHost"], Signature(_UNARY, attrs={"tensor_name": "", "debug_ops_spec": []})),
    "DebugIdentity": Signature(_UNARY, _WATCH),
    "DebugIdentityV2": Signature(
        _UNARY,
        attrs={
            **dict.fromkeys(["tfdbg_context_id", "op_name", "tfdbg_run_id"], ""),
            **dict.fromkeys(["output_slot", "tensor_debug_mode"], -1),
            "debug_urls": [],
            "circular_buffer_size": 1000,
        },
        stateful=True,
    ),
    "DebugIdentityV3": Signature(
        _UNARY, _WATCH, attrs={"io_of_node": "", "is_input": False, "io_index": -1}, stateful=True
    ),
}
for _name, _signature in _PASSING.items():
    host_op(_name)(op(_name, _signature)(identity))


@op("DebugNanCount", _WATCH, inputs=["input: T"], outputs=["output: int64"], T={F32, F64})
def count_nans(x: Value) -> Value:
    return hlo.reshape(hlo.reduce_sum(hlo.convert(hlo.is_nan(x), I64)), [1])


_CURT_HEALTH, _CONCISE_HEALTH, _FULL_HEALTH, _SHAPE, _NOT_FINITE = 2, 3, 4, 5, 8
_SUMMARY_LENGTHS = {_CURT_HEALTH: 2, _CONCISE_HEALTH: 5, _FULL_HEALTH: 11, _SHAPE: 10, _NOT_FINITE: 3}
_SHOWN_AXES = 6


@host_op(
    "DebugNumericSummaryV2",
    inputs=["input: T"],
    outputs=["output: output_dtype"],
    attrs={"output_dtype": F32, "tensor_debug_mode": -1, "tensor_id": -1},
    T=REALS | {BOOL},
    output_dtype={F32, F64},
)
def numeric_summary(x: Array, *, output_dtype: DType, tensor_debug_mode: int, tensor_id: int) -> Array:
    mode, largest_id = tensor_debug_mode, 2 ** (np.finfo(output_dtype).nmant + 1)
    require(mode in _SUMMARY_LENGTHS, f"tensor_debug_mode is {mode}, but must be one of {list(_SUMMARY_LENGTHS)}")
    require(
        mode == _NOT_FINITE or tensor_id <= largest_id, f"tensor_id is {tensor_id}, but may be {largest_id} at most"
    )
    values = x if x.dtype in INEXACT else x.astype(F32)
    odd = [np.count_nonzero(found) for found in (values == -np.inf, values == np.inf, np.isnan(values))]
    finite, described = values[np.isfinite(values)], [NUMBER_OF_DTYPE[x.dtype], x.ndim, x.size]
    signs = [np.count_nonzero(found) for found in (finite < 0, finite == 0, finite > 0)]
    summaries = {
        _CURT_HEALTH: [tensor_id, any(odd)],
        _CONCISE_HEALTH: [tensor_id, x.size, *odd],
        _FULL_HEALTH: [tensor_id, -1, *described, *odd, *signs],
        _SHAPE: [tensor_id, *described, *x.shape[-_SHOWN_AXES:], *[0] * (_SHOWN_AXES - x.ndim)],
        _NOT_FINITE: np.where(odd, [-np.inf, np.inf, np.nan], 0),
    }
    return np.array(summaries[mode], output_dtype)


@host_op.shapes("DebugNumericSummaryV2")
def summary_shape(x: Value, *, tensor_debug_mode: int) -> ResultShape:
    return [_SUMMARY_LENGTHS.get(tensor_debug_mode, 0)]


@host_op("Timestamp", outputs=["ts: float64"], stateful=True)
def timestamp() -> Array:
    return np.array(time.time())


host_op.shapes("Timestamp")(a_scalar)
