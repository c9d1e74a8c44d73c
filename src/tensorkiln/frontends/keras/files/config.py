"""Parses a model's JSON. Keras wraps what JSON lacks, such as tuples and slices, in ways that differ by version."""

from __future__ import annotations

import json

from tensorkiln.errors import DataLossError
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class Reference:
    """An output of one call of a layer."""

    layer: str
    call: int
    output: int

    @classmethod
    def parse(cls, value: object) -> Reference | None:
        match value:
            case [str(layer), int(call), int(output), *rest] if len(rest) <= 1:
                return cls(layer, call, output)
        return None


def _unwrapped(value: dict[str, object]) -> object:
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Reference.parse(history) or value
        case (
            {"class_name": "__tuple__" | "__numpy__" | "__tensor__" | "__bytes__", "config": {"value": inner}}
            | {"class_name": "__tuple__" | "TensorShape", "items": inner}
            | {"class_name": "__tuple__" | "TensorShape", "config": inner}
            | {"type": "ndarray" | "float32" | "float64" | "int32" | "int64", "value": inner}
        ):
            return inner
        case {"class_name": "__slice__", "config": slice() as inner}:
            return inner
        case {"start": start, "stop": stop, "step": step} if len(value) == 3:
            return slice(start, stop, step)
        case {"class_name": "__ellipsis__"}:
            return ...
    return value


def parse(text: str | bytes) -> dict[str, object]:
    try:
        value = json.loads(text, object_hook=_unwrapped)
        if isinstance(value, str):  # `json.dump(model.to_json(), file)` encodes it twice.
            value = json.loads(value, object_hook=_unwrapped)
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"its JSON does not parse: {error}") from None
    if not isinstance(value, dict):
        raise DataLossError("its JSON is not an object")
    return value
