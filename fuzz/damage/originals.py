"""The sound models that are damaged. TensorFlow and Keras write them, in each of their formats."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from support import differential, keras_testing
from support.graph_comparison import scalar_function
from support.stablehlo_text import SAMPLE, SAMPLE_TYPES, call_module
from support.twins import counted, raw, tf, tf1, twins

from fuzz.damage.trials import Model

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def single_ops() -> list[list[Model]]:
    """For each op that has rows in the tests' tables, a graph of each row."""
    graphs = defaultdict(list)
    for row in differential.rows_of(differential.op_test_marks()):
        if not row.is_rejected and len(graphs[row.op]) < 12:
            graph, fetches = differential.graph_of(row)
            files = {"graph.pb": graph.SerializeToString(deterministic=True)}
            graphs[row.op].append(Model(f"a lone {row.op}", files, "graph.pb", [fetches or ["tested"]]))
    return [graphs[op] for op in sorted(graphs) if graphs[op]]


def models() -> list[Model]:
    graphs = (_recurrence, _branches, _containers, _updates, _xla, _stablehlo)
    return [
        *(_frozen(build, functional=False) for build in graphs),
        *(_frozen(build, functional=True) for build in (_recurrence, _branches)),
        _frozen(_branches, functional=False, name="graph.pbtxt"),
        _meta(write_version=tf1.train.SaverDef.V1),
        _meta(sharded=True),
        _saved_model(_trainer),
        _saved_model(_vocabulary),
        _keras(2, "model.h5"),
        _keras(3, "model.keras"),
    ]


def _files(folder: str) -> dict[str, bytes]:
    return {str(x.relative_to(folder)): x.read_bytes() for x in sorted(Path(folder).rglob("*")) if x.is_file()}


def _frozen(build: Callable, *, functional: bool, name: str = "graph.pb") -> Model:
    with twins(functional=functional), tempfile.TemporaryDirectory() as folder:
        steps = [[x.name for x in tf.nest.flatten(step)] for step in build(tf1.placeholder(tf.float32, [None, 4], "x"))]
        tf.io.write_graph(tf1.get_default_graph(), folder, name, as_text=name.endswith("txt"))
        title = f"{build.__name__[1:]} ({name}{', with functions' if functional else ''})"
        return Model(title, _files(folder), name, steps, {"x:0": X})


def _recurrence(x) -> Iterator:
    """A loop over TensorArrays, and its gradient, which brings stacks or lists."""
    states = tf.scan(lambda state, row: tf.tanh(state * row + 0.5), x)
    yield states, tf.gradients(states, x)


def _branches(x) -> Iterator:
    def step(i, total):
        (inner,) = counted(2, lambda j, y: [y + tf.cast(j, tf.float32)], [total])
        return [tf.cond(i % 2 > 0, lambda: inner * x[i], lambda: inner - 1)]

    (total,) = counted(3, step, [tf.zeros([4])])
    yield tf.switch_case(
        tf.argmax(total, output_type=tf.int32), [lambda: total, lambda: -total, lambda: tf.sort(total)]
    )


def _containers(x) -> Iterator:
    queue = tf.queue.PaddingFIFOQueue(9, [tf.float32], [[None]])
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, 8)
    keys = tf.constant([3, 1, 4], tf.int64)
    yield queue.enqueue_many([x]), queue.enqueue([x[0]]), table.insert(keys, x[:, 0])
    yield queue.dequeue_many(2), queue.size(), table.lookup(keys), table.export()
    items = raw.TensorListFromTensor(tensor=x, element_shape=[4])
    items = raw.TensorListPushBack(input_handle=items, tensor=x[1])
    items = raw.TensorListSetItem(input_handle=raw.TensorListResize(input_handle=items, size=5), index=4, item=x[2])
    described = {"element_dtype": tf.float32, "element_shape": [4]}
    pieces = raw.TensorListSplit(tensor=x, element_shape=[-1, 4], lengths=[1, 2])
    yield (
        raw.TensorListGather(input_handle=items, indices=[4, 0], **described),
        raw.TensorListPopBack(input_handle=items, **described)[1],
        raw.TensorListConcatV2(input_handle=pieces, element_shape=[-1, 4], leading_dims=[], element_dtype=tf.float32),
        tf.experimental.Optional.from_value(x).get_value(),
        tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [2, 1]).concat(),
        tf.TensorArray(tf.float32, 3).scatter([2, 0, 1], x).gather([1, 0]),
    )


def _updates(x) -> Iterator:
    """Optimizers and scatters on both kinds of variable."""
    variables = [tf1.Variable(X, use_resource=is_resource) for is_resource in (False, True)]
    loss = sum(tf.reduce_sum(tf.gather(v, [2, 0]) * x[0]) for v in variables), tf.reduce_sum(sum(variables) * x)
    optimizers = tf1.train.AdamOptimizer(), tf1.train.FtrlOptimizer(0.1), tf1.train.RMSPropOptimizer(0.1)
    training = [optimizer.minimize(part) for optimizer, part in zip(optimizers, (loss[1], loss[0], loss[0]))]
    yield tf1.global_variables_initializer()
    yield training
    yield [
        (tf1.scatter_add(v, [1], x[:1]), v.scatter_nd_update([[0, 1]], [2.0]), v[1:, 0].assign(x[0, :2]))
        for v in variables
    ]


