"""Damage to the bytes of any of a model's files, as a bad disk or an interrupted copy does it."""

from dataclasses import replace
from random import Random

from fuzz.damage.trials import Model


def has_checksums(name: str) -> bool:
    return name.endswith((".index", ".ckpt", ".keras")) or ".data-" in name


def damaged(model: Model, chance: Random) -> tuple[Model, str, str]:
    """The copy, the name of its damaged file, and what was done."""
    name = chance.choice(sorted(name for name, content in model.files.items() if content))
    files, data = dict(model.files), bytearray(model.files[name])
    start = chance.randrange(len(data))
    part = slice(start, start + chance.choice([1, 2, 8, 64]))
    kind = chance.choice(["cut", "flipped", "flipped", "zeroed", "overwritten", "dropped", "repeated", "missing"])
    match kind:
        case "cut":
            del data[start:]
        case "flipped":
            data[start] ^= 1 << chance.randrange(8)
        case "zeroed":
            data[part] = bytes(len(data[part]))
        case "overwritten":
            data[part] = chance.randbytes(len(data[part]))
        case "dropped":
            del data[part]
        case "repeated":
            data[part] *= 2
    files[name] = bytes(data)
    if kind == "missing":
        del files[name]
    return replace(model, files=files), name, f"{name} {kind} at byte {start}"
