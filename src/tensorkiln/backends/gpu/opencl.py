"""The OpenCL driver, through pyopencl."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from tensorkiln.backends.gpu import dialects
from tensorkiln.backends.gpu.driver import Block, Driver, Launcher, Loaded, no_such_device
from tensorkiln.backends.gpu.kernels.phases import GROUP_SIZE, Capabilities
from tensorkiln.backends.gpu.launch_plan import Call, KernelCall
from tensorkiln.dtypes import U8, Array
from tensorkiln.errors import InternalError, UnavailableError

_OUT_OF_MEMORY = {
    cl.status_code.INVALID_BUFFER_SIZE,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
}


def _devices() -> list[cl.Device]:
    """Lists the devices of all platforms, with the GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        hint = "install your GPU's OpenCL runtime, or pyopencl[pocl] to try the kernels on the CPU"
        raise UnavailableError(f"there is no OpenCL driver: {error}", hint=hint) from None
    devices: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # it has none
            devices += platform.get_devices()
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


class OpenclDriver(Driver):
    dialect = dialects.OPENCL

    def __init__(self, number: int) -> None:
        devices = _devices()
        if number >= len(devices):
            raise no_such_device("opencl", number, [device.name.strip() for device in devices])
        self._device = device = devices[number]
        super().__init__(f"opencl:{number}", device.name.strip())
        if device.max_work_group_size < GROUP_SIZE:
            most = device.max_work_group_size
            raise UnavailableError(
                f"{self.description} has groups of {most} threads, but the kernels need {GROUP_SIZE}"
            )
        self.capabilities = Capabilities(
            has_f64="cl_khr_fp64" in device.extensions.split(), is_cpu=bool(device.type & cl.device_type.CPU)
        )
        self._options = list(self.dialect.options)
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        else:
            self._options.append("-DINEXACT_DIVISION")
        with self.active():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
            self._pool = MemoryPool(ImmediateAllocator(self._queue))

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.code in _OUT_OF_MEMORY:
                raise self.exhausted(error) from None
            if "unknown target CPU" in str(error):
                hint = "install a newer PoCL, such as Debian's pocl-opencl-icd"
                raise UnavailableError(f"{self.description} cannot compile for this processor", hint=hint) from None
            raise InternalError(f"the device {self.name!r} ({self.description}) failed: {error}") from error

    def _compile(self, source: str, names: Sequence[str]) -> list[cl.Kernel]:
        program = cl.Program(self._context, source).build(self._options)
        return [cl.Kernel(program, name) for name in names]

    def allocate(self, size: int) -> Block:
        if size > (most := self._device.max_mem_alloc_size):
            raise self.exhausted(f"{size:,} bytes are needed in one piece, but it allows {most:,}")
        return self._pool.allocate(max(size, 1))

    def _free_unused(self) -> None:
        self._pool.free_held()

    def upload(self, block: Block, offset: int, array: Array) -> None:
        if array.size:
            cl.enqueue_copy(self._queue, block, array.reshape(-1).view(U8), dst_offset=offset)

    def download(self, array: Array, block: Block, offset: int) -> None:
        if array.size:
            cl.enqueue_copy(self._queue, array.reshape(-1).view(U8), block, src_offset=offset)

    def copy(self, destination: Block, at: int, source: Block, start: int, size: int) -> None:
        if size:
            cl.enqueue_copy(self._queue, destination, source, byte_count=size, src_offset=start, dst_offset=at)

    def launcher(self, calls: Sequence[Call], kernels: Mapping[str, Loaded]) -> Launcher:
        def launch(blocks: Sequence[Block]) -> None:
            for call in calls:
                assert isinstance(call, KernelCall)
                kernel = kernels[call.name].function
                for position, argument in enumerate([*map(blocks.__getitem__, call.blocks), *call.scalars]):
                    kernel.set_arg(position, argument)
                cl.enqueue_nd_range_kernel(self._queue, kernel, (call.groups * call.threads,), (call.threads,))

        return launch
