"""The GPU backend: one compiler and one set of kernels, with a dialect and a driver each for CUDA and OpenCL."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence
from functools import cache
from typing import cast

from tensorkiln import flags
from tensorkiln.backends.base import Backend, Executable, Module, SizeValues
from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.backends.gpu.compiler import translate
from tensorkiln.backends.gpu.driver import Driver, GpuArray
from tensorkiln.backends.gpu.execution import LoadedPlan, Workspace
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnavailableError
from tensorkiln.hlo import Computation, ListType
from tensorkiln.support import collector


@cache
def open_driver(kind: str, number: int) -> Driver:
    driver = _new_driver(kind, number)
    collector.pools.append(driver.return_free_memory)
    return driver


def _new_driver(kind: str, number: int) -> Driver:
    try:
        if kind == "cuda":
            from tensorkiln.backends.gpu.cuda import CudaDriver

            return CudaDriver(number)
        from tensorkiln.backends.gpu.opencl import OpenclDriver

        return OpenclDriver(number)
    except ImportError as error:
        message = f"the device {kind!r} needs a library that cannot be imported: {str(error).strip()}"
        raise UnavailableError(message, hint=f'pip install "tensorkiln[{kind}]"') from None


class _Prepared(list[GpuArray]):
    """A list that can be weakly referred to."""


class GpuBackend(Backend):
    takes_open_sizes = False

    def __init__(self, driver: Driver, memory_limit: int | None = None) -> None:
        self.driver, self.memory_limit, self.flags = driver, memory_limit, flags.current()
        self.has_f64 = driver.capabilities.has_f64
        self.idle: list[Workspace] = []
        # What the model's programs share: each weight that has been sent, and what has been prepared from weights.
        self.weights: weakref.WeakValueDictionary[Hashable, GpuArray] = weakref.WeakValueDictionary()
        self.prepared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> GpuModule:
        return GpuModule(self, computation, kept)

    def hold(self, array: Array) -> GpuArray:
        return self.driver.hold(array)


class GpuModule(Module):
    cache_key = None  # Only the drivers' own caches keep code.

    def __init__(self, backend: GpuBackend, computation: Computation, kept: Collection[int]) -> None:
        self._backend, driver = backend, backend.driver
        plan, self._preparation = translate(computation, driver.capabilities, driver.dialect, backend.flags)
        results = [x.element if isinstance(x.type, ListType) else x.tensor for x in computation.results]
        self._request = LoadedPlan(plan, driver, results, kept, backend.memory_limit)
        if self._preparation:
            made = self._preparation.results
            self._preparer = LoadedPlan(self._preparation.plan, driver, made, range(len(made)), None)

    def bind(self, weights: Sequence[Tensor], identities: Sequence[Hashable]) -> Executable:
        backend, request, preparation = self._backend, self._request, self._preparation

        def held(positions: Sequence[int]) -> list[GpuArray]:
            return [self._held(weights[i], identities[i]) for i in positions]

        prepared, raw = _Prepared(), held(preparation.raw if preparation else range(len(weights)))
        if preparation:
            key = preparation.text, *identities
            prepared = backend.prepared.get(key) or self._prepare(held(range(len(weights))))
            backend.prepared[key] = prepared
        return GpuExecutable(request, backend.idle, prepared, raw)

    def _prepare(self, weights: Sequence[GpuArray]) -> _Prepared:
        made = self._preparer.run(Workspace(), (), [x.block for x in weights], None)
        return _Prepared(cast(list[GpuArray], made))  # All its results are kept.

    def _held(self, weight: Tensor, identity: Hashable) -> GpuArray:
        if isinstance(weight, GpuArray):
            return weight
        held = self._backend.weights[identity] = self._backend.weights.get(identity) or self._backend.hold(
            on_host(weight)
        )
        return held


class GpuExecutable(Executable):
    """A module with its weights."""

    def __init__(self, plan: LoadedPlan, idle: list[Workspace], *weights: Sequence[GpuArray]) -> None:
        self._plan, self._idle, self._weights = plan, idle, weights
        self._blocks = [x.block for group in weights for x in group]

    def __call__(self, arguments: Sequence[Tensor], deadline: float | None, sizes: SizeValues = ()) -> list[Tensor]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        # After a failure the workspace goes, with lists that may be huge.
        results = self._plan.run(workspace, arguments, self._blocks, deadline)
        self._idle.append(workspace)
        return results
