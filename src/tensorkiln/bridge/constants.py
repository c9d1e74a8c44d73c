"""Compile-time constants, found by evaluating the HLO that computes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import dtypes, hlo
from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.dtypes import Array
from tensorkiln.hlo import ListType, Opcode, TensorType, Value
from tensorkiln.hlo.evaluator import evaluate_instruction
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.opcodes import EFFECTS
from tensorkiln.hlo.resizing.arithmetic import evaluate_open, fixed, holds_sizes
from tensorkiln.hlo.sizes import is_fixed, is_recording
from tensorkiln.limits import MAX_FOLDED_BYTES
from tensorkiln.ops.symbolic import DataDependentError

# The most elements of a tensor that is taken for a shape, a list of axes or the like, and not for data.
SMALL = 16
# The most elements that are computed for a constant that would only be nice to know.
_CHEAP = 1 << 14

_RUN_TIME = EFFECTS | {Opcode.PARAMETER, Opcode.LOAD}


def is_shape_like(x: Tensor | Value) -> bool:
    return is_fixed(x.size) and x.size <= SMALL and (x.dtype in dtypes.INTEGERS or x.dtype == dtypes.BOOL)


class Constants:
    """The values that one trace has worked out, and the inputs that it has assumed not to change."""

    def __init__(self, pins_only_weights: bool = False) -> None:
        self.pinned: set[Value] = set()
        self._pins_only_weights = pins_only_weights
        self._values: dict[Value, Any] = {}
        self._samples: dict[Value, Tensor] = {}
        self._unknown: set[Value] = set()
        self._shared: dict[tuple[TensorType, bytes | str], Value] = {}

    def define(self, parameter: Value, contents: Array) -> None:
        self._values[parameter] = contents

    def offer(self, value: Value, contents: Tensor) -> None:
        """Allows the program to be specialised on what the input `value` holds in this call."""
        if not self._pins_only_weights or value.attrs.get("weight"):
            self._samples[value] = contents

    def known(self, value: Value) -> Array | None:
        """What `value` holds, if that is cheap to tell without assuming anything new."""
        for step in post_order([value], lambda x: () if x in self._unknown else self._missing_operands(x)):
            if step in self._values:
                continue
            is_ready = all(x in self._values for x in step.operands) and step.opcode not in _RUN_TIME
            if not (is_ready and not _is_costly(step) and self._evaluate(step)):
                self._unknown.add(step)
        return self._values.get(value)

    def require(self, value: Value) -> Array:
        """What `value` holds. Pins the inputs that it depends on."""
        steps = [step for step in post_order([value], self._missing_operands) if step not in self._values]
        for step in steps:
            if step.opcode in _RUN_TIME and step not in self._samples:
                raise _depends_on(step)
            if step.opcode not in _RUN_TIME and _is_too_large_to_fold(step):
                raise _depends_on(step, f" (over {MAX_FOLDED_BYTES >> 20} MiB, the limit of constant folding)")
        for step in steps:
            if step in self._samples:
                self.pinned.add(step)
                self._values[step] = on_host(self._samples[step]).copy()
            elif not self._evaluate(step):
                self._values[step] = evaluate_instruction(step, [fixed(x, self._values[x]) for x in step.operands])
        return self._values[value]

    def shared(self, value: Any) -> Value | None:
        """If `value` is a known shape or index, a constant that is the same object for equal contents."""
        if not (isinstance(value, Value) and isinstance(value.type, TensorType) and is_shape_like(value)):
            return None
        contents = self.known(value)
        if contents is None:
            return None
        key = repr(contents.tolist()) if holds_sizes(value, contents) else contents.tobytes()
        return self._shared.setdefault((value.type, key), hlo.constant(contents, value.dtype))

    def _missing_operands(self, value: Value) -> Sequence[Value]:
        return () if value in self._values or value.opcode in _RUN_TIME else value.operands

    def _evaluate(self, value: Value) -> bool:
        """False if that would take the present values of open sizes."""
        operands = [self._values[x] for x in value.operands]
        if is_recording() and _has_open_shape(value):
            return False
        if is_recording() and (value.opcode is Opcode.SIZES or any(map(holds_sizes, value.operands, operands))):
            contents = evaluate_open(value, operands)
        else:
            contents = evaluate_instruction(value, operands)
        if contents is not None:
            self._values[value] = contents
        return contents is not None


def _has_open_shape(value: Value) -> bool:
    return isinstance(value.type, TensorType) and not is_fixed(*value.shape)


def _is_costly(value: Value) -> bool:
    if isinstance(value.type, TensorType):
        return is_fixed(value.size) and value.size > _CHEAP and value.opcode is not Opcode.CONSTANT
    return isinstance(value.type, ListType)


def _is_too_large_to_fold(value: Value) -> bool:
    if not isinstance(value.type, TensorType) or _has_open_shape(value) or value.opcode is Opcode.CONSTANT:
        return False
    return value.type.nbytes > MAX_FOLDED_BYTES


def _depends_on(value: Value, remark: str = "") -> DataDependentError:
    source = value.origin.name if value.origin else None
    error = DataDependentError(f"needs at compile time a value that depends on the data in {source!r}{remark}")
    error.source = source
    return error
