"""Loads and runs one damaged copy. This is all that the child process imports."""

import contextlib
import io
import resource
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln
from tensorkiln import errors
from tensorkiln.cli.export import export
from tensorkiln.cli.inspect import inspect

_TIMEOUT = 2.0  # Damage makes many a loop endless.
_MEMORY_LIMIT = 64 << 20
_ADDRESS_SPACE = 6 << 30  # So that a copy that gets round the limit cannot exhaust the machine.


@dataclass(frozen=True)
class Model:
    name: str
    files: Mapping[str, bytes]
    entry: str  # the file that holds the graph
    steps: Sequence[Sequence[str] | str]  # each the fetches of a run, or a signature's name
    feeds: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Copy:
    seed: int
    use: str  # an engine, "inspect" or "export"
    model: Model
    damage: str
    answers_as: Model | None = None  # the original, where the damage must not change an answer


def answers(model: Model, use: str) -> object:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for name, content in model.files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        if use == "inspect":
            return _inspect(model, Path(folder))
        return _export(model, Path(folder)) if use == "export" else _run(model, Path(folder), use)


def _inspect(model: Model, folder: Path) -> None:
    inspect(folder / model.entry, html=folder / "page.html")


def _export(model: Model, folder: Path) -> bytes:
    step = model.steps[-1]
    wanted = {"signature": step} if isinstance(step, str) else {"fetches": step}
    shapes = [f"{name}={list(np.shape(x))}" for name, x in model.feeds.items()]
    export(folder / model.entry, "model", folder / "exported", shapes, **wanted)
    return (folder / "exported" / "model.weights").read_bytes()


def _run(model: Model, folder: Path, engine: str) -> list[Any]:
    with tensorkiln.load(folder / model.entry, engine=engine, memory_limit=_MEMORY_LIMIT) as loaded:
        results = [
            loaded.signatures[step].run(model.feeds, _TIMEOUT)
            if isinstance(step, str)
            else loaded.run(step, model.feeds, _TIMEOUT)
            for step in model.steps
        ]
        if loaded.variables:
            loaded.save_checkpoint(folder / "saved")
        # A variable may hold an asset's path, which differs from one copy to the next.
        return [results, {name: x for name, x in loaded.variables.items() if str(folder) not in str(x)}]


def attempt(copy: Copy) -> str:
    """Returns "ran" or the error's class. Whatever this raises is a fault."""
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    try:
        found = answers(copy.model, copy.use)
    except errors.OpError as error:
        # The interface wraps any other exception, but that says nothing of what is wrong with the model.
        is_placed = error.node_name is not None or "'" in str(error) or str(error).startswith("the request ")
        if error.__cause__ is not None or not is_placed:
            raise
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in errors.__all__)
    if copy.answers_as:
        np.testing.assert_equal(found, answers(copy.answers_as, copy.use))
    return "ran"
