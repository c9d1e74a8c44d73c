"""cuDNN's recurrent networks at inference. TensorFlow has them only on a GPU, so cuDNN's manual defines them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import FLOATS, I8, I32, INDICES, Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_below
from tensorkiln.ops.math.matmul import batch_matmul
from tensorkiln.ops.nn.recurrent import split_gates, with_step
from tensorkiln.ops.operands import int_scalar, widen
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}
_DIRECTIONS = {"unidirectional": 1, "bidirectional": 2}
_MAX_LAYERS = 1000

_MODEL = Signature(
    attrs={
        "rnn_mode": "lstm",
        "input_mode": "linear_input",
        "direction": "unidirectional",
        "dropout": 0.0,
        "seed": 0,
        "seed2": 0,
    },
    T=FLOATS,
)
_PROJECTION = Signature(attrs={"num_proj": 0})
_FORWARD = Signature(
    _MODEL,
    inputs=["input: T", "input_h: T", "input_c: T", "params: T"],
    outputs=["output: T", "output_h: T", "output_c: T", "reserve_space: T"],
    attrs={"is_training": True},
    stateful=True,
)
_SIZES = Signature(
    _MODEL,
    inputs=["num_layers: int32", "num_units: int32", "input_size: int32"],
    constants=["num_layers", "num_units", "input_size"],
)
_LISTS = ["weights: num_params * T", "biases: num_params * T"]
_LISTS_V2 = ["weights: num_params_weights * T", "biases: num_params_biases * T"]


@dataclass(frozen=True)
class _Network:
    """The sizes of a network. Its parameters are the matrices of each layer and direction, and then the biases."""

    mode: str
    layers: int
    directions: int
    units: Dim
    input_size: Dim
    projection: int  # the size to which an LSTM's output is projected, or 0
    skips_input: bool  # The first layer adds its input to each gate as it is.

    @classmethod
    def of(cls, node: Node, layers: int, units: Dim, input_size: Dim) -> _Network:
        mode, input_mode, projection = node.attrs["rnn_mode"], node.attrs["input_mode"], node.attrs.get("num_proj", 0)
        require_choice("rnn_mode", mode, _GATES)
        require_choice("input_mode", input_mode, ("linear_input", "skip_input", "auto_select"))
        require(1 <= layers <= _MAX_LAYERS, f"there are {layers} layers, but must be from 1 to {_MAX_LAYERS}")
        require(units > 0 and input_size >= 0, f"there cannot be {units} units and {input_size} inputs")
        require(projection == 0 or (projection > 0 and mode == "lstm"), f"num_proj cannot be {projection} for {mode}")
        skips = input_mode != "linear_input" and input_size == units
        require(skips or input_mode != "skip_input", f"skip_input needs {units} inputs, but there are {input_size}")
        return cls(mode, layers, _directions(node), units, input_size, projection, skips)

    @classmethod
    def sized(cls, node: Node, *sizes: Array) -> _Network:
        return cls.of(node, *map(int_scalar, ("num_layers", "num_units", "input_size"), sizes))

    @property
    def outputs(self) -> Dim:
        return self.projection or self.units

    def matrix_shapes(self, gates: int, rows: Dim) -> Iterator[Shape]:
        """Lists the matrices, with `gates` of `rows` rows for the input and as many for the state."""
        for layer in range(self.layers):
            inputs = self.directions * self.outputs if layer else 0 if self.skips_input else self.input_size
            for _ in range(self.directions):
                yield from [(rows, inputs)] * gates + [(rows, self.outputs)] * gates
                if self.projection:
                    yield self.projection, self.units

    def shapes(self, *, joins_gates: bool = False) -> tuple[list[Shape], list[Shape]]:
        """Gives the shapes of the matrices and of the biases: one for each gate, or one for all the gates."""
        gates, rows = (1, _GATES[self.mode] * self.units) if joins_gates else (_GATES[self.mode], self.units)
        return list(self.matrix_shapes(gates, rows)), [(rows,)] * (2 * gates * self.layers * self.directions)

    @property
    def size(self) -> Dim:
        return sum(math.prod(shape) for shapes in self.shapes(joins_gates=True) for shape in shapes)

    def unpack(self, params: Value, *, joins_gates: bool = False) -> tuple[list[Value], list[Value]]:
        require_shape("params", params, [self.size])
        matrices, biases = self.shapes(joins_gates=joins_gates)
        shapes = matrices + biases
        parts = list(map(hlo.reshape, hlo.split(params, 0, map(math.prod, shapes)), shapes))
        return parts[: len(matrices)], parts[len(matrices) :]


def _directions(node: Node) -> int:
    require_choice("direction", node.attrs["direction"], _DIRECTIONS)
    return _DIRECTIONS[node.attrs["direction"]]


def _step(mode: str, from_input: Value, from_state: Value, state: Sequence[Value]) -> list[Value]:
    """Gives the next hidden state, and an LSTM's next cell."""
    if mode == "gru":
        (reset, update, proposal), (h_reset, h_update, h_proposal) = (
            split_gates(from_input, 3),
            split_gates(from_state, 3),
        )
        candidate = hlo.tanh(proposal + hlo.logistic(reset + h_reset) * h_proposal)
        kept = hlo.logistic(update + h_update)
        return [(1 - kept) * candidate + kept * state[0]]
    logits = from_input + from_state
    if mode != "lstm":
        return [hlo.tanh(logits) if mode == "rnn_tanh" else hlo.maximum(logits, 0)]
    input_gate, forget_gate, candidate, output_gate = split_gates(logits, 4)
    cell = hlo.logistic(forget_gate) * state[1] + hlo.logistic(input_gate) * hlo.tanh(candidate)
    return [hlo.logistic(output_gate) * hlo.tanh(cell), cell]


