"""Random HLO programs, with forms that no TensorFlow op lowers to: native code must give the evaluator's answers."""

from collections.abc import Iterator

from fuzz.hunting import hunt

SEEDS = range(20_000)


def run(seeds: range) -> Iterator[str]:
    return hunt("fuzz.programs.trial", seeds)
