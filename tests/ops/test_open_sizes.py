"""Graphs whose placeholders have open sizes run as one native program, and agree with TensorFlow at every size."""

import itertools

import numpy as np
import pytest
from support.differential import floats
from support.twins import raw, tf, tf1, twins

from tensorkiln import errors


def assert_one_program(build, declared, shapes):
    with twins(native=True) as both:
        x = tf1.placeholder("float32", declared)
        results = build(x)
        for shape in shapes:
            both.agree(results, {x: floats(*shape)}, tolerance=1e-4)
        assert len(both.backend.computations) == 1


def with_gradients(y, *xs):
    return [y, *map(tf.convert_to_tensor, tf.gradients(y * y, xs))]


def test_gradients_of_broadcasts_and_reductions():
    def build(x):
        bias = tf.constant(floats(3))
        centered = x * bias - tf.reduce_mean(x, 1, keepdims=True)
        return with_gradients(tf.reduce_sum(tf.concat([centered, x], 1), 1), x, bias)

    assert_one_program(build, [None, None, 3], [(1, 1, 3), (2, 5, 3), (4, 1, 3), (0, 2, 3), (2, 0, 3)])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_and_their_gradients(step):
    def build(x):
        bounds = itertools.product([None, 2, -3], [None, 3, -1, 2**31 - 1])
        return [y for begin, end in bounds for y in with_gradients(x[begin:end:step], x)]

    assert_one_program(build, [None], [(size,) for size in range(8)])


def test_a_slice_of_a_table_keeps_the_size_that_it_is_added_to():
    def build(x):
        return x + tf.constant(floats(1, 9))[:, : tf.shape(x)[1]]

    with twins() as both:
        x = tf1.placeholder("float32", [None, None])
        both.agree(build(x), {x: floats(2, 4)})
        (computation,) = both.backend.computations
        assert computation.results[0].shape == computation.parameters[0].shape


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (2, 3)])
def test_convolution_and_pooling_with_their_gradients(window, stride):
    def build(x):
        kernel = tf.constant(floats(window, window, 2, 3))
        y = tf.nn.conv2d(x, kernel, stride, "SAME")
        y = tf.nn.avg_pool2d(y, window, stride, "SAME") + tf.nn.max_pool2d(y, window, stride, "SAME")
        return with_gradients(y * 0.1, x, kernel)

    assert_one_program(build, [None, None, None, 2], [(1, 1, 1, 2), (2, 5, 6, 2), (1, 7, 3, 2), (0, 4, 4, 2)])


@pytest.mark.parametrize("native", [False, True])
def test_an_empty_image_gives_a_filter_no_gradient(native):
    with twins(native=native) as both:
        x, kernel = tf1.placeholder("float32", [None, None, None, 2]), tf.constant(floats(3, 3, 2, 4))
        gradient = tf.gradients(tf.nn.conv2d(x, kernel, 2, "SAME"), kernel)
        both.agree(gradient, {x: floats(1, 3, 4, 2)})
        np.testing.assert_array_equal(both.ours(gradient, {x: floats(2, 0, 4, 2)})[0], np.zeros(kernel.shape))
        assert len(both.backend.computations) == 1


def test_a_dilated_convolution():
    def build(x):
        paddings, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1:2], [3], [[3, 3]])
        y = tf.nn.conv1d(tf.space_to_batch_nd(x, [3], paddings), floats(3, 2, 2), 1, "VALID")
        return tf.batch_to_space(y, [3], crops) + x

    assert_one_program(build, [None, None, 2], [(1, 1, 2), (2, 6, 2), (3, 8, 2)])


def test_batch_norm_in_training():
    def build(x):
        y, mean, variance = tf1.nn.fused_batch_norm(x, floats(2), floats(2, seed=1))
        return [*with_gradients(y, x), mean, variance]

    assert_one_program(build, [None, None, 3, 2], [(1, 1, 3, 2), (2, 3, 3, 2), (0, 2, 3, 2)])


@pytest.mark.parametrize("functional", [True, False])
def test_a_recurrence_and_its_gradient(functional):
    with twins(functional=functional, native=True) as both:
        x = tf1.placeholder("float32", [None, None, 3])
        weights = tf.constant(floats(3, 3))
        states = tf.scan(lambda h, step: tf.tanh(h @ weights + step), x, tf.zeros(tf.shape(x)[1:]))
        results = with_gradients(states, x, weights)
        for shape in [(1, 1, 3), (4, 2, 3), (2, 5, 3)]:
            both.agree(results, {x: floats(*shape)}, tolerance=1e-4)
        assert len(both.backend.computations) == 1


def test_sizes_as_counts():
    def build(x):
        n = tf.shape(x)[0]
        ids = tf.range(n) // 2
        return [
            tf.range(n, dtype="float32") * x,
            tf.one_hot(ids, n),
            tf.math.unsorted_segment_sum(x, ids, (n + 1) // 2),
            *tf.math.top_k(x, tf.minimum(n, 3)),
            tf.searchsorted(tf.range(n), ids),
            tf.roll(tf.tile(x, [n]), 2, 0),
        ]

    assert_one_program(build, [None], [(1,), (0,), (2,), (7,)])


def test_an_assertion_shows_the_elements_that_there_are():
    with twins(native=True) as both:
        x = tf1.placeholder("int32", [None])
        assertion = raw.Assert(condition=tf.reduce_sum(x) > 100, data=[x])
        for size, shown in [(2, "[0 1]"), (0, "[]"), (3, "[0 1 2]"), (5, "[0 1 2...]")]:
            with pytest.raises(errors.InvalidArgumentError) as error:
                both.ours(assertion, {x: np.arange(size)})
            assert shown in str(error.value)
        assert len(both.backend.computations) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: tf.add(x, y, "culprit"),
        lambda x, y: tf.matmul(x[None], y[:, None], name="culprit"),
        lambda x, y: tf.stack([x, y], name="culprit"),
        lambda x, y: tf.reshape(x, tf.shape(y), "culprit"),
        lambda x, y: tf.slice(x, [0], tf.shape(y), "culprit"),
        lambda x, y: tf.einsum("i,i->", x, y, name="culprit"),
        lambda x, y: tf.gather(x, tf.shape(y), name="culprit"),
    ],
)
def test_contradicting_sizes_are_both_in_the_error(build):
    with twins(native=True) as both:
        x, y = (tf1.placeholder("float32", [None]) for _ in range(2))
        result, feeds = build(x, y), {x: floats(37), y: floats(53)}
        both.both_fail(result, feeds, at="culprit")
        with pytest.raises(errors.InvalidArgumentError, match=r"37.*53|53.*37"):
            both.ours(result, feeds)
