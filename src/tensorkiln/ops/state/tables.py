"""Lookup tables and their initialisers. Each op has a V2 form on resources and an older one on references."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from typing import cast

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I64, STRING, Array, DType
from tensorkiln.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, UnimplementedError
from tensorkiln.ops.attribute_kinds import Attrs, AttrValue
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, elements, scalar
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Implementation, Signature
from tensorkiln.ops.resources import HostValue, Resource, resource_as
from tensorkiln.ops.text.hash_functions import MASK, murmur
from tensorkiln.ops.text.numerals import parse_numbers
from tensorkiln.support import memory
from tensorkiln.support.locks import StateLock

host_op = HostKernels(__name__)

_LINE_NUMBER, _WHOLE_LINE = -1, -2


class Table(Resource):
    """A mutable table. A key is a Python scalar or a tuple of them; a value is a Python scalar or an array."""

    def __init__(
        self, key_dtype: DType, value_dtype: DType, value_shape: tuple[int, ...] = (), key_shape: tuple[int, ...] = ()
    ) -> None:
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self.key_shape, self.value_shape = key_shape, value_shape
        self.entries: dict[Hashable, object] = {}
        self.lock = StateLock()

    def find(self, keys: Array, default: Array) -> Array:
        self.require_dtypes(keys.dtype, default.dtype)
        shape = self._shape_of_values(keys)
        memory.require_array(shape, self.value_dtype)
        if default.shape == self.value_shape:
            defaults: Iterable[object] = repeat(self._values(default)[0])
        else:
            require_shape("default_value", default, shape)
            defaults = self._values(default)
        with self.lock:
            found = list(map(self.entries.get, self._keys(keys), defaults))
        return np.array(found, self.value_dtype).reshape(shape)

    def insert(self, keys: Array, values: Array) -> None:
        pairs = self._pairs(keys, values)
        with self.lock:
            self.entries.update(pairs)

    def remove(self, keys: Array) -> None:
        self.require_dtypes(keys.dtype, self.value_dtype)
        self._shape_of_values(keys)
        with self.lock:
            for key in self._keys(keys):
                self.entries.pop(key, None)

    def load(self, keys: Array, values: Array) -> None:
        """Replaces the entries with what `export` gave."""
        with self.lock:
            self.entries = dict(self._pairs(keys, values))

    def export(self) -> tuple[Array, Array]:
        with self.lock:
            keys, values = list(self.entries), list(self.entries.values())
        return (
            np.array(keys, self.key_dtype).reshape(len(keys), *self.key_shape),
            np.array(values, self.value_dtype).reshape(len(keys), *self.value_shape),
        )

    def require_dtypes(self, key_dtype: DType, value_dtype: DType) -> None:
        if (key_dtype, value_dtype) != (self.key_dtype, self.value_dtype):
            raise InvalidArgumentError(
                f"the table maps {dtypes.name(self.key_dtype)} to {dtypes.name(self.value_dtype)}, "
                f"not {dtypes.name(key_dtype)} to {dtypes.name(value_dtype)}"
            )

    def _shape_of_values(self, keys: Array) -> tuple[int, ...]:
        batch = keys.shape[: keys.ndim - len(self.key_shape)]
        require_shape("keys", keys, batch + self.key_shape)
        return batch + self.value_shape

    def _keys(self, keys: Array) -> list[Hashable]:
        return list(map(tuple, keys.reshape(-1, *self.key_shape).tolist())) if self.key_shape else elements(keys)

    def _values(self, values: Array) -> list[object]:
        if not self.value_shape:
            return elements(values)
        memory.require(math.prod(values.shape[:-1]) * ARRAY_OVERHEAD)
        # Each row is copied, lest one live entry keep a whole batch in memory.
        return [row.copy() for row in values.reshape(math.prod(values.shape[:-1]), *self.value_shape)]

    def _pairs(self, keys: Array, values: Array) -> Iterable[tuple[Hashable, object]]:
        self.require_dtypes(keys.dtype, values.dtype)
        require_shape("values", values, self._shape_of_values(keys))
        return zip(self._keys(keys), self._values(values))


class StaticTable(Table):
    """A table that is filled once."""

    is_initialized = False

    def find(self, keys: Array, default: Array) -> Array:
        if not self.is_initialized:
            raise FailedPreconditionError("the table is not initialized", hint="run its initializer first")
        # A default for each key is accepted, but TensorFlow reads only the first.
        if default.size and default.shape == keys.shape:
            default = default.reshape(-1)[:1].reshape(())
        return super().find(keys, default)

    def insert(self, keys: Array, values: Array) -> None:
        raise UnimplementedError("cannot insert into an immutable table")

    def remove(self, keys: Array) -> None:
        raise UnimplementedError("cannot remove from an immutable table")

    def load(self, keys: Array, values: Array) -> None:
        pairs = self._pairs(keys, values)
        require(keys.size, "a table cannot be initialized with no keys")
        with self.lock:
            if self.is_initialized:
                # Like TensorFlow, we take a second initialisation of the same size to be a repeat of the first.
                if keys.size != len(self.entries):
                    raise FailedPreconditionError("the table was already initialized with different data")
                return
            entries: dict[Hashable, object] = {}
            for key, value in pairs:
                if (first := entries.setdefault(key, value)) is not value and first != value:
                    raise FailedPreconditionError(f"the key {key!r} has two values, {first!r} and {value!r}")
            self.entries, self.is_initialized = entries, True

    def export(self) -> tuple[Array, Array]:
        if not self.is_initialized:
            raise AbortedError("the table is not initialized")
        return super().export()


class DenseTable(Table):
    """A table that checkpoints hold as the buckets of an open-addressed hash table, unused ones included."""

    def __init__(
        self,
        empty_key: Array,
        deleted_key: Array,
        value_dtype: DType,
        value_shape: tuple[int, ...],
        buckets: int,
        load: float,
    ) -> None:
        super().__init__(empty_key.dtype, value_dtype, value_shape, empty_key.shape)
        require(empty_key.ndim <= 1 and empty_key.size, "empty_key must be a scalar or a vector with elements")
        require_shape("deleted_key", deleted_key, empty_key.shape)
        require(0 < load < 1, f"max_load_factor is {load}, but must be between 0 and 1")
        self.empty_key, self.deleted_key, self.max_load = empty_key.copy(), deleted_key.copy(), load
        self.reserved = {*super()._keys(empty_key), *super()._keys(deleted_key)}
        require(len(self.reserved) == 2, "empty_key and deleted_key must differ")
        self._clear_buckets(buckets)

    def _clear_buckets(self, buckets: int) -> None:
        require(buckets >= 4 and buckets.bit_count() == 1, f"{buckets} buckets is not a power of 2 that is at least 4")
        self.buckets = buckets
        self._places: dict[Hashable, int] = {}
        self._taken: set[int] = set()
        self._deleted: dict[int, object] = {}  # A bucket whose key was removed keeps its value.

    def insert(self, keys: Array, values: Array) -> None:
        pairs = self._pairs(keys, values)
        with self.lock:
            buckets, needed = self.buckets, len(self.entries) + keys.size // self.empty_key.size
            while needed > buckets * self.max_load:
                buckets *= 2
            if buckets > self.buckets:
                kept = sorted(self._places, key=self._places.__getitem__)
                self._clear_buckets(buckets)
                for key in kept:
                    self._place(key)
            for key, value in pairs:
                if key not in self.entries:
                    self._place(key)
                self.entries[key] = value

    def remove(self, keys: Array) -> None:
        self.require_dtypes(keys.dtype, self.value_dtype)
        self._shape_of_values(keys)
        with self.lock:
            for key in self.entries.keys() & self._keys(keys):
                self._taken.remove(place := self._places.pop(key))
                self._deleted[place] = self.entries.pop(key)

    def load(self, keys: Array, values: Array) -> None:
        self.require_dtypes(keys.dtype, values.dtype)
        buckets = len(keys) if keys.ndim else 1
        require_shape("keys", keys, (buckets, self.empty_key.size))
        require_shape("values", values, (buckets, math.prod(self.value_shape)))
        values = values.reshape(buckets, *self.value_shape)
        is_deleted = (keys == self.deleted_key).all(axis=1)
        used = np.flatnonzero(~is_deleted & (keys != self.empty_key).any(axis=1))
        found = self._keys(keys[used])
        with self.lock:
            self._clear_buckets(buckets)
            self.entries = dict(zip(found, self._values(values[used])))
            self._places = dict(zip(found, used.tolist()))
            self._taken = set(self._places.values())
            self._deleted = dict(zip(np.flatnonzero(is_deleted).tolist(), self._values(values[is_deleted])))

    def export(self) -> tuple[Array, Array]:
        with self.lock:
            width = math.prod(self.value_shape)
            bucket_bytes = self.empty_key.nbytes + width * self.value_dtype.itemsize
            memory.require((self.buckets + len(self.entries)) * bucket_bytes)
            (keys, values), places = super().export(), [self._places[key] for key in self.entries]
            key_buckets = np.tile(self.empty_key.reshape(1, -1), (self.buckets, 1))
            value_buckets = dtypes.zeros((self.buckets, width), self.value_dtype)
            for place, value in self._deleted.items():
                key_buckets[place], value_buckets[place] = self.deleted_key.reshape(-1), value
        key_buckets[places] = keys.reshape(len(keys), self.empty_key.size)
        value_buckets[places] = values.reshape(len(keys), width)
        return key_buckets, value_buckets

    def _place(self, key: Hashable) -> None:
        """Gives a new key the first free bucket, by TensorFlow's quadratic probing."""
        place, step = _hash_key(key if isinstance(key, tuple) else (key,)) % self.buckets, 0
        while place in self._taken:
            step += 1
            place = (place + step) % self.buckets
        self._places[key] = place
        self._taken.add(place)
        self._deleted.pop(place, None)

    def _keys(self, keys: Array) -> list[Hashable]:
        found = super()._keys(keys)
        require(self.reserved.isdisjoint(found), "the empty key and the deleted key cannot be used as keys")
        return found


