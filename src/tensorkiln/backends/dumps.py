"""Writes each stage of a compilation to the folder that --xla_dump_to names."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from tensorkiln.hlo import Computation
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import files

_programs = itertools.count()


class Dumps:
    """The files of one program. Their names hold only numbers and our own words, never a name from the model."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._prefix = f"program_{os.getpid()}_{next(_programs):04}"
        self._stages = itertools.count()

    def write(self, name: str, text: Callable[[], str]) -> None:
        if self._folder is None:
            return
        with files.accessing(self._folder, "write dumps to"):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._prefix}.{name}").write_text(text(), "utf-8")

    def hlo(self, stage: str, computation: Computation) -> None:
        self.write(f"{next(self._stages):02}.{stage}.hlo", lambda: to_text(computation, origins=True))
