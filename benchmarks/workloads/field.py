"""The field group: a cross-section of what TensorFlow's users run, written as they write it."""

from __future__ import annotations

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from workloads.builder import SAVED_MODEL, SIGNATURE, Builder, Feeds, Workload
from workloads.parts import exact_gelu, noise_images


def _serve(b: Builder, model: keras.Model, function: Callable[..., dict[str, tf.Tensor]], spec: tf.TensorSpec) -> None:
    """Saves `function`, which calls `model`, as Keras does: with the model's tables too."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(SIGNATURE, function, [spec])
    archive.write_out(str(b.folder / SAVED_MODEL), verbose=False)


def _calibrate(b: Builder, model: keras.Model, inputs: np.ndarray) -> None:
    """Leaves no weight at 0 or 1, fits the batch norms to `inputs`, and centres and spreads the outputs."""
    for weight in model.trainable_variables:
        if weight.name == "gamma":
            weight.assign(b.rng.uniform(0.6, 1.1, weight.shape))
        elif weight.name in ("beta", "bias"):
            weight.assign(b.normal(*weight.shape, scale=0.1))
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.beta.assign_add(tf.fill(layer.beta.shape, 0.5))  # or the network would amplify rounding
            layer.momentum = 0.0
    head = model.layers[-1]
    outputs = model(inputs, training=True).numpy().reshape(-1, head.bias.shape[0])
    scale = 2 / outputs.std(0).mean()
    head.kernel.assign(head.kernel * scale)
    head.bias.assign((head.bias - outputs.mean(0)) * scale)


def _words(b: Builder, count: int) -> np.ndarray:
    """Distinct made-up words, as bytes."""
    words = (b.rng.integers(97, 123, length, np.uint8).tobytes() for length in b.rng.integers(3, 10, 2 * count))
    return np.array(list(dict.fromkeys(words))[:count], object)


def _skewed(b: Builder, items: np.ndarray, count: int) -> np.ndarray:
    """Draws by Zipf's law, as words and ids are distributed."""
    return items[(len(items) ** b.rng.random(count)).astype(int) - 1]