def _hash_key(parts: Sequence[Hashable]) -> int:
    hashes = [murmur(part) if isinstance(part, bytes) else cast(int, part) & MASK for part in parts]
    if len(hashes) == 1:
        return hashes[0]
    state = 0
    for value in hashes:
        state ^= (value + 0x9E3779B97F4A7800 + (state << 10) + (state >> 4)) & MASK
    return state


def _creator(name: str, inputs: Sequence[str] = (), **attrs: AttrValue) -> Callable[[Callable[..., Table]], None]:
    """Registers the ops that hand out a table made by a function of the node's inputs and attributes."""

    def register(create: Callable[..., Table]) -> None:
        def anonymous(*arrays: Array, context: HostContext) -> Table:
            return create(*arrays, **context.node.attrs)

        def shared(*arrays: Array, key_dtype: DType, value_dtype: DType, context: HostContext) -> Table:
            table = context.resources.named_by(context.node, Table, lambda: anonymous(*arrays, context=context))
            table.require_dtypes(key_dtype, value_dtype)
            return table

        types = Signature(key_dtype=dtypes.INDICES | {STRING}, value_dtype=dtypes.ALL)
        sharing = {"container": "", "shared_name": "", "use_node_name_sharing": False, **attrs}
        forms: list[tuple[str, str, Attrs, Callable[..., Table]]] = [
            (f"{name}V2", "resource", sharing, shared),
            (f"Anonymous{name}", "resource", attrs, anonymous),
        ]
        if not inputs:  # The old dense table has no deleted key, and TensorFlow can no longer make one.
            forms.append((name, "Ref(string)", sharing, shared))
        for form, handle, defaults, kernel in forms:
            outputs = [f"table_handle: {handle}"]
            host_op(form, types, inputs=inputs, outputs=outputs, attrs=defaults, stateful=True)(kernel)

    return register


