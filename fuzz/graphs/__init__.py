"""Random TensorFlow graphs: native code and the evaluator must give TensorFlow's answers."""

from collections.abc import Iterator

from fuzz.hunting import hunt

SEEDS = range(20_000)


def run(seeds: range) -> Iterator[str]:
    return hunt("fuzz.graphs.trial", seeds)