def recommender(b: Builder) -> Workload:
    batch, numbers, known, buckets, width = b.size((256, 13, 20_000, 100_000, 16), (241, 11, 18_713, 90_001, 19))
    listed, hashed = ["item", "brand", "category", "city"], ["user", "site", "device", "campaign"]
    crosses = [("user", "category"), ("city", "brand")]
    words = _words(b, known + known // 4)  # some are not in the vocabulary
    vocabulary = tf.lookup.KeyValueTensorInitializer(words[:known], np.arange(known))
    table = tf.lookup.StaticVocabularyTable(vocabulary, num_oov_buckets=100)
    rows = dict.fromkeys([*listed, "history"], known + 100) | dict.fromkeys([*hashed, *crosses, "tags"], buckets)
    embeddings = {name: tf.Variable(b.normal(count, width)) for name, count in rows.items()}
    tower = keras.Sequential([keras.Input([numbers + width * len(rows)])])
    for units, activation in ((256, "relu"), (128, "relu"), (1, "sigmoid")):
        tower.add(layers.Dense(units, activation, kernel_initializer="he_normal"))
    features = {name: tf.io.FixedLenFeature([1], tf.string, "") for name in listed + hashed}
    features |= {"counts": tf.io.FixedLenFeature([numbers], tf.float32)}
    features |= {"history": tf.io.VarLenFeature(tf.string), "tags": tf.io.VarLenFeature(tf.int64)}

    def rank(examples):
        x = tf.io.parse_example(examples, features)
        ids = {name: table.lookup(x[name]) for name in listed}
        ids |= {name: tf.strings.to_hash_bucket_fast(x[name], buckets) for name in hashed}
        bags = {pair: tf.sparse.cross_hashed([x[name] for name in pair], buckets) for pair in crosses}
        bags |= {"history": table.lookup(x["history"]), "tags": x["tags"].with_values(x["tags"].values % buckets)}
        columns = [tf.gather(embeddings[name], index[:, 0]) for name, index in ids.items()]
        columns += [tf.nn.safe_embedding_lookup_sparse(embeddings[name], bag) for name, bag in bags.items()]
        return {"click": tower(tf.concat([tf.math.log1p(x["counts"]), *columns], 1))}

    def example():
        message = tf.train.Example()
        feature = message.features.feature
        for name in listed + hashed:
            if b.rng.random() < 0.95:
                feature[name].bytes_list.value.extend(_skewed(b, words, 1))
        feature["history"].bytes_list.value.extend(_skewed(b, words, b.rng.integers(0, 40)))
        feature["tags"].int64_list.value.extend(b.rng.integers(0, 2**40, b.rng.integers(0, 10)))
        # Written last, a count of 0 ends the record with zero bytes, which a runtime must not drop.
        counts = tf.train.Example()
        counts.features.feature["counts"].float_list.value.extend(b.rng.poisson(1.0, numbers))
        return message.SerializeToString(deterministic=True) + counts.SerializeToString()

    steps = [{"examples": np.array([example() for _ in range(batch)], object)} for _ in range(2)]
    b.save(rank, steps[0], (table, list(embeddings.values()), [v.value for v in tower.variables]))
    about = f"click model on {batch} serialized Examples: vocabulary, hashing, crosses, sparse embeddings, MLP"
    return Workload(about, steps)


def text_cnn(b: Builder) -> Workload:
    batch, length, known, width, filters = b.size((64, 200, 20_000, 64, 128), (59, 187, 18_713, 57, 117))
    words = _words(b, known + known // 4)
    vectorize = layers.TextVectorization(output_sequence_length=length, vocabulary=[w.decode() for w in words[:known]])
    text = keras.Input([], dtype="string")
    x = layers.Embedding(known + 2, width, keras.initializers.RandomNormal(stddev=1.0))(vectorize(text))
    for _ in range(2):
        x = layers.Conv1D(filters, 7, strides=3, activation="relu", kernel_initializer="he_normal")(x)
    model = keras.Model(text, layers.Dense(4)(layers.Dense(filters, "relu")(layers.GlobalMaxPooling1D()(x))))

    def review():
        sentences = (b" ".join(_skewed(b, words, b.rng.integers(4, 20))) for _ in range(b.rng.integers(2, 24)))
        return b" ".join(sentence.capitalize() + b.rng.choice([b".", b",", b"!"]) for sentence in sentences)

    steps = [{"text": np.array([review() for _ in range(batch)], object)} for _ in range(2)]
    _calibrate(b, model, tf.constant(steps[0]["text"]))
    _serve(b, model, lambda text: {"logits": model(text)}, tf.TensorSpec([None], tf.string, "text"))
    about = f"Keras TextVectorization, embedding and Conv1D on {batch} raw reviews, cut to {length} words"
    return Workload(about, steps, compiles=False)


def _conv_block(x: keras.KerasTensor, filters: int | None, size: int = 3, strides: int = 1) -> keras.KerasTensor:
    """A convolution, depthwise if `filters` is None, with batch norm and ReLU."""
    options = {"kernel_size": size, "strides": strides, "padding": "same", "use_bias": False}
    conv = layers.Conv2D(filters, **options) if filters else layers.DepthwiseConv2D(**options)
    return layers.ReLU()(layers.BatchNormalization()(conv(x)))


def detector(b: Builder) -> Workload:
    shape, classes, kept = b.size(((320, 320), 80, 100), ((301, 283), 73, 91))
    image = keras.Input([*shape, 3])
    x, maps, anchors = _conv_block(image, 16, strides=2), [], []
    for filters, blocks in ((32, 2), (64, 2), (128, 4), (256, 2), (256, 1)):
        for index in range(blocks):
            x = _conv_block(_conv_block(x, None, strides=1 if index else 2), filters, 1)
        if filters >= 128:
            maps.append(layers.Reshape([-1, 128])(_conv_block(_conv_block(x, None), 128, 1)))
            ys, xs = ((np.arange(cells) + 0.5) / cells for cells in x.shape[1:3])
            sizes = [(3 * ratio / len(ys), 3 / ratio / len(xs)) for ratio in (0.7, 1.0, 1.4)]
            anchors += [(row, column, *size) for row in ys for column in xs for size in sizes]
    model = keras.Model(image, layers.Dense(3 * (4 + classes))(layers.Concatenate(1)(maps)))
    centres, sizes = np.split(np.float32(anchors), 2, 1)
    images = noise_images(b, 24, shape)
    _calibrate(b, model, images[:4])

    def suppress(raw):
        shift, stretch, logits = tf.split(tf.reshape(raw, [1, -1, 4 + classes]), [2, 2, classes], 2)
        centre, half = centres + 0.05 * shift * sizes, 0.5 * sizes * tf.exp(0.1 * stretch)
        boxes = tf.concat([centre - half, centre + half], 2)[:, :, None]
        # As in a trained detector, few scores pass the threshold.
        found = tf.image.combined_non_max_suppression(boxes, tf.sigmoid(0.5 * logits - 5.5), kept, kept, 0.5, 0.05)
        return dict(zip(("boxes", "scores", "classes"), found))

    def is_clear(image):
        """Whether the choice of boxes survives more noise than rounding could add."""
        raw = model(image[None]).numpy()
        boxes = [suppress(raw + b.normal(*raw.shape, scale=1e-4))["boxes"] for _ in range(8)]
        return np.ptp(boxes, 0).max() < 1e-3

    clear = filter(is_clear, images[4:])
    steps = [{"image": next(clear)[None]} for _ in range(2)]
    _serve(b, model, lambda image: suppress(model(image)), tf.TensorSpec([1, *shape, 3], tf.float32, "image"))
    about = f"SSDLite-like detector with NMS: {len(anchors)} anchors, {classes} classes, {shape[0]} x {shape[1]} image"
    return Workload(about, steps, tolerance=1e-3)


def _vision(b: Builder, model: keras.Model, batch: int, about: str) -> Workload:
    """Calibrates and saves a network from images to logits."""
    shape = model.input_shape[1:3]
    _calibrate(b, model, noise_images(b, 4, shape))
    _serve(b, model, lambda image: {"logits": model(image)}, tf.TensorSpec(model.input_shape, tf.float32, "image"))
    steps = [{"image": noise_images(b, batch, shape)} for _ in range(2)]
    return Workload(f"{about}, {batch} x {shape[0]} x {shape[1]} image", steps, tolerance=1e-3)


def unet(b: Builder) -> Workload:
    shape, widths, classes = b.size(((256, 256), (16, 32, 64, 128, 256), 4), ((240, 208), (15, 30, 60, 120, 240), 3))
    x = image = keras.Input([*shape, 3])
    skips = []
    for width in widths:
        x = _conv_block(_conv_block(layers.MaxPooling2D()(x) if skips else x, width), width)
        skips.append(x)
    for skip in skips[-2::-1]:
        width = skip.shape[-1]
        x = layers.Concatenate()([layers.Conv2DTranspose(width, 3, 2, "same")(x), skip])
        x = _conv_block(_conv_block(x, width), width)
    return _vision(b, keras.Model(image, layers.Conv2D(classes, 1)(x)), 1, "Keras U-Net with transposed convolutions")


def _feed_forward(x: keras.KerasTensor) -> keras.KerasTensor:
    width = x.shape[-1]
    return layers.Dense(width)(layers.Dense(4 * width, exact_gelu)(layers.LayerNormalization(epsilon=1e-6)(x)))


def _transformer(b: Builder, x: keras.KerasTensor, depth: int, heads: int, causal: bool) -> keras.KerasTensor:
    x = x + b.normal(*x.shape[1:], scale=0.3)  # the positions
    for _ in range(depth):
        y = layers.LayerNormalization(epsilon=1e-6)(x)
        x = x + layers.MultiHeadAttention(heads, x.shape[-1] // heads)(y, y, use_causal_mask=causal)
        x = x + _feed_forward(x)
    return layers.LayerNormalization(epsilon=1e-6)(x)


def vit(b: Builder) -> Workload:
    batch, shape, width, depth, classes = b.size((8, (224, 224), 192, 4, 1000), (7, (208, 240), 177, 4, 937))
    image = keras.Input([*shape, 3])
    x = _transformer(b, layers.Reshape([-1, width])(layers.Conv2D(width, 16, 16)(image)), depth, 3, causal=False)
    model = keras.Model(image, layers.Dense(classes)(layers.GlobalAveragePooling1D()(x)))
    return _vision(b, model, batch, f"Keras vision transformer: {depth} blocks of width {width}")


def convnext(b: Builder) -> Workload:
    shape, widths, classes = b.size(((224, 224), (64, 128, 256, 512), 1000), ((211, 197), (60, 116, 236, 468), 937))
    image = keras.Input([*shape, 3])
    x = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(widths[0], 4, 4)(image))
    for width, blocks in zip(widths, (2, 2, 6, 2), strict=True):
        if width != widths[0]:
            x = layers.Conv2D(width, 2, 2)(layers.LayerNormalization(epsilon=1e-6)(x))
        for _ in range(blocks):
            x = x + _feed_forward(layers.DepthwiseConv2D(7, padding="same")(x)) * b.normal(width, scale=0.5)
    x = layers.LayerNormalization(epsilon=1e-6)(layers.GlobalAveragePooling2D()(x))
    return _vision(b, keras.Model(image, layers.Dense(classes)(x)), 1, "Keras ConvNeXt-Pico")


def _training(b: Builder, model: keras.Model, examples: Callable[[], Feeds], about: str) -> Workload:
    # A large epsilon keeps Adam from turning the rounding error of a tiny gradient into a full step.
    optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-3)
    optimizer.build(model.trainable_variables)

    def train(x, labels):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return {"losses": losses}

    first = examples()
    b.save(train, first, [variable.value for variable in model.variables + optimizer.variables])
    return Workload(about, [first, first, examples(), first], tolerance=1e-3, stateful=True)


def cnn_train(b: Builder) -> Workload:
    batch, shape, widths, classes = b.size((32, (32, 32), (32, 64, 128), 10), (29, (35, 31), (29, 59, 117), 11))
    image = keras.Input([*shape, 3])
    x = _conv_block(_conv_block(image, widths[0], strides=2), widths[1])
    for width in widths[1:]:
        y = x
        for _ in range(2):
            y = layers.SeparableConv2D(width, 3, padding="same", use_bias=False)(layers.ReLU()(y))
            y = layers.BatchNormalization()(y)
        x = layers.MaxPooling2D(3, 2, "same")(y) + layers.Conv2D(width, 1, 2)(x)
    model = keras.Model(image, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))

    def examples():
        return {"x": noise_images(b, batch, shape), "labels": b.rng.integers(0, classes, batch, np.int32)}

    about = f"Keras Adam step on a small Xception, {batch} x {shape[0]} x {shape[1]} images"
    return _training(b, model, examples, about)


