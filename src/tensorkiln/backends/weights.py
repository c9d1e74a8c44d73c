"""Prepares weights, and shares each prepared array between the programs that need it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

from tensorkiln.backends.memory import aligned
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Computation, Opcode, evaluate
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.printer import to_text


class PreparedWeights:
    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def prepare(self, recipe: Computation, weights: Sequence[Array], identities: Sequence[Hashable]) -> list[Array]:
        """The results of `recipe`, made one at a time so that few intermediate copies exist at once."""
        position = {parameter: i for i, parameter in enumerate(recipe.parameters)}
        prepared = []
        for result in recipe.results:
            if result in position:
                prepared.append(weights[position[result]])
                continue
            sources = [x for x in post_order([result]) if x.opcode is Opcode.PARAMETER]
            part = Computation(sources, [result])
            key = (to_text(part), *(identities[position[x]] for x in sources))
            array = self._arrays.get(key)
            if array is None:
                array = self._arrays[key] = aligned(evaluate(part, [weights[position[x]] for x in sources])[0])
            prepared.append(array)
        return prepared