def _xla(x) -> Iterator:
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.compiler.xla import xla_data_pb2 as proto

    add, less = (scalar_function(body, tf.float32, tf.float32) for body in (lambda a, b: a + b, lambda a, b: a < b))
    rows = proto.GatherDimensionNumbers(
        offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1
    )
    product = proto.DotDimensionNumbers(lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[1])
    yield (
        xla.variadic_sort([x], 1, less, True),
        xla.reduce(x, 0.0, [1], add),
        xla.reduce_window(x, 0.0, add, [2, 2]),
        xla.gather(x, [[2], [0]], rows, [1, 4]),
        xla.dot_general(x, x, product),
        xla.pad(x, 0.0, [1, 0], [0, 1], [1, 0]),
        xla.dynamic_update_slice(x, xla.dynamic_slice(x, [1, 1], [2, 2]), [0, 0]),
        xla.rng_bit_generator(tf.random.Algorithm.PHILOX.value, tf.constant([1, 2, 3], tf.uint64), [2, 3], tf.uint32),
    )


def _stablehlo(x) -> Iterator:
    yield call_module(SAMPLE, [x], SAMPLE_TYPES)


def _meta(**saver_options) -> Model:
    with twins(functional=False), tempfile.TemporaryDirectory() as folder:
        halves = tf1.fixed_size_partitioner(2)
        weights = tf1.get_variable("w", [4, 3], initializer=tf1.constant_initializer(0.5), partitioner=halves)
        bias = tf1.Variable([1.0, 2.0, 3.0], use_resource=False)
        tf.nn.softmax(tf1.placeholder(tf.float32, [None, 4], "x") @ tf.convert_to_tensor(weights) + bias, name="y")
        tf1.get_default_session().run(tf1.global_variables_initializer())
        saver = tf1.train.Saver(save_relative_paths=True, **saver_options)
        saver.save(tf1.get_default_session(), f"{folder}/model.ckpt")
        return Model(f"a checkpoint with {saver_options}", _files(folder), "model.ckpt.meta", [["y:0"]], {"x:0": X})


def _saved_model(build: Callable) -> Model:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as folder:
        module = tf.Module()
        serve = tf.function(build(module, Path(scratch)), autograph=False)
        tf.saved_model.save(module, folder, serve.get_concrete_function(tf.TensorSpec([None, 4], name="x")))
        return Model(
            f"{build.__name__[1:]} (SavedModel)", _files(folder), "saved_model.pb", ["serving_default"], {"x": X}
        )


def _trainer(module, scratch: Path) -> Callable:
    module.kernel, module.generator = tf.Variable(X[:2, :2, None, None]), tf.random.Generator.from_seed(1)

    def step(x):
        with tf.GradientTape() as tape:
            image = tf.nn.conv2d((x + module.generator.normal([4]))[None, :, :, None], module.kernel, 1, "SAME")
            pooled = tf.nn.max_pool2d(tf.nn.relu(image), 2, 1, "VALID")
            loss = tf.cond(x[0, 0] < 0, lambda: tf.reduce_mean(pooled * pooled), lambda: tf.reduce_sum(pooled))
        module.kernel.assign_sub(0.1 * tape.gradient(loss, module.kernel))
        return {"loss": loss}

    return step


def _vocabulary(module, scratch: Path) -> Callable:
    (scratch / "words.txt").write_text("-1\t7\n0\t8\n1\t9\n")
    words = tf.lookup.TextFileInitializer(str(scratch / "words.txt"), tf.string, 0, tf.int64, 1)
    module.numbers = tf.lookup.StaticHashTable(words, 0)
    module.names = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "?")
    module.names.insert(tf.constant([7, 8], tf.int64), ["seven", "eight"])
    module.suffix = tf.Variable("th")
    return lambda x: {"y": module.names.lookup(module.numbers.lookup(tf.as_string(x, precision=0))) + module.suffix}


def _keras(line: int, name: str) -> Model:
    keras = keras_testing.keras_of(line)
    layers, x = keras.layers, keras.Input([4], name="x")
    words = layers.Embedding(3, 4, mask_zero=True)(layers.Discretization([-0.5, 0.5])(x))
    states = layers.Bidirectional(layers.GRU(2, return_sequences=True))(words)
    mixed = layers.MultiHeadAttention(2, 2)(states, states) * 2
    chain = [layers.Reshape([2, 2, 4]), layers.Conv2D(2, 2, padding="same"), layers.BatchNormalization()]
    features = keras.Sequential([*chain, layers.MaxPooling2D(), layers.Flatten()])(mixed)
    model = keras.Model(x, layers.Dense(2, "softmax")(layers.Concatenate()([features, x[:, 1:]])))
    keras_testing.randomize(model)
    with tempfile.TemporaryDirectory() as folder:
        keras_testing.save(model, Path(folder, name))
        return Model(f"Keras {line} ({name})", _files(folder), name, ["serving_default"], {"x": X})
