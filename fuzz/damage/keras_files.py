"""Damage to a Keras model's architecture that leaves its JSON valid, so that it reaches the layers."""

import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import h5py

from fuzz.damage.trials import Model

SUFFIXES = (".keras", ".h5")
_VALUES = (
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    7,
    1 << 31,
    1 << 70,
    0.5,
    float("nan"),
    "",
    "same",
    "int32",
    [],
    [[]],
    {},
    [0, 0],
)


def _places(value: object, path: str) -> Iterator[tuple[dict | list, object, str]]:
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        if not str(key).endswith(("initializer", "regularizer", "constraint")):  # Nothing reads them.
            yield value, key, f"{path}/{key}"
            yield from _places(value[key], f"{path}/{key}")


def _edited(text: str | bytes, chance: Random) -> tuple[str, str]:
    places = list(_places(architecture := json.loads(text), ""))
    owner, key, path = chance.choice(places)
    if (roll := chance.random()) < 0.2:
        del owner[key]
        return json.dumps(architecture), f"no {path}"
    other, other_key, _ = chance.choice(places)
    owner[key] = json.loads(json.dumps(other[other_key] if roll < 0.5 else chance.choice(_VALUES)))
    return json.dumps(architecture), f"{path} = {str(owner[key])[:80]}"


def edited(model: Model, chance: Random) -> tuple[Model, str]:
    """The copy, and what was done to it."""
    original, copy = model.files[model.entry], io.BytesIO()
    if model.entry.endswith(".h5"):
        with h5py.File(copy := io.BytesIO(original), "a") as file:
            file.attrs["model_config"], damage = _edited(file.attrs["model_config"], chance)
    else:
        with zipfile.ZipFile(io.BytesIO(original)) as old, zipfile.ZipFile(copy, "w") as new:
            text, damage = _edited(old.read("config.json"), chance)
            for name in old.namelist():
                new.writestr(name, text if name == "config.json" else old.read(name))
    return replace(model, files={**model.files, model.entry: copy.getvalue()}), damage
