"""Lookup tables. Each op has a V2 form on resources and an older one on references."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I8, I64, STRING, U64, Array, DType
from tensorkiln.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, UnimplementedError
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Dim, Shape, TensorType, Value
from tensorkiln.hlo.routines.tables import (
    FillTable,
    FindInTable,
    InsertIntoTable,
    ListTable,
    MeasureTable,
    RemoveFromTable,
)
from tensorkiln.hlo.sizes import product
from tensorkiln.hlo.table_layout import BucketState
from tensorkiln.hlo.tracing import perform
from tensorkiln.ops.attribute_kinds import Attrs, AttrValue
from tensorkiln.ops.context import HostContext, LoweringContext, TracingContext
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import HostKernels, Implementation, Lowerings, Registrar, Signature
from tensorkiln.ops.resources import DenseOptions, Table, resource_name
from tensorkiln.ops.symbolic import NotCompilableError, TableHandle
from tensorkiln.ops.text.hashing import murmur

op = Lowerings(__name__, cpu_only=True)
host_op = HostKernels(__name__)

_LIKELY_ENTRIES = 1 << 12
_GOLDEN_RATIO = 0x9E3779B97F4A7800


def _creator(name: str, inputs: Sequence[str] = (), **attrs: AttrValue) -> Callable[[Callable[..., Table]], None]:
    """Registers the ops that hand out a table made by a function of the node and its inputs."""

    def register(create: Callable[..., Table]) -> None:
        def anonymous(*arrays: Array, context: HostContext) -> Table:
            return create(context.node, *arrays)

        def shared(*arrays: Array, key_dtype: DType, value_dtype: DType, context: HostContext) -> Table:
            table = context.resources.table(context.node, partial(create, context.node, *arrays))
            table.require_dtypes(key_dtype, value_dtype)
            return table

        def traced(*arrays: Array, key_dtype: DType, value_dtype: DType, context: TracingContext) -> TableHandle:
            handle = context.table(partial(create, context.node, *arrays))
            handle.table.require_dtypes(key_dtype, value_dtype)
            return handle

        common = Signature(
            inputs=[f"{x}: key_dtype" for x in inputs],
            attrs=attrs,
            constants=inputs,
            stateful=True,
            key_dtype=dtypes.INDICES | {STRING},
            value_dtype=dtypes.ALL - dtypes.COMPLEX,
        )
        host_op(f"Anonymous{name}", common, outputs=["table_handle: resource"])(anonymous)
        sharing = {"container": "", "shared_name": "", "use_node_name_sharing": False}
        # The old dense table has no deleted key, and TensorFlow can no longer make one.
        for form, handle in _forms(name)[bool(inputs) :]:
            host_op(form, common, outputs=[handle], attrs=sharing)(shared)
            op(form)(traced)

    return register


def _forms(name: str) -> list[tuple[str, str]]:
    return [(name, "table_handle: Ref(string)"), (f"{name}V2", "table_handle: resource")]


def _new_table(node: Node) -> partial[Table]:
    return partial(Table, resource_name(node), node.attrs["key_dtype"], node.attrs["value_dtype"])


def _value_shape(node: Node, ranks: Sequence[int]) -> tuple[int, ...]:
    shape: tuple[int, ...] | None = node.attrs["value_shape"]
    if shape is None or len(shape) not in ranks or -1 in shape:
        raise InvalidArgumentError(f"value_shape is {shape}, but must be known and have a rank in {list(ranks)}")
    return shape


@_creator("HashTable")
def static_table(node: Node) -> Table:
    return _new_table(node)(is_static=True)


@_creator("MutableHashTable")
def mutable_table(node: Node) -> Table:
    return _new_table(node)()


@_creator("MutableHashTableOfTensors", value_shape=())
def mutable_table_of_tensors(node: Node) -> Table:
    return _new_table(node)(value_shape=_value_shape(node, [1]))


@_creator(
    "MutableDenseHashTable",
    ["empty_key", "deleted_key"],
    value_shape=(),
    initial_num_buckets=131072,
    max_load_factor=float(np.float32(0.8)),
)
def dense_table(node: Node, empty_key: Array, deleted_key: Array) -> Table:
    buckets, load = node.attrs["initial_num_buckets"], node.attrs["max_load_factor"]
    require(empty_key.ndim <= 1 and empty_key.size, "empty_key must be a scalar or a vector with elements")
    require_shape("deleted_key", deleted_key, empty_key.shape)
    require(not np.array_equal(empty_key, deleted_key), "empty_key and deleted_key must differ")
    require(0 < load < 1, f"max_load_factor is {load}, but must be between 0 and 1")
    require(buckets >= 4 and buckets.bit_count() == 1, f"{buckets} buckets is not a power of 2 that is at least 4")
    require(node.attrs["value_dtype"] != STRING, "a dense table's values cannot be strings")
    dense = DenseOptions(empty_key.copy(), deleted_key.copy(), buckets, load)
    return _new_table(node)(empty_key.shape, _value_shape(node, [0, 1]), dense=dense)


def table_op(
    registrar: Registrar, name: str, inputs: Sequence[str] = (), outputs: Sequence[str] = (), attrs: Attrs | None = None
) -> Callable[[Implementation], Implementation]:
    def register(function: Implementation) -> Implementation:
        for form, handle in _forms(name):
            registrar(form, inputs=[handle, *inputs], outputs=outputs, attrs=attrs, stateful=True)(function)
        return function

    return register


def _batch_shape(table: Table, keys: Value | Array) -> Shape:
    batch = tuple(keys.shape[: max(len(keys.shape) - len(table.key_shape), 0)])
    require(
        keys.shape == batch + table.key_shape,
        f"keys have shape {list(keys.shape)}, but each must be {list(table.key_shape)}",
    )
    return batch


def count_pairs(table: Table, keys: Value | Array, values: Value | Array) -> Dim:
    """Checks that the table can take these keys and values."""
    table.require_dtypes(keys.dtype, values.dtype)
    batch = _batch_shape(table, keys)
    require_shape("values", values, batch + table.value_shape)
    return product(batch)


def _is_key(keys: Value, key: Array) -> Value:
    return hlo.reduce_all(hlo.equal(keys, hlo.constant(key.reshape(key.shape if key.size > 1 else ()))), [1])


def _key_rows(table: Table, keys: Value) -> Value:
    rows = hlo.reshape(keys, [product(_batch_shape(table, keys)), table.key.width])
    if dense := table.dense:
        is_reserved = _is_key(rows, dense.empty_key) | _is_key(rows, dense.deleted_key)
        hlo.check(~hlo.reduce_any(is_reserved), "the empty key and the deleted key cannot be used as keys")
    return rows


def _bucket_hashes(keys: Value) -> Value:
    """Hashes the keys as TensorFlow's dense table does."""
    hashes = murmur(keys) if keys.dtype == STRING else hlo.bitcast(hlo.convert(keys, I64), U64)
    if keys.shape[1] == 1:
        return hlo.reshape(hashes, keys.shape[:1])

    def combine(column: Value, state: Value) -> Value:
        return state ^ (
            hlo.gather(hashes, [column], 1) + hlo.constant(_GOLDEN_RATIO, U64) + (state << 10) + (state >> 4)
        )

    return hlo.for_loop(keys.shape[1], combine, [hlo.zeros(keys.shape[:1], U64)])[0]


