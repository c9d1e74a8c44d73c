"""Past a stated limit or `memory_limit`, a request is refused before the memory is taken."""

import tracemalloc
import zlib

import numpy as np
import pytest
from support import large_graphs
from support.graph_writer import Graph
from support.saved_files import tf, tf1, write_graph

import tensorkiln
from tensorkiln import errors, limits
from tensorkiln.bridge import lowering, tracer
from tensorkiln.formats import tensors
from tensorkiln.graph import importer

ENGINES = ["auto", "compiled", "dataflow"]
LIMIT = 20 << 20
MANY = 1 << 28

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def loaded(tmp_path, engine, build, **options):
    """The graph maps the int32 scalar "n" to "y"."""
    path = write_graph(tmp_path / "graph.pb", lambda: tf.identity(build(tf1.placeholder(tf.int32, [], "n")), "y"))
    return tensorkiln.load(path, engine=engine, **options)


def assert_refused(model, feeds, match):
    """tracemalloc sees what NumPy and Python allocate."""
    tracemalloc.start()
    try:
        with pytest.raises(errors.ResourceExhaustedError, match=match):
            model.run("y:0", feeds, timeout=600)
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMIT
    finally:
        tracemalloc.stop()


def pushing(n, element):
    def body(i, items):
        return i + 1, tf.raw_ops.TensorListPushBack(input_handle=items, tensor=element(tf.cast(i, tf.float32)))

    empty = tf.raw_ops.EmptyTensorList(element_shape=[1 << 16], max_num_elements=-1, element_dtype=tf.float32)
    items = tf.while_loop(lambda i, _: i < n, body, [0, empty])[1]
    return tf.raw_ops.TensorListGetItem(input_handle=items, index=0, element_shape=[1 << 16], element_dtype=tf.float32)


def writing(n):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    step = lambda i, array: (i + 1, array.write(i, tf.fill([1 << 16], tf.cast(i, tf.float32))))  # noqa: E731
    return tf.while_loop(lambda i, _: i < n, step, [0, array])[1].read(0)


def sparse(n):
    return tf.SparseTensor([[0, 0]], [1], tf.cast([n, 4], tf.int64))


COMPILABLE = {
    "padded": lambda n: tf.io.decode_raw("a", tf.uint8, fixed_length=n),
    "fill": lambda n: tf.fill([n], 1.0),
    "temporary": lambda n: tf.sort(tf.cast(tf.range(n), tf.float32) % 7)[:2],
    "new elements": lambda n: pushing(n, lambda i: tf.fill([1 << 16], i)),
    "one element": lambda n: pushing(n, lambda i: tf.ones([1 << 16])),
    "array": writing,
    "reserved": lambda n: tf.TensorArray(tf.float32, n, element_shape=[8]).write(0, tf.ones(8)).stack(),
    "rows": lambda n: tf.sparse.fill_empty_rows(sparse(n), 0)[1],
    "ragged": lambda n: tf.ragged.constant([[1], []]).to_tensor(shape=[2, n]),
    "ranges": lambda n: tf.ragged.range([n]).values,
}
ON_THE_HOST = {
    "strings": lambda n: tf.strings.length(tf.tile(["a"], [n]))[0],
    "doubled": lambda n: tf.while_loop(lambda i, _: i < n, lambda i, s: (i + 1, tf.strings.join([s, s])), [0, "a"])[1],
    "joined": lambda n: tf.strings.reduce_join(tf.tile(["a" * 100_000], [tf.minimum(n, 10_000)])),
    "bincount": lambda n: tf.raw_ops.DenseBincount(input=[1], size=n, weights=tf.zeros([0]))[0],
    "segments": lambda n: tf.math.segment_sum([1.0], [n])[0],
}


@pytest.mark.parametrize("name", [*COMPILABLE, *ON_THE_HOST])
def test_the_memory_limit(tmp_path, engine, name):
    if engine == "compiled" and name in ON_THE_HOST:
        engine = "auto"
    model = loaded(tmp_path, engine, (COMPILABLE | ON_THE_HOST)[name], memory_limit=LIMIT)
    usual = model.run("y:0", {"n": 3})
    assert_refused(model, {"n": MANY if name != "reserved" else 1 << 23}, "bytes")
    np.testing.assert_array_equal(model.run("y:0", {"n": 3}), usual)


