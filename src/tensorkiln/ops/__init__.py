"""What each TensorFlow op means. Every module here that is not shared plumbing holds one family of ops."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from tensorkiln.ops.registry import OPS, OpDef


@cache
def all_ops() -> Mapping[str, OpDef]:
    """The whole registry. Importing a family registers its ops."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return OPS


def lookup(name: str) -> OpDef | None:
    return all_ops().get(name)