def _cell_to_change(handle: TableHandle, action: str) -> Value:
    if handle.table.is_static:
        raise UnimplementedError(f"cannot {action} an immutable table")
    cell = handle.cell(True)
    assert cell is not None
    return cell


@table_op(op, "LookupTableFind", ["keys: Tin", "default_value: Tout"], outputs=["values: Tout"])
def find(handle: TableHandle, keys: Value, default: Value) -> Value:
    table = handle.table
    table.require_dtypes(keys.dtype, default.dtype)
    if (cell := handle.cell(False)) is None:
        raise FailedPreconditionError("the table is not initialized", hint="run its initializer first")
    rows, shape = _key_rows(table, keys), _batch_shape(table, keys) + table.value_shape
    is_shared = default.rank == len(table.value_shape)
    require_shape("default_value", default, table.value_shape if is_shared else shape)
    defaults = hlo.reshape(default, [*([] if is_shared else rows.shape[:1]), table.value.width])
    if table.is_static and not is_shared:
        # A default for each key is accepted, but TensorFlow reads only the first.
        defaults = hlo.gather(defaults, [hlo.constant(0, I64)])
    return hlo.reshape(perform(FindInTable, cell, rows, defaults)[0], shape)


@table_op(op, "LookupTableInsert", ["keys: Tin", "values: Tout"])
def insert(handle: TableHandle, keys: Value, values: Value) -> None:
    table, cell = handle.table, _cell_to_change(handle, "insert into")
    values = hlo.reshape(values, [count_pairs(table, keys, values), table.value.width])
    rows = _key_rows(table, keys)
    if table.dense:
        perform(partial(InsertIntoTable, max_load=table.dense.max_load), cell, rows, values, _bucket_hashes(rows))
    else:
        perform(InsertIntoTable, cell, rows, values)


