"""Times irregular work beside TensorFlow: strings, tables, parsing, and sizes that come from data.

    python benchmarks/irregular.py [--scale N] [--engine ENGINE] [ROW ...]

Each row is a small SavedModel with open sizes, whose answer is checked first. Times are the least CPU time of several
calls on one thread, with NumPy arrays in and out. A ratio below 1 means that tensorkiln is faster.
"""

import argparse

import numpy as np

from harness.small_graphs import fed, in_batches, measure, tf

ROWS = {}
SECONDS = 0.2


def row(build):
    """Registers `build(random, scale)`, which adds to the default graph and returns a tensor or a list of them.

    It makes its inputs with `fed`, and multiplies its batch, its strings' length or its vocabulary by `scale`.
    """
    ROWS[build.__name__] = build
    return build


@row
def where(random, scale):
    return tf.where(fed(random.random((1000 * scale, 1000)) < 0.3))


@row
def boolean_mask(random, scale):
    points = fed(random.standard_normal((200_000 * scale, 4), "f"))
    return tf.boolean_mask(points, points[:, 0] > 0)


@row
def unique(random, scale):
    return list(tf.unique(fed(random.integers(0, 100_000 * scale, 200_000 * scale))))


def boxes_of(random, *shape):
    centres, halves = random.random((*shape, 2), "f"), 0.02 + 0.2 * random.random((*shape, 2), "f")
    return fed(np.concatenate([centres - halves, centres + halves], -1))


@row
def non_max_suppression(random, scale):
    return tf.image.non_max_suppression(boxes_of(random, 10_000 * scale), fed(random.random(10_000 * scale, "f")), 200)


@row
def soft_non_max_suppression(random, scale):
    boxes, scores = boxes_of(random, 10_000 * scale), fed(random.random(10_000 * scale, "f"))
    return list(tf.image.non_max_suppression_with_scores(boxes, scores, 200, 1.0, 0.05, 0.5))


@row
def combined_non_max_suppression(random, scale):
    # TensorFlow's order among equal scores is arbitrary, so there are none.
    scores = np.stack([random.permutation(2000 * 80).reshape(2000, 80) / 160_000 for _ in range(2 * scale)])
    boxes = boxes_of(random, 2 * scale, 2000, 1)
    return list(tf.image.combined_non_max_suppression(boxes, fed(scores.astype("f")), 100, 100, 0.5, 0.9))


def speech(random, scale):
    """Gives logits by step, example and class, and the lengths."""
    logits = tf.transpose(fed(3 * random.standard_normal((8 * scale, 100, 30), "f")), [1, 0, 2])
    return logits, fed(random.integers(70, 101, 8 * scale, np.int32))


@row
def ctc_loss(random, scale):
    logits, lengths = speech(random, scale)
    indices = np.argwhere(np.arange(30) < random.integers(10, 30, (8 * scale, 1)))
    values = random.integers(0, 29, len(indices), np.int32)
    loss, gradient = tf.raw_ops.CTCLoss(
        inputs=logits, labels_indices=fed(indices), labels_values=fed(values), sequence_length=lengths
    )
    return [loss, tf.reduce_mean(gradient, 0)]


@row
def ctc_greedy_decoder(random, scale):
    return tf.nn.ctc_greedy_decoder(*speech(random, 10 * scale))


@row
def ctc_beam_search(random, scale):
    return tf.nn.ctc_beam_search_decoder(*speech(random, scale), beam_width=16)


def row_lengths(random, scale):
    """Returns the lengths of many rows, of which some are empty."""
    return random.integers(0, 40, 4096 * scale)


def fed_ragged(random, scale):
    lengths = row_lengths(random, scale)
    values, splits = random.integers(0, 1000, lengths.sum()), np.cumsum([0, *lengths])
    return tf.RaggedTensor.from_row_splits(fed(values), fed(splits), validate=False)


def fed_sparse(random, scale, width=10_000):
    lengths = row_lengths(random, scale)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    indices = np.unique(np.stack([rows, random.integers(0, width * scale, len(rows))], 1), axis=0)
    shape = tf.stack([fed(np.int64(len(lengths))), width * scale])
    return tf.SparseTensor(fed(indices), fed(random.standard_normal(len(indices), "f")), shape)


@row
def sparse_times_dense(random, scale):
    return tf.sparse.sparse_dense_matmul(fed_sparse(random, scale), random.standard_normal((10_000 * scale, 64), "f"))


