"""Prints text that may come from a model, which must never act on the terminal."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Sequence
from typing import TextIO

from tensorkiln.errors import escaped


def show(line: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    print(escaped(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def show_table(title: str, rows: Iterable[Sequence[str]], numeric: Container[int] = ()) -> None:
    """Prints a title and aligned columns, or nothing if there are no rows. `numeric` columns align at the right."""
    cells = [list(map(escaped, row)) for row in rows]
    if cells:
        widths = [min(max(map(len, column)), 80) for column in zip(*cells)]
        aligners = [str.rjust if column in numeric else str.ljust for column in range(len(widths))]
        show()
        show(title)
        for row in cells:
            show("  " + "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths)).rstrip())


def abridged(names: Sequence[str], most: int) -> str:
    """Joins the first `most` names, and counts the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
