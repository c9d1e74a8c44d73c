"""Finds the stored weights of each layer, in either of Keras's two layouts."""

from __future__ import annotations

import re
from collections import defaultdict

from tensorkiln.errors import DataLossError
from tensorkiln.frontends.keras.files.hdf5 import Hdf5File

# The states of random generators, which some versions store as if they were weights.
_RANDOM_STATE = re.compile(r"(^|/)(StateVar|seed_generator_state)(_\d+)?(:\d+)?$")


def location(path: str) -> str:
    """Gives one spelling to a layer's place in an archive, whichever version and system wrote it."""
    parts = (part.lstrip("_") for part in re.split(r"[\\/]", path))
    return "/".join("layers" if x in ("layer_checkpoint_dependencies", "pipeline_layers") else x for x in parts if x)


def legacy_root(file: Hdf5File) -> str | None:
    """Finds the group that lists the layers in an .h5 file. Returns None if the file has an archive's layout."""
    return next((group for group in ("model_weights", "") if file.texts(group, "layer_names") is not None), None)


def by_layer_name(file: Hdf5File, root: str) -> dict[str, list[str]]:
    """Lists the datasets of each of the model's own layers that has any. A nested model is one layer."""
    found = {}
    for layer in file.texts(root, "layer_names") or ():
        group = _joined(root, layer)
        names = [name for name in file.texts(group, "weight_names") or () if not _RANDOM_STATE.search(name)]
        for name in names:
            if _joined(group, name) not in file.paths:
                raise DataLossError(f"the weight {name!r} of the layer {layer!r} is missing")
        if names:
            found[layer] = [_joined(group, name) for name in names]
    return found


def _joined(*parts: str) -> str:
    return "/".join(name for part in parts for name in part.split("/") if name)


def by_location(file: Hdf5File) -> dict[str, dict[str, str]]:
    """Lists the datasets of each layer that has any, by their keys, which are mostly numbers."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for path in file.paths:
        owner, marker, key = path.rpartition("/vars/")
        if marker:
            found[location(owner)][key] = path
    return found
