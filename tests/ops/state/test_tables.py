from types import SimpleNamespace

import numpy as np
import pytest
from support.differential import _backend, assert_same, floats, tensorflow, values
from support.native import native
from support.twins import after, raw
from support.twins import twins as graph_twins

from tensorkiln import errors, ops
from tensorkiln.dtypes import BOOL, F32, I32, I64, STRING
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import Node
from tensorkiln.ops.resources import Resources
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.dispatcher import Dispatcher
from tensorkiln.runtime.executor.lone_ops import _function_of, contiguous


def text(*items):
    return np.array([item.encode() for item in items], object)


class Twins:
    """One table in TensorFlow and one here, on which each op must give the same answer or the same kind of error."""

    is_native = False

    def __init__(self, kind, key_dtype, value_dtype, folder=None, **arguments):
        self.folder, self.resources = folder, Resources()
        self.compiler, self.programs = Compiler(self.resources, _backend if self.is_native else None), {}
        self.types = {"Tkeys": key_dtype, "Tvalues": value_dtype}
        arguments |= {"key_dtype": key_dtype, "value_dtype": value_dtype}
        (self.ours,), self.theirs = (
            self.run_ours(f"{kind}V2", arguments),
            self.run_theirs(f"Anonymous{kind}", arguments),
        )

    def run_ours(self, op, arguments):
        definition = ops.lookup(op)
        node = Node("table", op, attrs={**definition.defaults, **arguments})
        context = SimpleNamespace(node=node, resources=self.resources, assets=Assets(self.folder))
        inputs = [arguments[x.name] for x in definition.inputs]
        is_compiled = self.is_native and op == "LookupTableImportV2" and not self.ours.is_static
        if definition.host and not is_compiled:
            return definition.invoke(definition.host, node, inputs, context)
        if op not in self.programs:
            attrs = {name: value for name, value in arguments.items() if name.startswith("T")}
            function = _function_of(Node("table", op, (None,) * len(inputs), attrs=attrs), definition)
            self.programs[op] = Dispatcher(self.compiler, lambda: function, [()] * len(inputs))
        return self.programs[op](contiguous(inputs))

    def run_theirs(self, op, arguments):
        tf = tensorflow()
        if "empty_key" in arguments:  # Python's wrapper takes the key type from the key.
            arguments = {name: value for name, value in arguments.items() if name != "key_dtype"}
        converted = {name: tf.string if value is STRING else value for name, value in arguments.items()}
        return getattr(tf.raw_ops, op)(**converted)

    def check(self, op, **arguments):
        ours = {**arguments, "table_handle": self.ours}
        try:
            expected = self.run_theirs(op, {**arguments, "table_handle": self.theirs})
        except tensorflow().errors.OpError as error:
            with pytest.raises(getattr(errors, type(error).__name__)):
                self.run_ours(op, ours)
            return
        for found in self.run_ours(op, ours):
            assert_same(found, np.asarray(expected.numpy(), found.dtype if found.dtype == STRING else None))

    def check_lookup(self, keys, default):
        self.check("LookupTableFindV2", keys=keys, default_value=default)
        self.check("LookupTableSizeV2")

    def swap_contents(self):
        """Each imports what the other exports."""
        ours = self.run_ours("LookupTableExportV2", {"table_handle": self.ours, **self.types})
        theirs = self.run_theirs("LookupTableExportV2", {"table_handle": self.theirs, **self.types})
        assert [x.shape for x in ours] == [tuple(x.shape) for x in theirs]
        self.run_theirs("LookupTableImportV2", {"table_handle": self.theirs, "keys": ours[0], "values": ours[1]})
        keys, contents = (x.numpy() for x in theirs)
        self.run_ours("LookupTableImportV2", {"table_handle": self.ours, "keys": keys, "values": contents})


