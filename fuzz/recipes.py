"""What a random trial is made from, and how a failing one is made small."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

Option = TypeVar("Option")

MAX_DEPTH = 2
_SIZE_LIMITS = (3000, 200, 33, 17, 5, 2)

# How deeply a step is nested, and its number in its block.
Place = tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    seed: int
    dropped: tuple[Place, ...] = ()
    replaced: tuple[Place, ...] = ()  # steps whose result gives way to a new input, which cuts off all before them
    size_limit: int | None = None  # of one axis


class Choices:
    """Each step draws from a generator of its own, so it stays much the same when others are dropped."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.random, self.depth = recipe, random.Random(recipe.seed), 0
        self.places: set[Place] = set()  # of the steps that were taken

    def int(self, low: int, high: int) -> int:
        return low + int(self.random.random() * (high - low + 1))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def choice(self, options: Sequence[Option]) -> Option:
        return options[self.int(0, len(options) - 1)]

    def shuffled(self, items: Sequence[Option]) -> list[Option]:
        return self.random.sample(items, len(items))

    def limited(self, size: int) -> int:
        return min(size, self.recipe.size_limit or size)

    def steps(self, counts: Sequence[int]) -> Iterator[bool]:
        """A turn for each step of a block, of which the outermost has one of `counts`.

        Says whether the step's result is to be replaced.
        """
        outer = self.random
        count = self.choice([0, 1, 1, 2, 3] if self.depth else counts)
        for number, seed in enumerate([outer.getrandbits(64) for _ in range(count)]):
            if (self.depth, number) not in self.recipe.dropped:
                self.random = random.Random(seed)
                self.places.add((self.depth, number))
                yield (self.depth, number) in self.recipe.replaced
        self.random = outer


def shrink(recipe: Recipe, fails: Callable[[Recipe], bool], places: Callable[[Recipe], set[Place]]) -> Recipe:
    """A recipe that still fails, with as few steps and as short axes as can be found one change at a time."""
    tried: set[Place] = set()
    while left := places(recipe) - tried:
        tried.add(place := min(left, key=lambda place: (place[0], -place[1])))
        dropped = replace(recipe, dropped=(*recipe.dropped, place))
        replaced = replace(recipe, replaced=(*recipe.replaced, place))
        recipe = next(filter(fails, (dropped, replaced)), recipe)
    return next(filter(fails, (replace(recipe, size_limit=limit) for limit in reversed(_SIZE_LIMITS))), recipe)
