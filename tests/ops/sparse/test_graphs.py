"""Sparse and ragged tensors as users' graphs have them. Each graph is one program for all its inputs."""

import numpy as np
import pytest
from support.differential import floats, integers
from support.twins import counted, raw, tf, tf1, twins

from tensorkiln import errors
from tensorkiln.hlo.structure import SizeCheck

# Among them an empty batch, a single row, a single value, and rows that are all empty.
LENGTHS = [[2, 0, 3, 1, 0], [], [4], [1], [0], [0, 0], [1, 1, 1], [7, 12]]


def embeddings():
    return tf.constant(floats(10, 4))


def column(make):
    def apply(x):
        identity = tf1.feature_column.categorical_column_with_identity("ids", 10)
        return tf1.feature_column.input_layer({"ids": x.to_sparse()}, [make(identity)])

    return apply


def embedding_column(ids):
    return tf1.feature_column.embedding_column(ids, 4, initializer=tf1.constant_initializer(floats(10, 4)))


def in_a_loop(x):
    def step(i, total):
        return [total + tf.reduce_sum(x[:, i:].to_tensor() * tf.cast(i + 1, "int64"), 1)]

    return counted(3, step, [x.row_lengths()], shape_invariants=[tf.TensorShape([]), tf.TensorShape([None])])


def weighted(x):
    return x.with_values(tf.cast(x.values, "float32") - 2).to_sparse()


def words(x):
    return x.with_values(tf.gather(tf.constant([b"w" * n for n in range(10)]), x.values))


GRAPHS = {
    "to_tensor": lambda x: [x.to_tensor(), x.to_tensor(-1, shape=[None, 3]), x.to_tensor(shape=[2, None])],
    "strings": lambda x: [words(x)[::-1].to_tensor("-"), tf.sparse.to_dense(words(x).to_sparse(), "?")],
    "two levels": lambda x: [(y := x.with_values(tf.ragged.range(x.values))).to_tensor(), y.to_sparse(), y[::2]],
    "row ids": lambda x: tf.RaggedTensor.from_value_rowids(x.values, x.value_rowids(), x.nrows()).to_tensor(),
    "from_tensor": lambda x: tf.RaggedTensor.from_tensor(x.to_tensor(-1), padding=-1),
    "from_sparse": lambda x: tf.RaggedTensor.from_sparse(x.to_sparse()),
    "slices": lambda x: [x[1:], x[:, :2], x[:, -1:], x[:, ::-1]],
    "reductions": lambda x: [tf.reduce_sum(x, 1), tf.reduce_max(x, 1), tf.reduce_sum(x, 0)],
    "mean": lambda x: tf.reduce_mean(tf.gather(embeddings(), x), 1),
    "boolean_mask": lambda x: [tf.ragged.boolean_mask(x, x > 4), tf.ragged.boolean_mask(x, x.row_lengths() > 1)],
    "concat": lambda x: [tf.concat([x, x + 1], 0), tf.concat([x, x[:, :1]], 1)],
    "broadcast": lambda x: x + x.row_lengths()[:, None],
    "tile": lambda x: tf.tile(x, [2, 2]),
    "bincount": lambda x: [tf.math.bincount(y, minlength=10, axis=-1) for y in (x, x.to_sparse())],
    "loop": in_a_loop,
    "branch": lambda x: tf.cond(
        tf.size(x) > 3, lambda: x[:, 1:].to_tensor(), lambda: tf.sparse.to_dense(x.to_sparse())
    ),
    "lookup": lambda x: tf.nn.safe_embedding_lookup_sparse(embeddings(), (x - 1).to_sparse()),
    "weighted lookup": lambda x: tf.nn.safe_embedding_lookup_sparse(embeddings(), x.to_sparse(), weighted(x), "sqrtn"),
    "embedding column": column(embedding_column),
    "indicator column": column(tf1.feature_column.indicator_column),
    "sparse": lambda x: [
        tf.sparse.concat(1, [y := weighted(x), y]),
        tf.sparse.transpose(y),
        tf.sparse.slice(y, [1, 1], [2, 3]),
        tf.sparse.reduce_sum(y * 2.0, 1),
        tf.sparse.retain(y, y.values > 0),
        tf.sparse.expand_dims(y, 1),
        tf.sparse.sparse_dense_matmul(y, tf.ones([y.dense_shape[1], 3])),
    ],
}
NATIVE = {"strings", "loop", "branch", "embedding column"}
# These broadcast sizes that valid inputs make equal, in a way that no trace can prove.
COMPARING = {"broadcast", "weighted lookup"}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_program_serves_all_rows(name):
    with twins(native=name in NATIVE) as both:
        values, lengths = tf1.placeholder("int64", [None]), tf1.placeholder("int64", [None])
        results = GRAPHS[name](tf.RaggedTensor.from_row_lengths(values, lengths))
        results = tf.nest.flatten(results, expand_composites=True)
        if tf1.global_variables():
            both.agree(tf1.global_variables_initializer())
        before = len(both.backend.computations)
        for rows in LENGTHS:
            both.agree(results, {values: integers(sum(rows), low=0), lengths: rows})
        (program,) = both.backend.computations[before:]
        assumed = [x for x in program.walk() if isinstance(x, SizeCheck) and x.error == "UnmetAssumptionError"]
        # That a length or a split is not negative is safe to assume. How two sizes compare is not.
        assert name in COMPARING or not [x.origin for x in assumed if "another" in x.message[0]]


