"""One loaded version of a model."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.specs import shape_text
from tensorkiln.hlo.types import fits
from tensorkiln.model import Model, Signature, internals
from tensorkiln.serving.calls import Task, Tensors
from tensorkiln.serving.config import BatchingParameters
from tensorkiln.serving.models import metadata

# Clients choose the variants, so only so many are remembered.
_MAX_VARIANTS = 64


class Variant(NamedTuple):
    """A kind of task that needs a program of its own."""

    signature: str
    outputs: tuple[str, ...]
    ranks: tuple[tuple[str, int], ...] = ()  # of the inputs whose declared shapes do not say, or do not hold
    takes_any_shape: bool = False


class Servable:
    """Runs tasks. Several threads may use it at once, and the model is closed once nothing refers to it."""

    def __init__(self, name: str, version: int, model: Model, batching: BatchingParameters | None) -> None:
        self.name, self.version, self.model, self.batching = name, version, model, batching
        self._loaded = internals(model)
        self.signatures, self.signature_defs = metadata.describe(self._loaded.source)
        self._served: dict[Variant, tuple[str, Signature]] = {}
        self._last_served: dict[tuple[str, tuple[str, ...]], str] = {}

    def variants(self) -> list[Variant]:
        """Lists the variants that have been served, which the next version is likely to need too."""
        return list(self._served.copy())

    def compile(self, variant: Variant) -> None:
        self._signature(variant)[1].compile({key: [None] * rank for key, rank in variant.ranks})

    def run_if_brief(self, task: Task) -> Tensors | None:
        """Runs a task if it is known to take only microseconds. It never waits."""
        shortcut = self._loaded.shortcuts.get(self._last_served.get(task[:2]))
        outputs: Tensors | None = shortcut(task.inputs) if shortcut else None
        return outputs

    def run(self, task: Task, timeout: float | None) -> Tensors:
        """Runs a task. As in TensorFlow Serving, only the ops decide whether an input's shape will do."""
        specs, inputs = self.signatures[task.signature].inputs, task.inputs
        misfit = next((key for key, x in inputs.items() if not fits(x.shape, specs[key].shape)), None)
        ranks = sorted((key, x.ndim) for key, x in inputs.items() if misfit is not None or specs[key].shape is None)
        variant = Variant(task.signature, task.outputs, tuple(ranks), misfit is not None)
        name, signature = entry = self._served.get(variant) or self._signature(variant)
        try:
            outputs = signature.run(inputs, timeout)
        except InvalidArgumentError as error:
            if misfit is not None:
                given, declared = shape_text(inputs[misfit].shape), shape_text(specs[misfit].shape)
                error.hint = f"the input {misfit!r} has shape {given}, but is declared as {declared}"
            raise
        if variant in self._served or len(self._served) < _MAX_VARIANTS:
            self._served[variant], self._last_served[task[:2]] = entry, name
        return outputs

    def _signature(self, variant: Variant) -> tuple[str, Signature]:
        """Returns the signature cut down to the variant, and the name under which the model knows that."""
        name, definition = variant.signature, self.signatures[variant.signature].definition
        if variant.outputs:
            name += f" for {list(variant.outputs)}"
            definition = replace(definition, outputs={key: definition.outputs[key] for key in variant.outputs})
        if variant.takes_any_shape:
            name += " of any shape"
            inputs = {key: replace(tensor, takes_any_shape=True) for key, tensor in definition.inputs.items()}
            definition = replace(definition, inputs=inputs)
        return name, Signature(name, definition, self._loaded)
