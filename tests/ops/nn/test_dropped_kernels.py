"""Ops that TensorFlow no longer runs on a CPU, against Keras's layers and their own definitions."""

import keras
import numpy as np
import pytest
from support.differential import Row, assert_same, evaluated, floats, integers, run_natively

from tensorkiln import errors

STEPS, BATCH, INPUTS, UNITS = 4, 3, 2, 5
LAYERS = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU, "rnn_tanh": keras.layers.SimpleRNN}
GATES = {"lstm": [0, 1, 2, 3], "gru": [1, 0, 2], "rnn_tanh": [0]}  # where Keras has each of cuDNN's


def keras_network(mode, x, states, lengths, directions):
    """Returns the output, the last states, and cuDNN's weights and biases."""
    weights, biases, last = [], [], []
    for layer in range(len(states[0]) // directions):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            rnn = LAYERS[mode](
                UNITS, return_sequences=True, return_state=True, go_backwards=bool(at % directions), unroll=True
            )
            rnn.build(x.shape)
            kernel, recurrent, bias = values = [floats(*w.shape, seed=at) / 2 for w in rnn.weights]
            rnn.set_weights(values)
            halves = bias if mode == "gru" else [bias - 1, np.ones_like(bias)]
            weights += [np.split(w.T, len(GATES[mode]))[gate] for w in (kernel, recurrent) for gate in GATES[mode]]
            biases += [np.split(b, len(GATES[mode]))[gate] for b in halves for gate in GATES[mode]]
            mask = np.arange(STEPS) < lengths[:, None]
            first = [keras.ops.array(state[at]) for state in states]
            y, *state = map(np.asarray, rnn(x, initial_state=first, mask=keras.ops.array(mask)))
            outputs.append((y[:, ::-1] if at % directions else y) * mask[..., None])
            last.append(state)
        x = np.concatenate(outputs, 2)
    return x, list(map(np.stack, zip(*last))), weights, biases


@pytest.mark.parametrize(
    ("op", "mode", "layers", "directions"),
    [
        pytest.param(*row, marks=pytest.mark.native(row[0]))
        for row in [
            ("CudnnRNN", "rnn_tanh", 2, 1),
            ("CudnnRNNV2", "gru", 1, 2),
            ("CudnnRNNV3", "lstm", 2, 2),
            ("CudnnRNNV3", "gru", 1, 1),
        ]
    ],
)
def test_cudnn_networks_are_keras_layers(op, mode, layers, directions):
    x, is_v3 = floats(BATCH, STEPS, INPUTS), op == "CudnnRNNV3"
    lengths = np.array([4, 1, 3] if is_v3 else [STEPS] * BATCH, np.int32)
    states = [floats(layers * directions, BATCH, UNITS, seed=n) for n in range(2 if mode == "lstm" else 1)]
    y, last, weights, biases = keras_network(mode, x, states, lengths, directions)
    attrs = {"rnn_mode": mode, "direction": "bidirectional" if directions == 2 else "unidirectional"}
    (params,) = evaluated(Row("CudnnRNNCanonicalToParams", layers, UNITS, INPUTS, weights, biases, **attrs))
    if is_v3:
        x, states, last = x, [s.swapaxes(0, 1) for s in states], [s.swapaxes(0, 1) for s in last]
        row = Row(op, x, states[0], states[-1], params, lengths, time_major=False, **attrs)
    else:
        row, y = Row(op, x.swapaxes(0, 1), states[0], 0.0, params, **attrs), y.swapaxes(0, 1)
    for run in evaluated, run_natively:
        for found, expected in zip(run(row), [y, *last]):
            assert_same(found, expected)


@pytest.mark.native(
    "CudnnRNNParamsSize", *(f"CudnnRNN{x}{v}" for x in ("CanonicalToParams", "ParamsToCanonical") for v in ("", "V2"))
)
def test_cudnn_parameters_are_split_and_joined():
    for version, attrs, counts in (
        ("", {}, {"num_params": 16}),
        ("V2", {"num_proj": 3}, {"num_params_weights": 18, "num_params_biases": 16}),
    ):
        ((size,),) = run_natively(Row("CudnnRNNParamsSize", 2, UNITS, INPUTS, T=np.float32, S=np.int32, **attrs))
        assert size == (4 * UNITS * (2 + 3 + 3 + 3 + 4) + 2 * 3 * UNITS if attrs else 4 * UNITS * (2 + 5 + 5 + 5 + 4))
        parts = run_natively(
            Row(f"CudnnRNNParamsToCanonical{version}", 2, UNITS, INPUTS, floats(size), **attrs, **counts)
        )
        assert parts[0].shape == (UNITS, INPUTS)
        row = Row(f"CudnnRNNCanonicalToParams{version}", 2, UNITS, INPUTS, parts[:-16], parts[-16:], **attrs)
        assert_same(run_natively(row)[0], floats(size))


def test_a_projection_follows_the_lstm():
    x, cell, projection = floats(1, BATCH, INPUTS), floats(1, BATCH, UNITS), floats(3, UNITS)
    kernel, biases = floats(4 * UNITS * INPUTS), floats(8 * UNITS)

    def run(width, extra, **attrs):
        params = np.concatenate([kernel, np.zeros(4 * UNITS * width, np.float32), extra.ravel(), biases])
        return evaluated(Row("CudnnRNNV3", x, floats(1, BATCH, width), cell, params, [1] * BATCH, **attrs))[0]

    assert_same(run(3, projection, num_proj=3), run(UNITS, floats(0)) @ projection.T)
    with pytest.raises(errors.InvalidArgumentError, match="params must have shape"):
        run(UNITS, projection)


@pytest.mark.native("GatherTree", "Addons>GatherTree")
def test_gather_tree_follows_the_parents():
    ids, parents, lengths = integers(5, 4, 3, low=0, high=6), integers(5, 4, 3, low=0, high=3), [5, 0, 3, 9]
    expected = np.full_like(ids, 2)
    for row, column in np.ndindex(4, 3):
        beam, tokens = column, []
        for t in reversed(range(min(lengths[row], 5))):
            tokens.insert(0, ids[t, row, beam])
            beam = parents[t, row, beam]
        tokens = tokens[: [*tokens, 2].index(2)]
        expected[: len(tokens), row, column] = tokens
    for op in "GatherTree", "Addons>GatherTree":
        assert_same(run_natively(Row(op, ids, parents, lengths, 2))[0], expected)
    with pytest.raises(errors.InvalidArgumentError, match="parent"):
        evaluated(Row("GatherTree", ids, parents + 3, lengths, 2))


@pytest.mark.native("BoostedTreesBucketize")
def test_boosted_trees_buckets_stop_at_the_last_boundary():
    x = np.float32([-1, 0, 0.5, 1, 2, 3, np.nan])
    row = Row("BoostedTreesBucketize", [x, x[:, None], x], [np.float32([0, 1, 2]), np.float32([1]), floats(0)])
    for run in evaluated, run_natively:
        assert [y.tolist() for y in run(row)] == [[0, 0, 1, 1, 2, 2, 0], [0] * 7, [0] * 7]