def _scan(
    network: _Network,
    from_inputs: Value,
    weights: Sequence[Value],
    state: Sequence[Value],
    lengths: Value | None,
    is_backward: bool,
) -> list[Value]:
    """Runs one layer in one direction, and gives its outputs and last state. Past its length, a row's output is 0."""
    steps, batch, _ = from_inputs.shape
    recurrent, bias, *projection = weights

    def advance(done: Value, outputs: Value, *old: Value) -> list[Value]:
        t = hlo.as_value(steps - 1, I32) - done if is_backward else done
        new = _step(network.mode, hlo.gather(from_inputs, [t]), hlo.dot(old[0], recurrent) + bias, old)
        output = new[0] = hlo.dot(new[0], projection[0]) if projection else new[0]
        if lengths is not None:
            is_live = hlo.expand_dims(t < lengths, 1)
            output, new = hlo.select(is_live, output, 0), [hlo.select(is_live, x, y) for x, y in zip(new, old)]
        return [with_step(outputs, t, output), *new]

    outputs = hlo.zeros((steps, batch, network.outputs), from_inputs.dtype)
    return hlo.for_loop(hlo.as_value(steps, I32), advance, [outputs, *state])


def _layers(network: _Network, x: Value, states: Sequence[Value], params: Value, lengths: Value | None) -> list[Value]:
    """Takes and gives time-major tensors."""
    stored_matrices, stored_biases = network.unpack(params, joins_gates=True)
    matrices, biases = map(hlo.swap_last_axes, stored_matrices), iter(stored_biases)
    last_states = []
    for layer in range(network.layers):
        outputs = []
        for direction in range(network.directions):
            kernel, input_bias = next(matrices), next(biases)
            weights = [next(matrices), next(biases), *([next(matrices)] if network.projection else [])]
            is_skipped = network.skips_input and not layer
            from_inputs = hlo.concatenate([x] * _GATES[network.mode], 2) if is_skipped else batch_matmul(x, kernel)
            first = [hlo.index_axis(state, 0, layer * network.directions + direction) for state in states]
            output, *last = _scan(network, from_inputs + input_bias, weights, first, lengths, bool(direction))
            outputs.append(output)
            last_states.append(last)
        x = hlo.concatenate(outputs, 2)
    return [x, *map(hlo.stack, zip(*last_states))]