def test_results_that_fit_one_by_one_but_not_together(tmp_path, engine):
    model = loaded(tmp_path, engine, lambda n: tf.stack([tf.fill([n], i) for i in range(40)]), memory_limit=LIMIT)
    assert_refused(model, {"n": LIMIT // 16}, "limit is 20,971,520")


def test_memory_that_is_freed_counts_no_longer(tmp_path, engine):
    def count(n):
        return tf.while_loop(lambda x: x[0] < 50, lambda x: [x + 1], [tf.zeros([n])])[0]

    assert (loaded(tmp_path, engine, count, memory_limit=LIMIT).run("y:0", {"n": LIMIT // 16}) == 50).all()


def test_a_program_that_is_there_refuses_a_larger_size(tmp_path, engine):
    model = loaded(tmp_path, engine, lambda n: tf.fill([n], 1.0), memory_limit=10_000)
    for n in range(12):
        model.run("y:0", {"n": n})
    assert_refused(model, {"n": 5000}, "limit is 10,000")


@pytest.mark.parametrize(("n", "match"), [(4000, "memory limit is 20,971,520"), (MANY, "256 GiB")])
@pytest.mark.parametrize("result", ["fetched", "assigned"])
def test_a_call_past_a_limit_writes_nothing(tmp_path, engine, result, n, match):
    def build(n):
        calls, kept = tf.Variable(0, name="calls"), tf.Variable([[0.0]], shape=[None, None], name="kept")
        with tf.control_dependencies([calls.assign_add(1)]):
            square = tf.fill([n, n], 1.0)
        return square if result == "fetched" else tf.size(kept.assign(square))

    # The executor meets a node only once those before it have run.
    model = loaded(tmp_path, "auto" if engine == "dataflow" else engine, build, memory_limit=LIMIT)
    model.variables["calls"], model.variables["kept"] = 0, [[0.0]]
    for calls in range(2):
        assert_refused(model, {"n": n}, match)
        assert model.variables["calls"] == calls
        model.run("y:0", {"n": 3})


def test_a_compressed_bomb(tmp_path, engine):
    bomb = zlib.compress(bytes(4 * LIMIT), 1)
    model = loaded(tmp_path, "auto", lambda n: tf.io.decode_compressed(bomb, "ZLIB"), memory_limit=LIMIT)
    assert_refused(model, {"n": 0}, "limit is 20,971,520")


@pytest.mark.parametrize(("size", "match"), [(1 << 31, "bytes"), (1 << 50, "256 GiB")])
def test_a_constant_of_one_repeated_value(tmp_path, engine, size, match):
    graph = Graph()
    value = {"tensor": {"dtype": 1, "tensor_shape": tensors.shape_fields((size,)), "float_val": [2]}}
    path = graph.write(tmp_path / "graph.pb", graph.add("Const", dtype=np.float32, value=value))
    assert_refused(tensorkiln.load(path, engine=engine, memory_limit=LIMIT), {}, match)


def test_a_tensor_that_would_be_fused_away(tmp_path, engine):
    model = loaded(tmp_path, engine, lambda n: tf.reduce_sum(tf.fill([n, n], 1.0)))
    assert_refused(model, {"n": MANY}, "Fill.*256 GiB")


def test_a_large_one_among_several_results_is_not_folded(tmp_path, engine):
    model = loaded(
        tmp_path, engine, lambda n: tf.sparse.fill_empty_rows(sparse(MANY), 0)[0].values + n, memory_limit=LIMIT
    )
    assert_refused(model, {"n": 1}, "limit|bytes left")


def test_too_many_axes(tmp_path, engine):
    model = loaded(tmp_path, engine, lambda n: tf.reshape(1.0, tf.ones([n], tf.int32))[None])
    assert model.run("y:0", {"n": 3}).shape == (1, 1, 1, 1)
    with pytest.raises(errors.OpError, match="limit is 64"):
        model.run("y:0", {"n": limits.MAX_RANK})


def test_a_shape_that_would_take_too_much_to_fold(tmp_path, engine):
    def build(n):
        return tf.zeros([tf.reduce_min(tf.range(n)) + 2])

    model, feeds = loaded(tmp_path, engine, build), {"n": limits.MAX_FOLDED_BYTES // 2}
    assert model.run("y:0", feeds).shape == (2,)


@pytest.mark.parametrize("cross", [tf.sparse.cross, tf.sparse.cross_hashed])
def test_a_cross_that_would_pass_the_memory_limit(tmp_path, engine, cross):
    def build(n):
        column = tf.sparse.from_dense(tf.strings.as_string(tf.range(n))[None])
        return cross([column, column]).values

    model = loaded(tmp_path, engine, build, memory_limit=4 << 20)
    assert model.run("y:0", {"n": 30}).shape == (900,)
    with pytest.raises(errors.ResourceExhaustedError):
        model.run("y:0", {"n": 3000})


def nested_calls(path, depth, calls):
    """Each function calls the next so many times, and the last negates."""
    graph = Graph()
    for level in range(depth):
        signature = {
            "name": f"f{level}",
            "input_arg": [{"name": "x", "type": 1}],
            "output_arg": [{"name": "y", "type": 1}],
        }
        function, y = graph.proto.library.function.add(signature=signature), "x"
        for number in range(calls if level else 1):
            node = function.node_def.add(name=f"n{number}", op=f"f{level - 1}" if level else "Neg", input=[y])
            node.attr.add(key="T", value={"type": 1})
            y = f"n{number}:y:0"
        function.ret["y"] = y
    return graph.write(path, graph.add(f"f{depth - 1}", "x"))


def test_too_many_nodes(tmp_path, engine, monkeypatch):
    path, expected = large_graphs.write(tmp_path / "graph.pb", "chain", 100)
    for module in (lowering, tracer):
        monkeypatch.setattr(module, "MAX_COMPILED_NODES", 30)
    model = tensorkiln.load(path, engine=engine)
    if engine == "compiled":
        with pytest.raises(errors.UnimplementedError, match="limit is 30"):
            model.run("y:0", {"x": large_graphs.X})
    else:
        np.testing.assert_array_equal(model.run("y:0", {"x": large_graphs.X}), expected)
    monkeypatch.setattr(importer, "MAX_NODES", 99)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # The old one was filled under the higher limit.
    with pytest.raises(errors.ResourceExhaustedError, match="limit of 99"):
        tensorkiln.load(path, engine=engine)


def test_calls_that_double_at_each_level(tmp_path, engine):
    model = tensorkiln.load(nested_calls(tmp_path / "graph.pb", 40, 2), engine=engine)
    assert_refused(model, {"x": 1}, "more nodes than the limit of 5,000,000")


@pytest.mark.parametrize("depth", [limits.MAX_COMPILED_DEPTH - 1, limits.MAX_DEPTH - 1, 3000])
def test_deep_calls(tmp_path, engine, depth):
    model = tensorkiln.load(nested_calls(tmp_path / "graph.pb", depth, 1), engine=engine)
    if depth < (limits.MAX_COMPILED_DEPTH if engine == "compiled" else limits.MAX_DEPTH):
        assert model.run("y:0", {"x": 1}) == -1
    else:
        with pytest.raises(errors.OpError, match=r"nested .*deep"):
            model.run("y:0", {"x": 1})


@pytest.mark.parametrize("kind", ["loops", "branches"])
def test_deep_control_flow(tmp_path, engine, kind):
    def nest(x, depth):
        if depth == 0:
            return x + 1
        if kind == "branches":
            return tf.cond(x >= 0, lambda: nest(x, depth - 1), lambda: x)
        return tf.while_loop(lambda y: y < 1, lambda y: nest(y, depth - 1), [x])

    assert loaded(tmp_path, engine, lambda n: nest(n, 25)).run("y:0", {"n": 0}) == 1
