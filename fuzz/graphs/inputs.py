"""The numbers in a random graph, which decide how its answers can be judged."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np
from support.differential import extremes

from tensorkiln import dtypes


class Numbers(Enum):
    WHOLE = auto()  # and small, so that sums are exact in any order: answers must be equal
    EXTREME = auto()  # any bits, and only ops that IEEE 754 rounds in one way: answers must be equal
    ROUNDED = auto()  # ordinary fractions, and only continuous ops: answers may differ as far as rounding explains


def epsilon(dtype: type) -> float:
    return float(dtypes.finfo(np.dtype(dtype)).eps)


def elements(numbers: Numbers, dtype: type, share_not_finite: float, scale: float = 1) -> Callable:
    """A function from a NumPy generator and a shape to an array."""
    dtype = np.dtype(dtype)

    def draw(generator: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
        if dtype == dtypes.BOOL:
            return generator.random(shape) < 0.5
        if dtype in dtypes.COMPLEX:
            return generator.integers(-3, 4, shape) + 1j * generator.integers(-3, 4, shape)
        if numbers is Numbers.EXTREME:
            return _extreme(generator, shape, dtype)
        if dtype in dtypes.INTEGERS:
            return generator.integers(-9 * (dtype in dtypes.SIGNED), 10, shape)
        values = generator.integers(-3, 4, shape) if numbers is Numbers.WHOLE else generator.normal(0, scale, shape)
        if not share_not_finite:
            return values
        odd = generator.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(generator.random(shape) < share_not_finite, odd, values)

    return draw


def _extreme(generator: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    count = int(np.prod(shape))
    special = extremes(dtype)
    if dtype in dtypes.FLOATS:
        special = np.append(special, np.array([1, 77], dtypes.unsigned(dtype)).view(dtype))  # denormals
    kinds = [
        np.frombuffer(generator.bytes(count * dtype.itemsize), dtype),
        generator.choice(special, count),
        generator.normal(0, 30, count).astype(dtype if dtype in dtypes.FLOATS else np.int64).astype(dtype),
    ]
    return np.stack(kinds)[generator.integers(0, len(kinds), count), np.arange(count)].reshape(shape)