def _value_shape(shape: tuple[int, ...] | None, ranks: Sequence[int]) -> tuple[int, ...]:
    if shape is None or len(shape) not in ranks or -1 in shape:
        raise InvalidArgumentError(f"value_shape is {shape}, but must be known and have a rank in {list(ranks)}")
    return shape


@_creator("HashTable")
def static_table(**attrs: AttrValue) -> Table:
    return StaticTable(attrs["key_dtype"], attrs["value_dtype"])


@_creator("MutableHashTable")
def mutable_table(**attrs: AttrValue) -> Table:
    return Table(attrs["key_dtype"], attrs["value_dtype"])


@_creator("MutableHashTableOfTensors", value_shape=())
def mutable_table_of_tensors(**attrs: AttrValue) -> Table:
    return Table(attrs["key_dtype"], attrs["value_dtype"], _value_shape(attrs["value_shape"], [1]))


@_creator(
    "MutableDenseHashTable",
    ["empty_key: key_dtype", "deleted_key: key_dtype"],
    value_shape=(),
    initial_num_buckets=131072,
    max_load_factor=float(np.float32(0.8)),
)
def dense_table(empty_key: Array, deleted_key: Array, /, **attrs: AttrValue) -> Table:
    shape, buckets = _value_shape(attrs["value_shape"], [0, 1]), attrs["initial_num_buckets"]
    return DenseTable(empty_key, deleted_key, attrs["value_dtype"], shape, buckets, attrs["max_load_factor"])


