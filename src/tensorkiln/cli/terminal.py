"""Prints text that may come from a model, which must never act on the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from tensorkiln.errors import escaped


def show(line: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    print(escaped(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def show_table(title: str, rows: Iterable[Sequence[str]]) -> None:
    """A titled section of aligned columns, or nothing if there are no rows."""
    cells = [list(map(escaped, row)) for row in rows]
    if cells:
        widths = [min(max(map(len, column)), 64) for column in zip(*cells)]
        show()
        show(title)
        for row in cells:
            show("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
