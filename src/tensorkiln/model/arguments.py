"""Checks the arguments of the public functions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from tensorkiln.errors import InvalidArgumentError

PathLike = str | os.PathLike[str]


def parse_tags(tags: str | Iterable[str] | None) -> list[str] | None:
    if tags is None or isinstance(tags, str):
        return None if tags is None else [tag.strip() for tag in tags.split(",")]
    return [checked_option("a tag", tag, str, "a string") for tag in checked_option("tags", tags, Iterable, "strings")]


def checked_option(name: str, value: Any, kind: Any, needed: str) -> Any:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be {needed}, but is a {type(value).__name__}")
    return value


def checked_path(name: str, value: PathLike) -> Path:
    if not (text := os.fsdecode(checked_option(name, value, str | bytes | os.PathLike, "a path"))):
        raise InvalidArgumentError(f"{name} is empty")
    return Path(text)


def checked_count(name: str, value: Any) -> int | None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise InvalidArgumentError(f"{name} is {value!r}, but must be None or a positive integer")
    return None if value is None else int(value)
