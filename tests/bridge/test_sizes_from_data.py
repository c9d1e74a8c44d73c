"""Common patterns whose sizes come from data. Each is one program, whether it finds many rows, one or none."""

import numpy as np
import pytest
from support.differential import floats
from support.twins import after, imported, raw, read, request_of, tf, tf1, twins

from tensorkiln import errors
from tensorkiln.bridge.lowering import lower
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo.primitives import Gather
from tensorkiln.hlo.routines import Routine
from tensorkiln.ops.filters import cpu_filter, gpu_filter
from tensorkiln.ops.resources import Resources

ROWS, WIDTH = 6, 4
TABLE = floats(ROWS, WIDTH, seed=1)


def positive(x):
    return x[:, 0] > 0


def kept(x):
    return tf.boolean_mask(x, positive(x))


def count(x):
    return tf.reduce_sum(tf.cast(positive(x), "int32"))


def buckets(x):
    return tf.cast(abs(x[:, 1]) * 2.9, "int32")


def entries(x):
    places = tf.where((x > 0) & positive(x)[:, None])
    return tf.SparseTensor(places, tf.cast(tf.gather_nd(x, places) * 2.9, "int64"), tf.shape(x, "int64"))


def with_gradient(function):
    def both(x):
        y = function(x)
        return y, tf.convert_to_tensor(tf.gradients(tf.reduce_sum(y * y), x)[0])

    return both


def stitched(x):
    parts, places = (tf.dynamic_partition(y, buckets(x) % 3, 3) for y in (x, tf.range(tf.shape(x)[0])))
    return tf.dynamic_stitch(places, [part * (number + 1.0) for number, part in enumerate(parts)])


def deduplicated(x):
    ids, places = tf.unique(buckets(kept(x)))
    return tf.tensor_scatter_nd_sub(TABLE, ids[:, None], tf.math.unsorted_segment_sum(kept(x), places, tf.size(ids)))


def bags(x):
    # With no ids at all, TensorFlow leaves the gradient unwritten.
    ids = tf.concat([buckets(kept(x)), [1]], 0)
    return tf.sparse.segment_sqrt_n(x, ids % 2, tf.sort(ids))


def attention(x):
    return tf.nn.softmax(tf.matmul(kept(x), kept(x), transpose_b=True)) @ kept(x)


def generated(x):
    def step(i, tokens, scores):
        banned = tf.where(tf.equal(tokens, tf.reduce_max(tokens, 1, keepdims=True)))
        places = tf.stack([tf.cast(banned[:, 0], "int32"), tf.gather_nd(tokens, banned)], 1)
        scores = tf.tensor_scatter_nd_update(
            scores, places, tf.fill(tf.shape(places)[:1], -9.0 - tf.cast(i, "float32"))
        )
        return i + 1, tf.concat([tokens[:, -i:], tf.argmax(scores, 1, "int32")[:, None]], 1), scores

    shapes = [tf.TensorShape(shape) for shape in ([], [None, None], [None, WIDTH])]
    return tf1.while_loop(lambda i, *_: i < count(x), step, [0, tf.zeros([tf.shape(x)[0], 1], "int32"), x], shapes)


PATTERNS = {
    "one mask twice": lambda x: kept(x) * tf.boolean_mask(x[:, 1], positive(x))[:, None],
    "mask of two axes": lambda x: tf.boolean_mask(x, x > x[:, :1]),
    "mask gradient": with_gradient(lambda x: tf.tanh(kept(x) @ TABLE.T + TABLE[:, 0])),
    "slices": lambda x: [kept(x)[1:] - kept(x)[:-1], kept(x)[-2:], kept(x)[::-2], kept(x)[: tf.shape(kept(x))[0] - 1]],
    "slices by data": lambda x: [
        x[-count(x) :],
        x[: -count(x)],
        x[count(x) - 2 :: -1],
        tf.slice(x, [count(x), 0], [-1, 2]),
    ],
    "concat and pad": lambda x: tf.pad(tf.concat([kept(x), x, kept(-x)], 0), [[0, count(x)], [1, 0]]),
    "reshapes": lambda x: [tf.reshape(kept(x), shape) for shape in ([-1], [-1, 2, 2], [tf.shape(kept(x))[0], 2, -1])],
    "reshape by a count": lambda x: tf.reshape(kept(x), [count(x), -1]),
    "flat square": lambda x: tf.reshape(tf.matmul(kept(x), kept(x), transpose_b=True), [tf.shape(kept(x))[0], -1]),
    "tile": lambda x: tf.tile(kept(x), [count(x), 2]),
    "reductions": lambda x: [f(kept(x), 0) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_mean, tf.cumsum)],
    "mean gradient": with_gradient(lambda x: tf.reduce_mean(kept(x), 1)),
    "attention": with_gradient(attention),
    "top k": lambda x: [*tf.math.top_k(kept(x)[:, 1], tf.minimum(count(x), 3)), tf.argsort(kept(x)[:, 2])],
    "scatter": lambda x: tf.scatter_nd(tf.where(positive(x)), kept(x), tf.shape(x, "int64")),
    "select": lambda x: tf.where(kept(x)[:, 1:2] > 0, kept(x), tf.one_hot(buckets(kept(x)), WIDTH)),
    "ranges": lambda x: [
        tf.range(count(x), -2, -2),
        tf.range(-count(x), 0),
        tf.range(0.0, tf.cast(count(x), "float32"), 0.3),
    ],
    "range of a size": lambda x: tf.range(tf.cast(tf.shape(x)[0], "float32"), 0.0, -0.7),
    "repeat": lambda x: tf.repeat(kept(x), buckets(kept(x)), axis=0),
    "sequence mask": lambda x: tf.sequence_mask(buckets(kept(x))),
    "bincount": lambda x: tf.math.bincount(buckets(kept(x)), kept(x)[:, 2]),
    "partitions": with_gradient(stitched),
    "difference": lambda x: raw.ListDiff(x=buckets(x), y=buckets(kept(x))),
    "segments": with_gradient(lambda x: tf.math.segment_mean(kept(x), tf.sort(buckets(kept(x))))),
    "bags": with_gradient(bags),
    "embeddings": lambda x: tf.nn.embedding_lookup_sparse(tf.constant(TABLE), entries(x), None, "mean"),
    "safe embeddings": lambda x: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), entries(x)),
    "deduplicated update": deduplicated,
    "generation": generated,
}
# Their kernels, with fixed widths, run nowhere else.
NATIVE = {"embeddings", "partitions", "generation"}


