"""Reads a value that was typed as text, in the light of the dtype and rank that are needed."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress

from tensorkiln.support.records import dataclass

_PARSERS: tuple[Callable[[str], object], ...] = (json.loads, ast.literal_eval, int, float)
# An item of a list: a quoted string, or else a bare one, which reaches to the next comma or bracket.
_ITEM = re.compile(r"""b?"(?:\\.|[^"\\])*"|b?'(?:\\.|[^'\\])*'|(?P<bare>[^\s,\[\]](?:[^,\[\]]*[^\s,\[\]])?)""")


@dataclass(frozen=True)
class Literal:
    text: str

    def value(self) -> object:
        """Reads JSON or Python. Any other text stands for itself."""
        for parse in _PARSERS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(self.text)
        return self.text

    def strings(self, rank: int | None) -> object:
        """Reads a string or lists of strings, in which what looks like a number keeps its spelling."""
        value = self.value()
        if value != self.text and (isinstance(value, str | bytes) or (rank != 0 and _holds_only_strings(value))):
            return value
        if rank == 0 or not self.text.lstrip().startswith("["):
            return self.text
        bare = [item for item in _ITEM.findall(self.text) if item]
        if rank is None and any(Literal(item).value() == item for item in bare):  # such as "[CLS]"
            return self.text
        value = Literal(_ITEM.sub(_quoted, self.text)).value()
        return value if isinstance(value, list) else self.text


def _quoted(item: re.Match[str]) -> str:
    return json.dumps(item["bare"], ensure_ascii=False) if item["bare"] else item[0]


def _holds_only_strings(value: object) -> bool:
    return all(map(_holds_only_strings, value)) if isinstance(value, list | tuple) else isinstance(value, str | bytes)