@row
def sparse_times_vector(random, scale):
    return tf.sparse.sparse_dense_matmul(fed_sparse(random, scale), random.standard_normal((10_000 * scale, 1), "f"))


@row
def sparse_fill_empty_rows(random, scale):
    return tf.sparse.fill_empty_rows(fed_sparse(random, scale), 0.0)


@row
def sparse_reshape(random, scale):
    return tf.sparse.reshape(fed_sparse(random, scale), [-1, 100]).indices


@row
def sparse_transpose(random, scale):
    return tf.sparse.transpose(fed_sparse(random, scale))


@row
def ragged_to_tensor(random, scale):
    return fed_ragged(random, scale).to_tensor()


@row
def ragged_to_sparse(random, scale):
    return fed_ragged(random, scale).to_sparse()


@row
def ragged_gather(random, scale):
    return tf.gather(fed_ragged(random, scale), fed(random.permutation(4096 * scale)))


@row
def ragged_range(random, scale):
    return tf.ragged.range(fed(row_lengths(random, scale)))


def sentences(random, count, words):
    vocabulary = np.array([b"Word%d" % n for n in random.integers(0, 10 ** random.integers(1, 6, 5000))], object)
    return np.array(
        [b" ".join(random.choice(vocabulary, random.integers(words, 2 * words))) for _ in range(count)], object
    )


@row
def ngrams(random, scale):
    tokens = [sentence.split() for sentence in sentences(random, 256 * scale, 40)]
    values, splits = np.concatenate(tokens, dtype=object), np.cumsum([0, *map(len, tokens)])
    rows = tf.RaggedTensor.from_row_splits(fed(values), fed(splits), validate=False)
    return tf.strings.ngrams(rows, [2, 3], pad_values=("<", ">"))


@row
def split_long_texts(random, scale):
    return tf.strings.split(tf.strings.lower(fed(sentences(random, 64, 150 * scale)), "utf-8"))


@row
def as_string(random, scale):
    return [
        tf.as_string(fed(x)) for x in (random.integers(0, 10**6, 10_000 * scale), random.random(10_000 * scale, "f"))
    ]


@row
def base64(random, scale):
    return tf.io.decode_base64(tf.io.encode_base64(fed(sentences(random, 64, 1000 * scale))))


@row
def unicode_decode(random, scale):
    return tf.strings.unicode_decode(fed(sentences(random, 64, 150 * scale)), "UTF-8")


@row
def segment_sum(random, scale):
    ids = np.sort(random.integers(0, 10_000 * scale, 100_000 * scale, "i"))
    return tf.math.segment_sum(fed(random.standard_normal((len(ids), 32), "f")), fed(ids))


@row
def sparse_segment_mean(random, scale):
    table = tf.Variable(random.standard_normal((50_000 * scale, 32), "f"))
    ids = np.sort(random.integers(0, 5000 * scale, 100_000 * scale, "i"))
    return tf.sparse.segment_mean(table, fed(random.integers(0, table.shape[0], len(ids), "i")), fed(ids))


@row
def partition_and_stitch(random, scale):
    rows, groups = (
        fed(random.standard_normal((100_000 * scale, 8), "f")),
        fed(random.integers(0, 4, 100_000 * scale, "i")),
    )
    parts, places = (tf.dynamic_partition(x, groups, 4) for x in (rows, tf.range(tf.size(groups))))
    return tf.dynamic_stitch(places, [part * (number + 2.0) for number, part in enumerate(parts)])


@row
def repeat(random, scale):
    counts = fed(random.integers(0, 20, 20_000 * scale, "i"))
    return tf.repeat(tf.range(tf.size(counts)), counts)


@row
def bincount(random, scale):
    return tf.math.bincount(fed(random.integers(0, 5000, 500_000 * scale, "i")))


def words(random, count):
    return [b"word%d" % n for n in random.integers(0, 5000, count)]


@row
def decode_csv(random, scale):
    def line():
        reals = (b"%.*g" % (int(random.integers(3, 18)), x) for x in random.lognormal(0, 3, 10))
        return b",".join([*reals, *(b"%d" % n for n in random.integers(0, 10**6, 6)), *words(random, 3), b'"a, b"'])

    lines = np.array([line() for _ in range(2000 * scale)], object)
    return tf.io.decode_csv(fed(lines), [0.0] * 10 + [0] * 6 + [""] * 4)


@row
def string_to_number(random, scale):
    numerals = np.array([repr(x).encode() for x in random.lognormal(0, 3, 50_000 * scale).tolist()], object)
    return tf.strings.to_number(fed(numerals), tf.float64)


