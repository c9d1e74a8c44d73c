"""The GPU backend: one compiler and one set of kernels, with a dialect and a driver each for CUDA and OpenCL."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence
from functools import cache
from typing import Any

from tensorkiln import flags
from tensorkiln.backends.base import Executable
from tensorkiln.backends.gpu.compiler import translate
from tensorkiln.backends.gpu.driver import Driver, GpuArray
from tensorkiln.backends.gpu.program import LoadedImage, Workspace
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnavailableError
from tensorkiln.hlo import Computation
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


class GpuBackend:
    def __init__(self, driver: Driver, memory_limit: int | None = None) -> None:
        self.driver, self.memory_limit, self.flags = driver, memory_limit, flags.current()
        self.has_f64 = driver.target.has_f64
        self.idle: list[Workspace] = []
        # What the model's programs share: each weight that has been sent, and what has been prepared from weights.
        self.weights: weakref.WeakValueDictionary[Hashable, GpuArray] = weakref.WeakValueDictionary()
        self.prepared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> GpuProgram:
        return GpuProgram(self, computation, kept)

    def hold(self, array: Array) -> GpuArray:
        return self.driver.hold(array)


class GpuProgram:
    def __init__(self, backend: GpuBackend, computation: Computation, kept: Collection[int]) -> None:
        self._backend, driver = backend, backend.driver
        self.image, self._preparation = translate(computation, driver.target, driver.dialect, backend.flags)
        results = [x.type for x in computation.results]
        self._request = LoadedImage(self.image, driver, results, kept, backend.memory_limit)
        if self._preparation:
            made = [port.type for port in self._preparation.image.ports.results]
            self._preparer = LoadedImage(self._preparation.image, driver, made, range(len(made)), None)

    def bind(self, weights: Sequence[Any], identities: Sequence[Hashable]) -> Executable:
        backend, request, preparation = self._backend, self._request, self._preparation

        def held(positions: Sequence[int]) -> list[GpuArray]:
            return [self._held(weights[i], identities[i]) for i in positions]

        prepared, raw = _Prepared(), held(preparation.raw if preparation else range(len(weights)))
        if preparation:
            key = preparation.text, *identities
            prepared = backend.prepared.get(key) or self._prepare(held(range(len(weights))))
            backend.prepared[key] = prepared
        return _Bound(request, backend.idle, prepared, raw)

    def _prepare(self, weights: Sequence[GpuArray]) -> _Prepared:
        return _Prepared(self._preparer.run(Workspace(), (), [x.block for x in weights], None))

    def _held(self, weight: Array | GpuArray, identity: Hashable) -> GpuArray:
        if isinstance(weight, GpuArray):
            return weight
        held = self._backend.weights[identity] = self._backend.weights.get(identity) or self._backend.hold(weight)
        return held


class _Bound:
    """A program with its weights."""

    def __init__(self, image: LoadedImage, idle: list[Workspace], *weights: Sequence[GpuArray]) -> None:
        self._image, self._idle, self._weights = image, idle, weights
        self._blocks = [x.block for group in weights for x in group]

    def __call__(self, arguments: Sequence[Any], deadline: float | None) -> list[Any]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        # After a failure the workspace goes, with lists that may be huge.
        results = self._image.run(workspace, arguments, self._blocks, deadline)
        self._idle.append(workspace)
        return results
