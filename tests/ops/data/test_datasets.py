"""`tf.data` pipelines give TensorFlow's elements, errors and cardinalities."""

import pickle
import time

import numpy as np
import pytest
from support.differential import assert_same
from support.engine_testing import Engine, Engines
from support.twins import raw, tf, tf1, twins

import tensorkiln
from tensorkiln import errors

Dataset = tf.data.Dataset
ENGINES = ("auto", "dataflow")
MOST_STEPS = 26
WORDS = [b"kiln", b"", b"glaze\0", b"pot"]
MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)


def numbers(*bounds):
    return Dataset.range(*bounds)


def rows():
    """Vectors of lengths 0 to 4."""
    return numbers(5).map(lambda n: tf.range(n) + 1)


def failing():
    """Its elements 2 and 5 are errors."""
    return numbers(7).map(lambda n: 12 // ((n - 2) * (n - 5)))


def sparse():
    return tf.SparseTensor([[0, 1], [2, 0], [2, 2]], [1.5, 2.5, 3.5], [4, 3])


def with_options():
    options = tf.data.Options()
    options.threading.private_threadpool_size, options.deterministic = 1, True
    return numbers(3).with_options(options)


def with_captures():
    offset = tf.constant(MATRIX) * 2
    return numbers(4).map(lambda n: tf.gather(offset, n) + 1)


def like(dataset, variant):
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def raw_transform(op, dataset, *, result=None, **inputs):
    result = result or dataset
    return like(result, op(input_dataset=dataset._variant_tensor, **inputs, **result._flat_structure))


def shuffled_by_generator():
    generator = raw.AnonymousSeedGenerator(seed=4, seed2=-9, reshuffle=True).handle
    return raw_transform(raw.ShuffleDatasetV2, numbers(6), buffer_size=4, seed_generator=generator).repeat(2)


PIPELINES = {
    "tensors": lambda: Dataset.from_tensors((MATRIX, WORDS)),
    "slices": lambda: Dataset.from_tensor_slices({"m": MATRIX, "w": WORDS}),
    "list": lambda: tf.data.experimental.from_list([(1, b"a"), (2, b"b")]),
    "sparse slices": lambda: tf1.data.Dataset.from_sparse_tensor_slices(sparse()),
    "sparse batches": lambda: Dataset.from_tensor_slices(sparse()).batch(3).map(tf.sparse.to_dense),
    "ragged batches": lambda: rows().ragged_batch(2).map(lambda x: x.to_tensor()),
    "range down": lambda: numbers(9, -3, -4),
    "range of floats": lambda: Dataset.range(3, output_type=tf.float32),
    "empty range": lambda: numbers(4, 2),
    "map with captures": with_captures,
    "parallel map": lambda: numbers(5).map(lambda n: (n * n, tf.strings.as_string(n)), num_parallel_calls=2),
    "map with a loop": lambda: numbers(4).map(lambda n: tf.while_loop(lambda x: x < 9, lambda x: [2 * x + 1], [n])),
    "map that fails": failing,
    "ignore errors": lambda: failing().ignore_errors(),
    "filter": lambda: numbers(9).filter(lambda n: tf.equal(n % 3, 1)),
    "batch": lambda: Dataset.from_tensor_slices((MATRIX, WORDS)).batch(3),
    "whole batches": lambda: numbers(7).batch(3, drop_remainder=True),
    "parallel batch": lambda: numbers(7).batch(3, num_parallel_calls=2),
    "batch of two shapes": lambda: rows().take(2).batch(2),
    "map and batch": lambda: numbers(5).apply(tf.data.experimental.map_and_batch(tf.square, 2)),
    "padded batch": lambda: rows().padded_batch(2, padding_values=np.int64(-1)),
    "padded strings": lambda: rows().map(lambda x: (tf.as_string(x), b"s")).padded_batch(2, ([5], []), None, True),
    "unbatch": lambda: rows().unbatch(),
    "unbatch of whole batches": lambda: numbers(7).batch(3, drop_remainder=True).unbatch(),
    "window": lambda: numbers(8).window(3, 2, 2).flat_map(lambda window: window.batch(3)),
    "whole windows": lambda: numbers(9).window(2, 3, drop_remainder=True).map(lambda window: window.cardinality()),
    "zip": lambda: Dataset.zip(numbers(9), Dataset.from_tensor_slices(WORDS), numbers(2).repeat()),
    "zip with errors": lambda: Dataset.zip(failing(), numbers(9)),
    "enumerate": lambda: Dataset.from_tensor_slices(WORDS).enumerate(5),
    "concatenate": lambda: numbers(2).concatenate(numbers(0)).concatenate(numbers(7, 9)),
    "take and skip": lambda: numbers(9).skip(2).take(4).take(-1).take(20),
    "skip all": lambda: numbers(3).skip(-1).concatenate(numbers(3).skip(5)),
    "take while": lambda: numbers(3).repeat(2).take_while(lambda n: n < 2),
    "shard": lambda: numbers(11).shard(3, 2),
    "repeat": lambda: numbers(3).repeat(2).concatenate(numbers(3).repeat(0)),
    "repeat for ever": lambda: numbers(3).repeat().skip(1),
    "repeat nothing": lambda: numbers(3).filter(lambda n: n < 0).repeat(),
    "shuffle": lambda: numbers(12).shuffle(5, seed=3),
    "shuffle all": lambda: numbers(6).shuffle(tf.data.UNKNOWN_CARDINALITY, seed=2**31),
    "reshuffle": lambda: numbers(6).shuffle(100, seed=7).repeat(),
    "reshuffle batches": lambda: numbers(6).shuffle(4, seed=7).batch(2).repeat(2).repeat(2),
    "shuffle alike": lambda: numbers(6).shuffle(4, seed=7, reshuffle_each_iteration=False).repeat(2),
    "shuffle twice": lambda: numbers(5).shuffle(3, seed=1).shuffle(4, seed=2).batch(5).repeat(3),
    "shuffle and repeat": lambda: numbers(5).apply(tf.data.experimental.shuffle_and_repeat(8, 3, seed=5)),
    "shuffle by a generator": shuffled_by_generator,
    "cache": lambda: numbers(5).shuffle(5, seed=1).cache().repeat(2),
    "flat map": lambda: numbers(4).flat_map(numbers),
    "interleave": lambda: numbers(6).interleave(lambda n: numbers(10 * n, 11 * n), 3, 2),
    "parallel interleave": lambda: numbers(6).interleave(lambda n: numbers(10 * n, 11 * n), 2, 2, 2),
    "scan": lambda: numbers(5).scan(np.int64(1), lambda total, n: (total + n, (total, n))),
    "prefetch": lambda: numbers(3).prefetch(tf.data.AUTOTUNE),
    "options": with_options,
    "asserted cardinality": lambda: (
        numbers(3).filter(lambda n: n > 0).apply(tf.data.experimental.assert_cardinality(2))
    ),
}


def outcome(run):
    """Gives the results, or the name of the error's class."""
    try:
        return [np.asarray(x, object if isinstance(x, bytes) else None) for x in run()]
    except (tf.errors.OpError, errors.OpError) as error:
        return type(error).__name__


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_tensorflows_elements(name):
    with twins():
        dataset = PIPELINES[name]()
        iterator = tf1.data.make_initializable_iterator(dataset)
        element, cardinality = tf.nest.flatten(iterator.get_next()), dataset.cardinality()
        session, engines = tf1.get_default_session(), Engines(ENGINES)
        engines.agree([cardinality, iterator.initializer])
        for step in range(MOST_STEPS):
            expected = outcome(lambda: session.run(element))
            for engine in engines.engines.values():
                found = outcome(lambda engine=engine: engine.run(element))
                if isinstance(expected, str) or isinstance(found, str):
                    assert str(found) == str(expected), f"step {step} on {engine.name}"
                else:
                    for ours, theirs in zip(found, expected, strict=True):
                        assert_same(ours, theirs, None, f"step {step} on {engine.name}")


def summed_by_loop(x):
    total = tf.zeros([3])
    for row in Dataset.from_tensor_slices(x).shuffle(4, seed=1).cache():
        total = 2 * total + row
    return total


def summed_by_iterator(x):
    iterator, total = iter(Dataset.from_tensor_slices(x).batch(3)), tf.zeros([3])
    first = next(iterator)
    for batch in iterator:
        total += tf.reduce_sum(batch, 0)
    return first, total, iterator.get_next_as_optional().has_value()


def looked_up(x):
    pairs = Dataset.from_tensor_slices(WORDS).enumerate().map(lambda index, word: (word, index))
    table = tf1.lookup.StaticHashTable(tf.data.experimental.DatasetInitializer(pairs), -1)
    with tf.control_dependencies([table.initializer]):
        words = Dataset.from_tensor_slices([b"pot", b"lid"])
        return words.map(table.lookup).batch(2).get_single_element()


READERS = {
    "reduce": lambda x: Dataset.from_tensor_slices(x).reduce((0, 0.0), lambda s, r: (s[0] + 1, s[1] + r[1])),
    "reduce nothing": lambda x: numbers(0).reduce(x, lambda state, n: state + 1),
    "single element": lambda x: Dataset.from_tensor_slices(x).map(tf.sin).batch(9).get_single_element(),
    "for over a dataset": tf.function(summed_by_loop),
    "for over an iterator": tf.function(summed_by_iterator),
    "table": looked_up,
}


@pytest.mark.parametrize("name", READERS)
def test_a_request_reads_a_whole_dataset(name):
    with twins():
        x = tf1.placeholder(tf.float32, [None, 3])
        result = READERS[name](x)
        engines = Engines(ENGINES)
        for value in (MATRIX, MATRIX[:2] + 1):
            engines.agree(result, {x: value})


REFUSED = {
    "DatasetToSingleElement": lambda: numbers(2).get_single_element(),
    "RangeDataset": lambda: numbers(0, 5, 0).cardinality(),
    "BatchDataset": lambda: numbers(5).batch(0).cardinality(),
    "ShuffleDataset": lambda: numbers(5).shuffle(0).cardinality(),
    "ShardDataset": lambda: numbers(5).shard(2, 2).cardinality(),
    "InterleaveDataset": lambda: numbers(5).interleave(numbers, 2, 0).cardinality(),
    "IteratorGetNext": lambda: tf1.data.make_initializable_iterator(numbers(2)).get_next(),
    "ReduceDataset": lambda: numbers(3).apply(tf.data.experimental.assert_cardinality(2)).reduce(0, lambda s, n: s),
}


@pytest.mark.parametrize("op", REFUSED)
def test_an_error_is_tensorflows_and_names_the_node(op):
    with twins():
        fetch = REFUSED[op]()
        Engines(ENGINES).all_fail(fetch, at=op)


def test_a_one_shot_iterator_and_string_handles():
    with twins():
        first, second = (tf1.data.make_one_shot_iterator(numbers(n, n + 2).map(tf.square)) for n in (1, 5))
        name = tf1.placeholder(tf.string, [])
        element = tf1.data.Iterator.from_string_handle(name, tf.int64, []).get_next()
        handles = [first.string_handle(), second.string_handle()]
        engine = Engine("auto")
        a, b = (x.item() for x in engine.run(handles))
        assert [engine.run(element, {name: x})[0] for x in (a, b, b, a)] == [1, 25, 36, 4]
        with pytest.raises(errors.OutOfRangeError):
            engine.run(element, {name: a})
        with pytest.raises(errors.NotFoundError, match="not the handle"):
            engine.run(element, {name: b"another"})


def load(tmp_path, **options):
    path = tmp_path / "graph.pb"
    path.write_bytes(tf1.get_default_graph().as_graph_def().SerializeToString())
    return tensorkiln.load(path, **options)


def test_an_iterator_keeps_what_was_fed_and_outlasts_a_timeout(tmp_path):
    with twins():
        x = tf1.placeholder(tf.float32, [None, 3], name="x")
        iterator = tf1.data.make_initializable_iterator(Dataset.from_tensor_slices(x).map(lambda row: row + 1))
        element, fed = iterator.get_next().name, MATRIX.copy()
        model = load(tmp_path)
        model.run(iterator.initializer.name, {"x:0": fed}, timeout=60)
        fed[:] = 0
        np.testing.assert_array_equal(model.run(element), MATRIX[0] + 1)
        with pytest.raises(errors.DeadlineExceededError):
            model.run(element, timeout=1e-9)
        np.testing.assert_array_equal(model.run(element), MATRIX[1] + 1)
        with pytest.raises((errors.OpError, pickle.PicklingError), match="IteratorV2"):
            pickle.dumps(model)


ENDLESS = {
    "skip": lambda: numbers(1).repeat().skip(2**62),
    "repeat": lambda: numbers(0).repeat(2**62),
    "ignore errors": lambda: failing().skip(2).take(1).repeat().ignore_errors().skip(2**62),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_pipeline_stops_at_the_deadline(name):
    with twins():
        element = ENDLESS[name]().get_single_element()
        with pytest.raises(errors.DeadlineExceededError):
            Engine("auto").run(element, deadline=time.monotonic() + 0.1)


HUNGRY = {
    "batch": lambda endless: endless.batch(2**40),
    "padded batch": lambda endless: endless.padded_batch(1, [2**30, 3]),
    "shuffle": lambda endless: endless.shuffle(2**30),
    "cache": lambda endless: endless.cache().skip(2**40),
    "window": lambda endless: endless.window(2**40).map(lambda window: 0),
}


@pytest.mark.parametrize("name", HUNGRY)
def test_a_buffer_counts_against_the_memory_limit(name, tmp_path):
    with twins():
        element = HUNGRY[name](Dataset.from_tensors(MATRIX).repeat()).get_single_element()
        with pytest.raises(errors.ResourceExhaustedError, match="memory limit"):
            load(tmp_path, memory_limit=1 << 20).run(element.name)


def test_no_dataset_reaches_a_file(tmp_path):
    with twins():
        cached = numbers(1).cache(str(tmp_path / "cache")).get_single_element()
        lines = tf.data.TextLineDataset(__file__).take(1).get_single_element()
        for fetch, message in (cached, "cached in a file"), (lines, "TextLineDataset"):
            with pytest.raises(errors.UnimplementedError, match=message):
                Engine("auto").run(fetch)
    assert not list(tmp_path.iterdir())
