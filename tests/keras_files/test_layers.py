"""Each built-in layer against both lines of Keras."""

from importlib import import_module

import numpy as np
from support.differential import floats, integers
from support.keras_testing import Table, layer, row
from support.twins import tf

ROWS, STEPS, IMAGES, VOLUMES = (3, 6), (2, 7, 4), (2, 7, 6, 4), (2, 5, 4, 6, 2)
BY_RANK = {1: STEPS, 2: IMAGES, 3: VOLUMES}
FIRST = {"data_format": "channels_first"}
IDS = np.array([[3, 1, 0, 2, 0], [0, 4, 4, 1, 2]], np.int32)
PADDED = floats(2, 5, 4) * (IDS != 0)[..., None]
OTHER_PADDED = floats(2, 5, 4, seed=1) * (IDS != 1)[..., None]
WORDS = np.array([["b", "zebra", ""], ["a", "c", "a"]], object)
TEXTS = np.array([["The cat, the hat!"], ["  a  DOG's life; the [end] "], [""]], object)

COMMON_ACTIVATIONS = "elu exponential gelu hard_sigmoid leaky_relu linear log_softmax mish relu relu6 selu sigmoid"
NEWER_ACTIVATIONS = (
    "celu glu hard_shrink hard_silu hard_tanh log_sigmoid soft_shrink sparse_plus sparse_sigmoid sparsemax squareplus "
    "tanh_shrink"
)


def masked(name, build, *inputs):
    """Masks the inputs' zero steps, and also averages the first output over its mask."""

    def masking(keras, *xs):
        outputs = tf.nest.flatten(build(keras.layers, *(keras.layers.Masking()(x) for x in xs)))
        return outputs + [keras.layers.GlobalAveragePooling1D()(y) for y in outputs[:1] if len(y.shape) == 3]

    return row(f"masked-{name}", masking, *(inputs or [PADDED]))


def mixed(policy):
    def build(keras, x):
        for make in (
            lambda **o: keras.layers.Conv1D(3, 2, **o),
            keras.layers.BatchNormalization,
            keras.layers.LayerNormalization,
            lambda **o: keras.layers.GRU(3, **o),
            lambda **o: keras.layers.Dense(3, **o),
        ):
            x = make(dtype=policy)(x)
        return x, keras.layers.Activation("softmax", dtype="float32")(x)

    return row(policy, build, STEPS)


