"""Runs one random program in the evaluator and as native code, at several sizes, and compares results and refs."""

from itertools import compress
from pathlib import Path

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.hunting import Outcome, difference
from fuzz.programs.builder import Program
from fuzz.recipes import Place, Recipe
from tensorkiln import hlo
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.specialization import specialize


def program_of(recipe: Recipe) -> Program:
    return Program(recipe, is_open=recipe.seed % 3 > 0)


def trial(recipe: Recipe) -> Outcome:
    program, settings = program_of(recipe), Settings.draw(recipe.seed)
    backend, computation = CheckedBackend(settings), program.computation
    module = backend.compile(computation)
    is_weight = [x in computation.weights for x in computation.parameters]
    weights = list(compress(program.arguments(), is_weight))
    executable = module.bind(weights, range(len(weights)))
    for sizes in program.calls():
        ours, theirs = program.arguments(sizes), program.arguments(sizes)
        found = executable([x for x, is_bound in zip(ours, is_weight) if not is_bound], None, sizes)
        expected = hlo.evaluate(specialize(computation, sizes), theirs)
        for number, (x, wanted) in enumerate(zip([*found, *ours], [*expected, *theirs], strict=True)):
            if text := difference(x, np.asarray(wanted)):
                return Outcome(f"array {number} at the sizes {sizes}: {text} ({settings})")
    return Outcome(None, [*backend.labels])


def places(recipe: Recipe) -> set[Place]:
    return program_of(recipe).places


def save(recipe: Recipe, folder: Path) -> None:
    program = program_of(recipe)
    (folder / "program.hlo").write_text(to_text(program.computation))
    for sizes in program.calls():
        np.savez(folder / "_".join(["arguments", *map(str, sizes)]), *program.arguments(sizes))
