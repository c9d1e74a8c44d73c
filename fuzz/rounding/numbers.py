"""Numbers that are hard to sum. A `Draw` takes a NumPy generator and a shape whose last axis has the channels."""

from collections.abc import Callable, Sequence

import numpy as np

from fuzz.recipes import Choices

Draw = Callable[[np.random.Generator, Sequence[int]], np.ndarray]


def normal(mean: float = 0, deviation: float = 1) -> Draw:
    return lambda generator, shape: generator.normal(mean, deviation, shape)


def near(value: float) -> Draw:
    return lambda generator, shape: value * generator.uniform(0.5, 1.5, shape)


def equal(value: float) -> Draw:
    """A running sum rounds these the same way again and again."""
    return lambda generator, shape: np.full(shape, value)


def marked(draw: Draw, mark: float) -> Draw:
    """One pixel or one element holds the mark for missing data."""

    def with_mark(generator: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
        values, at = draw(generator, shape), tuple(generator.integers(0, shape))
        values[at[:-1] if len(at) > 1 and generator.random() < 0.5 else at] = mark
        return values

    return with_mark


def uneven(draw: Draw, axis: int) -> Draw:
    """Runs of four along an axis have magnitudes of their own, and some are zero."""

    def scaled(generator: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
        values = np.moveaxis(draw(generator, shape), axis % len(shape), -1)
        scales = generator.choice([0, 1e-6, 1e-2, 1, 1, 1e3, 1e8], values.shape[-1]).repeat(4)
        return np.moveaxis(values * scales[: values.shape[-1]], -1, axis % len(shape))

    return scaled


def data(choose: Choices) -> Draw:
    plain = choose.choice([normal(), normal(), near(1), normal(choose.choice([100, 1e4]))])
    mark = choose.choice([-9999, -9999, 300, 1e6, 1e20, np.inf, np.nan])
    same = equal(choose.choice([1, 0.1, 1 / 3]))
    return choose.choice(
        [plain, plain, same, marked(plain, mark), marked(plain, mark), uneven(plain, choose.int(0, 3))]
    )


def factors(choose: Choices) -> Draw:
    return choose.choice([normal(0, 0.1), normal(0, 0.1), near(0.1), equal(0.1), uneven(normal(), choose.int(0, 3))])
