"""Matches the weights that the layers need to those that a file stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.frontends.keras.files import weights
from tensorkiln.frontends.keras.files.hdf5 import Hdf5File
from tensorkiln.frontends.keras.layers.base import Layer, Spec, Weight
from tensorkiln.frontends.keras.layers.models import Model
from tensorkiln.frontends.specs import shape_text
from tensorkiln.hlo.types import fits

_Pairs = list[tuple[Weight, str]]  # each with the path of its dataset


class Binding(NamedTuple):
    variable: str  # its node's name
    dataset: str
    shape: tuple[int, ...]  # of the dataset
    convert: Callable[[Array], Array] | None


def bind(model: Model, file: Hdf5File) -> list[Binding]:
    """Finds each weight's dataset, and checks its shape."""
    root = weights.legacy_root(file)
    pairs = _by_location(model, file) if root is None else _by_layer(model, file, root)
    return list({binding.variable: binding for binding in _checked(pairs, file)}.values())


def _checked(pairs: _Pairs, file: Hdf5File) -> Iterator[Binding]:
    shapes = {weight: file.shape(dataset) for weight, dataset in pairs}
    for weight, dataset in pairs:
        owner, shape = weight.owner, shapes[weight]
        conversion = owner.conversion(
            weight.name, {name: shapes[x] for name, x in owner.weights.items() if x in shapes}
        )
        if not fits(shape, needed := conversion.shape if conversion else weight.value.shape):
            raise InvalidArgumentError(
                f"the weight {weight.name!r} of the layer {owner} is stored as {shape_text(shape)}, "
                f"but must be {shape_text(needed)}"
            )
        yield Binding(weight.handle.node.name, dataset, shape, conversion and conversion.apply)


def _paired(layer: Layer, needed: Sequence[Weight], stored: Sequence[str]) -> _Pairs:
    if len(stored) != len(needed):
        kind = NotFoundError if len(stored) < len(needed) else InvalidArgumentError
        names = f" ({', '.join(weight.name for weight in needed[:8])})" if 0 < len(needed) <= 8 else ""
        raise kind(f"the layer {layer} has {len(needed)} weights{names}, but {len(stored)} are stored for it")
    return list(zip(needed, stored))


def _by_location(model: Model, file: Hdf5File) -> _Pairs:
    """Matches an archive's layout, which has a group for each layer, however deep it lies."""
    groups, pairs = weights.by_location(file), []
    for layer in model.walk():
        stored = groups.get(layer.location, {})
        if layer.may_store_more and not layer.weights:
            continue
        pairs += _paired(
            layer, list(layer.weights.values()), [stored[key] for key in sorted(stored, key=lambda x: (len(x), x))]
        )
    return pairs


def _in_saved_order(layer: Layer) -> list[Weight]:
    """Orders the weights of a layer and its parts as an .h5 file does: the trainable ones first."""
    halves: dict[Layer, tuple[list[Weight], list[Weight]]] = {}

    def divide(layer: Layer) -> tuple[list[Weight], list[Weight]]:
        if layer not in halves:
            inner = list(map(divide, layer.parts))
            free = [x for x in layer.weights.values() if x.is_trainable] + [x for part, _ in inner for x in part]
            fixed = [x for x in layer.weights.values() if not x.is_trainable] + [x for _, part in inner for x in part]
            free, fixed = (free, fixed) if layer.spec.config.get("trainable", True) else ([], free + fixed)
            halves[layer] = list(dict.fromkeys(free)), list(dict.fromkeys(fixed))
        return halves[layer]

    return list(dict.fromkeys(x for half in divide(layer) for x in half))


def _by_layer(model: Model, file: Hdf5File, root: str) -> _Pairs:
    """Matches an .h5 file's layout, which has a group for each of the model's own layers."""
    groups = weights.by_layer_name(file, root)
    layers = [x for x in dict.fromkeys(model.parts) if any(part.weights for part in x.walk())]
    names, listed = [x.spec.name for x in layers], {Spec.parse(x).name for x in model.layers}
    # Weights that were saved apart may be from another run, in which the layers had other numbers in their names.
    if len(groups) == len(layers) and groups.keys() != set(names):
        return [pair for layer, stored in zip(layers, groups.values()) for pair in _in_group(layer, stored)]
    pairs = [pair for x in dict.fromkeys(model.parts) for pair in _in_group(x, groups.get(x.spec.name, []))]
    if others := [name for name in groups if name not in listed]:
        raise InvalidArgumentError(f"weights are stored for the layer {others[0]!r}, which the model does not have")
    return pairs


def _in_group(layer: Layer, stored: Sequence[str]) -> _Pairs:
    if layer.may_store_more and not layer.weights:
        return []
    if isinstance(layer, Model):
        # The order depends on which layers were frozen, which old files do not always say. So names go first.
        inner = [x for x in dict.fromkeys(layer.parts) if any(part.weights for part in x.walk())]
        groups = [[path for path in stored if f"/{x.spec.name}/" in path.removeprefix("model_weights/")] for x in inner]
        is_partition = sorted(path for group in groups for path in group) == sorted(stored)
        if is_partition and all(len(group) == len(_in_saved_order(x)) for x, group in zip(inner, groups)):
            return [pair for x, group in zip(inner, groups) for pair in _in_group(x, group)]
    return _paired(layer, _in_saved_order(layer), stored)
