"""Calls a random graph several times in TensorFlow, in the evaluator and as native code, and compares the answers."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from fuzz.checked_backend import CheckedBackend, Settings
from fuzz.graphs import arithmetic, control_flow, late_sizes, movement, networks, products, state  # noqa: F401
from fuzz.graphs.builder import ULPS, RandomGraph, tf
from fuzz.graphs.inputs import Numbers, epsilon
from fuzz.graphs.running import (
    Answer,
    Evaluator,
    calls_of,
    from_tensorflow,
    from_tensorkiln,
    is_refusal,
    write_reproducer,
)
from fuzz.hunting import Outcome, difference
from fuzz.recipes import Place, Recipe

_DISTURBED_RUNS = 3, 12  # the second number only if the first does not explain a difference


def _one_rounding(expected: np.ndarray) -> np.ndarray:
    """What one op may move the largest element by. Most results are that near, and need no disturbed runs."""
    largest = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    return np.full(expected.shape, ULPS * epsilon(expected.dtype) * largest)


def _leeway(expected: np.ndarray, disturbed: Sequence[np.ndarray]) -> np.ndarray:
    """Twice the furthest that a disturbance moved any element. One that it made or unmade finite is not judged."""
    expected, moved = np.asarray(expected, np.float64), np.array(disturbed, np.float64)
    distances = np.abs(moved - expected)
    is_unsettled = (np.isfinite(moved) != np.isfinite(expected)).any(0)
    return np.where(is_unsettled, np.inf, 2 * distances[np.isfinite(distances)].max(initial=0))


def _first_difference(found: Sequence[Answer], expected: Sequence[Answer], disturbed: Callable | None) -> str | None:
    for call, (ours, theirs) in enumerate(zip(found, expected)):
        if isinstance(ours, str) or isinstance(theirs, str):
            if str(ours).partition(":")[0] != str(theirs).partition(":")[0]:
                ours, theirs = (x if isinstance(x, str) else "results" for x in (ours, theirs))
                return f"call {call} gave {ours}, but TensorFlow gave {theirs}"
            continue
        for number, (x, wanted) in enumerate(zip(ours, map(np.asarray, theirs), strict=True)):
            text = difference(x, wanted)
            if text and disturbed and tf.as_dtype(wanted.dtype).is_floating:
                text = difference(x, wanted, _one_rounding(wanted))
                for runs in _DISTURBED_RUNS:
                    if text:
                        text = difference(x, wanted, _leeway(wanted, [it[call][number] for it in disturbed(runs)]))
            if text:
                return f"call {call}, result {number}: {text}"
    return None


@np.errstate(all="ignore")
def trial(recipe: Recipe) -> Outcome:
    graph, settings = RandomGraph(recipe), Settings.draw(recipe.seed)
    calls = calls_of(graph)
    try:
        (expected,) = from_tensorflow(graph, calls)
    except tf.errors.OpError as error:
        if not is_refusal(error):
            raise
        return Outcome(None, ["not run by TensorFlow"])
    twin = cache(lambda: RandomGraph(recipe, disturbed=True))
    disturbed = cache(lambda runs: from_tensorflow(twin(), calls, runs))
    # Sizes from data need open ones. Other graphs try the lowering for fixed shapes too.
    native, evaluator = CheckedBackend(settings), Evaluator(graph.has_late_sizes)
    for name, backend, count in (("the evaluator", evaluator, 1), ("native code", native, None)):
        found = from_tensorkiln(graph, calls[:count], backend)
        if text := _first_difference(found, expected, disturbed if graph.numbers is Numbers.ROUNDED else None):
            return Outcome(f"{name}: {text} ({graph.numbers.name.lower()} numbers, {graph.names}, {settings})")
    if not native.labels:
        return Outcome(None, ["left to the evaluator"])
    return Outcome(None, [*native.labels, f"{graph.numbers.name.lower()} numbers"])


def places(recipe: Recipe) -> set[Place]:
    return RandomGraph(recipe).places


def save(recipe: Recipe, folder: Path) -> None:
    write_reproducer(RandomGraph(recipe), folder)
