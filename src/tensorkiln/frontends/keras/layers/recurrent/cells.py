"""The cells of recurrent layers, each of which computes one step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays, windows
from tensorkiln.frontends.keras.emit.products import matmul
from tensorkiln.frontends.keras.emit.shapes import Shape
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, op
from tensorkiln.frontends.keras.layers.activation import Activated, activation_of
from tensorkiln.frontends.keras.layers.base import Conversion, Layer, Spec, for_each_rank, list_attributes, register
from tensorkiln.frontends.keras.layers.convolution import Windowed
from tensorkiln.frontends.keras.layers.regularization import require_inference


class Cell(Layer):
    def state_shapes(self, step: list[Size]) -> list[list[Size]]:
        """Returns the shape of each state, given that of one step's input."""
        raise NotImplementedError

    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        """Returns the next states."""
        raise NotImplementedError

    def output(self, states: list[Tensor]) -> Tensor:
        return states[0]

    def call(self, x: Tensor, states: Tensor | list[Tensor]) -> list[Tensor]:
        states = self.step(x, states if isinstance(states, list) else [states])
        return [self.output(states), *states]


def cell_of(layer: Layer) -> Cell:
    if not isinstance(layer, Cell):
        raise InvalidArgumentError(f"{layer} is no recurrent cell")
    return layer


class Gated(Cell, Activated):
    activation: object = "tanh"
    recurrent_activation: object = "sigmoid"
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    gates = 1
    state_count = 1
    irrelevant = re.compile("unit_forget_bias|implementation|enable_caching_device")

    def prepare(self) -> None:
        super().prepare()
        self.gate = activation_of(self, self.recurrent_activation, "recurrent_activation")

    def check_mode(self) -> None:
        if self.dropout or self.recurrent_dropout:
            require_inference(self)

    def remember(self, sums: Tensor, memory: Tensor, axis: int) -> list[Tensor]:
        """Finishes an LSTM's step, given the inputs of its four gates."""
        entry, forget, candidate, leave = arrays.split(sums, 4, axis)
        memory = self.gate(forget) * memory + self.gate(entry) * self.activate(candidate)
        return [self.gate(leave) * self.activate(memory), memory]


def _by_gate(kernel: Array, gates: int) -> Array:
    """Converts a kernel of cuDNN, which stores each gate's matrix transposed."""
    return np.hstack([part.reshape(part.shape[::-1]).T for part in np.hsplit(kernel, gates)])


class Flat(Gated):
    units: int

    def state_shapes(self, step: list[Size]) -> list[list[Size]]:
        return [[step[0], self.units]] * self.state_count

    def kernels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        self.check_mode()
        width = self.gates * self.units
        return self.weight("kernel", [x.shape[-1], width]), self.weight("recurrent_kernel", [self.units, width])

    def conversion(self, name: str, stored: Mapping[str, Shape]) -> Conversion | None:
        """Converts the weights of CuDNNLSTM and CuDNNGRU, which have two biases in one vector."""
        if self.gates == 1 or stored.get("bias") != (2 * self.gates * self.units,):
            return None
        shape = self.weights[name].value.shape
        if name != "bias":
            return Conversion(shape, partial(_by_gate, gates=self.gates))
        if self.gates == 4:
            return Conversion(stored[name], lambda bias: bias.reshape(2, -1).sum(axis=0))
        return Conversion(stored[name], lambda bias: bias.reshape(2, -1)) if len(shape) == 2 else None


@register()
class SimpleRNNCell(Flat):
    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        kernel, recurrent = self.kernels(x)
        return [self.activate(self.biased(matmul(x, kernel)) + matmul(states[0], recurrent))]


@register()
class LSTMCell(Flat):
    gates = 4
    state_count = 2

    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        kernel, recurrent = self.kernels(x)
        return self.remember(self.biased(matmul(x, kernel) + matmul(states[0], recurrent)), states[1], 1)


@register()
class GRUCell(Flat):
    reset_after: bool = False  # as in the files from before this option
    gates = 3

    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        (kernel, recurrent), (state,) = self.kernels(x), states
        outer = matmul(x, kernel)
        if self.reset_after:
            inner = matmul(state, recurrent)
            if self.use_bias:
                first, second = arrays.unstack(self.weight("bias", [2, 3 * self.units]))
                outer, inner = op("BiasAdd", outer, first), op("BiasAdd", inner, second)
            inner_update, inner_reset, inner_candidate = arrays.split(inner, 3, 1)
        else:
            outer = self.biased(outer)
            inner_update, inner_reset = arrays.split(matmul(state, recurrent[:, : 2 * self.units]), 2, 1)
        update, reset, candidate = arrays.split(outer, 3, 1)
        update, reset = self.gate(update + inner_update), self.gate(reset + inner_reset)
        candidate += (
            reset * inner_candidate if self.reset_after else matmul(reset * state, recurrent[:, 2 * self.units :])
        )
        return [update * state + (1 - update) * self.activate(candidate)]


@register(*for_each_rank("ConvLSTM{}DCell"))
class ConvLSTMCell(Gated, Windowed):
    filters: int

    def state_shapes(self, step: list[Size]) -> list[list[Size]]:
        is_first = self.data_format == "channels_first"
        strides, rates = (windows.per_axis(x, self.rank) for x in (self.strides, self.dilation_rate))
        counts = [
            (length - (0 if self.padding == "same" else (width - 1) * rate) + (stride - 1)) // stride
            for length, width, stride, rate in zip(step[1 + is_first :], self.window, strides, rates)
        ]
        return [[step[0], self.filters, *counts] if is_first else [step[0], *counts, self.filters]] * 2

    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        self.check_mode()
        axis = 1 if self.data_format == "channels_first" else -1
        kernel = self.weight("kernel", [*self.window, x.shape[axis], 4 * self.filters])
        recurrent = self.weight("recurrent_kernel", [*self.window, self.filters, 4 * self.filters])
        x, state = (arrays.move_axis(each, axis, -1) for each in (x, states[0]))
        sums = self.biased(windows.convolve(x, kernel, self.strides, self.padding, self.dilation_rate))
        sums += windows.convolve(state, recurrent, 1, "same", 1)
        return self.remember(arrays.move_axis(sums, -1, axis), states[1], axis)


@register()
class StackedRNNCells(Cell):
    cells: list[object]

    def prepare(self) -> None:
        specs = list(map(Spec.parse, self.cells))
        for spec, attribute in zip(specs, list_attributes("cells", specs, self.context)):
            self.part(spec.entry, attribute)

    def state_shapes(self, step: list[Size]) -> list[list[Size]]:
        return [shape for cell in self.parts for shape in cell_of(cell).state_shapes(step)]

    def _by_cell(self, states: list[Tensor]) -> list[list[Tensor]]:
        rest = iter(states)
        return [[next(rest) for _ in cell_of(cell).state_shapes([0, 0])] for cell in self.parts]

    def step(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        results = []
        for cell, own in zip(map(cell_of, self.parts), self._by_cell(states)):
            results += (own := cell.step(x, own))
            x = cell.output(own)
        return results

    def output(self, states: list[Tensor]) -> Tensor:
        return cell_of(self.parts[-1]).output(self._by_cell(states)[-1])
