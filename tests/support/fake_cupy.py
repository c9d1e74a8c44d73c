"""A stand-in for the part of CuPy 14 that the CUDA driver uses, with CuPy's signatures and restrictions.

NVRTC compiles each module. Its kernels then run through OpenCL, and cuBLAS's product in NumPy. So this tests the
driver's addresses, arguments and graphs. It says nothing of what a card does.
"""

import ctypes
import weakref
from collections import Counter
from contextlib import contextmanager
from types import MappingProxyType, SimpleNamespace

import numpy as np

from support.gpu_testing import compile_for_sm_90
from tensorkiln.backends.gpu import dialects, open_driver
from tensorkiln.backends.gpu.driver import Loaded
from tensorkiln.backends.gpu.launch_plan import KernelCall

_SPAN = 1 << 40  # of the addresses of each allocation
_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3


class _StatusError(RuntimeError):
    def __init__(self, status):
        super().__init__(self.names.get(status, status))
        self.status = status


class CUDARuntimeError(_StatusError):
    names = MappingProxyType({2: "cudaErrorMemoryAllocation", 35: "cudaErrorInsufficientDriver"})


class CUDADriverError(_StatusError):
    names = MappingProxyType({2: "CUDA_ERROR_OUT_OF_MEMORY", 3: "CUDA_ERROR_NOT_INITIALIZED"})


class CUBLASError(_StatusError):
    names = MappingProxyType({3: "CUBLAS_STATUS_ALLOC_FAILED", 13: "CUBLAS_STATUS_EXECUTION_FAILED"})


class OutOfMemoryError(MemoryError):
    pass


class CompileException(Exception):
    pass


class MemoryPointer:
    def __init__(self, ptr, size, block):
        self.ptr, self.size, self.block = ptr, size, block


