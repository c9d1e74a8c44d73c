"""What the backend needs of CUDA or OpenCL."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.backends.device_arrays import DeviceArray
from tensorkiln.backends.gpu.dialects import Dialect
from tensorkiln.backends.gpu.kernels.phases import Capabilities
from tensorkiln.backends.gpu.launch_plan import Call
from tensorkiln.backends.gpu.printer import print_module
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import FailedPreconditionError, OpError, ResourceExhaustedError, UnavailableError
from tensorkiln.support.locks import Lock

# Device memory, which goes back to a pool with this object.
Block: TypeAlias = Any
# A compiled kernel, as the library gives it.
KernelHandle: TypeAlias = Any
# Starts some calls, on the blocks that they name by number.
Launcher: TypeAlias = Callable[[Sequence[Block]], None]


def no_such_device(kind: str, number: int, present: Sequence[str]) -> OpError:
    listed = ", ".join(f"{kind}:{at} ({name})" for at, name in enumerate(present)) or "none"
    return UnavailableError(f"there is no device '{kind}:{number}'; the driver finds {listed}")


class Loaded:
    """A kernel, which is forgotten with the last program that has it."""

    def __init__(self, function: KernelHandle) -> None:
        self.function = function


class Driver(ABC):
    """One device, with one queue that runs everything in order. Use its abstract methods only while it is `active`."""

    dialect: Dialect
    capabilities: Capabilities

    def __init__(self, name: str, description: str) -> None:
        self.name, self.description = name, description
        self._lock, self._process = Lock(), os.getpid()
        self._loaded: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Keeps other threads out, and turns the library's errors into ours."""
        if os.getpid() != self._process:
            raise FailedPreconditionError(
                f"the device {self.name!r} was opened before this process was forked",
                hint='start processes with the method "spawn"',
            )
        with self._lock, self._current():
            yield

    def load(self, sources: Mapping[str, str]) -> dict[str, Loaded]:
        """Gives the kernels of these sources. It compiles those that no living program has, as one module."""
        loaded = {name: kernel for name in sources if (kernel := self._loaded.get(name))}
        if missing := [name for name in sources if name not in loaded]:
            with self.active():
                functions = self._compile(print_module(self.dialect, map(sources.__getitem__, missing)), missing)
                loaded |= zip(missing, map(Loaded, functions))
                self._loaded.update(loaded)
        return loaded

    def hold(self, array: Array) -> GpuArray:
        """Copies an array to the device. The array must not change afterwards."""
        with self.active():
            held = GpuArray(self, array.shape, array.dtype, array)
            self.upload(held.block, 0, np.asarray(array, order="C"))
        return held

    def return_free_memory(self) -> None:
        with suppress(OpError), self.active():
            self._free_unused()

    def exhausted(self, cause: object) -> OpError:
        return ResourceExhaustedError(f"the device {self.name!r} ({self.description}) is out of memory: {cause}")

    @abstractmethod
    def _current(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _compile(self, source: str, names: Sequence[str]) -> list[KernelHandle]: ...

    @abstractmethod
    def allocate(self, size: int) -> Block: ...

    @abstractmethod
    def _free_unused(self) -> None:
        """Gives back the memory and the code that no program has."""

    @abstractmethod
    def upload(self, block: Block, offset: int, array: Array) -> None:
        """Copies an array to the device. It is contiguous, and may be changed once this returns."""

    @abstractmethod
    def download(self, array: Array, block: Block, offset: int) -> None:
        """Waits for all earlier work, and then copies to the host."""

    @abstractmethod
    def copy(self, destination: Block, at: int, source: Block, start: int, size: int) -> None: ...

    @abstractmethod
    def launcher(self, calls: Sequence[Call], kernels: Mapping[str, Loaded]) -> Launcher: ...


class GpuArray(DeviceArray):
    """A tensor in the device's memory. Make one only while the driver is active."""

    def __init__(self, driver: Driver, shape: tuple[int, ...], dtype: DType, mirror: Array | None = None) -> None:
        super().__init__(shape, dtype, mirror)
        self._driver, self.block = driver, driver.allocate(self.nbytes)

    def copy(self) -> GpuArray:
        with self._driver.active():
            twin = GpuArray(self._driver, self.shape, self.dtype, self.mirror)
            self._driver.copy(twin.block, 0, self.block, 0, self.nbytes)
        return twin

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with self._driver.active():
            self._driver.download(array, self.block, 0)
        return array
