"""Converts the inputs of a :predict request, in row or column form, to arrays."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from itertools import chain
from typing import cast

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, UnimplementedError
from tensorkiln.serving.calls import Tensors
from tensorkiln.serving.limits import MAX_RANK
from tensorkiln.serving.models.metadata import ServedSignature
from tensorkiln.serving.rest.json_numbers import Numbers
from tensorkiln.serving.rest.json_text import Document, bad_value, is_base64, shown, to_bytes, type_of
from tensorkiln.serving.signatures import type_name

# The types of JSON value that each dtype takes.
_TAKEN: dict[DType | None, set[type]] = {
    **{dtype: {float, int} for dtype in dtypes.FLOATS},
    **{dtype: {int} for dtype in dtypes.INTEGERS},
    dtypes.BOOL: {bool},
    dtypes.STRING: {str, dict},
}


def read_inputs(document: Document, signature: ServedSignature) -> Tensors:
    if not signature.inputs:
        raise InvalidArgumentError(f"Failed to get input map for signature: {signature.name}")
    if "instances" not in document:
        if "inputs" not in document:
            raise InvalidArgumentError("Missing 'inputs' or 'instances' key")
        return _from_columns(document["inputs"], signature)
    if "inputs" in document:
        raise bad_value(document, "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist")
    if not isinstance(rows := document["instances"], (list, Numbers)):
        raise bad_value(document, "Expecting 'instances' to be an list/array")
    if not rows:
        raise bad_value(document, "No values in 'instances' array")
    if isinstance(rows, list) and _is_named(rows[0]):
        return _from_named_rows(rows, signature)
    if len(signature.inputs) > 1:
        raise InvalidArgumentError(
            "instances is a plain list, but expecting list of objects as multiple input tensors required as per "
            "tensorinfo_map"
        )
    ((key, spec),) = signature.inputs.items()
    return {key: _stacked(rows, spec.dtype, "") if isinstance(rows, list) else to_array(rows, spec.dtype)}


def _is_named(value: object) -> bool:
    return type(value) is dict and not is_base64(value)


def _from_columns(columns: object, signature: ServedSignature) -> Tensors:
    if not _is_named(columns):
        if len(signature.inputs) > 1:
            raise InvalidArgumentError(
                "inputs is a plain value/list, but expecting an object as multiple input tensors required as per "
                "tensorinfo_map"
            )
        columns = dict.fromkeys(signature.inputs, columns)
    assert isinstance(columns, dict)
    for key in signature.inputs:
        if key not in columns and key not in signature.defaults:
            raise InvalidArgumentError(f"Missing named input: {key} in 'inputs' object.")
    return {key: to_array(columns[key], spec.dtype) for key, spec in signature.inputs.items() if key in columns}


def _from_named_rows(rows: list[Document], signature: ServedSignature) -> Tensors:
    keys = signature.inputs.keys() - (signature.defaults - rows[0].keys())
    for index, row in enumerate(rows):
        if not _is_named(row):
            raise InvalidArgumentError(f"Expecting object but got list at item {index} of input list")
        if row.keys() != keys:
            if unknown := sorted(row.keys() - signature.inputs.keys()):
                cause = f"JSON object: does not have named input: {unknown[0]}"
                raise _bad_row(index, f" key: {unknown[0]}", cause)
            raise InvalidArgumentError(
                f"Failed to process element: {index} of 'instances' list. JSON object: {shown(row)} "
                f"keys must be equal to: {','.join(sorted(keys))}"
            )
    return {key: _stacked([row[key] for row in rows], signature.inputs[key].dtype, f" key: {key}") for key in rows[0]}


def _bad_row(index: int, place: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Failed to process element: {index}{place} of 'instances' list. Error: INVALID_ARGUMENT: {cause}"
    )


def _stacked(rows: list[object], dtype: DType | None, place: str) -> Array:
    """Converts all the rows at once. Only if that fails does it look for the row at fault."""
    if isinstance(rows[0], Numbers):
        arrays = [to_array(row, dtype) for row in rows]
        if len({x.shape for x in arrays}) > 1:
            raise InvalidArgumentError("the rows differ in shape")
        return np.stack(arrays)
    try:
        return to_array(rows, dtype)
    except InvalidArgumentError as error:
        cause = error.message
    index = _first_failing(rows, lambda part: to_array([rows[0], *part], dtype))
    if not place and _is_named(rows[index]):
        raise InvalidArgumentError(f"Expecting value/list but got object at item {index} of input list")
    try:
        first, other = to_array(rows[0], dtype), to_array(rows[index], dtype)
    except InvalidArgumentError as error:
        raise _bad_row(index, place, error.message) from None
    if first.size != other.size:
        cause = f"Expecting tensor size: {first.size} but got: {other.size}"
    elif first.shape != other.shape:
        cause = "Expecting shape [{}] but got: [{}]".format(*(",".join(map(str, x.shape)) for x in (first, other)))
    raise _bad_row(index, place, cause)


def _first_failing(items: Sequence[object], convert: Callable[[Sequence[object]], object]) -> int:
    """Finds by halving the first item that cannot be converted, in about the time of converting all."""
    start, end = 0, len(items)
    while end - start > 1:
        try:
            convert(items[start : (middle := (start + end) // 2)])
            start = middle
        except InvalidArgumentError:
            end = middle
    return start


def to_array(value: object, dtype: DType | None) -> Array:
    """Converts nested lists, a level at a time so that the loops run in C."""
    if dtype is None or dtype not in _TAKEN:
        name = "unknown" if dtype is None else type_name(dtype)
        raise UnimplementedError(f"Conversion of JSON Value: {shown(value)} to type: {name}")
    if isinstance(value, Numbers):
        return value.to_array(dtype)
    items = [value]
    shape: list[int] = []
    while items and type(first := items[0]) is list:
        if len(shape) == MAX_RANK:
            raise InvalidArgumentError(f"the lists are nested more deeply than the limit of {MAX_RANK}")
        items = first if len(items) == 1 else _flattened(items, len(first), len(shape))
        shape.append(len(first))
    if list in (types := set(map(type, items))):
        raise InvalidArgumentError(f"Encountered list at unexpected level: {len(shape)} expected < {len(shape)}")
    try:
        return _vector(items, types, dtype).reshape(shape)
    except InvalidArgumentError:
        item = items[_first_failing(items, lambda part: _vector(part, set(map(type, part)), dtype))]
    if dtype == dtypes.STRING and type(item) is dict:
        to_bytes(item)
    raise bad_value(item, f"Type: {type_of(item)} is not of expected type: {type_name(dtype)}")


def _flattened(items: list[object], size: int, level: int) -> list[object]:
    if set(map(type, items)) != {list}:
        item = next(x for x in items if type(x) is not list)
        raise bad_value(item, f"found at incorrect level: {level + 1} in the JSON DOM. Expected a list there")
    lists = cast("list[list[object]]", items)
    if set(map(len, lists)) != {size}:
        other = next(len(x) for x in lists if len(x) != size)
        raise InvalidArgumentError(
            f"Encountered list at unexpected size: {other} at level: {level} expected size: {size}"
        )
    return list(chain.from_iterable(lists))


def _vector(items: Sequence[object], types: set[type], dtype: DType) -> Array:
    if not types <= _TAKEN[dtype]:
        raise InvalidArgumentError("a value is of another type")
    if dtype == dtypes.STRING:
        return np.fromiter(map(to_bytes, items), object, len(items))
    try:
        if dtype == dtypes.F32:
            # This rounds what is too large to infinity without NumPy's warning, which is slow to turn off.
            return np.frombuffer(array("f", cast("list[float]", items)), dtype)
        if dtype in dtypes.NARROW_FLOATS:
            with np.errstate(over="ignore"):
                return np.array(items, dtypes.F64).astype(dtype)
        return np.array(items, dtype)
    except OverflowError:
        raise InvalidArgumentError("a number is out of range") from None
