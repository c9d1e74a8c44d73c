"""Programs that serve many shapes: their answers against TensorFlow's, and how few of them are compiled."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.differential import assert_same
from support.engine_testing import imported, request
from support.twins import RecordingBackend, raw, tf, tf1, twins
from tensorkiln.runtime.programs import HOT_STREAK, Programs

from tensorkiln import errors
from tensorkiln.graph.nodes import Endpoint
from tensorkiln.ops.resources import Resources
from tensorkiln.runtime import programs, resizing, variants
from tensorkiln.runtime.session import Session

DEPTH = 4
# Batch sizes and lengths. Some are equal to each other, to the depth or to a capacity.
SIZES = [(3, 9), (5, 7), (1, 12), (9, 5), (4, 4), (2, 16), (7, 7), (6, 11), (8, 6), (5, 1), (1, 2), (2, 3), (3, 19)]


@pytest.fixture(autouse=True)
def session(monkeypatch):
    # So that nothing is compiled because of how long a run took.
    monkeypatch.setattr(programs, "_LEAST_COMPILE_SECONDS", math.inf)
    with tf.Graph().as_default(), tf1.Session() as session:
        yield session


def weights(*shape):
    return tf.constant(np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32))


def sample(batch, length):
    return np.random.default_rng([batch, length]).normal(size=(batch, length, DEPTH)).astype(np.float32)


class Subject:
    def __init__(self, model, native=False):
        self.x = tf1.placeholder(tf.float32, [None, None, DEPTH])
        # Zeros become NaN, so that whatever comes from the padding shows.
        self.fetches = tf.nest.flatten(model(self.x * (self.x / self.x)))
        self.backend, self.templates = RecordingBackend(native), []
        shared = Programs(Resources(), lambda: self.backend, native_only=True)
        self.runner = shared.runner(request(self.fetches, self.x))
        lower = self.runner.template
        self.runner.template = lambda *arguments: self.templates.append(lower(*arguments)) or self.templates[-1]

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


INDEPENDENT_ROWS = {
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
    "branch-on-length": lambda x: tf.cond(length(x) > 8, lambda: x + 1, lambda: x[:, :1]),
    "unrelated-result": lambda x: [x, weights(3) * 2],
}
DEPENDENT_ROWS = {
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
NOT_SHARED = {
    "batch-norm": lambda x: tf1.nn.fused_batch_norm(x[:, None], weights(DEPTH), weights(DEPTH))[0],
    "sorted-steps": lambda x: tf.sort(x, 1),
    "random": lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "resized": lambda x: tf.image.resize(x[None], [4, 4]),
    "squeezed": lambda x: tf.squeeze(x),
    "square-only": lambda x: x + tf.transpose(x, [1, 0, 2]),
    "fixed-batch": lambda x: x + weights(5, 1, DEPTH),
    "float-length": lambda x: x[:, : tf.cast(tf.sqrt(tf.cast(length(x), tf.float32)), tf.int32)],
    "rolled": lambda x: tf.roll(x, [1, 2], [0, 1]),
    "mirrored": lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0]], "SYMMETRIC"),
}


@pytest.mark.parametrize("name", [*INDEPENDENT_ROWS, *DEPENDENT_ROWS])
def test_many_shapes_share_programs(name):
    subject = Subject({**INDEPENDENT_ROWS, **DEPENDENT_ROWS}[name])
    subject.agree(SIZES[:9])
    assert subject.runner.cached_count == 1
    assert len(subject.backend.computations) <= 3
    assert (subject.templates[0].rows == 0) == (name in INDEPENDENT_ROWS)
    subject.agree(SIZES[9:])


@pytest.mark.parametrize("name", NOT_SHARED)
def test_what_cannot_be_shared_is_still_right(name):
    Subject(NOT_SHARED[name]).agree(SIZES)


@pytest.mark.parametrize("name", ["attention", "convolution", "recurrence", "embedding", "centred", "all-tokens"])
def test_in_native_code(name):
    Subject({**INDEPENDENT_ROWS, **DEPENDENT_ROWS}[name], native=True).agree(SIZES[:-1])


def test_the_first_program_takes_any_batch_size():
    subject = Subject(attention)
    subject.agree((rows, 6) for rows in (4, 1, 9, 3, 16))
    assert len(subject.backend.computations) == 1


def test_empty_arguments_have_programs_of_their_own():
    Subject(lambda x: tf.reduce_sum(x, 1)).agree([(2, 3), (3, 4), (0, 4), (2, 0), (4, 2)])


def test_a_failure_has_the_message_of_the_exact_shape():
    subject = Subject(lambda x: tf.gather(x, ids(x, 9)[0, :1], axis=1))
    x = np.full((2, 5, DEPTH), 9, np.float32)
    subject.agree([(2, 11), (3, 12)])
    with pytest.raises(errors.InvalidArgumentError, match=r"index 8 is not in \[0, 5\)"):
        subject.runner([x])


@pytest.mark.parametrize("row", [0, 6])
def test_a_check_sees_every_row_and_no_padding(row):
    def model(x):
        with tf.control_dependencies([raw.Assert(condition=tf.reduce_all(x > 0), data=[0])]):
            return tf.reduce_sum(x, 1)

    subject = Subject(model)
    for sizes in SIZES[:4]:
        subject.runner([abs(sample(*sizes))])
    assert subject.runner.cached_count == 1 and subject.templates[0].rows == 0
    x = abs(sample(7, 5))
    x[row, -1, -1] = -1
    with pytest.raises(errors.InvalidArgumentError, match="assertion failed"):
        subject.runner([x])


def test_a_shape_that_keeps_coming_gets_its_own_program():
    subject = Subject(attention)
    subject.agree([(2, 3), *[(3, 5)] * (HOT_STREAK - 1), (2, 3), (3, 5)])
    assert subject.runner.cached_count == 1
    subject.agree([(3, 5)] * HOT_STREAK)
    assert subject.runner.cached_count == 2


def test_a_better_program_is_compiled_once_it_would_have_paid_for_itself():
    subject = Subject(lambda x: tf.reduce_sum(x, 1))
    subject.agree([(1, 2), (48, 2)])
    assert len(subject.backend.computations) == 1
    subject.runner.compile_seconds = 0
    subject.agree([(49, 2)])
    assert subject.backend.computations[1].parameters[0].shape[0] == 16


def test_no_call_takes_very_many_runs_or_very_many_spare_rows():
    subject = Subject(lambda x: tf.reduce_sum(x, 1))
    subject.agree([(1, 2), (5000, 2)])
    assert subject.backend.computations[-1].parameters[0].shape[0] == 4096

    subject = Subject(lambda x: tf.reduce_sum(x, 1))
    subject.agree([(5000, 2), (3, 2)])
    assert subject.backend.computations[-1].parameters[0].shape[0] == 4


def test_pieces_do_not_get_round_the_memory_limit():
    x = tf1.placeholder(tf.float32, [None, 256])
    y = tf.tanh(x + 1) * x - 2
    session = Session(imported(), memory_limit=20_000)
    run = session.prepare([Endpoint(x.op.name)], [Endpoint(y.op.name)], [])
    run([np.ones((2, 256), np.float32)], None)
    with pytest.raises(errors.ResourceExhaustedError):
        run([np.ones((40, 256), np.float32)], None)


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(resizing, "MAX_ROUTES", 5)
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    subject = Subject(lambda x: tf.reduce_sum(x, 1))
    subject.agree((2, size) for size in (*range(1, 20), 40, 80, 160, 3))
    (resizer,) = subject.runner._resizers.values()
    assert len(resizer._routes) <= 5 and len(resizer._templates[0][1].built) == 2

    subject = Subject(NOT_SHARED["float-length"])
    subject.agree((2, size) for size in range(1, 4 * resizing.MAX_TEMPLATES))
    assert len(subject.templates) == resizing.MAX_TEMPLATES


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
