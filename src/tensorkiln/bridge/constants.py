"""Finds compile-time constants by evaluating the HLO that computes them. Those of integers may hold open sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.bridge.late_sizes import LateSizes
from tensorkiln.bridge.symbols import SMALL, Symbols
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Dim, ListType, TensorType, Value
from tensorkiln.hlo.evaluator import evaluate_instruction
from tensorkiln.hlo.evaluator.interpreter import Datum
from tensorkiln.hlo.evaluator.open_sizes import as_integers, evaluate_open, fixed, holds_sizes
from tensorkiln.hlo.ir import (
    Broadcast,
    Computation,
    Constant,
    Convert,
    Effect,
    Load,
    Parameter,
    Reshape,
    Sizes,
    post_order,
)
from tensorkiln.hlo.passes.rewriting import Rebuilder
from tensorkiln.hlo.primitives import Concatenate
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.sizes import at_most, fixed_shape, is_late
from tensorkiln.hlo.specialization import is_open, map_sizes, open_sizes
from tensorkiln.limits import MAX_FOLDED_BYTES
from tensorkiln.ops.symbolic import DataDependentError

# The most elements that are computed for a constant that would only be nice to know.
_CHEAP = 1 << 14

_RUN_TIME = Effect | Parameter | Load
# Through these, what is known of one entry of a shape stays known beside another that is not.
_ASSEMBLING = Concatenate | Reshape | Broadcast | Convert


def is_shape_like(x: Tensor | Value) -> bool:
    return isinstance(x.size, int) and x.size <= SMALL and _is_exact(x)


def _is_exact(x: Tensor | Value) -> bool:
    return x.dtype in dtypes.INTEGERS or x.dtype == dtypes.BOOL


class _Sample(NamedTuple):
    """What an input holds in the call at hand."""

    contents: Tensor
    position: int | None  # of an argument
    may_be_large: bool


class Constants:
    """The values that one trace has worked out, and the inputs that it has assumed not to change."""

    def __init__(self, symbols: Symbols, late: LateSizes, pins_only_weights: bool = False) -> None:
        self.pinned: set[Value] = set()
        self._symbols, self._late, self._pins_only_weights = symbols, late, pins_only_weights
        self._values: dict[Value, Datum] = {}
        self._samples: dict[Value, _Sample] = {}
        self._unknown: set[Value] = set()
        self._shared: dict[tuple[TensorType, Hashable], Value] = {}

    def define(self, parameter: Value, contents: Array) -> None:
        self._values[parameter] = contents

    def offer(self, value: Value, contents: Tensor, position: int | None = None, *, is_any: bool = False) -> None:
        """Allows the trace to rely on what an input holds in this call. `position` is that of an argument.

        Without `is_any`, that goes only for a scalar or a few integers.
        """
        if contents.dtype.hasobject or not (is_any or _is_exact(contents) or not contents.ndim):
            return
        if not self._pins_only_weights or _is_weight(value):
            self._samples[value] = _Sample(contents, position, is_any)

    def known(self, value: Value) -> Array | None:
        """Finds what `value` holds, if that is cheap to tell without assuming anything new."""
        for step in post_order([value], lambda x: () if x in self._unknown else self._missing_operands(x)):
            if step in self._values:
                continue
            is_ready = all(x in self._values for x in step.operands) and not isinstance(step, _RUN_TIME)
            if not (is_ready and not _is_costly(step) and self._evaluate(step)):
                self._unknown.add(step)
        return self._values.get(value)

    def follows_from_sizes(self, value: Value) -> bool:
        steps = post_order([value], self._missing_operands)
        return not any(self._is_late(x) or (isinstance(x, _RUN_TIME) and x not in self._values) for x in steps)

    def require(self, value: Value, may_be_open: bool = False, *, is_natural: bool = False) -> Array:
        """Finds what `value` holds.

        The inputs that it depends on are pinned, except that with `may_be_open` integers become symbols. Where those
        come from data, a negative one is an error if `is_natural`, and otherwise an unmet assumption.
        """
        if may_be_open and self._late.are_allowed and _may_hold_sizes(value := self._of_fixed_length(value)):
            value = self._with_late_sizes(value, is_natural)
        steps = [step for step in post_order([value], self._missing_operands) if step not in self._values]
        for step in steps:
            if isinstance(step, _RUN_TIME) and not self._has_sample(step):
                raise _depends_on(step)
        for step in steps:
            if not isinstance(step, _RUN_TIME):
                _require_foldable(step)
        for step in steps:
            if step in self._samples:
                self._take_sample(step, may_be_open)
            elif not (all(x in self._values for x in step.operands) and self._evaluate(step)):
                self._leave_to_caller(step)
        for step in post_order([value], self._missing_operands):
            if step not in self._values:
                self._evaluate_at_present_sizes(step)
        contents: Array = self._values[value] if may_be_open else fixed(value, self._values[value])
        return contents

    def shared(self, value: object) -> Value | None:
        """If `value` is a known shape or index, gives a constant that is the same object for equal contents."""
        if not (isinstance(value, Value) and isinstance(value.type, TensorType) and is_shape_like(value)):
            return None
        contents = self.known(value)
        if contents is None:
            return None
        key: Hashable = contents.tobytes()
        if holds_sizes(value, contents):
            # One that is older than its late symbols would seem to come from outside their loop.
            key = repr(contents.tolist()), self._late.last_definition(contents.flat)
        return self._shared.setdefault((value.type, key), hlo.constant(contents, value.dtype))

    def is_left_to_program(self, value: Value, may_be_open: bool) -> bool:
        """Tells whether no one program can take `value` for a constant, so that it had better compute it."""
        contents = self.known(value)
        if not self._late.are_allowed or (contents is not None and (may_be_open or not holds_sizes(value, contents))):
            return False
        steps = post_order([value], self._missing_operands)
        if self._need_data(steps):
            return True
        inputs = self._inputs(steps)
        if may_be_open and _may_hold_sizes(value):
            # What comes from a tensor of an open shape could be had only by fixing that shape.
            is_steady = all(map(self._is_steady, inputs)) and not self._has_open_tensor(steps)
        else:
            is_steady = all(map(_is_weight, inputs)) and not any(self._open_sizes(x) for x in steps)
        return not is_steady and self._late.serve_for_specializing()

    def _inputs(self, steps: Sequence[Value]) -> list[Value]:
        return [x for x in steps if isinstance(x, _RUN_TIME) and x not in self._values]

    def _need_data(self, steps: Sequence[Value]) -> bool:
        return any(map(self._is_late, steps)) or not all(map(self._may_be_sampled, self._inputs(steps)))

    def _of_fixed_length(self, value: Value) -> Value:
        """Fixes how many integers come from data, as in `x[:2]`. For a shape, that is a rank."""
        if value.dtype not in dtypes.INDICES or isinstance(value.size, int) or is_late(*value.shape):
            return value
        is_shape = self._need_data(post_order([value], self._missing_operands)) and value.size <= SMALL
        return hlo.reshape(value, fixed_shape(value.shape)) if is_shape else value

    def _with_late_sizes(self, value: Value, is_natural: bool) -> Value:
        """Puts late sizes in the place of those integers that only the program can compute."""
        if self.known(value) is not None:
            return value
        if isinstance(value, _ASSEMBLING) and all(map(_may_hold_sizes, value.operands)):
            return value.with_operands(self._with_late_sizes(x, is_natural) for x in value.operands)
        return self._late.as_sizes(value, is_natural) if self.is_left_to_program(value, may_be_open=True) else value

    def _open_sizes(self, value: Value) -> list[Dim]:
        contents = self._values.get(value)
        return [*open_sizes(value), *(contents.flat if contents is not None and holds_sizes(value, contents) else ())]

    def _has_open_tensor(self, steps: Sequence[Value]) -> bool:
        return any(is_open(x) and not isinstance(x, Sizes) for x in steps if x not in self._values)

    def _is_late(self, value: Value) -> bool:
        return is_late(*self._open_sizes(value))

    def _may_be_sampled(self, value: Value) -> bool:
        return value in self._samples and (self._samples[value].may_be_large or not at_most(SMALL + 1, value.size))

    def _is_steady(self, value: Value) -> bool:
        """Tells whether one program can rely on this input: it is a weight, or its integers become symbols."""
        return _is_weight(value) or (self._samples[value].position is not None and _may_hold_sizes(value))

    def _missing_operands(self, value: Value) -> Sequence[Value]:
        return () if value in self._values or isinstance(value, _RUN_TIME) else value.operands

    def _has_sample(self, value: Value) -> bool:
        # The size is asked only now, since the answer becomes a guard.
        return value in self._samples and (self._samples[value].may_be_large or value.size <= SMALL)

    def _take_sample(self, value: Value, may_be_open: bool) -> None:
        (sample, position, _), shape = self._samples[value], fixed_shape(value.shape)
        if may_be_open and position is not None and self._symbols.are_allowed and _may_hold_sizes(sample):
            self._values[value] = as_integers(self._symbols.integers(position, shape), value.dtype)
        else:
            self.pinned.add(value)
            self._values[value] = on_host(sample).copy()

    def _evaluate(self, value: Value) -> bool:
        """Evaluates one instruction, or gives False if that would take the present values of open sizes."""
        operands = [self._values[x] for x in value.operands]
        if not self._symbols.are_allowed:
            contents = evaluate_instruction(value, operands)
        elif is_open(value) and not isinstance(value, Sizes):
            return False
        elif isinstance(value, Sizes) or any(map(holds_sizes, value.operands, operands)):
            contents = evaluate_open(value, operands)
        else:
            contents = evaluate_instruction(value, operands)
        if contents is not None:
            self._values[value] = contents
        return contents is not None

    def _leave_to_caller(self, value: Value) -> None:
        """Makes symbols of a few integers that are no polynomial in the sizes. Each call computes them first."""
        if not (isinstance(value.type, TensorType) and is_shape_like(value)):
            return
        steps, rebuilder = post_order([value], self._missing_operands), Rebuilder()
        if self._has_open_tensor(steps):
            return
        if any(map(self._is_late, steps)):
            raise _depends_on(value)
        for x in steps:
            if x in self._values:
                rebuilder.set(x, hlo.constant(self._values[x], x.dtype))
            else:
                rebuilder.add(x)
        sizes = self._symbols.integers(to_text(Computation([], [rebuilder.values[value]])), fixed_shape(value.shape))
        self._values[value] = (
            sizes.astype(dtypes.I64).astype(bool) if value.dtype == dtypes.BOOL else as_integers(sizes, value.dtype)
        )

    def _evaluate_at_present_sizes(self, value: Value) -> None:
        """Fixes the sizes in an instruction's shapes, and only if that is not enough those that its operands hold."""
        for size in (size for x in (value, *value.operands) if isinstance(x.type, TensorType) for size in x.shape):
            int(size)
        changes = {name: map_sizes(attribute, int) for name, attribute in value.attributes.items()}
        pinned = replace(value, **changes)  # type: ignore[arg-type]
        operands = [self._values[x] for x in value.operands]
        contents = evaluate_open(pinned, operands) if any(map(holds_sizes, value.operands, operands)) else None
        if contents is None:
            contents = evaluate_instruction(pinned, list(map(fixed, value.operands, operands)))
        self._values[value] = contents


def _is_weight(value: Value) -> bool:
    return isinstance(value, Parameter) and value.weight


def _may_hold_sizes(x: Tensor | Value) -> bool:
    return (
        (not isinstance(x, Value) or isinstance(x.type, TensorType)) and is_shape_like(x) and x.dtype in dtypes.INDICES
    )


def _computed_tensors(value: Value) -> list[TensorType]:
    return [] if isinstance(value, Constant) else [x for x in value.result_types if isinstance(x, TensorType)]


def _is_costly(value: Value) -> bool:
    is_large = any(isinstance(x.size, int) and x.size > _CHEAP for x in _computed_tensors(value))
    return is_large or isinstance(value.type, ListType)


def _require_foldable(value: Value) -> None:
    if any(x.nbytes > MAX_FOLDED_BYTES for x in _computed_tensors(value)):
        raise _depends_on(value, f" (over {MAX_FOLDED_BYTES >> 20} MiB, the limit of constant folding)")


def _depends_on(value: Value, remark: str = "") -> DataDependentError:
    source = value.origin.name if value.origin else None
    error = DataDependentError(f"needs at compile time a value that depends on the data in {source!r}{remark}")
    error.source = source
    return error