@op("LookupTableRemoveV2", inputs=["table_handle: resource", "keys: Tin"], stateful=True)
def remove(handle: TableHandle, keys: Value) -> None:
    cell = _cell_to_change(handle, "remove from")
    handle.table.require_dtypes(keys.dtype, handle.table.value_dtype)
    perform(RemoveFromTable, cell, _key_rows(handle.table, keys))


@table_op(op, "LookupTableSize", outputs=["size: int64"])
def size(handle: TableHandle) -> Value:
    cell = handle.cell(False)
    return hlo.constant(0, I64) if cell is None else perform(MeasureTable, cell)[0]


def imported_entries(table: Table, keys: Value, values: Value) -> list[Value]:
    """Checks what an export gave, and makes the operands of `FillTable` from it."""
    if table.dense is None:
        count = count_pairs(table, keys, values)
        return [hlo.reshape(keys, [count, table.key.width]), hlo.reshape(values, [count, table.value.width])]
    table.require_dtypes(keys.dtype, values.dtype)
    count = keys.shape[0] if keys.rank else 1
    require_shape("keys", keys, (count, table.key.width))
    require_shape("values", values, (count, table.value.width))
    keys, values = hlo.reshape(keys, [count, table.key.width]), hlo.reshape(values, [count, table.value.width])
    buckets = hlo.constant(count, I64)
    is_valid = (buckets >= 4) & hlo.equal(buckets & (buckets - 1), 0)
    hlo.check(is_valid, f"{count} buckets is not a power of 2 that is at least 4")
    states = hlo.full([count], BucketState.LIVE.value, I8)
    for key, state in (table.dense.empty_key, BucketState.EMPTY), (table.dense.deleted_key, BucketState.DELETED):
        states = hlo.select(_is_key(keys, key), state.value, states)
    return [keys, values, states, _bucket_hashes(keys)]


@table_op(op, "LookupTableImport", ["keys: Tin", "values: Tout"])
def load(handle: TableHandle, keys: Value, values: Value) -> None:
    if handle.table.is_static:
        raise NotCompilableError("a static table is filled only in the executor")
    perform(FillTable, _cell_to_change(handle, "fill"), *imported_entries(handle.table, keys, values))


@table_op(op, "LookupTableExport", outputs=["keys: Tkeys", "values: Tvalues"])
def export(handle: TableHandle, *, Tkeys: DType, Tvalues: DType, context: LoweringContext) -> tuple[Value, Value]:
    table = handle.table
    table.require_dtypes(Tkeys, Tvalues)
    if (cell := handle.cell(False)) is None:
        raise AbortedError("the table is not initialized")
    entries, buckets = perform(MeasureTable, cell)
    count = context.late_size(buckets if table.dense else entries, _LIKELY_ENTRIES)
    key, value = (TensorType(dtype, (width,)) for dtype, width in (table.key, table.value))
    keys, values, states = perform(partial(ListTable, rows=count, key=key, value=value), cell)
    if table.dense is None:
        return hlo.reshape(keys, [count]), hlo.reshape(values, [count, *table.value_shape])
    for reserved, state in (table.dense.empty_key, BucketState.EMPTY), (table.dense.deleted_key, BucketState.DELETED):
        keys = hlo.select(hlo.equal(hlo.expand_dims(states, 1), state.value), hlo.constant(reserved.reshape(-1)), keys)
    return keys, values