def gpt_train(b: Builder) -> Workload:
    batch, length, width, known = b.size((8, 128, 128, 2000), (7, 117, 124, 1877))
    tokens = keras.Input([length], dtype="int32")
    x = layers.Embedding(known, width, keras.initializers.RandomNormal(stddev=1.0))(tokens)
    model = keras.Model(tokens, layers.Dense(known)(_transformer(b, x, 2, 4, causal=True)))

    def examples():
        text = _skewed(b, np.arange(known, dtype=np.int32), batch * (length + 1)).reshape(batch, -1)
        return {"x": text[:, :-1].copy(), "labels": text[:, 1:].copy()}

    _calibrate(b, model, examples()["x"])
    about = f"Keras Adam step on a causal transformer: 2 blocks of width {width}, {batch} x {length} tokens"
    return _training(b, model, examples, about)


def log_mel(b: Builder) -> Workload:
    batch, samples, bands = b.size((8, 80_000, 80), (7, 73_331, 71))
    rate = 16_000

    def features(audio):
        power = tf.abs(tf.signal.stft(audio, frame_length=400, frame_step=160, fft_length=512)) ** 2
        mel = tf.math.log(power @ tf.signal.linear_to_mel_weight_matrix(bands, 257, rate, 80.0, 7600.0) + 1e-3)
        mean, variance = tf.nn.moments(mel, [1], keepdims=True)
        return {"features": (mel - mean) * tf.math.rsqrt(variance + 1e-5)}

    def clips():
        time = np.arange(samples) / rate
        pitch, glide = b.rng.uniform(100, 3000, (batch, 5, 1)), b.rng.uniform(0, 300, (batch, 5, 1))
        chirps = np.sin(2 * np.pi * (pitch + glide * time) * time).mean(1)
        return chirps.astype(np.float32) + b.normal(batch, samples, scale=0.05)

    steps = [{"audio": clips()} for _ in range(2)]
    b.save(features, steps[0])
    about = f"speech front end: STFT, {bands} log-mel bands and normalisation of {batch} x {samples} samples"
    return Workload(about, steps, tolerance=1e-3)


