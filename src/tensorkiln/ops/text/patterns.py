"""Compiles regular expressions with RE2, as TensorFlow does, so that matching takes linear time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

from tensorkiln.errors import InvalidArgumentError


class Regex(Protocol):
    """A pattern that RE2 has compiled. Its matches behave as those of `re` do."""

    groups: int

    def search(self, text: bytes | memoryview, pos: int = 0) -> re.Match[bytes] | None: ...

    def fullmatch(self, text: bytes) -> re.Match[bytes] | None: ...

    def finditer(self, text: bytes) -> Iterator[re.Match[bytes]]: ...


@lru_cache(maxsize=256)
def compiled(pattern: bytes) -> Regex:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"the pattern {pattern!r} is invalid: {error}") from None
