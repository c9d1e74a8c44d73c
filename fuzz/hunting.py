"""Runs the trials of a generator of random programs, and shrinks those that fail.

A generator is a module with `trial(recipe) -> Outcome`, `places(recipe)`, which says what steps there are to drop, and
`save(recipe, folder)`, which writes a reproducer.
"""

import importlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fuzz.isolation import Crash, isolated
from fuzz.recipes import Place, Recipe, shrink
from tensorkiln import dtypes

_SEEDS_BETWEEN_REPORTS = 100


@dataclass(frozen=True)
class Outcome:
    fault: str | None
    labels: Sequence[str] = ()  # what the trial counts for


def difference(found: np.ndarray, expected: np.ndarray, leeway: np.ndarray | None = None) -> str | None:
    """Says how two arrays differ, if they do. All NaNs are alike, and so are both zeros and the denormals."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{list(found.shape)} should be {expected.dtype}{list(expected.shape)}"
    is_right = found == expected
    if expected.dtype in dtypes.INEXACT:
        is_right |= np.isnan(found) & np.isnan(expected)
    if expected.dtype in dtypes.FLOATS - {dtypes.F16}:
        # Whether TensorFlow's maximum, say, passes a denormal on or flushes it depends on the element's position.
        tiny = dtypes.finfo(expected.dtype).tiny
        is_right |= (np.abs(found) < tiny) & (np.abs(expected) < tiny)
    if leeway is not None:
        is_right |= np.isinf(leeway) | (np.abs(found.astype(np.float64) - expected.astype(np.float64)) <= leeway)
    if is_right.all():
        return None
    at = tuple(np.argwhere(~is_right)[0].tolist())
    allowed = "" if leeway is None else f" within {leeway[at]:.2g}"
    return (
        f"{np.count_nonzero(~is_right)} elements of {found.dtype}{list(found.shape)} differ; "
        f"{found[at]} at {list(at)} should be {expected[at]}{allowed}"
    )


def _job(generator: str, job: tuple) -> object:
    name, *arguments = job
    return getattr(importlib.import_module(generator), name)(*arguments)


def _fault(result: Outcome | Crash) -> str | None:
    return result.description if isinstance(result, Crash) else result.fault


def hunt(generator: str, seeds: range) -> Iterator[str]:
    """Prints running totals, so that a run that is cut short can be counted and resumed."""
    waiting: list[tuple] = []
    # One worker serves the trials and the shrinking alike, since TensorFlow takes long to import.
    results = isolated(partial(_job, generator), iter(waiting.pop, None))

    def ask(*job):
        waiting.append(job)
        return next(results)[1]

    def places(recipe: Recipe) -> set[Place]:
        return set() if isinstance(found := ask("places", recipe), Crash) else found

    counts: Counter[str] = Counter()
    with closing(results):
        for done, seed in enumerate(seeds, 1):
            result = ask("trial", Recipe(seed))
            if fault := _fault(result):
                small = shrink(Recipe(seed), lambda recipe: bool(_fault(ask("trial", recipe))), places)
                ask("save", small, folder := Path(tempfile.mkdtemp(prefix=f"tensorkiln-seed-{seed}-")))
                yield f"seed {seed}: {fault}\n  shrunk to {small}, in {folder}: {_fault(ask('trial', small))}"
            counts.update(["faulty"] if fault else result.labels)
            if done % _SEEDS_BETWEEN_REPORTS == 0 or done == len(seeds):
                totals = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
                print(f"seeds {seeds.start}:{seed + 1}: {totals}", flush=True)
