"""The CUDA driver, through CuPy: NVRTC, its memory pool, graphs and cuBLAS."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from tensorkiln.backends.gpu import dialects
from tensorkiln.backends.gpu.driver import Block, Driver, KernelHandle, Launcher, Loaded, no_such_device
from tensorkiln.backends.gpu.kernels.phases import Capabilities
from tensorkiln.backends.gpu.launch_plan import Call, KernelCall, LibraryCall
from tensorkiln.dtypes import F32, Array
from tensorkiln.errors import InternalError, UnavailableError

_MAX_GRAPHS = 4  # for one run of kernels, each for other addresses
_ONE, _ZERO = np.ones((), F32), np.zeros((), F32)


def _is_out_of_memory(error: Exception) -> bool:
    """Recognises exhausted memory, for which each of CUDA's libraries has its own status."""
    if isinstance(error, runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError):
        return bool(error.status == 2)
    if isinstance(error, cupy.cuda.cublas.CUBLASError):
        return bool(error.status == 3)
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


class CudaDriver(Driver):
    dialect = dialects.CUDA
    capabilities = Capabilities(has_f64=True, has_gemm=True)

    def __init__(self, number: int) -> None:
        try:
            names = [runtime.getDeviceProperties(at)["name"].decode() for at in range(runtime.getDeviceCount())]
        except runtime.CUDARuntimeError as error:
            raise UnavailableError(f"CUDA finds no driver or no device: {error}") from None
        if number >= len(names):
            raise no_such_device("cuda", number, names)
        super().__init__(f"cuda:{number}", names[number])
        self._number, self._cublas, self._pool = number, cupy.cuda.cublas, cupy.cuda.MemoryPool()
        self._modules: list[tuple[object, weakref.WeakSet[Callable[..., None]]]] = []  # each with its kernels in use
        try:
            cupy.cuda.nvrtc.getVersion()
            with cupy.cuda.Device(number):
                self._stream = cupy.cuda.Stream(non_blocking=True)
                # Our own handle, on which nobody can have allowed TF32.
                self._handle = self._cublas.create()
                self._cublas.setMathMode(self._handle, self._cublas.CUBLAS_DEFAULT_MATH)
        except RuntimeError as error:
            if _is_out_of_memory(error):
                raise self.exhausted(error) from None
            raise UnavailableError(f"cannot use the device {self.name!r} ({self.description}): {error}") from None

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            # CuPy's kernels, cuBLAS and the pool all go by the current stream.
            with cupy.cuda.Device(self._number), self._stream:
                yield
        except (RuntimeError, cupy.cuda.memory.OutOfMemoryError, cupy.cuda.compiler.CompileException) as error:
            if _is_out_of_memory(error):
                raise self.exhausted(error) from None
            raise InternalError(f"the device {self.name!r} ({self.description}) failed: {error}") from error

    def _compile(self, source: str, names: Sequence[str]) -> list[KernelHandle]:
        self._unload_unused_modules()
        # RawModule calls this too, but keeps the module until the process ends.
        module = cupy.cuda.compiler._compile_module_with_cache(source, self.dialect.options)
        kernels = [partial(module.get_function(name)) for name in names]  # which, unlike CuPy's, have weak references
        self._modules.append((module, weakref.WeakSet(kernels)))
        return kernels

    def _unload_unused_modules(self) -> None:
        """Drops the last reference to each, on which CuPy unloads it. Its device must then be current and idle."""
        used = [(module, kernels) for module, kernels in self._modules if kernels]
        if len(used) < len(self._modules):
            self._stream.synchronize()
            self._modules = used

    def allocate(self, size: int) -> Block:
        return self._pool.malloc(max(size, 1))

    def _free_unused(self) -> None:
        self._unload_unused_modules()
        self._pool.free_all_blocks()

    def upload(self, block: Block, offset: int, array: Array) -> None:
        # From pageable memory, CUDA has read the source by the time that it returns.
        self._copy(block.ptr + offset, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download(self, array: Array, block: Block, offset: int) -> None:
        self._copy(array.ctypes.data, block.ptr + offset, array.nbytes, runtime.memcpyDeviceToHost)
        self._stream.synchronize()

    def copy(self, destination: Block, at: int, source: Block, start: int, size: int) -> None:
        self._copy(destination.ptr + at, source.ptr + start, size, runtime.memcpyDeviceToDevice)

    def _copy(self, destination: int, source: int, size: int, kind: int) -> None:
        if size:
            runtime.memcpyAsync(destination, source, size, kind, self._stream.ptr)

    def launcher(self, calls: Sequence[Call], kernels: Mapping[str, Loaded]) -> Launcher:
        """Splits the calls at those of cuBLAS, which CuPy refuses while it captures a graph."""
        parts: list[Launcher] = []
        for kind, run in itertools.groupby(calls, type):
            alike: list[Any] = list(run)
            parts += map(self._multiplier, alike) if kind is LibraryCall else [_Kernels(alike, kernels, self._stream)]

        def launch(blocks: Sequence[Block]) -> None:
            for part in parts:
                part(blocks)

        return launch

    def _multiplier(self, call: LibraryCall) -> Launcher:
        gemm, cublas = call.gemm, self._cublas
        # BLAS has columns where we have rows, so it computes the transpose: the right side times the left.
        flips = [cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in (gemm.right, gemm.left)]
        # In bytes, from one step of the depth to the next.
        left_step = F32.itemsize * (gemm.left.row_stride if gemm.left.is_transposed else 1)
        right_step = F32.itemsize * (1 if gemm.right.is_transposed else gemm.right.row_stride)

        def multiply(blocks: Sequence[Block]) -> None:
            for start in range(0, gemm.depth, gemm.block_depth):
                skipped = start * left_step, start * right_step, 0
                left, right, result = (
                    (blocks[place.block].ptr + place.offset + skip, matrix.row_stride, matrix.batch_stride)
                    for place, matrix, skip in zip(call.places, (gemm.left, gemm.right, gemm.result), skipped)
                )
                sizes = gemm.columns, gemm.rows, min(gemm.block_depth, gemm.depth - start)
                operands = _ONE.ctypes.data, *right, *left, (_ONE if start else _ZERO).ctypes.data, *result
                cublas.sgemmStridedBatched(self._handle, *flips, *sizes, *operands, gemm.batches)

        return multiply


class _Kernels:
    """Launches kernels one by one. When the same addresses come again, it captures them as a graph and replays that."""

    def __init__(self, calls: Sequence[KernelCall], kernels: Mapping[str, Loaded], stream: cupy.cuda.Stream) -> None:
        self._calls, self._kernels, self._stream = calls, kernels, stream
        self._used = sorted({block for call in calls for block in call.blocks})
        self._graphs: dict[tuple[int, ...], cupy.cuda.Graph | None] = {}

    def __call__(self, blocks: Sequence[Block]) -> None:
        if len(self._calls) == 1:
            self._launch(blocks)
            return
        addresses = tuple([blocks[number].ptr for number in self._used])
        if addresses in self._graphs:
            graph = self._graphs[addresses] = self._graphs[addresses] or self._capture(blocks)
            graph.launch(self._stream)
            return
        if len(self._graphs) == _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[addresses] = None
        self._launch(blocks)

    def _launch(self, blocks: Sequence[Block]) -> None:
        for call in self._calls:
            arguments = *map(blocks.__getitem__, call.blocks), *call.scalars
            self._kernels[call.name].function((call.groups,), (call.threads,), arguments)

    def _capture(self, blocks: Sequence[Block]) -> cupy.cuda.Graph:
        self._stream.begin_capture()
        try:
            self._launch(blocks)
        finally:
            graph = self._stream.end_capture()
        return graph