def graph_net(b: Builder) -> Workload:
    nodes, edges, width, heads, classes = b.size((5000, 50_000, 64, 4, 16), (4703, 46_337, 57, 3, 13))
    shapes = [(width, width), (width, heads), (width, heads), (2 * width, width)]
    rounds = [[tf.Variable(b.normal(m, n, scale=m**-0.5)) for m, n in shapes] for _ in range(3)]
    head = tf.Variable(b.normal(width, classes, scale=width**-0.5))

    def classify(x, senders, receivers):
        for value, source, target, update in rounds:
            scores = tf.nn.leaky_relu(tf.gather(x @ source, senders) + tf.gather(x @ target, receivers))
            weights = tf.exp(scores - tf.gather(tf.math.unsorted_segment_max(scores, receivers, nodes), receivers))
            weights /= tf.gather(tf.math.unsorted_segment_sum(weights, receivers, nodes), receivers)
            messages = tf.reshape(tf.gather(x @ value, senders), [edges, heads, -1]) * weights[:, :, None]
            pooled = tf.math.unsorted_segment_sum(tf.reshape(messages, [edges, width]), receivers, nodes)
            x += tf.nn.relu(tf.concat([x, pooled], 1) @ update)
        return {"logits": x @ head}

    def graph():
        ends = b.rng.permutation(nodes)[(nodes * b.rng.random((2, edges)) ** 2).astype(int)].astype(np.int32)
        return {"x": b.normal(nodes, width), "senders": ends[0], "receivers": ends[1]}

    steps = [graph() for _ in range(2)]
    b.save(classify, steps[0], (rounds, head))
    return Workload(f"graph attention network: 3 rounds of segment sums over {nodes} nodes and {edges} edges", steps)


