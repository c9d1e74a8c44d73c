"""Deep sums, large offsets and outliers: our error against float64 must be of the order of TensorFlow's."""

from collections.abc import Iterator

from fuzz.hunting import hunt

SEEDS = range(2_000)


def run(seeds: range) -> Iterator[str]:
    return hunt("fuzz.rounding.trial", seeds)
