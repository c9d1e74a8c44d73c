"""Prepares weights, and shares each prepared array between the programs that need it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorkiln.dtypes import U8, Array
from tensorkiln.formats.tensors import aligned_empty
from tensorkiln.hlo import Computation, Opcode, TensorType, evaluate
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.printer import to_text
from tensorkiln.kernels.arena import aligned

_BYTES_WORTH_A_THREAD = 4 << 20


def _empty_together(types: Sequence[TensorType]) -> list[Array]:
    """Arrays in one allocation. NumPy asks for huge pages for a large one, which spares the TLB."""
    starts = [0, *itertools.accumulate(aligned(type.nbytes) for type in types)]
    block = aligned_empty((starts[-1],), U8)
    return [np.ndarray(type.shape, type.dtype, block, start) for type, start in zip(types, starts)]


class PreparedWeights:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def prepare(self, recipe: Computation, weights: Sequence[Array], identities: Sequence[Hashable]) -> list[Array]:
        """The results of `recipe`. Each is computed by itself, so that few intermediate copies exist at once."""
        arrays, identity = dict(zip(recipe.parameters, weights)), dict(zip(recipe.parameters, identities))
        missing: dict[Hashable, Computation] = {}
        for result in dict.fromkeys(x for x in recipe.results if x not in arrays):
            part = Computation([x for x in post_order([result]) if x.opcode is Opcode.PARAMETER], [result])
            identity[result] = key = (to_text(part), *(identity[x] for x in part.parameters))
            if (array := self._arrays.get(key)) is None:
                missing[key] = part
            else:
                arrays[result] = array

        def fill(part: Computation, destination: Array) -> None:
            (destination[...],) = evaluate(part, [arrays[x] for x in part.parameters])

        fresh = _empty_together([part.results[0].type for part in missing.values()])
        if (threads := min(self._threads, sum(x.nbytes for x in fresh) // _BYTES_WORTH_A_THREAD)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, missing.values(), fresh))
        else:
            list(map(fill, missing.values(), fresh))
        made = dict(zip(missing, fresh))
        self._arrays.update(made)
        return [arrays[x] if x in arrays else made[identity[x]] for x in recipe.results]
