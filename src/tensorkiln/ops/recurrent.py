"""Fused LSTM and GRU cells."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, I32
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.ops.registry import op

_LSTM_INPUTS = [f"{name}: T" for name in ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")]
_LSTM: dict[str, Any] = {"outputs": [f"{name}: T" for name in ("i", "cs", "f", "o", "ci", "co", "h")], "T": {F16, F32}}
_V1_ATTRS = {"forget_bias": 1.0, "cell_clip": 3.0, "use_peephole": False}


def _times(x: Value, weights: Value) -> Value:
    """The product of each row of `x`, of any rank, with a matrix."""
    rows = hlo.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return hlo.reshape(hlo.dot(rows, weights), (*x.shape[:-1], weights.shape[1]))


def _split(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [hlo.slice_axis(x, x.rank - 1, k * size, (k + 1) * size) for k in range(count)]


def _cell_size(x: Value, h_prev: Value) -> int:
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
    def of(cls, weights: Value, bias: Value, inputs: int, cells: int, gates: int) -> _Dense:
        require_shape("the weights", weights, (inputs + cells, gates * cells))
        require_shape("the bias", bias, (gates * cells,))
        return cls(hlo.slice_axis(weights, 0, 0, inputs), hlo.slice_axis(weights, 0, inputs, inputs + cells), bias)

    def from_input(self, x: Value) -> Value:
        return _times(x, self.input_weights) + self.bias

    def from_state(self, h: Value) -> Value:
        return _times(h, self.state_weights)


class _Step(NamedTuple):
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
    def of(cls, operands: tuple[Value, ...], order: str, forget_bias: float, clip: float, use_peephole: bool) -> _Lstm:
        x, cell, hidden, weights, *peepholes, bias = operands
        cells = _cell_size(x, hidden)
        require_shape("cs_prev", cell, hidden.shape)
        used = dict(zip("ifo", peepholes)) if use_peephole else {}
        for gate, peephole in used.items():
            require_shape(f"wc{gate}", peephole, (cells,))
        return cls(_Dense.of(weights, bias, x.shape[-1], cells, 4), used, order, forget_bias, clip)

    def step(self, from_input: Value, cell: Value, hidden: Value) -> _Step:
        logits = dict(zip(self.gate_order, _split(from_input + self.dense.from_state(hidden), 4)))
        logits["f"] += self.forget_bias

        def gate(name: str, seen: Value) -> Value:
            return hlo.logistic(logits[name] + seen * self.peepholes[name] if self.peepholes else logits[name])

        input_gate, forget_gate, candidate = gate("i", cell), gate("f", cell), hlo.tanh(logits["c"])
        cell = input_gate * candidate + forget_gate * cell
        if self.cell_clip > 0:
            cell = hlo.clamp(cell, -self.cell_clip, self.cell_clip)
        output_gate, squashed = gate("o", cell), hlo.tanh(cell)
        return _Step(input_gate, cell, forget_gate, output_gate, candidate, squashed, output_gate * squashed)


@op("LSTMBlockCell", inputs=_LSTM_INPUTS, attrs=_V1_ATTRS, **_LSTM)
def lstm_cell(*operands: Value, forget_bias: float, cell_clip: float, use_peephole: bool) -> _Step:
    x, cell, hidden = operands[:3]
    require_rank("x", x, 2)
    lstm = _Lstm.of(operands, "icfo", forget_bias, cell_clip, use_peephole)
    return lstm.step(lstm.dense.from_input(x), cell, hidden)


def _run(length: Value, operands: tuple[Value, ...], order: str, forget_bias: float, clip: float, peep: bool) -> _Step:
    x, first_cell, first_hidden = operands[:3]
    require_shape("seq_len_max", length, ())
    require_rank("x", x, 3)
    lstm = _Lstm.of(operands, order, forget_bias, clip, peep)
    steps = x.shape[0]
    hlo.check((length >= 0) & (length <= steps), "seq_len_max is ", length, f", but must be from 0 to {steps}")
    length = hlo.convert(length, I32)
    from_inputs = lstm.dense.from_input(x)

    def advance(t: Value, cell: Value, hidden: Value, *histories: Value) -> list[Value]:
        step = lstm.step(hlo.gather(from_inputs, [t]), cell, hidden)
        state = [step.cell, step.hidden]
        return state + [hlo.dynamic_update_slice(a, hlo.expand_dims(b, 0), [t, 0, 0]) for a, b in zip(histories, state)]

    cells = hiddens = hlo.zeros((steps, *first_cell.shape), x.dtype)
    if steps:
        _, _, cells, hiddens = hlo.for_loop(length, advance, [first_cell, first_hidden, cells, hiddens])

    def previous(first: Value, history: Value) -> Value:
        return hlo.slice_axis(hlo.concatenate([hlo.expand_dims(first, 0), history], 0), 0, 0, steps)

    # Only gradients read the gates. Outside the loop, they cost nothing unless something does.
    again = lstm.step(from_inputs, previous(first_cell, cells), previous(first_hidden, hiddens))
    reached = hlo.iota(I32, cells.shape) < length
    return _Step(*(hlo.select(reached, part, 0) for part in again))._replace(cell=cells, hidden=hiddens)


@op("BlockLSTM", inputs=["seq_len_max: int64", *_LSTM_INPUTS], attrs=_V1_ATTRS, **_LSTM)
def block_lstm(length: Value, *operands: Value, forget_bias: float, cell_clip: float, use_peephole: bool) -> _Step:
    return _run(length, operands, "icfo", forget_bias, cell_clip, use_peephole)


@op(
    "BlockLSTMV2",
    inputs=["seq_len_max: int64", *_LSTM_INPUTS],
    attrs={"cell_clip": 0.0, "use_peephole": False},
    **_LSTM,
)
def block_lstm_v2(length: Value, *operands: Value, cell_clip: float, use_peephole: bool) -> _Step:
    return _run(length, operands, "ifco", 0.0, cell_clip, use_peephole)


@op(
    "GRUBlockCell",
    inputs=["x: T", "h_prev: T", "w_ru: T", "w_c: T", "b_ru: T", "b_c: T"],
    outputs=["r: T", "u: T", "c: T", "h: T"],
    T={F32},
)
def gru_cell(x: Value, hidden: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> list[Value]:
    require_rank("x", x, 2)
    sizes = x.shape[1], _cell_size(x, hidden)
    gates, proposal = _Dense.of(w_ru, b_ru, *sizes, 2), _Dense.of(w_c, b_c, *sizes, 1)
    reset, update = _split(hlo.logistic(gates.from_input(x) + gates.from_state(hidden)), 2)
    candidate = hlo.tanh(proposal.from_input(x) + proposal.from_state(reset * hidden))
    return [reset, update, candidate, update * (hidden - candidate) + candidate]