@op("CudnnRNN", _FORWARD)
def cudnn_rnn(
    x: Value, hidden: Value, cell: Value, params: Value, lengths: Value | None = None, *, context: LoweringContext
) -> list[Value]:
    node, dtype = context.node, x.dtype
    states = {"input_h": hidden, "input_c": cell} if node.attrs["rnn_mode"] == "lstm" else {"input_h": hidden}
    for name, tensor in {"input": x, **states}.items():
        require_rank(name, tensor, 3)

    def swapped(tensor: Value) -> Value:
        return tensor if node.attrs.get("time_major", True) else hlo.transpose(tensor, [1, 0, 2])

    x, first = swapped(widen(x)), [swapped(widen(state)) for state in states.values()]
    steps, batch, input_size = x.shape
    network = _Network.of(node, int(first[0].shape[0]) // _directions(node), first[-1].shape[2], input_size)
    for name, state, size in zip(states, first, (network.outputs, network.units)):
        require_shape(f"{name}, by layer and batch,", state, (network.layers * network.directions, batch, size))
    if node.attrs["is_training"] and node.attrs["dropout"] and network.layers > 1:
        raise UnimplementedError("dropout between the layers is not supported", hint="export with is_training=False")
    if lengths is not None:
        require_shape("sequence_lengths", lengths, [batch])
        check_below("sequence_lengths", lengths, steps + 1)
    results = [hlo.convert(swapped(y), dtype) for y in _layers(network, x, first, widen(params), lengths)]
    return [*results, *[hlo.zeros((), dtype)] * (3 - len(results)), hlo.zeros([0], dtype)]


@op("CudnnRNNV2", _FORWARD, outputs=["host_reserved: int8"])
@op(
    "CudnnRNNV3",
    _FORWARD,
    _PROJECTION,
    inputs=["sequence_lengths: int32"],
    outputs=["host_reserved: int8"],
    attrs={"time_major": True},
)
def cudnn_rnn_v2(*operands: Value, context: LoweringContext) -> list[Value]:
    return [*cudnn_rnn(*operands, context=context), hlo.zeros([0], I8)]


@op("CudnnRNNParamsSize", _SIZES, _PROJECTION, outputs=["params_size: S"], S=INDICES)
def params_size(*sizes: Array, S: DType, context: LoweringContext) -> Value:
    size = int(_Network.sized(context.node, *sizes).size)
    require(size < 1 << 8 * S.itemsize - 1, f"there are {size} parameters, which {S} cannot represent")
    return hlo.constant([size], S)


def _require_counts(network: _Network, matrices: int, biases: int) -> None:
    needed = [len(shapes) for shapes in network.shapes()]
    require([matrices, biases] == needed, f"has {[matrices, biases]} weights and biases, but needs {needed}")


@op("CudnnRNNCanonicalToParams", _SIZES, inputs=_LISTS, outputs=["params: T"])
@op("CudnnRNNCanonicalToParamsV2", _SIZES, _PROJECTION, inputs=_LISTS_V2, outputs=["params: T"])
def canonical_to_params(
    layers: Array, units: Array, inputs: Array, weights: list[Value], biases: list[Value], *, context: LoweringContext
) -> Value:
    network = _Network.sized(context.node, layers, units, inputs)
    _require_counts(network, len(weights), len(biases))
    parts = []
    for part, shape in zip(weights + biases, (shape for shapes in network.shapes() for shape in shapes)):
        size = math.prod(shape)
        require(part.size == size, f"a weight or bias has shape {list(part.shape)}, but must have {list(shape)}")
        parts.append(hlo.reshape(part, [size]))
    return hlo.concatenate(parts, 0)


@op("CudnnRNNParamsToCanonical", _SIZES, inputs=["params: T"], outputs=_LISTS)
@op("CudnnRNNParamsToCanonicalV2", _SIZES, _PROJECTION, inputs=["params: T"], outputs=_LISTS_V2)
def params_to_canonical(
    layers: Array, units: Array, inputs: Array, params: Value, *, context: LoweringContext
) -> tuple[list[Value], list[Value]]:
    network, attrs = _Network.sized(context.node, layers, units, inputs), context.node.attrs
    is_v2 = context.node.op.endswith("V2")
    _require_counts(network, *(attrs[f"num_params_{x}" if is_v2 else "num_params"] for x in ("weights", "biases")))
    return network.unpack(params)
