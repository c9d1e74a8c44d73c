"""The models group: Keras networks with random weights, and two pretrained transformers."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from workloads.builder import SAVED_MODEL, SIGNATURE, Builder, Workload
from workloads.parts import exact_gelu, noise_images

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2 = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH = 6, 12, 768  # of both transformers
BLOCK_WEIGHTS = LAYERS * 12 * WIDTH * WIDTH

# Every word below is one token of its model, so no tokenizer is needed.
PRAISE = [
    "the acting is wonderful and the story moved me .",
    "a warm , funny and beautiful film .",
    "i loved every minute of it .",
    "the music is superb and the ending is perfect .",
]
BLAME = [
    "the plot is dull and the jokes fall flat .",
    "a slow , ugly and pointless film .",
    "i wanted to leave after ten minutes .",
    "the script is a mess and the cast looks bored .",
]
STORY = (
    "the old ship left the harbor early in the morning and sailed north along the coast until the captain saw "
    "a small island that was not on any map so he told the crew to lower a boat and take a closer look at the "
    "strange tower that stood on top of the hill above the beach"
)


def _export(b: Builder, model: keras.Model, name: str) -> int:
    """Saves `model` as Keras does, with an open batch size, and returns the FLOPs of one example."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    spec = tf.TensorSpec(model.input_shape, tf.float32, name)
    archive.add_endpoint(SIGNATURE, lambda x: {"logits": model(x, training=False)}, [spec])
    archive.write_out(str(b.folder / SAVED_MODEL), verbose=False)
    products = [layer for layer in model.layers if hasattr(layer, "kernel")]
    return sum(2 * int(np.prod(layer.kernel.shape) * np.prod(layer.output.shape[1:-1])) for layer in products)


def mlp_b1(b: Builder) -> Workload:
    features, first, second, classes = b.size((32, 128, 64, 8), (37, 113, 59, 7))
    x = inputs = keras.Input([features])
    for units, activation in ((first, "relu"), (second, "relu"), (classes, None)):
        x = keras.layers.Dense(units, activation, kernel_initializer="he_normal", bias_initializer="normal")(x)
    flops = _export(b, keras.Model(inputs, x), "features")
    steps = [{"features": b.normal(1, features)} for _ in range(2)]
    return Workload(f"Keras {features}-{first}-{second}-{classes} MLP, batch 1", steps, flops=flops)