def gaussian_process(b: Builder) -> Workload:
    points, queries, dims = b.size((1024, 256, 8), (947, 233, 7))

    def kernel(x, y):
        squares = tf.reduce_sum(x * x, 1)[:, None] + tf.reduce_sum(y * y, 1) - 2 * tf.matmul(x, y, transpose_b=True)
        return tf.exp(-0.5 * squares / dims)

    def predict(x, y, at):
        factor = tf.linalg.cholesky(kernel(x, x) + 0.1 * tf.eye(points, dtype=tf.float64))
        cross = kernel(x, at)
        weights = tf.linalg.cholesky_solve(factor, y)
        evidence = -0.5 * tf.reduce_sum(y * weights) - tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
        variance = 1 - tf.reduce_sum(tf.linalg.triangular_solve(factor, cross) ** 2, 0)
        return {"mean": tf.matmul(cross, weights, transpose_a=True), "variance": variance, "evidence": evidence}

    def data():
        x = b.rng.standard_normal((points, dims))
        y = np.sin(x).sum(1, keepdims=True) + b.rng.normal(0, 0.3, (points, 1))
        return {"x": x, "y": y, "at": b.rng.standard_normal((queries, dims))}

    steps = [data() for _ in range(2)]
    b.save(predict, steps[0])
    about = f"float64 Gaussian process: Cholesky and triangular solves on {points} points, {queries} predictions"
    return Workload(about, steps, flops=points**3 // 3 + points**2 * queries, tolerance=1e-8)


def pca_ridge(b: Builder) -> Workload:
    rows, columns, rank, targets = b.size((1024, 192, 24, 8), (947, 179, 21, 7))

    def fit(x, y):
        x -= tf.reduce_mean(x, 0)
        s, u, v = tf.linalg.svd(x)
        # Unlike the singular vectors, their product does not depend on a choice of signs.
        denoised = tf.matmul(u[:, :rank] * s[:rank], v[:, :rank], transpose_b=True)
        gram = tf.matmul(x, x, transpose_a=True) + 10 * tf.eye(columns)
        return {"spectrum": s, "denoised": denoised, "weights": tf.linalg.solve(gram, tf.transpose(x) @ y)}

    def data():
        x = b.normal(rows, rank) @ b.normal(rank, columns, scale=0.3) + b.normal(rows, columns)
        return {"x": x, "y": x @ b.normal(columns, targets) + b.normal(rows, targets)}

    steps = [data() for _ in range(2)]
    b.save(fit, steps[0])
    return Workload(f"PCA by SVD and ridge regression by LU on {rows} x {columns} floats", steps, tolerance=1e-3)


WORKLOADS = [
    recommender,
    text_cnn,
    detector,
    unet,
    vit,
    convnext,
    cnn_train,
    gpt_train,
    log_mel,
    graph_net,
    gaussian_process,
    pca_ridge,
]
