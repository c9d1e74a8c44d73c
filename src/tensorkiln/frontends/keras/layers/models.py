"""Models as layers: a `Sequential` chain, and the graph of a functional model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.dtypes import F32, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.shapes import Shape
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast
from tensorkiln.frontends.keras.files.config import Reference
from tensorkiln.frontends.keras.layers.base import Layer, Spec, list_attributes, register
from tensorkiln.frontends.keras.layers.calls import Call, parse_call, parse_references
from tensorkiln.frontends.keras.layers.values import dtype_named, leaves, mapped

_MODELS = ("Functional", "Model", "Sequential")
_ANY_RANK = ("Flatten", "Reshape")  # They take any rank, and hide it from the layers after them.


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape | None


def _shape(value: object) -> Shape | None:
    if isinstance(value, list) and all(size is None or (isinstance(size, int) and size >= 0) for size in value):
        return tuple(value)
    return None


@register()
class InputLayer(Layer):
    batch_shape: list[int | None] | None = None
    batch_input_shape: list[int | None] | None = None
    ragged: bool | None = False
    casts_inputs = False
    irrelevant = re.compile("sparse|optional")  # A sparse input is fed as a dense one.

    def prepare(self) -> None:
        if self.ragged:
            self.refuse("is ragged")

    def declared(self) -> Input:
        if (shape := _shape(self.batch_input_shape if self.batch_shape is None else self.batch_shape)) is None:
            raise InvalidArgumentError(f"the input {self.spec.name!r} has no valid shape")
        return Input(self.spec.name, dtype_named(self.spec.config.get("dtype") or "float32"), shape)

    def call(self, x: Tensor) -> Tensor:
        """Makes a tensor fit, as Keras does: by a cast, and by a last axis of size 1."""
        _, dtype, shape = self.declared()
        if shape is not None and x.rank == len(shape) + 1 and x.shape[-1] == 1:
            x = arrays.squeeze(x, -1)
        elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
            x = arrays.expand_dims(x, -1)
        return cast(x, dtype)


class Model(Layer):
    layers: list[object]
    casts_inputs = False

    def inputs(self) -> object:
        """Returns an `Input` for each input, nested as the model's call takes them."""
        raise NotImplementedError

    def output_names(self) -> list[str]:
        """Names the layer of each output that is known before the call."""
        raise NotImplementedError


@register("Sequential", "Pipeline")
class Sequential(Model):
    build_input_shape: object = None

    def prepare(self) -> None:
        specs = list(map(Spec.parse, self.layers))
        for spec, attribute in zip(specs, list_attributes("layers", specs, self.context)):
            self.part(spec.entry, attribute)
        if not specs:
            raise InvalidArgumentError("it has no layers")

    def call(self, x: object) -> object:
        for layer in self.parts:
            x = layer(x)
        return x

    def output_names(self) -> list[str]:
        return [self.parts[-1].spec.name]

    def inputs(self) -> object:
        first = self.parts[0]
        if isinstance(first, InputLayer):
            name, dtype, shape = first.declared()
        elif isinstance(first, Model):
            if len(inner := list(leaves(first.inputs(), Input))) != 1:
                return first.inputs()
            name, dtype, shape = inner[0]._replace(name="inputs")
        else:
            name, dtype, shape = "inputs", self._first_dtype(), self._stated_shape() or self._implied_shape()
        # The batch is mostly that of the first call that the model ever had, and Keras takes any other.
        return Input(name, dtype, (None, *shape[1:]) if shape and not self.context.is_stateful else shape)

    def _first_dtype(self) -> DType:
        named = self.parts[0].spec.config.get("dtype")
        is_plain = isinstance(named, str) and not named.startswith(("mixed", "_"))
        return (
            dtype_named("string" if self.parts[0].spec.kind in ("StringLookup", "TextVectorization") else named)
            if is_plain
            else F32
        )

    def _stated_shape(self) -> Shape | None:
        built = self.spec.entry.get("build_config")
        places = (
            self.parts[0].spec.config.get("batch_input_shape"),
            self.build_input_shape,
            built.get("input_shape") if isinstance(built, dict) else None,
        )
        return next(filter(None, map(_shape, places)), None)

    def _implied_shape(self) -> Shape | None:
        """Finds the rank of a model that was built by its first call, which old files do not record."""
        for layer in self.parts:
            if layer.spec.kind in _ANY_RANK:
                return None
            if rank := layer.input_rank():
                return (None,) * rank
        return (None, None)