@row
def decode_raw(random, scale):
    return tf.io.decode_raw(fed(np.array([random.bytes(4096) for _ in range(256 * scale)], object)), tf.float32)


def examples(random, count, features):
    """Feeds records with a tenth of their features missing."""

    def example():
        message = tf.train.Example()
        for key, kind in features.items():
            if random.random() < 0.9:
                length = np.prod(kind.shape, dtype=int) if hasattr(kind, "shape") else random.integers(0, 12)
                feature = message.features.feature[key]
                if kind.dtype == tf.string:
                    feature.bytes_list.value.extend(words(random, length))
                elif kind.dtype == tf.int64:
                    feature.int64_list.value.extend(random.integers(0, 1000, length))
                else:
                    feature.float_list.value.extend(random.standard_normal(length))
        return message.SerializeToString()

    return fed(np.array([example() for _ in range(count)], object))


@row
def parse_example(random, scale):
    features = {f"number_{i}": tf.io.FixedLenFeature([], tf.float32, 0.0) for i in range(60)}
    features |= {f"count_{i}": tf.io.FixedLenFeature([], tf.int64, 0) for i in range(30)}
    features |= {f"list_{i}": tf.io.VarLenFeature(tf.string if i % 2 else tf.int64) for i in range(10)}
    return tf.io.parse_example(examples(random, 256 * scale, features), features)


@row
def feature_columns(random, scale):
    in_batches(scale * random.integers(1, 101, 20))
    make, vocabulary = tf.feature_column, [b"word%d" % n for n in range(4000)]
    numbers = [make.numeric_column(f"number_{i}", default_value=0.0) for i in range(8)]
    buckets = [make.bucketized_column(x, [-1.0, 0.0, 1.0]) for x in numbers[:2]]
    categories = [
        make.categorical_column_with_vocabulary_list("listed", vocabulary, num_oov_buckets=10),
        make.categorical_column_with_hash_bucket("hashed", 10_000),
        make.categorical_column_with_identity("numbered", 1000),
        make.crossed_column(["hashed", buckets[0]], 10_000),
    ]
    columns = [*numbers, *buckets, *(make.embedding_column(x, 16) for x in categories)]
    features = make.make_parse_example_spec(columns)
    x = make.input_layer(tf.io.parse_example(examples(random, 100 * scale, features), features), columns)
    for width in 64, 1:
        x = tf.tanh(x @ random.normal(0, 0.1, (x.shape[1], width)).astype("f"))
    return x


def identifiers(random, count):
    return np.array([b"id%x" % number for number in random.choice(2**40, count, replace=False)], object)


@row
def hash_buckets(random, scale):
    return tf.strings.to_hash_bucket_fast(fed(identifiers(random, 100_000 * scale)), 10_007)


@row
def hashed_crosses(random, scale):
    words = random.choice(identifiers(random, 1000), (4096 * scale, 2))
    return tf.ragged.cross_hashed([fed_ragged(random, scale), fed(words)], 10_007)


@row
def vocabulary(random, scale):
    words = identifiers(random, 120_000 * scale)
    entries = tf.lookup.KeyValueTensorInitializer(words[: 100_000 * scale], np.arange(100_000 * scale))
    return tf.lookup.StaticHashTable(entries, -1).lookup(fed(random.choice(words, 50_000 * scale)))


@row
def mutable_table(random, scale):
    table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name="table")
    keys, queries = (fed(random.integers(0, 100_000 * scale, 50_000 * scale)) for _ in range(2))
    with tf.control_dependencies([tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=-keys)]):
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=queries, default_value=np.int64(1))


@row
def strip_punctuation(random, scale):
    reviews = [b", ".join(text.split(b"1 ")) + b"!" for text in sentences(random, 64 * scale, 200)]
    return tf.strings.regex_replace(fed(np.array(reviews, object)), r"[!-/:-@\[-`{-~]", "")


def assert_same(found, expected):
    if np.asarray(expected).dtype.kind in "fc":
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    else:
        np.testing.assert_array_equal(found, expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--scale", type=int, action="append", help="multiplies the sizes; may be given several times")
    parser.add_argument("--engine", default="auto")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    print("| work | scale | tensorkiln, ms | TensorFlow, ms | ratio |\n| --- | --- | --- | --- | --- |")
    for name in options.rows or ROWS:
        for scale in options.scale or [1]:
            ((ours, theirs),) = measure(ROWS[name], [scale], assert_same, SECONDS, options.engine)
            print(f"| `{name}` | {scale} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
