"""Runs one random program in the evaluator and as native code, and compares the results and the refs."""

from pathlib import Path

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.hunting import Outcome, difference
from fuzz.programs.builder import Program
from fuzz.recipes import Place, Recipe
from tensorkiln import hlo
from tensorkiln.hlo.printer import to_text


def trial(recipe: Recipe) -> Outcome:
    program, settings = Program(recipe), Settings.draw(recipe.seed)
    backend, ours, theirs = CheckedBackend(settings), program.arguments(), program.arguments()
    weights = [x for x, parameter in zip(ours, program.parameters) if parameter.attrs.get("weight")]
    others = [x for x, parameter in zip(ours, program.parameters) if not parameter.attrs.get("weight")]
    found = backend.compile(program.computation).bind(weights, range(len(weights)))(others, None)
    expected = hlo.evaluate(program.computation, theirs)
    for number, (x, wanted) in enumerate(zip([*found, *ours], [*expected, *theirs], strict=True)):
        if text := difference(x, np.asarray(wanted)):
            return Outcome(f"array {number}: {text} ({settings})")
    return Outcome(None, [*backend.labels])


def places(recipe: Recipe) -> set[Place]:
    return Program(recipe).places


def save(recipe: Recipe, folder: Path) -> None:
    program = Program(recipe)
    (folder / "program.hlo").write_text(to_text(program.computation))
    np.savez(folder / "arguments.npz", *program.arguments())