def _table_op(
    name: str, inputs: Sequence[str] = (), outputs: Sequence[str] = (), attrs: Attrs | None = None
) -> Callable[[Implementation], Implementation]:
    def register(kernel: Implementation) -> Implementation:
        for form, handle in [(name, "Ref(string)"), (f"{name}V2", "resource")]:
            host_op(form, inputs=[f"table_handle: {handle}", *inputs], outputs=outputs, attrs=attrs, stateful=True)(
                kernel
            )
        return kernel

    return register


@_table_op("LookupTableFind", ["keys: Tin", "default_value: Tout"], outputs=["values: Tout"])
def find(handle: HostValue, keys: Array, default_value: Array) -> Array:
    return resource_as(Table, handle).find(keys, default_value)


@_table_op("LookupTableInsert", ["keys: Tin", "values: Tout"])
def insert(handle: HostValue, keys: Array, values: Array) -> None:
    resource_as(Table, handle).insert(keys, values)


@host_op("LookupTableRemoveV2", inputs=["table_handle: resource", "keys: Tin"], stateful=True)
def remove(handle: HostValue, keys: Array) -> None:
    resource_as(Table, handle).remove(keys)


@_table_op("LookupTableSize", outputs=["size: int64"])
def size(handle: HostValue) -> Array:
    return np.array(len(resource_as(Table, handle).entries), I64)


@_table_op("LookupTableImport", ["keys: Tin", "values: Tout"])
def load(handle: HostValue, keys: Array, values: Array) -> None:
    resource_as(Table, handle).load(keys, values)


@_table_op("LookupTableExport", outputs=["keys: Tkeys", "values: Tvalues"])
def export(handle: HostValue, *, Tkeys: DType, Tvalues: DType) -> tuple[Array, Array]:
    table = resource_as(Table, handle)
    table.require_dtypes(Tkeys, Tvalues)
    return table.export()


@_table_op("InitializeTable", ["keys: Tkey", "values: Tval"])
def initialize(handle: HostValue, keys: Array, values: Array) -> None:
    require_rank("keys", keys, 1)
    require_rank("values", values, 1)
    resource_as(StaticTable, handle).load(keys, values)


@_table_op(
    "InitializeTableFromTextFile", ["filename: string"], attrs={"vocab_size": -1, "delimiter": "\t", "offset": 0}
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
    table, name = resource_as(StaticTable, handle), scalar("filename", filename)
    require(len(delimiter) == 1 and delimiter.isascii(), f"the delimiter is {delimiter!r}, but must be one byte")
    lines = context.asset(name).replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
    if vocab_size != -1:
        require(len(lines) >= vocab_size, f"{name!r} has {len(lines)} lines, but vocab_size is {vocab_size}")
        lines = lines[:vocab_size]
    if b"" in lines:
        raise InvalidArgumentError(f"line {lines.index(b'') + 1} of {name!r} is empty")

    def column(index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            require(dtype == I64, f"line numbers are int64, but the table holds {dtypes.name(dtype)}")
            return np.arange(len(lines)) + offset
        if index == _WHOLE_LINE:
            return parse_numbers(lines, dtype)
        rows = [line.split(delimiter.encode()) for line in lines]
        require(0 <= index < min(map(len, rows), default=index + 1), f"a line of {name!r} has no column {index}")
        return parse_numbers((row[index] for row in rows), dtype)

    keys, values = column(key_index, table.key_dtype), column(value_index, table.value_dtype)
    with table.lock:
        if not table.is_initialized:  # Tables that share a name are initialised once for each user.
            table.load(keys, values)
