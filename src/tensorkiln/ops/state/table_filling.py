"""Fills tables from tensors and from text files, with NumPy, so that loading a model compiles nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.backends.device_arrays import on_host
from tensorkiln.dtypes import I64, Array, DType
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.table_layout import Block, Entries, build
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Resources, Table, resource_as
from tensorkiln.ops.state.tables import count_pairs, imported_entries, table_op
from tensorkiln.ops.text.numerals import parse_numbers

host_op = HostKernels(__name__)

_LINE_NUMBER, _WHOLE_LINE = -1, -2
_BYTES_AT_ONCE = 1 << 18


def _static_table(handle: HostValue) -> Table:
    table = resource_as(Table, handle)
    require(table.is_static, "the handle refers to a mutable table, but only a static one can be initialized")
    return table


def _fill_once(table: Table, parts: Iterable[Entries], resources: Resources) -> None:
    cell, replaced, replacing = build(parts)
    block = Block(cell)
    first, second = (block.values(records, table.value).ravel() for records in (replaced, replacing))
    for at in np.flatnonzero(first != second)[:1]:
        key = block.keys(replaced[[at]], table.key).item()
        raise FailedPreconditionError(f"the key {key!r} has two values, {first.item(at)!r} and {second.item(at)!r}")
    with resources.lock:
        if table.contents.value is None:
            table.contents.assign(cell)


def _initialize(table: Table, keys: Array, values: Array, resources: Resources) -> None:
    require(count_pairs(table, keys, values), "a table cannot be initialized with no keys")
    if (cell := table.contents.value) is None:
        _fill_once(table, [Entries(keys.reshape(-1, 1), values.reshape(-1, 1))], resources)
    elif keys.size != len(Block(on_host(cell))):
        # Like TensorFlow, we take a second initialisation of the same size to be a repeat of the first.
        raise FailedPreconditionError("the table was already initialized with different data")


@host_op("LookupTableImport")
@host_op("LookupTableImportV2")
def load(handle: HostValue, keys: Array, values: Array, *, context: HostContext) -> None:
    table = resource_as(Table, handle)
    if table.is_static:
        _initialize(table, keys, values, context.resources)
        return
    prepare = hlo.trace(partial(imported_entries, table), *(TensorType(x.dtype, x.shape) for x in (keys, values)))
    cell = build([Entries(*hlo.evaluate(prepare, [keys, values]))], len(keys) if table.dense else 0).cell
    with context.resources.lock:
        table.contents.assign(cell)


@table_op(host_op, "InitializeTable", ["keys: Tkey", "values: Tval"])
def initialize(handle: HostValue, keys: Array, values: Array, *, context: HostContext) -> None:
    require_rank("keys", keys, 1)
    require_rank("values", values, 1)
    _initialize(_static_table(handle), keys, values, context.resources)


def _lines(text: bytes, count: int) -> Iterator[tuple[int, list[bytes]]]:
    """Yields the first lines, some thousands at a time, after the number of those before them."""
    start = done = 0
    while done < count:
        stop = text.find(b"\n", start + _BYTES_AT_ONCE)
        lines = text[start : None if stop < 0 else stop].split(b"\n")[: count - done]
        yield done, lines
        start, done = stop + 1, done + len(lines)


@table_op(
    host_op,
    "InitializeTableFromTextFile",
    ["filename: string"],
    attrs={"vocab_size": -1, "delimiter": "\t", "offset": 0},
)
def initialize_from_text_file(
    handle: HostValue,
    filename: Array,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: str,
    offset: int,
    context: HostContext,
) -> None:
    table, name = _static_table(handle), scalar("filename", filename)
    require(len(delimiter) == 1 and delimiter.isascii(), f"the delimiter is {delimiter!r}, but must be one byte")
    if table.contents.value is not None:  # Tables that share a name are initialised once for each user.
        return
    text = context.assets.read(name).replace(b"\r", b"")
    count = text.count(b"\n") + (not text.endswith(b"\n"))
    if vocab_size != -1:
        require(0 < vocab_size <= count, f"{name!r} has {count} lines, but vocab_size is {vocab_size}")
        count = vocab_size

    def column(first: int, lines: list[bytes], index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            require(dtype == I64, f"line numbers are int64, but the table holds {dtypes.name(dtype)}")
            return np.arange(first, first + len(lines)) + offset
        if index == _WHOLE_LINE:
            return parse_numbers(lines, dtype)
        rows = [line.split(delimiter.encode()) for line in lines]
        require(0 <= index < min(map(len, rows)), f"a line of {name!r} has no column {index}")
        return parse_numbers((row[index] for row in rows), dtype)

    def entries(first: int, lines: list[bytes]) -> Entries:
        if b"" in lines:
            raise InvalidArgumentError(f"line {first + lines.index(b'') + 1} of {name!r} is empty")
        keys = column(first, lines, key_index, table.key_dtype)
        return Entries(keys[:, None], column(first, lines, value_index, table.value_dtype)[:, None])

    _fill_once(table, (entries(*part) for part in _lines(text, count)), context.resources)
