"""Runs in the evaluator what no backend takes, such as tensors of variants, and what runs only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial

import numpy as np

from tensorkiln import hlo
from tensorkiln.backends.base import Executable, SizeValues
from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.hlo.ir import Constant, Parameter
from tensorkiln.hlo.sizes import covering, is_late, value_of
from tensorkiln.hlo.specialization import specialize
from tensorkiln.support import memory

_BYTES_WORTH_A_CHECK = 1 << 20
_KEPT_SHAPES = 64


class EvaluatedModule:
    cache_key: str | None = None

    def __init__(self, computation: Computation, memory_limit: int | None) -> None:
        self.specialized = lru_cache(_KEPT_SHAPES)(partial(specialize, computation))
        made = [
            x for x in computation.walk() if isinstance(x.type, TensorType) and not isinstance(x, Parameter | Constant)
        ]
        self._largest_bytes, self._memory_limit = (
            covering(x.nbytes for x in made if not is_late(x.nbytes)),
            memory_limit,
        )
        self._result_bytes = sum(
            x.nbytes for x in computation.results if isinstance(x.type, TensorType) and not is_late(x.nbytes)
        )

    def bind(self, weights: Sequence[Tensor], identities: Sequence[Hashable]) -> Executable:
        """The weights must be the computation's last parameters."""
        return _Bound(self, weights)

    def require_memory(self, sizes: SizeValues) -> None:
        if (result_bytes := value_of(self._result_bytes, sizes)) >= _BYTES_WORTH_A_CHECK:
            memory.require(result_bytes)
        if self._memory_limit and (largest := value_of(self._largest_bytes, sizes)) > self._memory_limit:
            raise memory.limit_exceeded(largest, self._memory_limit)


class _Bound(Executable):
    def __init__(self, module: EvaluatedModule, weights: Sequence[Tensor]) -> None:
        self._module, self._weights = module, list(map(on_host, weights))

    def __call__(self, arguments: Sequence[Tensor], deadline: float | None, sizes: SizeValues = ()) -> list[Tensor]:
        self._module.require_memory(sizes)
        results = hlo.evaluate(self._module.specialized(sizes), [*map(on_host, arguments), *self._weights], deadline)
        return [np.array(result, order="C") for result in results]
