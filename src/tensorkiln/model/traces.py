"""Chooses the trace of a function that takes the given arguments."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum

import numpy as np

from tensorkiln import dtypes
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.functions import Components, Slot, SparseTensor, Trace, children, field_names, leaves
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.hlo.types import fits
from tensorkiln.model.inputs import convert
from tensorkiln.model.literals import Literal

_LISTED_TRACES = 8
# The kinds of dtype to which TensorFlow converts Python's values, by the kind that NumPy would give them.
_CONVERSIONS = {"b": "b", "i": "iufcV", "u": "iufcV", "f": "fcV", "c": "c"}


class _Latitude(IntEnum):
    """How far an argument may be from what was traced. Every trace is tried at one before any is at the next."""

    NONE = 0
    TENSORFLOW = 1  # Python's numbers, strings and lists become tensors.
    SIGNATURE = 2  # TensorFlow would refuse: float64 for float32, a list for a tuple, and all that a signature takes.


class _Match:
    """Compares arguments with those of one trace, and collects its inputs by position."""

    def __init__(self, latitude: _Latitude) -> None:
        self.latitude = latitude
        self.inputs: dict[int, object] = {}

    def accepts(self, expected: object, given: object) -> bool:
        if isinstance(expected, Slot):
            self.inputs[expected.position] = array = self._tensor(expected.spec, given)
            return array is not None
        if (items := children(expected)) is None:
            return self._is_same(expected, given)
        parts = self._parts(expected, given)
        if parts is None or parts.keys() != items.keys():
            return False
        return all(self.accepts(item, parts[name]) for name, item in items.items())

    def _parts(self, expected: object, given: object) -> Mapping[str, object] | None:
        fields = field_names(expected)
        if isinstance(expected, SparseTensor) and all(hasattr(given, name) for name in expected._fields):
            return {name: getattr(given, name) for name in expected._fields}
        if self.latitude < _Latitude.SIGNATURE and not isinstance(expected, SparseTensor | Components):
            is_alike = fields == field_names(given) and isinstance(expected, list) == isinstance(given, list)
            if not is_alike or isinstance(expected, Mapping) != isinstance(given, Mapping):
                return None
        if fields and isinstance(given, list | tuple) and field_names(given) is None:
            return dict(zip(fields, given)) if len(fields) == len(given) else None
        return children(given)

    def _tensor(self, spec: TensorSpec, given: object) -> object:
        """Converts an argument, or returns None if it does not fit."""
        if type(given) is np.ndarray and given.dtype == spec.dtype:
            return given if fits(given.shape, spec.shape) else None
        is_array = hasattr(given, "__array__") or hasattr(given, "__dlpack__")
        if given is None or not (is_array or self.latitude):
            return None
        if spec.dtype is None:  # Only the graph knows it.
            return given
        try:
            if self.latitude < _Latitude.SIGNATURE:
                plain = given.value() if isinstance(given, Literal) else given
                natural = convert(plain, TensorSpec(None, None), "")
                kinds = "" if is_array else _CONVERSIONS.get(natural.dtype.kind, "")
                if natural.dtype != spec.dtype and spec.dtype.kind not in kinds and (is_array or natural.size):
                    return None
            return convert(given, spec, "")
        except InvalidArgumentError:
            return None

    def _is_same(self, constant: object, given: object) -> bool:
        if isinstance(given, Literal):
            given = given.strings(0) if isinstance(constant, str) else given.value()
        if constant is given:
            return True
        if isinstance(given, np.generic) and self.latitude == _Latitude.SIGNATURE:
            given = given.item()
        if isinstance(constant, np.dtype):
            return isinstance(given, type | np.dtype) and constant == given
        if isinstance(given, bytes):
            given = given.decode(errors="surrogateescape")
        scalars = bool | int | float | str
        return isinstance(constant, scalars) and isinstance(given, scalars) and constant == given


def _first(
    traces: Sequence[Trace], accepts: Callable[[_Match, Trace], bool], arguments: Mapping[str, object]
) -> tuple[Trace, dict[str, object]]:
    for latitude in _Latitude:
        for trace in traces:
            if accepts(match := _Match(latitude), trace):
                return trace, {
                    key: value for key, (_, value) in zip(trace.signature.inputs, sorted(match.inputs.items()))
                }
    if not traces:
        raise InvalidArgumentError(
            "was saved with no trace", hint="call it once, or give it an input_signature, and save again"
        )
    given = ", ".join(f"{name}={_described(value)}" for name, value in arguments.items())
    options = [f"({trace.arguments_text})" for trace in traces[:_LISTED_TRACES]] + ["..."] * (
        len(traces) > _LISTED_TRACES
    )
    raise InvalidArgumentError(f"was not traced for ({given})", hint=f"it takes {' or '.join(options)}")


def _described(value: object, depth: int = 3) -> str:
    if isinstance(value, np.ndarray):
        return str(
            TensorSpec(value.dtype, value.shape) if value.dtype in dtypes.ALL else f"{value.dtype} {value.shape}"
        )
    if isinstance(value, Mapping) and depth:
        return f"{{{', '.join(f'{key!r}: {_described(item, depth - 1)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple) and depth and any(isinstance(x, np.ndarray) for x in value[:_LISTED_TRACES]):
        return f"[{', '.join(_described(item, depth - 1) for item in value)}]"
    return reprlib.repr(value.text if isinstance(value, Literal) else value)


def choose(traces: Sequence[Trace], arguments: Mapping[str, object]) -> tuple[Trace, dict[str, object]]:
    """Returns the trace for arguments by name, and its inputs by key."""
    return _first(traces, lambda match, trace: match.accepts(trace.arguments, arguments), arguments)


def choose_by_keys(
    traces: Sequence[Trace], values: Mapping[str, object], defaults: Mapping[str, object]
) -> tuple[Trace, dict[str, object]]:
    """As `choose`, for the leaves of the arguments by their paths."""

    def accepts(match: _Match, trace: Trace) -> bool:
        expected = {".".join(path): leaf for path, leaf in leaves(trace.arguments)}
        return match.accepts(expected, {key: x for key, x in defaults.items() if key in expected} | dict(values))

    return _first(traces, accepts, values)