@register("Functional", "Model")
class Functional(Model):
    input_layers: object
    output_layers: object
    takes_list = True

    def prepare(self) -> None:
        specs = list(map(Spec.parse, self.layers))
        self._specs = {spec.name: spec for spec in specs}
        if len(self._specs) < len(specs):
            raise InvalidArgumentError("two of its layers have one name")
        self._calls = {name: list(self._calls_of(spec)) for name, spec in self._specs.items()}
        self._inputs, self._outputs = (
            parse_references(x, self._specs) for x in (self.input_layers, self.output_layers)
        )
        self._number_calls_from_zero()
        self._order = self._needed_calls()
        # The others, such as those of a loss, need not be able to run.
        needed = {name for name, _ in self._order} | {x.layer for x in leaves(self._inputs, Reference)}
        attributes = list_attributes("layers", specs, self.context)
        self._layers = {x.name: self.part(x.entry, at) for x, at in zip(specs, attributes) if x.name in needed}

    def _calls_of(self, spec: Spec) -> Iterator[Call]:
        nodes = spec.entry.get("inbound_nodes")
        return (parse_call(node, self._specs) for node in (nodes if isinstance(nodes, list) else ()))

    def _number_calls_from_zero(self) -> None:
        """Corrects the references to a nested model, whose own construction Keras may count as its first call."""
        inner = [x for calls in self._calls.values() for call in calls for x in leaves(call.nest, Reference)]
        from_zero = {x.layer for x in (*inner, *leaves(self._outputs, Reference)) if not x.call}

        def corrected(x: Reference, is_output: bool) -> Reference:
            if x.layer not in self._specs:
                raise InvalidArgumentError(f"it uses the layer {x.layer!r}, which it does not have")
            kind = self._specs[x.layer].kind
            if len(self._calls[x.layer]) <= 1:
                return Reference(x.layer, 0, x.output)
            if self.context.is_keras2:
                return Reference(x.layer, x.call - (kind in _MODELS and x.layer not in from_zero), x.output)
            return Reference(x.layer, x.call - (is_output and kind in _MODELS and kind != "Sequential"), x.output)

        self._outputs = mapped(self._outputs, Reference, lambda x: corrected(x, True))
        for calls in self._calls.values():
            calls[:] = [call.mapped(lambda x: corrected(x, False)) for call in calls]

    def _needed_calls(self) -> list[tuple[str, int]]:
        """Orders the calls that the outputs need."""
        inputs = {(x.layer, 0) for x in leaves(self._inputs, Reference)}
        pending = [(x.layer, x.call) for x in leaves(self._outputs, Reference)][::-1]
        done: dict[tuple[str, int], None] = {}
        started = set()
        while pending:
            name, index = key = pending[-1]
            if key in done or key in inputs:
                pending.pop()
                continue
            if not 0 <= index < len(self._calls[name]):
                raise InvalidArgumentError(f"it uses a call of the layer {name!r} that it does not describe")
            needs = [(x.layer, x.call) for x in leaves(self._calls[name][index].nest, Reference)]
            if not (missing := [x for x in needs if x not in done and x not in inputs]):
                done[key] = None
            elif key in started:
                raise InvalidArgumentError(f"the layer {name!r} needs its own output")
            started.add(key)
            pending += reversed(missing)
        return list(done)

    def inputs(self) -> object:
        def declared(x: Reference) -> Input:
            if not isinstance(layer := self._layers[x.layer], InputLayer):
                raise InvalidArgumentError(f"its input {x.layer!r} is no InputLayer")
            return layer.declared()

        return mapped(self._inputs, Reference, declared)

    def output_names(self) -> list[str]:
        return [x.layer for x in leaves(self._outputs, Reference)]

    def call(self, inputs: object) -> object:
        names = [x.layer for x in leaves(self._inputs, Reference)]
        if isinstance(inputs, dict):
            inputs = [inputs[key] for key in (sorted(self._inputs) if isinstance(self._inputs, dict) else names)]
        if len(given := list(leaves(inputs, Tensor))) != len(names):
            raise InvalidArgumentError(f"it has {len(names)} inputs, but is given {len(given)}")
        results = {(name, 0): [self._layers[name].apply(x)] for name, x in zip(names, given)}

        def result(x: Reference) -> Tensor:
            if not 0 <= x.output < len(outputs := results[x.layer, x.call]):
                raise InvalidArgumentError(f"the layer {x.layer!r} has no output {x.output}")
            return outputs[x.output]

        for name, index in self._order:
            args, kwargs = self._calls[name][index].mapped(result)
            results[name, index] = list(leaves(self._layers[name](*args, **kwargs), Tensor))
        outputs = mapped(self._outputs, Reference, result)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs
