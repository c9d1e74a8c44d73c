"""The layers that apply a cell, or another layer, to each step of a sequence."""

from __future__ import annotations

import re
from typing import Literal

from tensorkiln.dtypes import BOOL
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays, control
from tensorkiln.frontends.keras.emit.shapes import known
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, cast, emit, indices, op
from tensorkiln.frontends.keras.layers.base import Layer, Spec, for_each_rank, register
from tensorkiln.frontends.keras.layers.recurrent.cells import cell_of
from tensorkiln.frontends.keras.layers.values import hints_of, leaves, mapped


def _sequence_and_states(inputs: list[Tensor], initial_state: object) -> tuple[Tensor, list[Tensor]]:
    """Separates a layer's first state from its input, which Keras 2 records as one list."""
    return inputs[0], inputs[1:] or list(leaves(initial_state, Tensor))


class Recurrent(Layer):
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    time_major: bool = False
    zero_output_for_mask: bool = False
    unroll: object = False
    use_cudnn: object = None
    takes_list = True

    def input_rank(self) -> int:
        return (super().input_rank() or 2) + 1

    def adopt(self, cell: object, name: str | None = None) -> None:
        self.part(cell, "cell", name)
        self.context.is_stateful |= self.stateful
        self._handles: list[Tensor] = []
        self._writes: list[str] = []

    def _stored_states(self, shapes: list[list[Size]]) -> list[Tensor]:
        if not self._handles:
            for index, shape in enumerate(shapes):
                sizes = known(indices(shape).items or [None], "the batch size of a stateful layer")
                self._handles.append(self.variable(f"state_{index}", tuple(sizes), self.variable_dtype))
            self.context.states += self._handles
        dtype = self.variable_dtype
        return [op("ReadVariableOp", x, dtype=dtype, gives=[x.shape], after=self._writes) for x in self._handles]

    def _store(self, states: list[Tensor]) -> None:
        values = (cast(x, self.variable_dtype) for x in states)
        self._writes = [emit("AssignVariableOp", *pair, gives=[])[0].name for pair in zip(self._handles, values)]
        self.context.updates += self._writes

    def _in_order(self, x: Tensor) -> Tensor:
        x = x if self.time_major else arrays.swap_axes(x, 0, 1)
        return arrays.reverse(x, 0) if self.go_backwards else x

    def call(self, inputs: list[Tensor], initial_state: object = None, constants: None = None) -> Tensor | list[Tensor]:
        x, states = _sequence_and_states(inputs, initial_state)
        cell, steps = cell_of(self.parts[0]), self._in_order(cast(x, self.dtype))
        cell.dtype, cell.variable_dtype = self.dtype, self.variable_dtype
        shapes = cell.state_shapes(arrays.sizes(steps)[1:])
        stored = self._stored_states(shapes) if self.stateful else None
        states = states or stored or [arrays.fill(shape, 0, self.dtype) for shape in shapes]
        if len(states) != len(shapes):
            raise InvalidArgumentError(f"it has {len(shapes)} states, but is given {len(states)}")
        states = [arrays.known_as(cast(s, self.dtype), indices(shape).items or ()) for s, shape in zip(states, shapes)]

        def step(items: list[Tensor], states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            states = cell.step(items[0], states)
            return cell.output(states), states

        def masked_step(items: list[Tensor], carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            """Keeps the states where a step is masked. The last value that is carried is the output."""
            output, states = step(items, carried[:-1])
            is_real = arrays.with_rank(items[1], output.rank)
            output = arrays.where(is_real, output, 0 if self.zero_output_for_mask else carried[-1])
            return output, [*(arrays.where(is_real, new, old) for new, old in zip(states, carried)), output]

        if x.mask is None:
            outputs, states = control.scan(step, [steps], states, keeps_outputs=self.return_sequences)
            output = cell.output(states)
        else:
            sequences = [steps, self._in_order(cast(x.mask, BOOL))]
            start = [*states, op("ZerosLike", cell.output(states))]
            outputs, (*states, output) = control.scan(
                masked_step, sequences, start, keeps_outputs=self.return_sequences
            )
        if self.stateful:
            self._store(states)
        if outputs:
            output = outputs if self.time_major else arrays.swap_axes(outputs, 0, 1)
            output = output.with_mask(x.mask if self.context.sequences_keep_masks else None)
        return [output, *states] if self.return_state else output


@register()
class RNN(Recurrent):
    cell: object

    def prepare(self) -> None:
        self.adopt(self.cell)


@register("SimpleRNN", "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM", *for_each_rank("ConvLSTM{}D"))
class WithCell(Recurrent):
    irrelevant = re.compile(".*")  # The cell checks them.

    def prepare(self) -> None:
        own = hints_of(type(self))
        config = {name: value for name, value in self.spec.config.items() if name not in own}
        if self.spec.kind == "CuDNNGRU":
            config["reset_after"] = True
        self.adopt({"class_name": f"{self.spec.kind.removeprefix('CuDNN')}Cell", "config": config}, "")


@register()
class Bidirectional(Layer):
    layer: object
    backward_layer: object = None
    merge_mode: Literal["concat", "sum", "ave", "mul"] | None = "concat"
    takes_list = True

    def prepare(self) -> None:
        forward = Spec.parse(self.layer)
        reversed_config = {**forward.config, "go_backwards": not forward.config.get("go_backwards")}
        backward = Spec.parse(self.backward_layer or {**forward.entry, "config": reversed_config})
        for side, spec in ("forward", forward), ("backward", backward):
            # Each side is a layer of its own, even if the file describes both by one that is shared.
            part = self.part({**spec.entry, "shared_object_id": None}, f"{side}_layer", side)
            if isinstance(part, Recurrent):
                part.zero_output_for_mask = part.return_sequences

    def input_rank(self) -> int | None:
        return self.parts[0].input_rank()

    def call(self, inputs: list[Tensor], initial_state: object = None, constants: None = None) -> Tensor | list[Tensor]:
        x, states = _sequence_and_states(inputs, initial_state)
        if not isinstance(first := self.parts[0], Recurrent):
            raise InvalidArgumentError(f"{first} is no recurrent layer")
        halves = states[: len(states) // 2], states[len(states) // 2 :]
        (forward, *forward_states), (backward, *backward_states) = (
            leaves(layer(x, initial_state=half), Tensor) for layer, half in zip(self.parts, halves)
        )
        if first.return_sequences:
            backward = arrays.reverse(backward, 0 if first.time_major else 1)
        outputs = (
            [y.with_mask(forward.mask) for y in self._merged(forward, backward)] + forward_states + backward_states
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def _merged(self, forward: Tensor, backward: Tensor) -> list[Tensor]:
        match self.merge_mode:
            case "concat":
                return [arrays.concat([forward, backward], -1)]
            case "sum":
                return [forward + backward]
            case "ave":
                return [(forward + backward) / 2]
            case "mul":
                return [forward * backward]
        return [forward, backward]


@register()
class TimeDistributed(Layer):
    layer: object
    casts_inputs = False

    def prepare(self) -> None:
        self.part(self.layer, "layer")

    def input_rank(self) -> int:
        return (self.parts[0].input_rank() or 2) + 1

    def call(self, inputs: object) -> object:
        """Treats the steps as further rows of the batch."""
        first = next(leaves(inputs, Tensor))
        leading = arrays.sizes(first)[:2]

        def merged(x: Tensor) -> Tensor:
            rows = arrays.reshape(x, [arrays.count(leading), *arrays.sizes(x)[2:]])
            return rows.with_mask(merged(x.mask) if x.mask and x.mask.rank > 2 else None)

        def separated(y: Tensor) -> Tensor:
            return arrays.reshape(y, [*leading, *arrays.sizes(y)[1:]])

        def masked(y: Tensor) -> Tensor:
            mask = separated(y.mask) if y.mask else first.mask
            if mask and not y.mask and mask.rank > 2:
                mask = arrays.reduce("Any", mask, list(range(2, mask.rank)))
            return separated(y).with_mask(mask if self.context.sequences_keep_masks else None)

        return mapped(self.parts[0](mapped(inputs, Tensor, merged)), Tensor, masked)
