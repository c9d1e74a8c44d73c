"""The layers that Keras records for functions: TensorFlow's in Keras 2, and `keras.ops` in Keras 3."""

import numpy as np
from support.differential import floats, integers
from support.keras_testing import Table, row
from support.twins import tf

X, Y = floats(2, 4, 6, low=0.1, high=0.9), floats(2, 4, 6, seed=1)
IMAGES, KERNEL = floats(2, 4, 6, 4), floats(2, 2, 4, 3)
POSITIONS = integers(2, 4, 2, low=0, high=4)


def each(module, names, *args, inputs=(X,), **options):
    """A row that applies several functions to the same arguments."""

    def build(keras, *xs):
        return [getattr(module or keras.ops, name)(*xs, *args, **options) for name in names.split()]

    return row(names.split()[0], build, *inputs)


def operators(keras, x, y):
    return x + y, 1 - x, 2 * x, x / y, x**2, -x, abs(y), x // 0.3, x % 0.3, (x > y) & ~(x <= 0.5) | (y < 0)


def slices(keras, x):
    return x[:, 0], x[..., ::-2], x[:, None, 1:-1], x[:, -1, 2:]


def tensorflow_shapes(keras, x):
    batch, steps = tf.shape(x)[0], tf.shape(x)[1]
    return (
        keras.layers.Dense(2)(tf.reshape(x, [batch, steps * 2, -1, 3])),
        keras.layers.Embedding(4, 6)(tf.range(steps)) + x,
        tf.tile(x, [1, steps, 1]),
        x[:, : steps - 1],
        tf.fill([batch, 2], 3.0) + tf.zeros([batch, 1]) + tf.ones([batch, 2]),
        tf.broadcast_to(x[:1], tf.shape(x)),
    )


def tensorflow_arrays(keras, x, y):
    return (
        tf.concat([x, y], -1), tf.stack([x, y], axis=1), tf.unstack(x, axis=1), tf.split(x, 2, -1),
        tf.split(x, [1, -1], 1), tf.transpose(x, [0, 2, 1]), tf.squeeze(tf.expand_dims(x, 1), [1]),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], "REFLECT"), tf.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=2),
        tf.reverse(x, [1]), tf.roll(x, 1, 2), tf.repeat(x, 2, axis=1), tf.slice(x, [0, 1, 0], [-1, 2, -1]),
        tf.gather(x, [2, 0], axis=1), tf.where(x > y, x, 0.0), tf.clip_by_value(y, -1, 1), tf.add_n([x, y]),
        tf.cast(y, tf.int32), tf.one_hot(tf.argmax(x, -1), 6), tf.math.top_k(x, 2), tf.sort(x), tf.argsort(x),
        tf.matmul(x, y, transpose_b=True), tf.tensordot(x, KERNEL[0, 0, 0].repeat(2), 1), tf.nn.l2_normalize(x, -1),
        tf.nn.bias_add(x, np.arange(6, dtype=np.float32)), tf.norm(x, axis=-1), tf.nn.leaky_relu(y, 0.1),
    )  # fmt: skip


def tensorflow_images(keras, x):
    return (
        tf.image.resize(x, [3, 5]), tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"), tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2), tf.nn.conv2d(x, KERNEL, 2, "SAME"), tf.nn.max_pool2d(x, 2, 2, "VALID"),
        tf.nn.depthwise_conv2d(x, KERNEL, [1, 1, 1, 1], "VALID"), tf.nn.avg_pool(x, [1, 2, 2, 1], 1, "SAME"),
        tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "VALID"), tf.image.flip_left_right(x),
    )  # fmt: skip


