"""Fused LSTM and GRU cells, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, I32
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.general.products import contract
from tensorkiln.hlo.sizes import at_most
from tensorkiln.ops.math.matmul import batch_matmul
from tensorkiln.ops.preconditions import require_one_shape, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_LSTM_INPUTS = [f"{name}: T" for name in ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")]
_LSTM_OUTPUTS = [f"{name}: T" for name in ("i", "cs", "f", "o", "ci", "co", "h")]
_LSTM = Signature(outputs=_LSTM_OUTPUTS, T={F16, F32})
_STATE_GRADIENTS = ["cs_grad: T", "h_grad: T"]
_PEEPHOLE_GRADIENTS = ["wci_grad: T", "wcf_grad: T", "wco_grad: T"]
_GRU_INPUTS = [f"{name}: T" for name in ("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c")]
# Where the input, candidate, forget and output gates lie in the weights.
_V1_ORDER, _V2_ORDER = "icfo", "ifco"
_V1_ATTRS = {"forget_bias": 1.0, "cell_clip": 3.0, "use_peephole": False}


def split_gates(x: Value, count: int) -> list[Value]:
    return hlo.split(x, x.rank - 1, [x.shape[-1] // count] * count)


def _cell_size(x: Value, h_prev: Value) -> Dim:
    require_rank("h_prev", h_prev, 2)
    require_shape("h_prev", h_prev, (x.shape[-2], h_prev.shape[1]))
    return h_prev.shape[1]


@dataclass(frozen=True)
class _Dense:
    """A layer over the input and the hidden state. Its two halves can run at different times."""

    input_weights: Value
    state_weights: Value
    bias: Value

    @classmethod
    def of(cls, weights: Value, bias: Value, inputs: Dim, cells: Dim, gates: int) -> _Dense:
        require_shape("the weights", weights, (inputs + cells, gates * cells))
        require_shape("the bias", bias, (gates * cells,))
        input_weights, state_weights = hlo.split(weights, 0, [inputs, cells])
        return cls(input_weights, state_weights, bias)

    def from_input(self, x: Value) -> Value:
        return batch_matmul(x, self.input_weights) + self.bias

    def from_state(self, h: Value) -> Value:
        return batch_matmul(h, self.state_weights)

    def back_to_input(self, gradient: Value) -> Value:
        return batch_matmul(gradient, hlo.swap_last_axes(self.input_weights))

    def back_to_state(self, gradient: Value) -> Value:
        return batch_matmul(gradient, hlo.swap_last_axes(self.state_weights))


class _Step(NamedTuple):
    """The fields are `_LSTM_OUTPUTS`."""

    input_gate: Value
    cell: Value
    forget_gate: Value
    output_gate: Value
    candidate: Value
    squashed_cell: Value
    hidden: Value


@dataclass(frozen=True)
class _Lstm:
    dense: _Dense
    peepholes: dict[str, Value]  # by gate
    gate_order: str
    forget_bias: float
    cell_clip: float

    @classmethod
    def of(
        cls, operands: Sequence[Value], order: str, use_peephole: bool, forget_bias: float = 0, clip: float = 0
    ) -> _Lstm:
        x, cell, hidden, weights, *peepholes, bias = operands
        cells = _cell_size(x, hidden)
        require_shape("cs_prev", cell, hidden.shape)
        used = dict(zip("ifo", peepholes)) if use_peephole else {}
        for gate, peephole in used.items():
            require_shape(f"wc{gate}", peephole, (cells,))
        return cls(_Dense.of(weights, bias, x.shape[-1], cells, 4), used, order, forget_bias, clip)

    def step(self, from_input: Value, cell: Value, hidden: Value) -> _Step:
        logits = dict(zip(self.gate_order, split_gates(from_input + self.dense.from_state(hidden), 4)))
        logits["f"] += self.forget_bias

        def gate(name: str, seen: Value) -> Value:
            return hlo.logistic(logits[name] + seen * self.peepholes[name] if self.peepholes else logits[name])

        input_gate, forget_gate, candidate = gate("i", cell), gate("f", cell), hlo.tanh(logits["c"])
        cell = input_gate * candidate + forget_gate * cell
        if self.cell_clip > 0:
            cell = hlo.clamp(cell, -self.cell_clip, self.cell_clip)
        output_gate, squashed = gate("o", cell), hlo.tanh(cell)
        return _Step(input_gate, cell, forget_gate, output_gate, candidate, squashed, output_gate * squashed)

    def step_back(self, step: _Step, previous_cell: Value, to_cell: Value, to_hidden: Value) -> tuple[Value, Value]:
        """Computes the gradients of the previous cell and of the gates' logits.

        Like TensorFlow's, they ignore the clip.
        """

        def through_peepholes(gradient: Value, *gates: str) -> Value:
            return sum((logits[gate] * self.peepholes[gate] for gate in gates if self.peepholes), gradient)

        logits = {"o": _logistic_slope(step.output_gate) * to_hidden * step.squashed_cell}
        to_cell = through_peepholes(_tanh_slope(step.squashed_cell) * to_hidden * step.output_gate + to_cell, "o")
        logits["c"] = _tanh_slope(step.candidate) * to_cell * step.input_gate
        logits["f"] = _logistic_slope(step.forget_gate) * to_cell * previous_cell
        logits["i"] = _logistic_slope(step.input_gate) * to_cell * step.candidate
        joined = hlo.concatenate([logits[gate] for gate in self.gate_order], 1)
        return through_peepholes(to_cell * step.forget_gate, "i", "f"), joined

    def peephole_gradients(self, to_logits: Value, previous_cell: Value, cell: Value) -> list[Value]:
        if not self.peepholes:
            return [hlo.zeros(cell.shape[-1:], cell.dtype)] * 3
        logits = dict(zip(self.gate_order, split_gates(to_logits, 4)))
        seen = {"i": previous_cell, "f": previous_cell, "o": cell}
        return [hlo.reduce_sum(logits[gate] * x, range(x.rank - 1)) for gate, x in seen.items()]


def _logistic_slope(y: Value) -> Value:
    return y * (1 - y)


def _tanh_slope(y: Value) -> Value:
    return 1 - y * y


@op("LSTMBlockCell", _LSTM, inputs=_LSTM_INPUTS, attrs=_V1_ATTRS)
def lstm_cell(*operands: Value, forget_bias: float, cell_clip: float, use_peephole: bool) -> _Step:
    x, cell, hidden = operands[:3]
    require_rank("x", x, 2)
    lstm = _Lstm.of(operands, _V1_ORDER, use_peephole, forget_bias, cell_clip)
    return lstm.step(lstm.dense.from_input(x), cell, hidden)


@op(
    "LSTMBlockCellGrad",
    inputs=[*_LSTM_INPUTS, *_LSTM_OUTPUTS[:-1], *_STATE_GRADIENTS],
    outputs=["cs_prev_grad: T", "dicfo: T", *_PEEPHOLE_GRADIENTS],
    T={F16, F32},
)
def lstm_cell_grad(*operands: Value, use_peephole: bool) -> list[Value]:
    inputs, (*saved, to_cell, to_hidden) = operands[: len(_LSTM_INPUTS)], operands[len(_LSTM_INPUTS) :]
    x, cell, hidden = inputs[:3]
    require_rank("x", x, 2)
    require_one_shape([cell, *saved, to_cell, to_hidden])
    # This op is not given the new hidden state, and does not need it.
    lstm, step = _Lstm.of(inputs, _V1_ORDER, use_peephole), _Step._make([*saved, hidden])
    to_previous_cell, to_logits = lstm.step_back(step, cell, to_cell, to_hidden)
    return [to_previous_cell, to_logits, *lstm.peephole_gradients(to_logits, cell, step.cell)]


def _step_count(length: Value, x: Value) -> Value:
    require_rank("seq_len_max", length, 0)
    steps = x.shape[0]
    hlo.check((length >= 0) & (length <= steps), "seq_len_max is ", length, f", but must be from 0 to {steps}")
    return hlo.convert(length, I32)


def with_step(history: Value, t: Value, x: Value) -> Value:
    if not at_most(1, history.shape[0]):  # A slice of one step might not fit.
        return hlo.scatter(history, [t], x)
    return hlo.dynamic_update_slice(history, hlo.expand_dims(x, 0), [t, 0, 0])


def _previous_states(first: Value, history: Value) -> Value:
    """Returns the state before each step, given the state after each."""
    return hlo.slice_axis(hlo.concatenate([hlo.expand_dims(first, 0), history], 0), 0, 0, history.shape[0])


def _zero_from(length: Value, history: Value) -> Value:
    return hlo.select(hlo.iota(I32, history.shape) < length, history, 0)


def _block_lstm(
    length: Value, operands: Sequence[Value], order: str, forget_bias: float, clip: float, peep: bool
) -> _Step:
    x, first_cell, first_hidden = operands[:3]
    require_rank("x", x, 3)
    lstm = _Lstm.of(operands, order, peep, forget_bias, clip)
    steps, length = x.shape[0], _step_count(length, x)
    from_inputs = lstm.dense.from_input(x)

    def advance(t: Value, cell: Value, hidden: Value, cells: Value, hiddens: Value) -> list[Value]:
        step = lstm.step(hlo.gather(from_inputs, [t]), cell, hidden)
        return [step.cell, step.hidden, with_step(cells, t, step.cell), with_step(hiddens, t, step.hidden)]

    cells = hiddens = hlo.zeros((steps, *first_cell.shape), x.dtype)
    _, _, cells, hiddens = hlo.for_loop(length, advance, [first_cell, first_hidden, cells, hiddens])

    # Only gradients read the gates. Outside the loop, they cost nothing unless something does.
    again = lstm.step(from_inputs, _previous_states(first_cell, cells), _previous_states(first_hidden, hiddens))
    return _Step(*(_zero_from(length, part) for part in again))._replace(cell=cells, hidden=hiddens)


@op("BlockLSTM", _LSTM, inputs=["seq_len_max: int64", *_LSTM_INPUTS], attrs=_V1_ATTRS)
def block_lstm(length: Value, *operands: Value, forget_bias: float, cell_clip: float, use_peephole: bool) -> _Step:
    return _block_lstm(length, operands, _V1_ORDER, forget_bias, cell_clip, use_peephole)


@op("BlockLSTMV2", _LSTM, inputs=["seq_len_max: int64", *_LSTM_INPUTS], attrs={"cell_clip": 0.0, "use_peephole": False})
def block_lstm_v2(length: Value, *operands: Value, cell_clip: float, use_peephole: bool) -> _Step:
    return _block_lstm(length, operands, _V2_ORDER, 0.0, cell_clip, use_peephole)


def _block_lstm_gradient(length: Value, operands: Sequence[Value], order: str, use_peephole: bool) -> list[Value]:
    inputs, (*saved, to_cells, to_hiddens) = operands[: len(_LSTM_INPUTS)], operands[len(_LSTM_INPUTS) :]
    x, first_cell, first_hidden = inputs[:3]
    require_rank("x", x, 3)
    lstm, length, history = _Lstm.of(inputs, order, use_peephole), _step_count(length, x), _Step(*saved)
    require_shape("cs_grad", to_cells, (x.shape[0], *first_cell.shape))
    require_one_shape([to_cells, to_hiddens, *history])
    previous_cells = _previous_states(first_cell, history.cell)

    def step_backward(done: Value, to_cell: Value, to_hidden: Value, to_all_logits: Value) -> list[Value]:
        t = length - 1 - done
        step = _Step(*(hlo.gather(part, [t]) for part in history))
        to_cell, to_hidden = to_cell + hlo.gather(to_cells, [t]), to_hidden + hlo.gather(to_hiddens, [t])
        to_cell, to_logits = lstm.step_back(step, hlo.gather(previous_cells, [t]), to_cell, to_hidden)
        return [to_cell, lstm.dense.back_to_state(to_logits), with_step(to_all_logits, t, to_logits)]

    to_cell = to_hidden = hlo.full_like(first_cell, 0)
    to_logits = hlo.zeros((*x.shape[:2], lstm.dense.bias.size), x.dtype)
    to_cell, to_hidden, to_logits = hlo.for_loop(length, step_backward, [to_cell, to_hidden, to_logits])

    # The weights' gradients are sums over all steps at once. Past the length, anything may lie in the inputs.
    seen = _zero_from(length, hlo.concatenate([x, _previous_states(first_hidden, history.hidden)], 2))
    to_weights = contract(seen, "tbi", to_logits, "tbo", "io")
    to_peepholes = lstm.peephole_gradients(
        to_logits, _zero_from(length, previous_cells), _zero_from(length, history.cell)
    )
    to_bias = hlo.reduce_sum(to_logits, [0, 1])
    return [lstm.dense.back_to_input(to_logits), to_cell, to_hidden, to_weights, *to_peepholes, to_bias]


_BLOCK_GRADIENT = Signature(
    inputs=["seq_len_max: int64", *_LSTM_INPUTS, *_LSTM_OUTPUTS, *_STATE_GRADIENTS],
    outputs=["x_grad: T", "cs_prev_grad: T", "h_prev_grad: T", "w_grad: T", *_PEEPHOLE_GRADIENTS, "b_grad: T"],
    T={F16, F32},
)


@op("BlockLSTMGrad", _BLOCK_GRADIENT)
def block_lstm_grad(length: Value, *operands: Value, use_peephole: bool) -> list[Value]:
    return _block_lstm_gradient(length, operands, _V1_ORDER, use_peephole)


@op("BlockLSTMGradV2", _BLOCK_GRADIENT)
def block_lstm_grad_v2(length: Value, *operands: Value, use_peephole: bool) -> list[Value]:
    return _block_lstm_gradient(length, operands, _V2_ORDER, use_peephole)


def _gru_layers(x: Value, hidden: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> tuple[_Dense, _Dense]:
    """Returns the layer of the reset and update gates, and that of the candidate."""
    require_rank("x", x, 2)
    sizes = x.shape[1], _cell_size(x, hidden)
    return _Dense.of(w_ru, b_ru, *sizes, 2), _Dense.of(w_c, b_c, *sizes, 1)


@op("GRUBlockCell", inputs=_GRU_INPUTS, outputs=["r: T", "u: T", "c: T", "h: T"], T={F32})
def gru_cell(x: Value, hidden: Value, *weights: Value) -> list[Value]:
    gates, proposal = _gru_layers(x, hidden, *weights)
    reset, update = split_gates(hlo.logistic(gates.from_input(x) + gates.from_state(hidden)), 2)
    candidate = hlo.tanh(proposal.from_input(x) + proposal.from_state(reset * hidden))
    return [reset, update, candidate, update * (hidden - candidate) + candidate]


@op(
    "GRUBlockCellGrad",
    inputs=[*_GRU_INPUTS, "r: T", "u: T", "c: T", "d_h: T"],
    outputs=["d_x: T", "d_h_prev: T", "d_c_bar: T", "d_r_bar_u_bar: T"],
    T={F32},
)
def gru_cell_grad(x: Value, hidden: Value, *operands: Value) -> list[Value]:
    *weights, reset, update, candidate, gradient = operands
    gates, proposal = _gru_layers(x, hidden, *weights)
    require_one_shape([hidden, reset, update, candidate, gradient])
    to_proposal = gradient * (1 - update) * _tanh_slope(candidate)
    to_reset_hidden = proposal.back_to_state(to_proposal)
    to_reset = to_reset_hidden * hidden * _logistic_slope(reset)
    to_gates = hlo.concatenate([to_reset, gradient * (hidden - candidate) * _logistic_slope(update)], 1)
    to_x = gates.back_to_input(to_gates) + proposal.back_to_input(to_proposal)
    to_hidden = gates.back_to_state(to_gates) + to_reset_hidden * reset + gradient * update
    return [to_x, to_hidden, to_proposal, to_gates]