FEED_FORWARD = Table(
    *(
        layer("Activation", 2 * floats(*ROWS), name)
        for name in f"{COMMON_ACTIVATIONS} softmax softplus softsign swish tanh".split()
    ),
    *(layer("Activation", 2 * floats(*ROWS), name).only(3) for name in NEWER_ACTIVATIONS.split()),
    layer("ReLU", ROWS, max_value=1.0, negative_slope=0.1, threshold=0.3),
    layer("ReLU", 5 * floats(*ROWS), max_value=6.0),
    layer("LeakyReLU", ROWS, 0.1),
    layer("ELU", ROWS, 0.5),
    layer("ThresholdedReLU", ROWS, 0.5).only(2),
    layer("PReLU", IMAGES, shared_axes=[1, 2]),
    layer("Softmax", STEPS, axis=1),
    layer("Softmax", STEPS, axis=[1, 2]),
    row("layer-as-activation", lambda k, x: k.layers.Dense(3, activation=k.layers.LeakyReLU(0.4))(x), ROWS),
    row("function-as-activation", lambda k, x: k.layers.Dense(3, activation=tf.nn.softmax)(x), ROWS),
    layer("Dense", ROWS, 3, activation="relu"),
    layer("Dense", STEPS, 3, use_bias=False).open(1),
    layer("Dense", IDS, 3),
    layer("TernaryDense", ROWS, 3).only(3),
    layer("EinsumDense", STEPS, "abc,cde->abde", (None, 2, 3), bias_axes="d").open(1),
    layer("EinsumDense", STEPS, "...c,cd->...d", 3, bias_axes="d", activation="tanh"),
    layer("Embedding", IDS.astype(np.float32), 5, 3).open(1),
    layer("ReversibleEmbedding", IDS, 5, 3).only(3),
    row(
        "reverse", lambda k, x: k.layers.ReversibleEmbedding(5, 6, False, logit_soft_cap=1.0)(x, reverse=True), ROWS
    ).only(3),
    layer("Identity", ROWS),
    layer("ActivityRegularization", ROWS, 0.1),
    *(layer(kind, ROWS, 0.3) for kind in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise")),
    *(layer(f"SpatialDropout{rank}D", shape, 0.3) for rank, shape in BY_RANK.items()),
    layer("BatchNormalization", IMAGES),
    layer("BatchNormalization", STEPS, axis=1, scale=False),
    layer("BatchNormalization", ROWS, center=False, renorm=True, trainable=False),
    layer("BatchNormalization", IMAGES, axis=[1, 3]).only(2),
    layer("LayerNormalization", STEPS).open(1),
    layer("LayerNormalization", IMAGES, axis=[1, 3], center=False),
    layer("GroupNormalization", IMAGES, 2).open(1, 2),
    layer("GroupNormalization", IMAGES, 3, axis=2),
    layer("RMSNormalization", STEPS).only(3),
    layer("UnitNormalization", STEPS, axis=[1, 2]),
    row("SpectralNormalization", lambda k, x: k.layers.SpectralNormalization(k.layers.Dense(3))(x), ROWS).only(3),
    layer("Flatten", IMAGES).open(1),
    layer("Flatten", IMAGES, **FIRST),
    layer("Reshape", IMAGES, (-1, 8)).open(1),
    layer("Permute", IMAGES, (3, 1, 2)),
    layer("RepeatVector", ROWS, 3),
    *(layer(kind, [STEPS] * 3) for kind in ("Add", "Average", "Maximum", "Minimum", "Multiply")),
    layer("Subtract", [STEPS, (2, 4)]),
    layer("Concatenate", [STEPS, (2, 3, 4)], axis=1).open(1),
    layer("Dot", [ROWS, ROWS], -1, normalize=True),
    layer("Dot", [STEPS, (2, 4, 3)], (2, 1)),
    layer("Dot", [(2, 7), STEPS], 1),
    mixed("mixed_float16").within(1e-2),
    mixed("mixed_bfloat16").within(4e-2),
    mixed("float64").within(1e-6),
)

WINDOWS = Table(
    *(layer(f"Conv{rank}D", shape, 3, 2, strides=2, padding="same").open(1) for rank, shape in BY_RANK.items()),
    layer("Conv1D", STEPS, 3, 3, padding="causal", dilation_rate=2, activation="tanh"),
    layer("Conv2D", IMAGES, 6, (2, 3), dilation_rate=(2, 1), groups=2, use_bias=False),
    layer("Conv1D", IMAGES, 3, 2).only(2),
    layer("Conv2D", IMAGES, 3, 2, activation="softmax", **FIRST).only(3),
    *(layer(f"Conv{rank}DTranspose", shape, 3, 3, strides=2).open(1) for rank, shape in BY_RANK.items()),
    layer("Conv2DTranspose", IMAGES, 3, (1, 4), strides=(2, 3)),
    layer("Conv2DTranspose", IMAGES, 3, 3, strides=2, padding="same"),
    layer("Conv2DTranspose", IMAGES, 3, 3, strides=3, padding="same", output_padding=1).only(2),
    layer("Conv1DTranspose", STEPS, 3, 3, strides=2, output_padding=1).only(2),
    *(layer(f"DepthwiseConv{rank}D", BY_RANK[rank], 3, strides=2, depth_multiplier=2) for rank in (1, 2)),
    *(layer(f"SeparableConv{rank}D", BY_RANK[rank], 3, 2, dilation_rate=2, padding="same") for rank in (1, 2)),
    layer("LocallyConnected1D", STEPS, 3, 2, strides=2).only(2),
    *(
        layer("LocallyConnected2D", (2, 4, 5, 3), 2, (2, 3), implementation=number, **options).only(2)
        for number in (1, 2, 3)
        for options in ({"padding": "same" if number > 1 else "valid", "strides": (1, 2)}, FIRST)
    ),
    *(
        case
        for rank, shape in BY_RANK.items()
        for kind in ("Max", "Average")
        for case in (
            layer(f"{kind}Pooling{rank}D", shape, 3, strides=2, padding="same").open(1),
            layer(f"Global{kind}Pooling{rank}D", shape, keepdims=rank == 2),
            layer(f"Adaptive{kind}Pooling{rank}D", shape, 3).only(3),
        )
    ),
    layer("MaxPooling2D", IMAGES, **FIRST).only(3),
    layer("GlobalAveragePooling2D", IMAGES, **FIRST),
    *(
        layer(f"{kind}{rank}D", shape, 2 if kind == "UpSampling" else 1).open(1)
        for rank, shape in BY_RANK.items()
        for kind in ("ZeroPadding", "Cropping", "UpSampling")
    ),
    layer("ZeroPadding1D", STEPS, (0, 2)),
    layer("ZeroPadding2D", IMAGES, ((0, 1), (2, 3)), **FIRST),
    layer("Cropping2D", IMAGES, ((1, 0), (0, 2))),
    layer("UpSampling2D", IMAGES, (3, 2), interpolation="bilinear", **FIRST),
    layer("UpSampling2D", IMAGES, interpolation="bicubic"),
)

ALL = {"return_sequences": True, "return_state": True}


def encoder_and_decoder(keras, x, y):
    _, *states = keras.layers.Bidirectional(keras.layers.LSTM(3, return_state=True))(x)
    decoder = keras.layers.Bidirectional(keras.layers.LSTM(3))
    return decoder(y, initial_state=states), keras.layers.GRU(3)(y, initial_state=states[0])


def stacked(keras, x):
    cells = [keras.layers.LSTMCell(3), keras.layers.GRUCell(2), keras.layers.SimpleRNNCell(4), keras.layers.LSTMCell(2)]
    return keras.layers.RNN(cells, return_sequences=True)(x)


def distributed_model(keras, x):
    inner = keras.Sequential([keras.layers.Conv1D(2, 2), keras.layers.BatchNormalization(), keras.layers.Flatten()])
    return keras.layers.TimeDistributed(inner)(x)


SEQUENCES = Table(
    *(layer(kind, STEPS, 3, **ALL).open(1) for kind in ("SimpleRNN", "GRU", "LSTM")),
    layer("GRU", STEPS, 3, reset_after=False, recurrent_activation="hard_sigmoid", go_backwards=True),
    layer("GRU", STEPS, 3, use_bias=False, unroll=True),
    layer("LSTM", STEPS, 3, activation="relu", dropout=0.2, go_backwards=True, return_sequences=True),
    layer("LSTM", STEPS, 3, time_major=True, return_sequences=True).only(2),
    layer("ConvLSTM1D", IMAGES, 2, 3, strides=2, **ALL).open(1),
    layer("ConvLSTM2D", VOLUMES, 2, 2, padding="same", dilation_rate=2),
    layer("ConvLSTM3D", (1, 2, 3, 3, 3, 2), 2, 2),
    row("stacked-cells", stacked, STEPS),
    row("initial-states", encoder_and_decoder, (2, 3, 4), (2, 2, 5)).open(1),
    *(
        row(f"Bidirectional-{mode}", lambda k, x, m=mode: k.layers.Bidirectional(k.layers.SimpleRNN(2), m)(x), STEPS)
        for mode in ("sum", "ave", "mul", None)
    ),
    row(
        "backward-layer",
        lambda k, x: k.layers.Bidirectional(k.layers.GRU(2), backward_layer=k.layers.LSTM(2, go_backwards=True))(x),
        STEPS,
    ),
    row("TimeDistributed", lambda k, x: k.layers.TimeDistributed(k.layers.Dense(2))(x), STEPS).open(1),
    row("TimeDistributed-model", distributed_model, (2, 3, 4, 2)),
    masked("LSTM", lambda L, x: L.LSTM(3, **ALL)(x)).open(1),
    masked("GRU-backwards", lambda L, x: L.GRU(3, go_backwards=True)(x)),
    masked("Bidirectional", lambda L, x: L.Bidirectional(L.GRU(2, return_sequences=True))(x)),
    masked("TimeDistributed", lambda L, x: L.TimeDistributed(L.Dense(2))(x)),
    masked("kept", lambda L, x: L.LayerNormalization()(L.Dropout(0.1)(L.ReLU()(L.Dense(3)(x))))),
    masked("dropped", lambda L, x: L.Conv1D(2, 1)(x)),
    masked("operator", lambda L, x: x + 1),
    *(
        masked(kind, lambda L, x, y, kind=kind: getattr(L, kind)()([L.Dense(4)(x), y]), PADDED, OTHER_PADDED)
        for kind in ("Add", "Subtract", "Average", "Multiply", "Maximum", "Concatenate")
    ),
    masked("one-of-two", lambda L, x: L.Add()([x, L.Conv1D(4, 1)(x)])),
    masked("along-time", lambda L, x, y: L.Concatenate(1)([x, y]), PADDED, OTHER_PADDED),
    row("mask_zero", lambda k, x: k.layers.LSTM(2)(k.layers.Embedding(5, 3, mask_zero=True)(x)), IDS).open(1),
    row("explicit-mask", lambda k, x, m: k.layers.GRU(2)(x, mask=m), PADDED, IDS > 1),
    layer("Attention", [STEPS, (2, 3, 4)], use_scale=True),
    layer("Attention", [STEPS, (2, 3, 5), (2, 3, 4)], score_mode="concat", use_scale=True),
    layer("AdditiveAttention", [STEPS, (2, 3, 4)]).open(1),
    masked(
        "Attention",
        lambda L, x, y: L.Attention()([x, y], use_causal_mask=True, return_attention_scores=True),
        PADDED,
        OTHER_PADDED,
    ),
    row("self-attention", lambda k, x: k.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True), STEPS).open(1),
    row(
        "cross-attention",
        lambda k, q, v, m: k.layers.MultiHeadAttention(2, 3, 2, output_shape=5, use_bias=False)(
            query=q, value=v, attention_mask=m, return_attention_scores=True
        ),
        STEPS,
        (2, 3, 5),
        integers(2, 7, 3) > -5,
    ),
    row("over-images", lambda k, x: k.layers.MultiHeadAttention(2, 2)(x, x), (2, 3, 2, 4)),
    row("along-one-axis", lambda k, x: k.layers.MultiHeadAttention(2, 2, attention_axes=2)(x, x), (2, 3, 2, 4)),
    masked("MultiHeadAttention", lambda L, x, y: L.MultiHeadAttention(2, 3)(x, y), PADDED, OTHER_PADDED),
    masked("with-dropout", lambda L, x: L.MultiHeadAttention(2, 3, dropout=0.1)(x, x)),
    row("gated", lambda k, x: k.layers.MultiHeadAttention(2, 3, use_gate=True, sliding_window=2)(x, x), STEPS).only(3),
    masked("GroupQueryAttention", lambda L, x: L.GroupQueryAttention(3, 4, 2)(x, x)).only(3),
)