@pytest.fixture(params=["evaluated", "native"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(Twins, "is_native", request.param == "native")


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("initializer", ["InitializeTableV2", "LookupTableImportV2"])
def test_a_static_table_is_filled_once(initializer):
    twins, queries = Twins("HashTable", STRING, I64), text("a", "b", "z", "").reshape(2, 2)
    twins.check_lookup(queries, np.array(-1))
    twins.check(initializer, keys=text("a", "b"), values=np.array([1]))
    twins.check(initializer, keys=text("a"), values=floats(1))
    for keys, numbers in (["a", "b", "a"], [1, 2, 1]), (["x", "y"], [3, 4]), (["x"], [3]):
        twins.check(initializer, keys=text(*keys), values=np.array(numbers))
        twins.check_lookup(queries, np.array(-1))
    twins.check_lookup(text("b").reshape(()), np.array(-1))
    twins.check_lookup(text("y", "z"), np.array([5, 6]))
    twins.check_lookup(np.array([1]), np.array(-1))
    twins.check("LookupTableInsertV2", keys=text("q"), values=np.array([1]))


@pytest.mark.parametrize("keys", [[1, 1], []])
def test_a_static_table_with_clashing_keys_or_none(keys):
    twins = Twins("HashTable", I64, F32)
    twins.check("LookupTableImportV2", keys=np.array(keys, I64), values=floats(len(keys)))
    twins.check("LookupTableFindV2", keys=np.array([1]), default_value=floats())


def dense(empty, deleted, **attrs):
    return {"empty_key": np.array(empty), "deleted_key": np.array(deleted), "initial_num_buckets": 4, **attrs}


@pytest.mark.parametrize(
    ("kind", "key_dtype", "value_dtype", "arguments"),
    [
        ("MutableHashTable", I64, STRING, {}),
        ("MutableHashTable", STRING, BOOL, {}),
        ("MutableHashTableOfTensors", I32, F32, {"value_shape": (3,)}),
        ("MutableHashTableOfTensors", I64, STRING, {"value_shape": (2,)}),
        ("MutableDenseHashTable", I64, F32, dense(-99, 99)),
        ("MutableDenseHashTable", I64, I64, dense([0, 99], [99, 0], value_shape=(2,))),
        ("MutableDenseHashTable", STRING, F32, dense(text("").reshape(()), text("$").reshape(()), value_shape=(2,))),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_mutable_tables(kind, key_dtype, value_dtype, arguments):
    twins, inner = Twins(kind, key_dtype, value_dtype, **arguments), arguments.get("value_shape", ())
    keys = values(30, *np.shape(arguments.get("empty_key", 0)), dtype=key_dtype)
    default = values(*inner, dtype=value_dtype)
    twins.check_lookup(keys, default)
    twins.check("LookupTableInsertV2", keys=keys[:15], values=values(15, *inner, dtype=value_dtype))
    twins.check("LookupTableInsertV2", keys=keys[:2], values=values(3, *inner, dtype=value_dtype))
    twins.check("LookupTableRemoveV2", keys=keys[12:18])
    twins.check_lookup(keys, default)
    twins.check_lookup(keys[:0], default)
    twins.swap_contents()
    twins.check_lookup(keys, default)
    if "empty_key" in arguments:
        twins.check_lookup(arguments["empty_key"][None], default)
    else:
        twins.check_lookup(keys, values(30, *inner, dtype=value_dtype))


@pytest.mark.parametrize(
    ("contents", "key_dtype", "value_dtype", "attrs"),
    [
        ("a\nb c\r\n2", STRING, I64, {"key_index": -2, "value_index": -1, "offset": 5}),
        ("a\nb\nc\n", I64, STRING, {"key_index": -1, "value_index": -2, "vocab_size": 2}),
        ("0.5,a,x\n-1,2,\n", STRING, F32, {"key_index": 1, "value_index": 0, "delimiter": ","}),
        ("1\n2\n", I64, I64, {"key_index": -2, "value_index": -1}),
        ("1\n2\n", I64, I64, {"key_index": 0, "value_index": -1}),
        ("a\n", STRING, I64, {"key_index": -2, "value_index": -1, "vocab_size": 2}),
        ("a\n\nb\n", STRING, I64, {"key_index": -2, "value_index": -1}),
        ("a\na\n", STRING, I64, {"key_index": -2, "value_index": -1}),
        ("a\t1\nb\n", STRING, I64, {"key_index": 0, "value_index": 1}),
        ("a\tone\n", STRING, I64, {"key_index": 0, "value_index": 1}),
        (None, STRING, I64, {"key_index": -2, "value_index": -1}),
    ],
)
def test_text_files(tmp_path, contents, key_dtype, value_dtype, attrs):
    path, twins = tmp_path / "vocabulary", Twins("HashTable", key_dtype, value_dtype, tmp_path)
    if contents is not None:
        path.write_bytes(contents.encode())
    for _ in range(2):
        twins.check("InitializeTableFromTextFileV2", filename=text(str(path)).reshape(()), **attrs)
    keys = text("a", "b c", "2") if key_dtype == STRING else np.arange(3)
    twins.check("LookupTableFindV2", keys=keys, default_value=values(dtype=value_dtype))


def test_nodes_with_one_shared_name_share_a_table():
    twins = Twins("MutableHashTable", I64, I64)
    same = {"key_dtype": I64, "value_dtype": I64, "shared_name": "table"}
    assert twins.run_ours("MutableHashTable", same) == [twins.ours]
    with pytest.raises(errors.InvalidArgumentError, match="maps int64 to int64"):
        twins.run_ours("MutableHashTableV2", {**same, "value_dtype": F32})


@pytest.mark.parametrize(
    ("key_dtype", "arguments"),
    [
        (I64, dense(-99, 99)),
        (I64, dense([0, 99], [99, 0], value_shape=(2,))),
        (STRING, dense(text("").reshape(()), text("$").reshape(()))),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_a_dense_table_exports_tensorflows_buckets(key_dtype, arguments):
    twins, inner = Twins("MutableDenseHashTable", key_dtype, F32, **arguments), arguments.get("value_shape", ())
    numbers = np.arange(60) ** 2 + 100
    keys = text(*map(str, numbers)) if key_dtype == STRING else np.c_[numbers, numbers % 7] if inner else numbers

    def check_export():
        found = twins.run_ours("LookupTableExportV2", {"table_handle": twins.ours, **twins.types})
        expected = twins.run_theirs("LookupTableExportV2", {"table_handle": twins.theirs, **twins.types})
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs.numpy())

    for start in range(0, 60, 6):
        twins.check("LookupTableInsertV2", keys=keys[start : start + 6], values=floats(6, *inner, seed=start))
        check_export()
        twins.check("LookupTableRemoveV2", keys=keys[start // 2 : start + 3 : 3])
        check_export()
        if start == 30:
            twins.swap_contents()
            check_export()


def life_of(kind, form):
    steps = [f"LookupTable{step}{form}" for step in ("Import", "Insert", "Find", "Size", "Export")]
    return pytest.param(kind + form, form, marks=native(kind + form, *steps, *["LookupTableRemoveV2"] * bool(form)))


@pytest.mark.parametrize(
    ("kind", "form"),
    [life_of(kind, form) for kind in ("MutableHashTable", "MutableHashTableOfTensors") for form in ("", "V2")],
)
def test_a_tables_whole_life_in_one_program(kind, form):
    inner, tf = (2,) * ("OfTensors" in kind), tensorflow()
    with graph_twins() as both:
        shape = {"value_shape": inner} if inner else {}
        table = getattr(raw, kind)(key_dtype=I64, value_dtype=F32, **shape)

        def step(name, **arguments):
            return getattr(raw, f"LookupTable{name}{form}")(table_handle=table, **arguments)

        keys = np.arange(6)
        with after(step("Import", keys=keys[:3], values=floats(3, *inner))):
            last = step("Insert", keys=keys[2:5], values=floats(3, *inner, seed=1))
        with after(last):
            last = step("Remove", keys=keys[:1]) if form else last
        with after(last):
            listed, _ = step("Export", Tkeys=I64, Tvalues=F32)
            both.agree([step("Find", keys=keys, default_value=floats(*inner)), step("Size"), tf.sort(listed)])


@native("HashTable", "HashTableV2", "MutableDenseHashTableV2")
def test_new_tables_are_empty():
    with graph_twins() as both:
        dense_table = raw.MutableDenseHashTableV2(value_dtype=F32, **dense(-1, -2))
        old, new = (create(key_dtype=I64, value_dtype=F32) for create in (raw.HashTable, raw.HashTableV2))
        sizes = [raw.LookupTableSizeV2(table_handle=table) for table in (new, dense_table)]
        both.agree([raw.LookupTableSize(table_handle=old), *sizes])
