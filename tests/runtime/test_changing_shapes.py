"""Programs that serve many shapes: their answers against TensorFlow's, and how few of them are compiled."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.differential import assert_same
from support.engine_testing import ALL, Engine, Engines
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln import errors

DEPTH = 4
# Batch sizes and lengths. Some are equal to each other or to the depth.
SIZES = [(3, 9), (5, 7), (1, 12), (9, 5), (4, 4), (2, 16), (7, 7), (6, 11), (8, 6), (5, 1), (1, 2), (2, 3), (3, 19)]


@pytest.fixture(autouse=True)
def session():
    with twins():
        yield tf1.get_default_session()


def weights(*shape):
    return tf.constant(np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32))


def sample(batch, length):
    return np.random.default_rng([batch, length]).normal(size=(batch, length, DEPTH)).astype(np.float32)


class Subject:
    def __init__(self, model, native=False):
        self.x = tf1.placeholder(tf.float32, [None, None, DEPTH])
        self.fetches = tf.nest.flatten(model(self.x))
        self._engine = Engine("compiled", native=native)
        self.computations = self._engine.backend.computations

    def runner(self, arguments):
        return self._engine.run(self.fetches, {self.x: arguments[0]})

    def agree(self, sizes):
        for x in itertools.starmap(sample, sizes):
            try:
                expected = tf1.get_default_session().run(self.fetches, {self.x: x})
            except tf.errors.InvalidArgumentError:
                with pytest.raises(errors.InvalidArgumentError):
                    self.runner([x])
                continue
            for ours, theirs in zip(self.runner([x]), expected, strict=True):
                assert ours.flags.c_contiguous
                assert ours.shape == np.shape(theirs) and ours.dtype == theirs.dtype
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=f"for shape {x.shape}")


def batch(x):
    return tf.shape(x)[0]


def length(x):
    return tf.shape(x)[1]


def attention(x):
    heads = tf.transpose(tf.reshape(tf.tensordot(x, weights(DEPTH, 6), 1), [batch(x), -1, 2, 3]), [0, 2, 1, 3])
    heads = tf.reshape(heads, [-1, length(x), 3])
    steps = tf.range(length(x))
    scores = tf.where(steps[:, None] >= steps, tf.matmul(heads, heads, transpose_b=True), -1e9)
    return tf.reshape(tf.nn.softmax(scores) @ heads, [batch(x), 2, length(x), 3])


def recurrence(x, reverse=False):
    def step(state, row):
        return tf.tanh(state @ weights(DEPTH, DEPTH) / 4 + row)

    return tf.scan(step, tf.transpose(x, [1, 0, 2]), tf.zeros([batch(x), DEPTH]), reverse=reverse)


def ids(x, limit):
    return tf.cast(tf.sigmoid(x[..., 0]) * limit, tf.int32)


ONE_PROGRAM = {
    "dense": lambda x: tf.reshape(tf.reshape(x, [-1, DEPTH]) @ weights(DEPTH, 5) + 1, [batch(x), length(x), 5]),
    "attention": attention,
    "einsum": lambda x: tf.einsum("bqd,bkd->bqk", x, x) @ x,
    "reductions": lambda x: [tf.reduce_mean(x, 1), tf.reduce_max(x, [1, 2]), tf.argmin(x, 1), tf.reduce_prod(x, 1)],
    "flatten": lambda x: tf.reshape(x, [batch(x), -1]),
    "flatten-transposed": lambda x: tf.reshape(tf.transpose(x, [0, 2, 1]), [batch(x), -1]),
    "regroup": lambda x: tf.reshape(x, [batch(x), 2, -1]),
    "merged-rows": lambda x: tf.reshape(x[:, 0], [-1, 2]),
    "convolution": lambda x: tf.nn.conv1d(
        tf.nn.conv1d(x, weights(3, DEPTH, 2), 1, "SAME"), weights(5, 2, 2), 2, "SAME"
    ),
    "valid-convolution": lambda x: tf.nn.conv1d(x, weights(2, DEPTH, 2), 1, "VALID"),
    "dilated": lambda x: tf.nn.convolution(x, weights(3, DEPTH, 2), padding="SAME", dilations=2),
    "transposed-convolution": lambda x: tf.nn.conv1d_transpose(
        x, weights(3, 2, DEPTH), [batch(x), 2 * length(x), 2], 2
    ),
    "pools": lambda x: [tf.nn.max_pool1d(x, 3, 2, "SAME"), tf.nn.avg_pool1d(x, 3, 1, "SAME")],
    "slices": lambda x: [x[:, -1], x[:, 0], x[:, ::-1], x[:, ::2], x[:, ::-3], x[:, -2:], x[:, :3]],
    "shifted": lambda x: x[:, 1:] - x[:, :-1],
    "concatenate": lambda x: tf.concat([tf.ones([batch(x), 1, DEPTH]), x, -x, x[:, :1]], 1),
    "pad": lambda x: [tf.pad(x, [[0, 0], [2, 1], [0, 1]]), tf.pad(x, [[0, 0], [length(x), 20 - length(x)], [0, 0]])],
    "tile": lambda x: [tf.tile(x, [1, 2, 1]), tf.tile(weights(1, 1, 2), [batch(x), length(x), 1])],
    "cumulative": lambda x: [tf.cumsum(x, 1), tf.cumsum(x, 1, exclusive=True, reverse=True)],
    "top-k": lambda x: list(tf.math.top_k(x[..., 0], 1)),
    "sorted-depth": lambda x: tf.sort(x),
    "embedding": lambda x: tf.gather(weights(50, 3), ids(x, 50)),
    "positions": lambda x: x + weights(20, DEPTH)[: length(x)] + tf.gather(weights(20, DEPTH), tf.range(length(x))),
    "length-as-data": lambda x: x / tf.sqrt(tf.cast(length(x), tf.float32)),
    "recurrence": lambda x: [recurrence(x), recurrence(x, reverse=True)[0]],
    "unrelated-result": lambda x: [x, weights(3) * 2],
    "centred": lambda x: x - tf.reduce_mean(x, [0, 1]),
    "gram": lambda x: tf.einsum("atd,btd->ab", x, x),
    "outer": lambda x: x[:, None, 0, 0] * x[None, :, 0, 1] + tf.reduce_sum(x, [1, 2]),
    "row-numbers": lambda x: tf.reduce_sum(x, [1, 2]) + tf.cast(tf.range(batch(x)), tf.float32),
    "row-table": lambda x: tf.reduce_sum(x, 1) + weights(12, DEPTH)[: batch(x)],
    "batch-as-data": lambda x: tf.reduce_sum(x, 1) / tf.cast(batch(x), tf.float32),
    "shape": lambda x: [x, tf.shape(x), tf.size(x)],
    "first-row": lambda x: tf.reduce_sum(x - x[0], 1),
    "reversed-rows": lambda x: tf.reduce_sum(x, 1)[::-1],
    "running-total": lambda x: tf.cumsum(tf.reduce_sum(x, 1)),
    "stacked-twice": lambda x: tf.concat([tf.reduce_sum(x, 1)] * 2, 0),
    "all-tokens": lambda x: tf.reshape(x, [-1, DEPTH]) @ weights(DEPTH, 2),
    "swapped": lambda x: tf.reshape(x, [length(x), batch(x), DEPTH]),
    "time-major-sum": lambda x: tf.reshape(x, [-1]) + tf.reshape(tf.transpose(x, [1, 0, 2]), [-1]),
    "segments": lambda x: tf.math.unsorted_segment_sum(x, ids(x, 3), 3),
    "batch-gather": lambda x: tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
    "reverse-sequence": lambda x: tf.reverse_sequence(x, tf.argmax(x[..., 0], 1), 1),
    "run-time-slice": lambda x: tf.reduce_sum(x, 1)[tf.argmax(x[:, 0, 0], output_type=tf.int32)],
    "branch-on-data": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    "branch-on-all": lambda x: tf.cond(tf.reduce_all(x < 2.5), lambda: x, lambda: -x),
    "map": lambda x: tf.map_fn(lambda row: tf.reduce_max(row, 0), x),
}
# Sizes choose between paths in some of these, or must be known.
SOME_PROGRAMS = {
    "batch-norm": lambda x: tf1.nn.fused_batch_norm(x[:, None], weights(DEPTH), weights(DEPTH))[0],
    "sorted-steps": lambda x: tf.sort(x, 1),
    "random": lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "resized": lambda x: tf.image.resize(x[None], [4, 4]),
    "branch-on-length": lambda x: tf.cond(length(x) > 8, lambda: x + 1, lambda: x[:, :1]),
    "squeezed": lambda x: tf.squeeze(x),
    "square-only": lambda x: x + tf.transpose(x, [1, 0, 2]),
    "fixed-batch": lambda x: x + weights(5, 1, DEPTH),
    "float-length": lambda x: x[:, : tf.cast(tf.sqrt(tf.cast(length(x), tf.float32)), tf.int32)],
    "rolled": lambda x: tf.roll(x, [1, 2], [0, 1]),
    "mirrored": lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0]], "SYMMETRIC"),
}


@pytest.mark.parametrize("name", ONE_PROGRAM)
def test_many_shapes_share_a_program(name):
    subject = Subject(ONE_PROGRAM[name])
    subject.agree(SIZES[:9])
    assert len(subject.computations) == 1
    subject.agree(SIZES[9:])


@pytest.mark.parametrize("name", SOME_PROGRAMS)
def test_what_needs_several_programs_is_right_too(name):
    Subject(SOME_PROGRAMS[name]).agree(SIZES)


@pytest.mark.parametrize("name", ["attention", "convolution", "recurrence", "embedding", "centred", "all-tokens"])
def test_in_native_code(name):
    Subject(ONE_PROGRAM[name], native=True).agree(SIZES)


def test_empty_arguments_need_no_program_of_their_own():
    subject = Subject(lambda x: tf.reduce_sum(x, 1), native=True)
    subject.agree([(2, 3), (3, 4), (0, 4), (2, 0), (4, 2)])
    assert len(subject.computations) == 1


def test_a_failure_has_the_message_of_the_exact_shape():
    subject = Subject(lambda x: tf.gather(x, ids(x, 9)[0, :1], axis=1))
    x = np.full((2, 5, DEPTH), 9, np.float32)
    subject.agree([(2, 11), (3, 12)])
    with pytest.raises(errors.InvalidArgumentError, match=r"index 8 is not in \[0, 5\)"):
        subject.runner([x])


def compile_counts(engines):
    return {name: len(engine.backend.computations) for name, engine in engines.engines.items()}


def assert_compiles_only_at_first(engines, fetches, calls):
    engines.agree(fetches, calls[0], 1e-5)
    counts = compile_counts(engines)
    assert all(counts.values())
    for feeds in calls[1:]:
        engines.agree(fetches, feeds, 1e-5)
    assert compile_counts(engines) == counts


def batches(x):
    return [{x: sample(*sizes)} for sizes in SIZES[:9]]


@pytest.fixture
def x():
    return tf1.placeholder(tf.float32, [None, None, DEPTH])


def test_a_request_that_writes_variables(x):
    total = handle(tf.float32, [DEPTH])
    start = raw.AssignVariableOp(resource=total, value=tf.zeros([DEPTH]))
    y = x * read(total, tf.float32, raw.AssignAddVariableOp(resource=total, value=tf.reduce_mean(x, [0, 1])))
    engines = Engines(native=True)
    engines.agree(start)
    assert_compiles_only_at_first(engines, y, batches(x))


def test_programs_around_a_host_op(x):
    y = tf.reduce_sum(raw.Print(input=tf.tanh(x + 1), data=[x], first_n=0) * 2, 0)
    assert_compiles_only_at_first(Engines(["auto", "clustered", "dataflow"], native=True), y, batches(x))


def test_a_reshape_that_is_fed_its_shape(x):
    shape = tf1.placeholder(tf.int32, [2])
    calls = [{x: sample(rows, steps), shape: [steps, rows * DEPTH]} for rows, steps in SIZES]
    y = -tf.reshape(x, shape)
    assert_compiles_only_at_first(Engines(native=True), y, calls)


def test_a_slice_whose_bounds_come_from_another_program(x):
    y = x + weights(20, DEPTH)[: length(x)]
    assert_compiles_only_at_first(Engines(native=True), y, batches(x))


def test_a_lone_op_of_many_inputs_has_one_program_for_equal_sizes_and_one_for_the_rest():
    parts = [tf1.placeholder(tf.int32, [None, None]) for _ in range(40)]
    y = tf.concat(parts, 1)
    engines = Engines(["dataflow"])
    for rows, widths in (2, [3] * 40), (1, range(40)), (4, [1] * 40), (3, [2] * 39 + [5]):
        engines.agree(y, {x: np.full((rows, width), i) for i, (x, width) in enumerate(zip(parts, widths))})
    assert compile_counts(engines) == {"dataflow": 2}


def test_a_concat_that_grows_in_a_loop(x):
    def step(i, rows):
        return [tf.concat([rows, tf.tanh(x[0] + tf.reduce_mean(rows, 0))], 0)]

    invariants = [tf.TensorShape([]), tf.TensorShape([None, DEPTH])]
    (grown,) = counted(batch(x), step, [x[0]], shape_invariants=invariants)
    assert_compiles_only_at_first(Engines(["auto", "dataflow"], native=True), grown, batches(x))


@pytest.mark.parametrize("declared", [None, [None, DEPTH]])
@pytest.mark.parametrize("appends", [False, True])
def test_a_variable_whose_shape_keeps_changing(declared, appends):
    rows, kept = tf1.placeholder(tf.float32, [None, DEPTH]), handle(tf.float32, declared)
    start = raw.AssignVariableOp(resource=kept, value=tf.zeros([2, DEPTH]))
    value = tf.concat([read(kept, tf.float32), rows], 0) if appends else rows
    write, doubled = raw.AssignVariableOp(resource=kept, value=value), read(kept, tf.float32) * 2 + 1
    with after(write):
        size = tf.size(rows) + 1
    engines, counts = Engines(native=True), None
    engines.agree(start)
    for count in (3, 3, 1, 0, 7, 2, 2):
        engines.agree(size, {rows: sample(1, count)[0]})
        engines.agree(doubled)
        counts = counts or compile_counts(engines)
    assert compile_counts(engines) == counts


def test_readers_see_whole_values_of_a_growing_variable():
    kept = handle(tf.int32, [None])
    value = read(kept, tf.int32)
    grow, negated = raw.AssignVariableOp(resource=kept, value=tf.concat([value, tf.shape(value)], 0)), -value
    start = raw.AssignVariableOp(resource=kept, value=tf.zeros([0], tf.int32))
    engine = Engine("compiled", native=True)
    for fetch in start, grow, negated:
        engine.run(fetch)
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda i: engine.run(negated if i % 2 else grow), range(800)))
    assert all(x.tolist() == list(range(0, -len(x), -1)) for (x,) in seen[1::2])
    assert len(engine.run(negated)[0]) == 401
    assert len(engine.backend.computations) == 3


def test_an_input_of_any_length_may_give_a_size():
    counts = tf1.placeholder(tf.int32, [None])
    y = tf.fill([tf.reduce_sum(counts)], 1.0)
    engine = Engine("compiled")
    assert engine.run(y, {counts: [1] * 40})[0].shape == (40,)
    assert engine.run(y, {counts: [2, 3]})[0].shape == (5,)


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_sizes_that_contradict_each_other(name, in_branch):
    a, b, is_taken = *(tf1.placeholder(tf.float32, [None]) for _ in "ab"), tf1.placeholder(tf.bool, [])
    y = tf.cond(is_taken, lambda: tf.add(a, b, "misfit"), lambda: a) if in_branch else tf.add(a, b, "misfit")
    engines = Engines([name], native=True)
    for first, second in (3, 3), (5, 7), (11, 13), (4, 4):
        feeds = {a: np.ones(first), b: np.ones(second), is_taken: True}
        if first == second:
            engines.agree(y, feeds)
        else:
            engines.all_fail(y, feeds, at=rf"misfit.*\b{first}\b.*\b{second}\b")
            if in_branch:
                engines.agree(y, feeds | {is_taken: False})


def test_threads_share_the_programs(session):
    subject = Subject(attention)
    inputs = [sample(*sizes) for sizes in SIZES]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: subject.runner([x])[0], inputs))
    for x, ours in zip(inputs, found):
        assert_same(ours, session.run(subject.fetches[0], {subject.x: x}), 1e-4, f"shape {x.shape}")


def test_variables_and_constant_arguments_may_change():
    with twins() as pair:
        x, width = tf1.placeholder(tf.float32, [None, None, DEPTH]), tf1.placeholder(tf.int32, [])
        scale = pair.variable(np.float32([1, 2, 3, 4]))
        y = (x * raw.ReadVariableOp(resource=scale, dtype=tf.float32))[..., :width]
        update = raw.AssignAddVariableOp(resource=scale, value=tf.reduce_mean(x, [0, 1]))
        for step, sizes in enumerate(SIZES[:5] * 2):
            pair.agree(y, {x: sample(*sizes), width: 1 + step % 3}, 1e-5)
            pair.agree(update, {x: sample(*sizes)})
