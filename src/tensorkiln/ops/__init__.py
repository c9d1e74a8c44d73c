"""What each TensorFlow op means. Each package here is one family of ops, and the modules beside them are shared.

Importing a module registers its ops. A model needs few of them, so `index.txt` tells which to import for an op.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorkiln.ops.registry import OpDef

INDEX = Path(__file__).with_name("index.txt")


@cache
def _modules() -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for module, *names in map(str.split, INDEX.read_text("utf-8").splitlines()):
        for name in names:
            modules.setdefault(name, []).append(module)
    return modules


@cache
def _registered() -> dict[str, OpDef]:
    from tensorkiln.ops.registry import OPS  # A warm start looks up no op.

    return OPS


@cache
def _imported(name: str) -> OpDef:
    for module in _modules()[name]:
        importlib.import_module(f"{__name__}.{module}")
    return _registered()[name]


def lookup(name: str) -> OpDef | None:
    return _imported(name) if name in _modules() else _registered().get(name)


def definition(name: str) -> OpDef:
    """Returns the definition of an op that is known to be supported."""
    found = lookup(name)
    assert found, name
    return found


@cache
def all_ops() -> Mapping[str, OpDef]:
    """Imports every module, whatever the index says, and returns the whole registry."""
    import pkgutil

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return _registered()
