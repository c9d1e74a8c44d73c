"""Measures TensorFlow's error and ours against float64, for each output and in proportion to its terms."""

from pathlib import Path

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.graphs.running import Evaluator, calls_of, from_tensorflow, from_tensorkiln, write_reproducer
from fuzz.hunting import Outcome, difference
from fuzz.recipes import Place, Recipe
from fuzz.rounding.problems import RoundingGraph

_TIMES_TENSORFLOWS_ERROR = 10
# Of the output itself, since TensorFlow may be exact by luck. A block of 256 equal terms can be this far off.
_ULPS = 32
_F32 = np.finfo(np.float32)


@np.errstate(all="ignore")
def excess(found: np.ndarray, theirs: np.ndarray, exact: np.ndarray, terms: np.ndarray) -> str | None:
    """Says where our error is not of the order of TensorFlow's, or where we do not share its NaNs and infinities."""
    is_finite = np.isfinite(theirs)
    if found.shape != theirs.shape or (np.isfinite(found) != is_finite).any():
        return difference(found, theirs, np.where(is_finite, np.finfo(np.float64).max, 0))
    shares = np.abs(theirs - exact) / terms
    their_share = shares[np.isfinite(shares)].max(initial=0)
    allowed = _TIMES_TENSORFLOWS_ERROR * their_share * terms + _ULPS * _F32.eps * np.abs(exact) + _F32.tiny
    text = difference(found.astype(np.float64), np.where(is_finite, exact, theirs), np.where(is_finite, allowed, 0))
    our_shares = np.abs(found - exact) / terms
    our_share = our_shares[is_finite & ~np.isnan(our_shares)].max(initial=0)
    return text and f"{text}; the worst error is {our_share:.2g} of its terms, and TensorFlow's {their_share:.2g}"


def trial(recipe: Recipe) -> Outcome:
    graph, settings = RoundingGraph(recipe), Settings.draw(recipe.seed)
    calls, native = calls_of(graph)[:1], CheckedBackend(settings)
    ((expected,),) = from_tensorflow(graph, calls, also=graph.references)
    runs = {"the evaluator": {"backend": Evaluator()}, "native code": {"backend": native}}
    if graph.chance(0.3):
        runs["OpenCL"] = {"device": "opencl"}
    for name, options in runs.items():
        (found,) = from_tensorkiln(graph, calls, **options)
        if text := found if isinstance(found, str) else excess(*found, *expected):
            return Outcome(f"{name}: {text} ({graph.names}, {settings})")
    return Outcome(None, [*native.labels, *graph.names, *(f"in {name}" for name in runs)])


def places(recipe: Recipe) -> set[Place]:
    """There are no steps to drop, so only the sizes shrink."""
    return set()


def save(recipe: Recipe, folder: Path) -> None:
    write_reproducer(RoundingGraph(recipe), folder)