def sample(positives, rows=ROWS):
    x = floats(rows, WIDTH)
    x[:, 0] = np.abs(x[:, 0]) * np.where(np.arange(rows)[::-1] < positives, 1, -1)
    return x


@pytest.mark.parametrize("name", PATTERNS)
def test_one_program_serves_all_data(name):
    with twins(native=name in NATIVE) as both:
        x = tf1.placeholder("float32", [None, WIDTH])
        results = PATTERNS[name](x)
        for positives, rows in [(3, ROWS), (0, ROWS), (1, ROWS), (WIDTH, WIDTH), (2, 2), (20, 33)]:
            both.agree(results, {x: sample(positives, rows)}, tolerance=1e-4)
        assert len(both.backend.computations) == 1


@pytest.mark.parametrize(
    "update",
    [
        lambda table, ids, rows: raw.ResourceScatterAdd(resource=table, indices=ids, updates=rows),
        lambda table, ids, rows: raw.ResourceScatterNdSub(ref=table, indices=ids[:, None], updates=rows),
        lambda table, ids, rows: raw.ResourceSparseApplyProximalGradientDescent(
            var=table, alpha=0.1, l1=0.0, l2=0.1, grad=rows, indices=ids
        ),
    ],
)
def test_sparse_updates_assume_nothing_after_a_write(update):
    with twins() as both:
        x, table, steps = tf1.placeholder("float32", [None, WIDTH]), both.variable(TABLE), both.variable(0)
        with after(raw.AssignAddVariableOp(resource=steps, value=1)):
            ids, places = tf.unique(buckets(kept(x)))
            step = update(table, ids, tf.math.unsorted_segment_sum(kept(x), places, tf.size(ids)))
            results = [read(table, "float32", step), tf.fill([count(x)], 1) + tf.ones([1], "int32")]
        for positives in (3, 0, 1):
            both.agree(results, {x: sample(positives)})


@pytest.mark.parametrize("op_filter", [cpu_filter, gpu_filter])
def test_a_difference_of_axes_folds_where_there_are_no_late_sizes(op_filter):
    with twins():
        x = tf1.placeholder("float32")
        product = tf.tensordot(x, TABLE, [[-1], [0]])
        request = prune(imported(), *request_of(product, [x]))
    assert "ListDiff" in {node.op for node in request.nodes.values()}
    computation = lower(request, [floats(2, 3, ROWS)], Resources(), op_filter).computation
    assert computation.results[0].shape == (2, 3, WIDTH)
    assert not any(isinstance(x, Routine) for x in computation.walk())


def test_embedding_bags_gather_no_rows():
    with twins() as both:
        ids, bags = tf1.placeholder("int32", [None]), tf1.placeholder("int32", [None])
        used, places = tf.unique(ids)
        both.agree(tf.sparse.segment_sum(tf.gather(TABLE, used), places, bags), {ids: [3, 1, 3], bags: [0, 0, 2]})
        assert all(x.rank <= 1 for x in both.backend.computations[-1].walk() if isinstance(x, Gather))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, ids: tf.math.segment_sum(x, ids, "bad"), r"segment_ids\[2\] is 1, .* not increasing"),
        (lambda x, ids: tf.sparse.segment_sum(x, ids, ids * 0, name="bad"), r"indices\[1\] is 7, .* \[0, 3\)"),
        (lambda x, ids: tf.math.unsorted_segment_max(x, ids, ids[2], "bad"), r"segment_ids\[1\] is 7, .* \[0, 1\)"),
        (lambda x, ids: tf.dynamic_partition(x, ids, 2, "bad"), r"partitions\[1\] is 7"),
        (lambda x, ids: tf.dynamic_stitch([-ids[None]], [x[None]], "bad"), r"indices\[0\]\[0, 1\] is -7"),
        (lambda x, ids: tf.fill([tf.reduce_min(-ids)], x[0], "bad"), "negative, but is -7"),
        (lambda x, ids: tf.range(tf.reduce_max(ids), 2, name="bad"), "from 7 to 2 by 1"),
    ],
)
def test_bad_data_is_named_with_its_row(build, message):
    with twins() as both:
        x, ids = tf1.placeholder("float32", [None]), tf1.placeholder("int32", [None])
        result, feeds = build(x, tf.cast(tf.cast(ids, "float32") + 0 * x, "int32")), {x: floats(3), ids: [0, 7, 1]}
        both.both_fail(result, feeds, at="bad")
        with pytest.raises(errors.InvalidArgumentError, match=message):
            both.ours(result, feeds)