def _calibrate(b: Builder, model: keras.Model, images: np.ndarray) -> None:
    """Gives a random network the statistics of a trained one: unit activations, logits that vary."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            # Positive offsets keep the network from being chaotic, which would amplify rounding.
            layer.gamma.assign(b.rng.uniform(0.4, 0.9, layer.gamma.shape))
            layer.beta.assign(b.rng.normal(0.5, 0.2, layer.beta.shape))
            layer.momentum = 0.0
        elif isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        elif hasattr(layer, "kernel"):
            shape = tuple(layer.kernel.shape)
            fan_in = np.prod(shape[:2] if isinstance(layer, keras.layers.DepthwiseConv2D) else shape[:-1])
            layer.kernel.assign(b.normal(*shape, scale=fan_in**-0.5))
            if layer.bias is not None:
                layer.bias.assign(b.normal(*layer.bias.shape, scale=0.1))
    logits = model(images, training=True).numpy()
    head, scale = model.layers[-1], 2 / logits.std(0).mean()
    head.kernel.assign(head.kernel * scale)
    head.bias.assign((head.bias - logits.mean(0)) * scale)


def _classifier(b: Builder, application: Callable[..., keras.Model], pixels: tuple[int, int]) -> Workload:
    shape, classes = b.size(((224, 224), 1000), ((211, 197), 937))
    model = application(weights=None, input_shape=(*shape, 3), classes=classes, classifier_activation=None)
    low, high = pixels
    images = low + (high - low) * (noise_images(b, 10, shape) + 1) / 2
    _calibrate(b, model, images[2:])
    flops = _export(b, model, "image")
    about = f"Keras {application.__name__}, calibrated random weights, one {shape[0]} x {shape[1]} image"
    steps = [{"image": image[None]} for image in images[:2]]
    return Workload(about, steps, flops=flops, bytes=4 * model.count_params(), tolerance=1e-3)


def mobilenet_v2(b: Builder) -> Workload:
    return _classifier(b, keras.applications.MobileNetV2, (-1, 1))


def resnet50(b: Builder) -> Workload:
    return _classifier(b, keras.applications.ResNet50, (-128, 128))


def efficientnet_b0(b: Builder) -> Workload:
    return _classifier(b, keras.applications.EfficientNetB0, (0, 255))


def _layer_norm(x: tf.Tensor, gamma: tf.Variable, beta: tf.Variable, epsilon: float) -> tf.Tensor:
    """Normalises in the spelling that ONNX Runtime and OpenVINO both fuse (a scalar axis breaks OpenVINO)."""
    centred = x - tf.reduce_mean(x, [-1], keepdims=True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2.0, [-1], keepdims=True) + epsilon) * gamma + beta


def _attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Multi-head attention on [positions, WIDTH] operands."""
    q, k, v = (tf.transpose(tf.reshape(x, [-1, HEADS, WIDTH // HEADS]), [1, 0, 2]) for x in (q, k, v))
    weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * (WIDTH // HEADS) ** -0.5 + bias)
    return tf.reshape(tf.transpose(tf.matmul(weights, v), [1, 0, 2]), [-1, WIDTH])


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download  # Only the two pretrained workloads need it installed.

    return Path(hf_hub_download(repository, file))


class _Pretrained:
    """The variables of a checkpoint on the Hugging Face hub, and the layers that use them."""

    def __init__(self, repository: str, prefix: str, epsilon: float, transposed: bool) -> None:
        from safetensors.numpy import load_file

        self.epsilon = epsilon
        self.variables = {}
        for name, array in load_file(_download(repository, "model.safetensors")).items():
            if transposed and array.ndim == 2 and "embeddings" not in name:
                array = array.T
            if array.ndim <= 2:  # the others are stored causal masks
                self.variables[name.removeprefix(prefix)] = tf.Variable(array, name=name)

    def dense(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(x, self.variables[f"{name}.weight"]), self.variables[f"{name}.bias"])

    def norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return _layer_norm(x, self.variables[f"{name}.weight"], self.variables[f"{name}.bias"], self.epsilon)

    def embed(self, name: str, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.variables[f"{name}.weight"], ids)


def distilbert(b: Builder) -> Workload:
    length = b.size(128, 117)
    net = _Pretrained(DISTILBERT, "distilbert.", 1e-12, transposed=True)
    lines = _download(DISTILBERT, "vocab.txt").read_text("utf-8").split("\n")
    vocabulary = {word: index for index, word in enumerate(lines)}

    def classify(input_ids, attention_mask):
        x = net.embed("embeddings.word_embeddings", input_ids[0])
        x = net.norm("embeddings.LayerNorm", x + net.embed("embeddings.position_embeddings", tf.range(length)))
        bias = (1.0 - tf.cast(attention_mask, tf.float32)) * -1e9
        for index in range(LAYERS):
            layer = f"transformer.layer.{index}"
            q, k, v = (net.dense(f"{layer}.attention.{part}_lin", x) for part in "qkv")
            x = net.norm(
                f"{layer}.sa_layer_norm", x + net.dense(f"{layer}.attention.out_lin", _attention(q, k, v, bias))
            )
            hidden = exact_gelu(net.dense(f"{layer}.ffn.lin1", x))
            x = net.norm(f"{layer}.output_layer_norm", x + net.dense(f"{layer}.ffn.lin2", hidden))
        logits = net.dense("classifier", tf.nn.relu(net.dense("pre_classifier", x[:1])))
        return {"logits": logits, "hidden": x[None]}

    def review(sentences, used):
        words = " ".join(b.rng.choice(sentences, used)).split()[: used - 2]
        ids = np.zeros((1, length), np.int32)
        ids[0, :used] = [vocabulary[word] for word in ("[CLS]", *words, "[SEP]")]
        return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int32)}

    steps = [review(PRAISE, length), review(BLAME, length // 3)]
    if [int(np.argmax(classify(**step)["logits"])) for step in steps] != [1, 0]:
        raise RuntimeError("the model does not tell praise from blame")
    b.save(classify, steps[0], net.variables)
    flops = 2 * length * BLOCK_WEIGHTS + LAYERS * 4 * length * length * WIDTH
    about = f"pretrained DistilBERT for SST-2, one review of {length} tokens"
    return Workload(about, steps, flops=flops, bytes=4 * BLOCK_WEIGHTS, tolerance=3e-4)


def gpt2_generate(b: Builder) -> Workload:
    given, new = b.size((16, 32), (13, 29))
    total = given + new
    net = _Pretrained(DISTILGPT2, "transformer.", 1e-5, transposed=False)
    vocabulary = json.loads(_download(DISTILGPT2, "vocab.json").read_text("utf-8"))
    # Unless they are suppressed, greedy DistilGPT2 soon writes nothing but line breaks.
    suppressed = np.zeros(len(vocabulary), np.float32)
    suppressed[[vocabulary[token] for token in ("\u010a", "\u010a\u010a", "<|endoftext|>")]] = -1e9

    def forward(tokens, positions, caches):
        """The hidden states of `tokens`, and the caches with their keys and values written in."""
        x = net.embed("wte", tokens) + net.embed("wpe", positions)
        rows = positions[:, None]
        bias = tf.cast(tf.range(total) > rows, tf.float32) * -1e9
        updated = []
        for index, (keys, values) in enumerate(caches):
            q, k, v = tf.split(net.dense(f"h.{index}.attn.c_attn", net.norm(f"h.{index}.ln_1", x)), 3, 1)
            keys, values = tf.tensor_scatter_nd_update(keys, rows, k), tf.tensor_scatter_nd_update(values, rows, v)
            updated.append((keys, values))
            x += net.dense(f"h.{index}.attn.c_proj", _attention(q, keys, values, bias))
            hidden = net.dense(f"h.{index}.mlp.c_fc", net.norm(f"h.{index}.ln_2", x))
            x += net.dense(f"h.{index}.mlp.c_proj", tf.nn.gelu(hidden, approximate=True))
        return x, updated

    def logits_of(x):
        return tf.matmul(net.norm("ln_f", x), net.variables["wte.weight"], transpose_b=True) + suppressed

    def empty_caches():
        return [(tf.zeros([total, WIDTH]), tf.zeros([total, WIDTH])) for _ in range(LAYERS)]

    @tf.function(autograph=False)
    def generate(prompt):
        def choose(i, x, tokens, scores):
            logits = logits_of(x)
            token = tf.argmax(logits, 1, tf.int32)
            at = tf.reshape(i, [1, 1])
            scores = tf.tensor_scatter_nd_update(scores, at, tf.reduce_max(logits, 1))
            return token, tf.tensor_scatter_nd_update(tokens, at, token), scores

        def decode(i, token, tokens, scores, caches):
            x, caches = forward(token, tf.reshape(given + i - 1, [1]), caches)
            return i + 1, *choose(i, x, tokens, scores), caches

        x, caches = forward(prompt, tf.range(given), empty_caches())
        state = (1, *choose(0, x[-1:], tf.zeros([new], tf.int32), tf.zeros([new])), caches)
        _, _, tokens, scores, _ = tf.while_loop(lambda i, *_: i < new, decode, state)
        return {"tokens": tokens, "scores": scores}

    def is_clear(prompt):
        """Whether every greedy choice wins by more than rounding could change, in one uncached pass."""
        tokens = generate(prompt)["tokens"].numpy()
        x, _ = forward(np.concatenate([prompt, tokens]), tf.range(total), empty_caches())
        best, choices = tf.math.top_k(logits_of(x[given - 1 : -1]), 2)
        return np.array_equal(choices[:, 0], tokens) and np.min(best[:, 0] - best[:, 1]) > 5e-3

    story = np.array([vocabulary["\u0120" + word] for word in STORY.split()], np.int32)
    prompts = filter(is_clear, (story[start : start + given] for start in b.rng.permutation(len(story) - given)))
    steps = [{"prompt": next(prompts)} for _ in range(2)]
    b.save(generate.python_function, steps[0], net.variables)
    head = len(vocabulary) * WIDTH
    about = f"pretrained DistilGPT2: {new} greedy tokens after {given}, KV cache in a tf.while_loop"
    flops = 2 * ((total - 1) * BLOCK_WEIGHTS + new * head)
    return Workload(about, steps, flops=flops, bytes=4 * new * (BLOCK_WEIGHTS + head))


def elementwise(b: Builder) -> Workload:
    rows, width = b.size((4096, 1024), (3989, 1009))
    bias, gamma, beta = (tf.Variable(b.normal(width, scale=0.2) + mean) for mean in (0, 1, 0))

    def chain(x):
        y = tf.nn.gelu(x + bias, approximate=True) * tf.sigmoid(x) + 0.5 * x
        return {"probabilities": tf.nn.softmax(_layer_norm(y, gamma, beta, 1e-5))}

    steps = [{"x": b.normal(rows, width)} for _ in range(2)]
    b.save(chain, steps[0], (bias, gamma, beta))
    about = f"bias, GELU, gate, residual, layer norm and softmax on {rows} x {width} floats"
    return Workload(about, steps, bytes=8 * rows * width)


WORKLOADS = [mlp_b1, mobilenet_v2, resnet50, efficientnet_b0, distilbert, gpt2_generate, elementwise]
