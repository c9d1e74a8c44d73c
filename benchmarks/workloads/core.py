"""The core group: control flow, random numbers, sorting and resource variables."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from workloads.builder import Builder, Workload

v1 = tf.compat.v1
# TensorFlow's own default. Left to choose, XLA takes ThreeFry, which it runs several times slower.
PHILOX = "philox"


def v1_loop(b: Builder) -> Workload:
    iterations, width = b.size((10_000, 16), (9_173, 13))
    with b.v1_graph():
        drive = v1.placeholder(tf.float32, [width], "drive")
        key = v1.placeholder(tf.int32, [], "key")
        count = v1.placeholder(tf.int32, [], "count")
        gain = tf.constant(b.rng.uniform(-0.9, 0.9, width), tf.float32)

        def body(i, state, x, total):
            # The branch depends on integers alone and both branches contract, so rounding cannot grow.
            state = (state * 75 + 74) % 65537
            x = tf.cond(state < 21845, lambda: tf.tanh(x * gain + drive), lambda: 0.75 * x - 0.125 * drive)
            return i + 1, state, x, total + x * x

        zeros = tf.zeros([width])
        _, state, x, total = v1.while_loop(lambda i, *_: i < count, body, (0, key, zeros, zeros))
        tf.identity(state, "state")
        tf.identity(x, "x")
        tf.identity(total, "total")

    steps = [
        {"drive:0": b.normal(width), "key:0": b.rng.integers(1, 65536, (), np.int32), "count:0": np.int32(n)}
        for n in (iterations, iterations // 3)
    ]
    about = f"TF1 while loop: {iterations} iterations with a cond, on {width} floats"
    return Workload(about, steps, ["state:0", "x:0", "total:0"])


def v1_lstm(b: Builder) -> Workload:
    batch, time, features, units = b.size((8, 100, 128, 256), (7, 93, 101, 237))
    with b.v1_graph():
        inputs = v1.placeholder(tf.float32, [batch, time, features], "inputs")
        lengths = v1.placeholder(tf.int32, [batch], "lengths")
        kernel = tf.constant(b.normal(features + units, 4 * units, scale=(features + units) ** -0.5), name="kernel")
        bias = tf.constant(b.normal(4 * units, scale=0.1), name="bias")
        source = tf.TensorArray(tf.float32, time, element_shape=[batch, features])
        source = source.unstack(tf.transpose(inputs, [1, 0, 2]))
        zeros = tf.zeros([batch, units])

        def body(t, outputs, c, h):
            gates = tf.nn.bias_add(tf.matmul(tf.concat([source.read(t), h], 1), kernel), bias)
            i, j, f, o = tf.split(gates, 4, 1)
            new_c = c * tf.sigmoid(f + 1.0) + tf.sigmoid(i) * tf.tanh(j)
            new_h = tf.tanh(new_c) * tf.sigmoid(o)
            done = t >= lengths
            outputs = outputs.write(t, v1.where(done, zeros, new_h))
            return t + 1, outputs, v1.where(done, c, new_c), v1.where(done, h, new_h)

        outputs = tf.TensorArray(tf.float32, time, element_shape=[batch, units])
        _, outputs, c, _ = v1.while_loop(
            lambda t, *_: t < time, body, (0, outputs, zeros, zeros), parallel_iterations=32, maximum_iterations=time
        )
        tf.transpose(outputs.stack(), [1, 0, 2], name="outputs")
        tf.identity(c, "cell")

    steps = [
        {"inputs:0": b.normal(batch, time, features), "lengths:0": b.rng.integers(low, time + 1, batch, np.int32)}
        for low in (time - 10, 1)
    ]
    about = f"frozen TF1 dynamic LSTM with TensorArrays: batch {batch}, {time} steps, {units} units"
    return Workload(about, steps, ["outputs:0", "cell:0"], flops=2 * batch * time * (features + units) * 4 * units)


def mcmc(b: Builder) -> Workload:
    chains, dims, points, draws, leaps = b.size((32, 16, 128, 300, 5), (29, 13, 117, 331, 5))
    step_size = 0.09
    design = b.normal(points, dims)
    signs = np.sign(design @ b.normal(dims, scale=0.3) + b.rng.logistic(size=points))
    data = (design * signs[:, None]).astype(np.float32)

    def energy(q, p):
        likelihood = tf.reduce_sum(tf.nn.softplus(-tf.matmul(q, data.T)), 1)
        return likelihood + 0.5 * tf.reduce_sum(q * q + p * p, 1)

    def leapfrog(i, q, p):
        q += 0.5 * step_size * p
        p -= step_size * (q - tf.matmul(tf.sigmoid(-tf.matmul(q, data.T)), data))
        return i + 1, q + 0.5 * step_size * p, p

    def sample(start, seed):
        def transition(i, q, total, squares):
            p = tf.random.stateless_normal([chains, dims], seed + tf.stack([0, 2 * i]), alg=PHILOX)
            u = tf.random.stateless_uniform([chains], seed + tf.stack([0, 2 * i + 1]), alg=PHILOX)
            _, new_q, new_p = tf.while_loop(lambda j, *_: j < leaps, leapfrog, (0, q, p))
            accept = tf.math.log(u) < energy(q, p) - energy(new_q, new_p)
            q = tf.where(accept[:, None], new_q, q)
            return i + 1, q, total + q, squares + q * q

        zeros = tf.zeros([chains, dims])
        _, _, total, squares = tf.while_loop(lambda i, *_: i < draws, transition, (0, start, zeros, zeros))
        mean = tf.reduce_mean(total, 0) / draws
        deviation = tf.sqrt(tf.reduce_mean(squares, 0) / draws - mean * mean)
        return {"mean": mean, "deviation": deviation}

    steps = [{"start": b.normal(chains, dims, scale=0.2), "seed": b.seed() // 2} for _ in range(2)]
    b.save(sample, steps[0])
    about = f"HMC for logistic regression: {chains} chains, {draws} draws of {leaps} leapfrog steps, stateless RNG"
    flops = draws * (2 * leaps + 2) * 2 * chains * dims * points
    # Rounding may flip an acceptance. Chains that share their random numbers meet again within a few
    # draws, so the pooled moments move by about 1e-4; another random stream moves them by 5e-3.
    return Workload(about, steps, flops=flops, tolerance=1e-3, random=True)


def random_bits(b: Builder) -> Workload:
    shape = b.size((2048, 2048), (1999, 2011))

    def draw(seed):
        return {
            "uniform": tf.random.stateless_uniform(shape, seed, alg=PHILOX),
            "normal": tf.random.stateless_normal(shape, seed + 1, alg=PHILOX),
        }

    steps = [{"seed": b.seed() // 2} for _ in range(2)]
    b.save(draw, steps[0])
    about = f"{shape[0]} x {shape[1]} uniform and as many normal draws, stateless RNG"
    return Workload(about, steps, bytes=8 * shape[0] * shape[1], random=True)


def _pairs(b: Builder, count: int) -> list[dict[str, np.ndarray]]:
    """Draws keys and values. The second step has many equal keys, which only a stable sort gets right."""
    keys = (b.normal(count), np.ceil(np.abs(b.normal(count, scale=300))) - np.float32(200.5))
    return [{"keys": k, "values": b.rng.integers(0, 2**31, count, np.int32)} for k in keys]


def sort(b: Builder) -> Workload:
    count = b.size(1_000_000, 911_237)

    def by_key(keys, values):
        order = tf.argsort(keys, stable=True)
        return {"sorted_keys": tf.gather(keys, order), "sorted_values": tf.gather(values, order)}

    steps = _pairs(b, count)
    b.save(by_key, steps[0])
    return Workload(f"stable tf.argsort and gather of {count} key-value pairs", steps, bytes=16 * count, tolerance=0)


def variadic_sort(b: Builder) -> Workload:
    count = b.size(1_000_000, 911_237)

    @tf.function(input_signature=[tf.TensorSpec([], t) for t in (tf.float32, tf.float32, tf.int32, tf.int32)])
    def less(key, other_key, value, other_value):
        return key < other_key

    def by_key(keys, values):
        keys, values = gen_xla_ops.xla_variadic_sort([keys, values], 0, less.get_concrete_function(), is_stable=True)
        return {"sorted_keys": keys, "sorted_values": values}

    steps = _pairs(b, count)
    b.save(by_key, steps[0])
    return Workload(f"stable XlaVariadicSort of {count} key-value pairs", steps, bytes=16 * count, tolerance=0)


def topk(b: Builder) -> Workload:
    rows, columns, k = b.size((64, 50_000, 50), (59, 47_111, 43))

    def best(scores):
        values, indices = tf.math.top_k(scores, k)
        return {"values": values, "indices": indices}

    def without_ties():
        return b.rng.choice(np.unique(b.normal(2 * columns)), columns, replace=False)

    steps = [{"scores": np.stack([without_ties() for _ in range(rows)])} for _ in range(2)]
    b.save(best, steps[0])
    return Workload(f"top {k} of {rows} x {columns} scores", steps, bytes=4 * rows * columns, tolerance=0)


def embedding_train(b: Builder) -> Workload:
    rows, width, batch, bag = b.size((500_000, 64, 2048, 16), (450_007, 57, 1999, 17))
    table = tf.Variable(b.normal(rows, width), name="table")
    head = b.normal(width, 1, scale=(width * bag) ** -0.5)

    def train(ids, labels):
        with tf.GradientTape() as tape:
            logits = tf.matmul(tf.reduce_sum(tf.gather(table, ids), 1), head)[:, 0]
            loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        gradient = tape.gradient(loss, table)
        table.scatter_sub(tf.IndexedSlices(0.2 * gradient.values, gradient.indices))
        return {"loss": loss, "logits": logits}

    def examples():
        # Skewed like real ids, so that a batch updates some rows many times.
        ids = b.rng.permutation(rows)[(rows * b.rng.random((batch, bag)) ** 2).astype(int)]
        return {"ids": ids.astype(np.int32), "labels": b.rng.integers(0, 2, batch).astype(np.float32)}

    first = examples()
    b.save(train, first, table)
    about = f"SGD step on a {rows} x {width} embedding table: gather and scatter of {batch * bag} rows"
    return Workload(about, [first, first, examples(), first], bytes=3 * 4 * batch * bag * width, stateful=True)


def mlp_train(b: Builder) -> Workload:
    batch, widths = b.size((128, (784, 512, 512, 10)), (117, (731, 499, 467, 11)))
    layers = [
        (tf.Variable(b.normal(m, n, scale=(2 / m) ** 0.5)), tf.Variable(b.normal(n, scale=0.1)))
        for m, n in pairwise(widths)
    ]
    weights = tf.nest.flatten(layers)
    moments = [(tf.Variable(tf.zeros_like(w)), tf.Variable(tf.zeros_like(w))) for w in weights]
    iteration = tf.Variable(0.0)

    def train(x, labels):
        with tf.GradientTape() as tape:
            for index, (kernel, bias) in enumerate(layers):
                x = tf.nn.bias_add(tf.matmul(tf.nn.relu(x) if index else x, kernel), bias)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        t = iteration.assign_add(1.0)
        # A large epsilon keeps Adam from turning the rounding error of a tiny gradient into a full step.
        adam = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.9**t, "beta2_power": 0.999**t, "epsilon": 1e-4}
        for w, (m, v), gradient in zip(weights, moments, tape.gradient(loss, weights), strict=True):
            tf.raw_ops.ResourceApplyAdam(var=w.handle, m=m.handle, v=v.handle, grad=gradient, lr=1e-3, **adam)
        return {"loss": loss, "logits": x}

    def examples():
        return {"x": b.normal(batch, widths[0]), "labels": b.rng.integers(0, widths[-1], batch, np.int32)}

    first = examples()
    b.save(train, first, (weights, moments, iteration))
    sizes = [m * n for m, n in pairwise(widths)]
    about = f"Adam step on a {'-'.join(map(str, widths))} MLP, batch {batch}"
    flops = 2 * batch * (3 * sum(sizes) - sizes[0])
    steps = [first, first, examples(), first]
    return Workload(about, steps, flops=flops, bytes=6 * 4 * sum(sizes), tolerance=1e-3, stateful=True)


WORKLOADS = [v1_loop, v1_lstm, mcmc, random_bits, sort, variadic_sort, topk, embedding_train, mlp_train]
