"""Checks the arguments of the public functions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from types import UnionType
from typing import TypeVar

from tensorkiln.errors import InvalidArgumentError

PathLike = str | os.PathLike[str]
Value = TypeVar("Value")


def parse_tags(tags: str | Iterable[str] | None) -> list[str] | None:
    if tags is None or isinstance(tags, str):
        return None if tags is None else [tag.strip() for tag in tags.split(",")]
    return [checked_option("a tag", tag, str, "a string") for tag in checked_option("tags", tags, Iterable, "strings")]


def wrong_type(name: str, value: object, needed: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {needed}, but is a {type(value).__name__}")


def checked_option(name: str, value: Value, kind: type | UnionType, needed: str) -> Value:
    if not isinstance(value, kind):
        raise wrong_type(name, value, needed)
    return value


def checked_path(name: str, value: PathLike) -> Path:
    if not (text := os.fsdecode(checked_option(name, value, str | bytes | os.PathLike, "a path"))):
        raise InvalidArgumentError(f"{name} is empty")
    return Path(text)


def checked_count(name: str, value: object) -> int | None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 1):
        raise InvalidArgumentError(f"{name} is {value!r}, but must be None or a positive integer")
    return None if value is None else int(value)