def fill(indices, shape):
    return raw.SparseFillEmptyRows(indices=indices, values=indices[:, 0], dense_shape=shape, default_value=0)


def multiply(indices, shape):
    values = tf.ones(tf.shape(indices)[:1])
    return raw.SparseTensorDenseMatMul(a_indices=indices, a_values=values, a_shape=shape, b=tf.ones([4, 2]))


def to_dense(indices, shape):
    return raw.SparseToDense(sparse_indices=indices, output_shape=shape + 0, sparse_values=1, default_value=0)


def by_splits(splits, values):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def by_row_ids(rows, values):
    partitions, kinds = [tf.constant(3, "int64"), rows], ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
    return raw.RaggedTensorToTensor(
        shape=-1, values=values, default_value=0, row_partition_tensors=partitions, row_partition_types=kinds
    )


@pytest.mark.parametrize(
    ("build", "first", "second", "op", "message"),
    [
        (fill, [[0, 0], [3, 0], [-1, 0]], [3, 4], "SparseFillEmptyRows", r"indices\[1\] is 3, .* \[0, 3\)"),
        (multiply, [[0, 0], [1, 1], [2, 1 << 40]], [3, 4], "SparseTensorDenseMatMul", r"indices\[2\] is \[2, 1099"),
        (to_dense, [[0, 0], [-1, 1]], [3, 4], "SparseToDense", r"indices\[1\] is \[-1, 1\], .* shape \[3, 4\]"),
        (to_dense, [[0, 0], [1, 1], [1, 0]], [3, 4], "SparseToDense", r"indices\[2\] is \[1, 0\], .* out of order"),
        (lambda *x: by_splits(*x).to_sparse().values, [0, 1 << 40, 2], [5, 6], "RaggedTensorToSparse", "row 1 goes"),
        (lambda *x: tf.gather(by_splits(*x), [0]).values, [0, 1, 9], [5, 6], "RaggedGather", "ends with 9, .* 2"),
        (lambda *x: tf.gather(by_splits(*x), [1, 2]).values, [0, 1, 2], [5, 6], "RaggedGather", r"indices\[1\] is 2"),
        (by_row_ids, [0, 3], [5, 6], "RaggedTensorToTensor", r"value_rowids\[1\] is 3"),
        (lambda x, y: tf.ragged.range(x, 9, y).values, [0, 1], [1, 0], "RaggedRange", "delta of row 1"),
    ],
)
def test_an_error_names_the_node_and_the_row(build, first, second, op, message):
    with twins() as both:
        feeds = {tf1.placeholder("int64", [None, *np.shape(x)[1:]]): x for x in (first, second)}
        result = build(*feeds)
        both.both_fail(result, feeds, at=op)
        with pytest.raises(errors.InvalidArgumentError, match=message):
            both.ours(result, feeds)
