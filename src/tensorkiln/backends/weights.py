"""Prepares weights, and shares each prepared array between the programs that need it."""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import COMPLEX, F32, STRING, U8, Array, real_part
from tensorkiln.hlo import Computation, TensorType, evaluate
from tensorkiln.hlo.ir import Parameter, Reshape, Value, post_order
from tensorkiln.hlo.primitives import Concatenate, Dot
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.sizes import round_up
from tensorkiln.support import deadlines
from tensorkiln.support.buffers import ALIGNMENT, aligned_empty
from tensorkiln.support.helper_threads import map_with_helpers
from tensorkiln.support.target import flushing_denormals

_BYTES_WORTH_A_THREAD = 4 << 20
_SERIAL_BLAS_PRODUCTS, _LEAST_STRIP = 1 << 18, 256


class Recipe(NamedTuple):
    """Makes one array from some of a program's weights."""

    computation: Computation | None  # None for a weight that is used as it is
    digest: str  # equal for equal computations
    sources: tuple[int, ...]  # the positions of the weights that it takes


def _empty_together(types: Sequence[TensorType]) -> list[Array]:
    """Arrays in one allocation. NumPy asks for huge pages for a large one, which spares the TLB."""
    starts = [0, *itertools.accumulate(round_up(int(type.nbytes), ALIGNMENT) for type in types)]
    block = aligned_empty((starts[-1],), U8)
    return [
        np.empty(type.shape, STRING) if type.dtype == STRING else np.ndarray(type.shape, type.dtype, block, start)
        for type, start in zip(types, starts)
    ]


def recipes_of(computation: Computation) -> list[Recipe]:
    """One for each result. Each is computed by itself, so that few intermediate copies exist at once."""
    position, recipes = {x: i for i, x in enumerate(computation.parameters)}, []
    distinct: dict[str, Computation] = {}  # The layers of a network have few.
    for result in computation.results:
        sources = [x for x in post_order([result]) if isinstance(x, Parameter)]
        positions, own = tuple(position[x] for x in sources), Computation(sources, [result])
        digest = hashlib.sha256(to_text(own).encode()).hexdigest()
        recipes.append(Recipe(None if result in position else distinct.setdefault(digest, own), digest, positions))
    return recipes


def _as_real(weight: Array) -> Array:
    """Recipes are made after complex tensors have become real ones with a last axis of 2."""
    return weight[..., None].view(real_part(weight.dtype)) if weight.dtype in COMPLEX else weight


def _multiply(left: Array, right: Array, destination: Array) -> None:
    """Goes in strips that BLAS takes on one thread. Its own threads would spin through the first calls."""
    width = max(_SERIAL_BLAS_PRODUCTS // max(left.size, 1), _LEAST_STRIP)
    for start in range(0, right.shape[-1], width):
        np.matmul(left, right[..., start : start + width], out=destination[..., start : start + width])


def _fill(destination: Array, recipe: Computation, sources: Sequence[Array]) -> None:
    """Where it can, the last step writes straight to `destination`: fresh memory costs more than the arithmetic."""
    root: Value = recipe.results[0]
    while isinstance(root, Reshape):
        (root,) = root.operands
    destination = destination.reshape(root.shape)
    if isinstance(root, Concatenate):
        np.concatenate(evaluate(Computation(recipe.parameters, root.operands), sources), root.axis, destination)
    elif isinstance(root, Dot) and root.dtype == F32:
        left, right = evaluate(Computation(recipe.parameters, root.operands), sources)
        with flushing_denormals(), np.errstate(all="ignore"):
            _multiply(left, right, destination)
    else:
        (destination[...],) = evaluate(Computation(recipe.parameters, [root]), sources)


class PreparedWeights:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def prepare(
        self, recipes: Sequence[Recipe], weights: Sequence[Array], identities: Sequence[Hashable]
    ) -> list[Array]:
        keys = [(recipe.digest, *(identities[i] for i in recipe.sources)) for recipe in recipes]
        arrays: dict[Hashable, Array] = {}
        missing: dict[Hashable, tuple[Computation, list[Array]]] = {}
        for key, (computation, _, sources) in zip(keys, recipes):
            if computation is None:
                arrays[key] = weights[sources[0]]
            elif (array := self._arrays.get(key)) is not None:
                arrays[key] = array
            else:
                missing[key] = computation, [_as_real(weights[i]) for i in sources]

        fresh = _empty_together([recipe.results[0].tensor for recipe, _ in missing.values()])
        threads = min(self._threads, sum(x.nbytes for x in fresh) // _BYTES_WORTH_A_THREAD)
        with deadlines.until(None):  # Work that was cut short would be lost, and every later call would start over.
            map_with_helpers(
                lambda job: _fill(job[0], *job[1]), zip(fresh, missing.values()), threads if threads > 1 else 0
            )
        self._arrays.update(zip(missing, fresh))
        arrays.update(zip(missing, fresh))
        return [arrays[key] for key in keys]
