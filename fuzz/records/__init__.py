"""Damaged Examples, CSV lines and numerals, parsed by native code between guard pages and by TensorFlow."""

from collections.abc import Iterator

from fuzz.isolation import Crash, isolated

SEEDS = range(2_000)


def _trial(seed: int) -> str | None:
    from fuzz.records.trial import trial  # Only the child needs TensorFlow.

    return trial(seed)


def run(seeds: range) -> Iterator[str]:
    for seed, result in isolated(_trial, seeds):
        if result:
            yield f"seed {seed}: {result.description if isinstance(result, Crash) else result}"