def _host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class FakeCupy:
    def __init__(self, cards=("Card A", "Card B"), capacity=1 << 30, failures=None):
        """`failures` has the error that "create", "gemm", "load" or "memcpy" raises."""
        self.counts, self._failures = Counter(), failures or {}
        self._cards, self._capacity, self._opencl = cards, capacity, open_driver("opencl", 0)
        self._memory = weakref.WeakValueDictionary()
        self._device = self._stream = None
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=self._count_devices,
            getDeviceProperties=lambda device: {"name": cards[device].encode()},
            memcpyAsync=self._memcpy,
            memcpyHostToDevice=_TO_DEVICE,
            memcpyDeviceToHost=_TO_HOST,
            memcpyDeviceToDevice=_ON_DEVICE,
        )
        cublas = SimpleNamespace(
            CUBLAS_OP_N=0,
            CUBLAS_OP_T=1,
            CUBLAS_DEFAULT_MATH=0,
            CUBLASError=CUBLASError,
            create=lambda: self._count("create") or 7,
            setMathMode=lambda handle, mode: self.counts.update([f"math mode {mode}"]),
            sgemmStridedBatched=self._sgemm,
        )
        self.cuda = SimpleNamespace(
            Device=self._on_device,
            Stream=lambda null=False, non_blocking=False: _Stream(self),
            MemoryPool=lambda: SimpleNamespace(malloc=self._malloc, free_all_blocks=lambda stream=None: None),
            compiler=SimpleNamespace(CompileException=CompileException, _compile_module_with_cache=self._compile),
            driver=SimpleNamespace(CUDADriverError=CUDADriverError),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            nvrtc=SimpleNamespace(getVersion=lambda: (12, 9)),
            cublas=cublas,
            runtime=runtime,
        )

    def _count_devices(self):
        if not self._cards:
            raise CUDARuntimeError(35)
        return len(self._cards)

    @contextmanager
    def _on_device(self, device):
        outer, self._device = self._device, device
        try:
            yield
        finally:
            self._device = outer

    def _outside_capture(self, what):
        assert self._stream and self._stream.captured is None, f"{what} needs a current stream that is not capturing"
        self._count(what)

    def _count(self, what):
        if what in self._failures:
            raise self._failures[what]
        self.counts[what] += 1

    def _malloc(self, size):
        """As a pool does, it gives the addresses of freed memory out again."""
        self._outside_capture("malloc")
        if size + sum(x.size for x in self._memory.values()) > self._capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        slot = min(set(range(1, len(self._memory) + 2)) - set(self._memory))
        pointer = self._memory[slot] = MemoryPointer(slot * _SPAN, size, self._opencl.allocate(size))
        return pointer

    def _find(self, address, size):
        pointer, offset = self._memory[address // _SPAN], address % _SPAN
        assert offset + size <= pointer.size
        return pointer.block, offset

    def _memcpy(self, dst, src, size, kind, stream):
        self._outside_capture("memcpy")
        assert stream == self._stream.ptr
        if kind == _TO_DEVICE:
            self._opencl.upload(*self._find(dst, size), _host_bytes(src, size))
        elif kind == _TO_HOST:
            # The host sees nothing until it has waited.
            self._opencl.download(arrived := np.empty(size, np.uint8), *self._find(src, size))
            self._stream.arriving.append((_host_bytes(dst, size), arrived))
        else:
            self._opencl.copy(*self._find(dst, size), *self._find(src, size), size)

    def _compile(self, code, options=()):
        assert self._device is not None and isinstance(options, tuple)
        self._outside_capture("load")
        compile_for_sm_90(code, options)
        translated = code.replace(dialects.CUDA.prelude, dialects.OPENCL.prelude)
        names = [word.partition("(")[0] for word in code.split() if word.startswith("kernel_")]
        kernels = dict(zip(names, map(Loaded, self._opencl._compile(translated, names))))
        return _Module(self, kernels)

    def _launch(self, kernels, name, grid, block, args):
        assert type(grid) is type(block) is type(args) is tuple and all(type(x) is int for x in (*grid, *block))
        addresses = [x.ptr for x in args if isinstance(x, MemoryPointer)]
        scalars = args[len(addresses) :]
        assert all(type(x) is np.int64 for x in scalars)
        launch = self._opencl.launcher([KernelCall(name, *grid, *block, range(len(addresses)), scalars)], kernels)

        def run():  # A graph holds addresses, and keeps no memory alive.
            launch([self._find(address, 0)[0] for address in addresses])

        if self._stream.captured is None:
            self.counts["launch"] += 1
            run()
        else:
            self._stream.captured.append(run)

    def _sgemm(
        self, handle, transa, transb, m, n, k, alpha, A, lda, strideA, B, ldb, strideB, beta, C, ldc, strideC, count
    ):
        self._outside_capture("gemm")

        def matrices(address, is_transposed, rows, columns, leading, stride):
            """Column-major, as in BLAS."""
            rows, columns = (columns, rows) if is_transposed else (rows, columns)
            assert leading >= rows
            flat = np.empty((count - 1) * stride + (columns - 1) * leading + rows, np.float32)
            self._opencl.download(flat, *self._find(address, flat.nbytes))
            view = np.lib.stride_tricks.as_strided(flat, (count, rows, columns), (4 * stride, 4, 4 * leading))
            return view.swapaxes(1, 2) if is_transposed else view

        alpha, beta = (_host_bytes(x, 4).view(np.float32)[0] for x in (alpha, beta))
        assert (ldc, strideC) == (m, m * n)
        left, right = matrices(A, transa, m, k, lda, strideA), matrices(B, transb, k, n, ldb, strideB)
        # One running sum, since cuBLAS promises no better.
        product = alpha * sum(left[:, :, step, None] * right[:, None, step] for step in range(k))
        if beta:
            product += beta * matrices(C, False, m, n, ldc, strideC)
        self._opencl.upload(*self._find(C, product.nbytes), product.swapaxes(1, 2).copy())


class _Module:
    """It is unloaded with its last reference, from whichever device is then current."""

    def __init__(self, cupy, kernels):
        self.cupy, self.kernels, self._device = cupy, kernels, cupy._device

    def get_function(self, name):
        return _Function(self, name)

    def __del__(self):
        self.cupy.counts["unload" if self.cupy._device == self._device else "unload from another device"] += 1


class _Function:
    __slots__ = ("_module", "_name")  # CuPy's has no weak references.

    def __init__(self, module, name):
        self._module, self._name = module, name

    def __call__(self, grid, block, args):
        self._module.cupy._launch(self._module.kernels, self._name, grid, block, args)


class _Stream:
    def __init__(self, cupy):
        self._cupy, self._device, self._outer = cupy, cupy._device, []
        self.ptr, self.captured, self.arriving = id(self), None, []

    def __enter__(self):
        assert self._cupy._device == self._device
        self._outer.append(self._cupy._stream)
        self._cupy._stream = self

    def __exit__(self, *exception):
        self._cupy._stream = self._outer.pop()

    def synchronize(self):
        self._cupy._outside_capture("wait")
        while self.arriving:
            np.copyto(*self.arriving.pop(0))

    def begin_capture(self, mode=None):
        self._cupy._outside_capture("capture")
        self.captured = []

    def end_capture(self):
        launches, self.captured = self.captured, None

        def launch(stream=None):
            assert stream is self
            self._cupy._outside_capture("replay")
            for run in launches:
                run()

        return SimpleNamespace(launch=launch)