def keras_arrays(keras, x, y, positions):
    ops = keras.ops
    return (
        ops.concatenate([x, y], -1), ops.stack([x, y], 1), ops.unstack(x, axis=1), ops.split(x, 2, -1),
        ops.split(x, [1, 3], 1), ops.transpose(x, [0, 2, 1]), ops.squeeze(ops.expand_dims(x, 1), 1),
        ops.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=2), ops.flip(x, 1), ops.roll(x, 1, 2),
        ops.repeat(x, 2, 1), ops.tile(x, [1, 2, 1]), ops.take(x, [2, -1], 1), ops.take_along_axis(x, positions, 2),
        ops.where(x > y, x, 0), ops.clip(y, -1, 1), ops.cast(y, "int32"), ops.one_hot(positions, 4), ops.top_k(x, 2),
        ops.matmul(x, ops.swapaxes(y, 1, 2)), ops.einsum("bij,bik,bil->bjl", x, y, x), ops.reshape(x, [-1, 3, 8]),
        ops.moveaxis(x, 1, 2), ops.tril(x), ops.triu(x, 1), ops.diff(x), ops.normalize(x), ops.norm(x, axis=1),
        ops.dot(x, KERNEL.reshape(6, 8)), ops.tensordot(x, KERNEL.reshape(4, 6, 2), 2), ops.moments(x, [1]),
        ops.nan_to_num(ops.log(y)), ops.round(y, 1), positions * 0.5, positions + x[..., :2], ops.hstack([x, y]),
        keras.activations.relu(y, 0.1, 1.0), keras.activations.gelu(y),
    )  # fmt: skip


def keras_images(keras, x):
    ops = keras.ops
    return (
        ops.image.resize(x, (3, 5)), ops.conv(x, KERNEL, 2, "same"), ops.depthwise_conv(x, KERNEL),
        ops.max_pool(x, 2), ops.average_pool(x, 2, 1, "same"), ops.depth_to_space(x, 2),
    )  # fmt: skip


TENSORFLOW = (
    each(tf.math, "abs acos asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor is_finite is_nan log log1p"),
    each(tf.math, "log_sigmoid negative reciprocal round rsqrt sigmoid sign sin sinh softplus sqrt square tan tanh"),
    each(tf.nn, "elu gelu log_softmax relu relu6 selu silu softmax softsign", inputs=[Y]),
    each(tf, "identity ones_like stop_gradient zeros_like size"),
    each(
        tf.math, "add atan2 divide divide_no_nan equal maximum minimum multiply pow squared_difference", inputs=[X, Y]
    ),
    each(tf.math, "reduce_logsumexp reduce_max reduce_mean reduce_min reduce_prod reduce_std reduce_sum", 1, True),
    each(tf.math, "argmax argmin cumprod cumsum count_nonzero reduce_variance", axis=2),
    row("shapes", tensorflow_shapes, X).open(1),
    row("arrays", tensorflow_arrays, X, Y),
    row("images", tensorflow_images, IMAGES).open(1),
)
KERAS = (
    each(None, "abs arccos arcsin arcsinh arctan arctanh ceil cos cosh erf exp exp2 expm1 floor isfinite isnan log"),
    each(None, "log10 log1p log2 negative reciprocal round rsqrt sign sin sinh sqrt square tan tanh trunc ravel"),
    each(None, "celu elu gelu glu hard_sigmoid hard_silu leaky_relu log_softmax relu selu silu softmax", inputs=[Y]),
    each(None, "copy ones_like stop_gradient zeros_like sort argsort"),
    each(None, "add arctan2 divide divide_no_nan equal hypot logaddexp maximum minimum multiply power", inputs=[X, Y]),
    each(None, "all amax any argmax argmin logsumexp max mean min prod std sum var", axis=1, keepdims=True),
    each(None, "cumprod cumsum count_nonzero", axis=2),
    row("arrays", keras_arrays, X, Y, POSITIONS),
    row("images", keras_images, IMAGES),
)
FUNCTIONS = Table(
    row("operators", operators, X, Y),
    row("slices", slices, X).open(1).only(2).saved_as(".h5"),
    row("slices", slices, X).open(1).only(3),
    *(x.only(2) for x in TENSORFLOW),
    *(x.only(3) for x in KERAS),
)


@FUNCTIONS.cases()
def test_functions(line, index):
    FUNCTIONS.check(line, index)