def adapted(kind, data, inputs, **options):
    def build(keras, x):
        made = getattr(keras.layers, kind)(**options)
        made.adapt(tf.constant(data))
        return made(x)

    return row(f"adapted-{layer(kind, inputs, **options).name}", build, inputs)


AUGMENTATIONS = "Brightness Contrast Rotation Zoom"
NEWER_AUGMENTATIONS = "AugMix CutMix MixUp RandAugment RandomErasing RandomGrayscale RandomShear Solarization"
PIXELS = floats(2, 7, 6, 3, low=0, high=255)
VOCABULARY = ["the", "cat", "a", "the cat", "t", "dogs"]

PREPROCESSING = Table(
    layer("Rescaling", PIXELS.astype(np.uint8), [0.1, 0.2, 0.3], -1.0),
    *(layer("Resizing", PIXELS, 5, 9, method).open(1, 2) for method in ("bilinear", "nearest", "bicubic", "lanczos3")),
    layer("Resizing", PIXELS, 3, 4, "area").only(2),
    layer("Resizing", PIXELS, 3, 5, crop_to_aspect_ratio=True).open(1, 2),
    layer("Resizing", PIXELS, 3, 5, pad_to_aspect_ratio=True, fill_value=9, antialias=True).only(3),
    layer("CenterCrop", PIXELS, 4, 3),
    layer("CenterCrop", PIXELS, 9, 5),
    layer("CenterCrop", PIXELS, 4, 3).open(1, 2),
    layer("CenterCrop", PIXELS, 9, 5).open(1, 2).only(2),
    layer("RandomCrop", PIXELS, 4, 5),
    layer("RandomFlip", PIXELS),
    layer("RandomTranslation", PIXELS, 0.1, 0.1),
    layer("RandomHeight", PIXELS, 0.1).only(2),
    *(layer(f"Random{name}", PIXELS, 0.2).saved_as(".keras") for name in AUGMENTATIONS.split()),
    *(layer(kind, PIXELS).only(3).saved_as(".keras") for kind in [*NEWER_AUGMENTATIONS.split(), "AutoContrast"]),
    row("Pipeline", lambda k, x: k.layers.Pipeline([k.layers.Rescaling(2.0), k.layers.Dense(2)])(x), ROWS)
    .only(3)
    .saved_as(".keras"),
    layer("Normalization", IMAGES, mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
    layer("Normalization", ROWS, axis=None, mean=2.0, variance=3.0, invert=True),
    adapted("Normalization", floats(*STEPS), STEPS, axis=1),
    layer("MelSpectrogram", (2, 90), 32, 8, 21, num_mel_bins=6).open(1).only(3).within(1e-4),
    *(
        layer("STFTSpectrogram", (2, 40, 2), mode, 12, 4, window=None).only(3)
        for mode in ("log", "psd", "imag", "angle", "stft")
    ),
    layer("STFTSpectrogram", (2, 40, 2), "magnitude", 8, window=None, expand_dims=True, padding="same").only(3),
    *(layer("CategoryEncoding", IDS, 6, mode) for mode in ("multi_hot", "count")),
    layer("CategoryEncoding", IDS[:, :1], 6, "one_hot"),
    layer("Discretization", ROWS, [-1.0, 0.0, 0.5]),
    layer("Discretization", ROWS, [-1.0, 0.0, 0.5], output_mode="count"),
    adapted("Discretization", floats(50), ROWS, num_bins=4).saved_as(".keras"),
    layer("Hashing", WORDS, 7, mask_value=""),
    layer("Hashing", IDS, 7, salt=3, output_mode="multi_hot"),
    layer("HashedCrossing", [WORDS[:, :1], IDS[:, :1]], 11),
    layer("StringLookup", WORDS, vocabulary=["a", "b"], mask_token="", num_oov_indices=3).saved_as(".keras"),
    layer("StringLookup", WORDS, vocabulary=["a", "b"], output_mode="tf_idf", idf_weights=[0.5, 2.0]).saved_as(
        ".keras"
    ),
    layer("StringLookup", IDS, vocabulary=["a", "b"], mask_token="", invert=True).saved_as(".keras"),
    adapted("StringLookup", ["é", "a", "a", "c"], WORDS, output_mode="count").saved_as(".keras"),
    layer("IntegerLookup", IDS, vocabulary=[4, 1], mask_token=0, num_oov_indices=2).saved_as(".keras"),
    layer("IntegerLookup", IDS[:, :1], vocabulary=[3, 0], num_oov_indices=0, output_mode="one_hot").saved_as(".keras"),
    adapted("IntegerLookup", [4, 4, 2], IDS, output_mode="multi_hot", max_tokens=6, pad_to_max_tokens=True).saved_as(
        ".keras"
    ),
    layer("TextVectorization", TEXTS, vocabulary=VOCABULARY, ngrams=2).saved_as(".keras"),
    layer("TextVectorization", TEXTS, vocabulary=VOCABULARY, split="character", output_sequence_length=9).saved_as(
        ".keras"
    ),
    layer("TextVectorization", WORDS, vocabulary=VOCABULARY, split=None, output_sequence_length=4).saved_as(".keras"),
    adapted("TextVectorization", TEXTS[:2], TEXTS, output_sequence_length=3, standardize="lower").saved_as(".keras"),
    adapted("TextVectorization", TEXTS[:2], TEXTS, output_mode="tf_idf").saved_as(".keras"),
    adapted("TextVectorization", TEXTS[:1], TEXTS, output_mode="multi_hot").saved_as(".keras"),
)


def block(keras, is_frozen=False):
    x = keras.Input([6])
    y = keras.layers.BatchNormalization()(keras.layers.Dense(6, trainable=not is_frozen)(x))
    return keras.Model(x, keras.layers.BatchNormalization()(keras.layers.Dense(6)(y)))


def twice(inner, x):
    return inner(first := inner(x)), first


def two_ways(keras, x, y):
    a, b = keras.Input([6]), keras.Input([6])
    dense = keras.layers.Dense(2)
    return keras.Model({"b": b, "a": a}, [dense(a), dense(a * b)])({"a": x, "b": y})


def shared_between_models(keras, x):
    dense = keras.layers.Dense(6)
    first, second = (keras.Sequential([keras.Input([6]), dense, keras.layers.Dense(6)]) for _ in range(2))
    return second(first(x))


def frozen(keras, x):
    inner = keras.Sequential([block(keras), keras.layers.Dense(6)])
    y = inner(x)
    inner.trainable = False
    return y


def from_applications(keras, x):
    package = f"{keras.__name__}.src.applications"
    convnext, inception = (import_module(f"{package}.{name}") for name in ("convnext", "inception_resnet_v2"))
    return inception.CustomScaleLayer(0.2)([x, convnext.StochasticDepth(0.5)(convnext.LayerScale(0.1, 6)(x))])


MODELS = Table(
    row("applications", from_applications, ROWS),
    row("shared-layer", lambda k, x: twice(k.layers.Dense(6), x), ROWS),
    row("shared-model", lambda k, x: twice(block(k), x), ROWS),
    row("shared-sequential", lambda k, x: twice(k.Sequential([k.Input([6]), k.layers.Dense(6)]), x), ROWS),
    row("shared-unbuilt-sequential", lambda k, x: twice(k.Sequential([k.layers.Dense(6)]), x), ROWS),
    row("partly-frozen", lambda k, x: block(k, is_frozen=True)(x), ROWS),
    row("frozen", frozen, ROWS),
    row("several-inputs-and-outputs", two_ways, ROWS, ROWS),
    row("shared-between-models", shared_between_models, ROWS),
)

# Apart from the others, since Keras 3 lets `training` leak from one call to the next.
TRAINING = Table(
    row("batch-statistics", lambda k, x: k.layers.BatchNormalization(momentum=1.0)(x, training=True), IMAGES),
)


@FEED_FORWARD.cases()
def test_feed_forward(line, index):
    FEED_FORWARD.check(line, index)


@WINDOWS.cases()
def test_windows(line, index):
    WINDOWS.check(line, index)


@SEQUENCES.cases()
def test_sequences(line, index):
    SEQUENCES.check(line, index)


@PREPROCESSING.cases()
def test_preprocessing(line, index):
    PREPROCESSING.check(line, index)


@MODELS.cases()
def test_models(line, index):
    MODELS.check(line, index)


@TRAINING.cases()
def test_a_call_that_is_fixed_to_training(line, index):
    TRAINING.check(line, index)
