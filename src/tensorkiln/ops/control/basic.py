"""Constants, placeholders, assertions, and the ops that pass a value on."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import TypeVar

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import is_fixed
from tensorkiln.ops.attribute_kinds import OpFunction
from tensorkiln.ops.context import LoweringContext, TracingContext
from tensorkiln.ops.operands import is_zero
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require_one_element
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.symbolic import UNSET, Unset

op = Lowerings(__name__)
host_op = HostKernels(__name__)

_Passed = TypeVar("_Passed")

# The most elements of one tensor that a failed assertion shows, whatever it asks for.
_MAX_SHOWN = 32
_SHORT_SUMMARY = 3


@op("HostConst", outputs=["output: dtype"])
@op("Const", outputs=["output: dtype"])
def const(*, value: Array, context: TracingContext) -> Value:
    return context.embed(value)


@host_op("HostConst")
@host_op("Const")
def const_on_host(*, value: Array) -> Array:
    return value


def placeholder(*, dtype: DType) -> None:
    raise InvalidArgumentError(f"this {dtypes.name(dtype)} placeholder must be fed")


def identity(x: _Passed) -> _Passed:
    return x


def _register_both(name: str, function: OpFunction, signature: Signature) -> None:
    """Registers a function as both the lowering and the host kernel."""
    host_op(name)(op(name, signature)(function))


_UNARY = Signature(inputs=["input: T"], outputs=["output: T"])

_register_both("Placeholder", placeholder, Signature(outputs=["output: dtype"], attrs={"shape": None}))
_register_both("PlaceholderV2", placeholder, Signature(outputs=["output: dtype"]))
_register_both("PlaceholderWithDefault", identity, Signature(inputs=["input: dtype"], outputs=["output: dtype"]))
for _name in ("Identity", "Snapshot", "StopGradient", "DebugGradientIdentity"):
    _register_both(_name, identity, _UNARY)
_register_both("PreventGradient", identity, Signature(_UNARY, attrs={"message": ""}))
_register_both("GuaranteeConst", identity, Signature(_UNARY, stateful=True))
_register_both("XlaSharding", identity, Signature(_UNARY, attrs={"sharding": "", "unspecified_dims": []}))
_register_both("IdentityN", identity, Signature(inputs=["input: list(T)"], outputs=["output: list(T)"]))
_register_both("RefIdentity", identity, Signature(inputs=["input: Ref(T)"], outputs=["output: Ref(T)"]))
_register_both("DeepCopy", identity, Signature(inputs=["x: T"], outputs=["y: T"], stateful=True))
_register_both("NoOp", lambda: None, Signature())
_register_both("DisableCopyOnRead", lambda variable: None, Signature(inputs=["resource: resource"], stateful=True))


@op("FakeParam", outputs=["output: dtype"])
def fake_param() -> Unset:
    """Fills the place of a result that only another branch gives."""
    return UNSET


@host_op("FakeParam")
def fake_param_on_host(*, dtype: DType, shape: PartialShape) -> Array:
    return dtypes.zeros(tuple(max(int(size), 0) for size in shape or ()), dtype)


@op("DeviceIndex", outputs=["index: int32"], stateful=True)
def device_index(*, device_names: list[str]) -> Value:
    """Picks among versions of a function. The CPU's is the reference on every device."""
    return hlo.constant([*device_names, "CPU"].index("CPU"), dtypes.I32)


@op("ToBool", inputs=["input: T"], outputs=["output: bool"])
def to_bool(x: Value) -> Value:
    """Tests a tensor. A scalar is true unless it is zero or empty; any other tensor is true if it has elements."""
    if x.rank:
        return ~is_zero(x.size)
    return x if x.dtype == dtypes.BOOL else hlo.not_equal(x, hlo.zeros((), x.dtype))


@op("Assert", inputs=["condition: bool", "data: list(T)"], attrs={"summarize": 3}, stateful=True)
def assert_(condition: Value, data: list[Value], *, summarize: int, context: LoweringContext) -> None:
    require_one_element("the condition", condition)
    holds = hlo.reshape(condition, ())
    if context.known(holds):
        return
    count = min(summarize, _MAX_SHOWN) if summarize >= 0 else _MAX_SHOWN
    open_sizes = [x.size for x in data if not is_fixed(x.size)]
    # A message has a fixed number of values, so there are shorter ones for the calls in which a tensor is small.
    for least in [count + 1, *range(min(count, _SHORT_SUMMARY), -1, -1)] if open_sizes else [0]:
        summaries = (piece for x in data for piece in _summary(x, count, least, context))
        is_for_later = (hlo.constant(size) < least for size in open_sizes if least)
        hlo.check(reduce(operator.or_, is_for_later, holds), "assertion failed:", *summaries)


def _summary(x: Value, count: int, least: int, context: LoweringContext) -> Iterator[str | Value]:
    """Shows the first elements of `x`, which is taken to have `least` if its size is open."""
    # Text is nearly always a constant, and must not keep the graph from being compiled.
    text = context.known(x) if x.dtype == dtypes.STRING else None
    size = x.size if isinstance(x.size, int) else least
    yield " ["
    for index in range(min(count, size)):
        yield " " if index else ""
        if text is None:
            yield hlo.gather(hlo.reshape(x, [x.size]), [hlo.constant(index, dtypes.I32)])
        else:
            yield text.flat[index].decode(errors="replace")
    yield "...]" if size > count or (not is_fixed(x.size) and count > size == _SHORT_SUMMARY) else "]"
