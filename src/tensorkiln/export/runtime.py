"""The four C functions, and the handle that they share. All of it is code for the baseline CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.backends.cpu import abi
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.runtime import thread_pool
from tensorkiln.backends.lists import HEADER_BYTES, ListHeader
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8
from tensorkiln.export import cgroups, failures, libc, machines
from tensorkiln.export.libc import BYTES, c_int
from tensorkiln.export.program import Port, State, StaticProgram
from tensorkiln.export.weights_file import WeightsFile
from tensorkiln.support.target import Target

_POLL = "never_interrupt"
_TABLE = k.pointer_to(k.ADDRESS)
_PART_ALIGNMENT = 128  # as the pool needs
_OPEN_MESSAGE_BYTES = 2048


class _HandleLayout:
    """A handle is one block of memory that starts as zeros. These are the offsets of its parts."""

    def __init__(self, program: StaticProgram, image: Image, data_bytes: int) -> None:
        self.size = 0
        self.context = self._part(8 * len(Context))
        self.mutex = self._part(libc.MUTEX_BYTES)
        self.seeded_by = self._part(I32.itemsize)  # a process's id
        self.buffers = self._part(8 * (len(program.arguments) + len(program.results)))
        self.weights = self._part(8 * len(image.weights))
        self.records = self._part(image.record_bytes)
        self.message = self._part(failures.MESSAGE_BYTES)
        self.pool = self._part(8 * thread_pool.POOL_WORDS)
        self.data = self._part(data_bytes)
        self.arena = self._part(int(image.arena_bytes))
        self.thread_memory, self._thread_bytes = self.size, image.thread_bytes

    def total(self, threads: k.Number) -> k.Number:
        """Emits the size of a handle, which ends with a part for each thread."""
        return k.minimum(threads, thread_pool.MAX_THREADS) * self._thread_bytes + self.thread_memory

    def _part(self, size: int) -> int:
        start = self.size
        self.size += size + -size % _PART_ALIGNMENT
        return start


class Runtime:
    """Emits the four functions. `weight_offsets` and `state_offsets` are places in the file's data."""

    def __init__(
        self,
        program: StaticProgram,
        image: Image,
        file: WeightsFile,
        weight_offsets: Sequence[int],
        state_offsets: Mapping[State, int],
    ) -> None:
        self._program, self._image, self._file = program, image, file
        self._at = _HandleLayout(program, image, file.data_bytes)
        self._weights = [self._at.data + offset for offset in weight_offsets]
        self._states = {state: self._at.data + offset for state, offset in state_offsets.items()}

    def public_functions(self, name: str, machine: Target) -> list[k.Function]:
        return [
            self._open(f"{name}_open", machine),
            self._run(f"{name}_run"),
            self._error(f"{name}_error"),
            self._close(f"{name}_close"),
        ]

    def _open(self, name: str, machine: Target) -> k.Function:
        with k.function(name, [BYTES, I32], BYTES) as function:
            path, requested = function.parameters
            threads = k.Variable(k.convert(requested, I64))
            with k.when(requested < 1):
                threads.value = cgroups.usable_cpus()
            size = self._at.total(threads.value)
            message = k.stack_array(U8, _OPEN_MESSAGE_BYTES)
            file, handle = k.Variable(k.null()), k.Variable(k.null())
            with k.escapable() as give_up:

                def fail(template: str, *values: k.Number | k.Pointer) -> None:
                    k.format_text(message, _OPEN_MESSAGE_BYTES, template, *values)
                    give_up()

                def refuse_file(template: str, *values: k.Number) -> None:
                    fail(f"the weights file '%.1024s' {template}", path, *values)

                machines.emit_check(machine, fail)
                with k.when(path.is_null()):
                    fail("the path of the weights file is NULL")
                file.value = libc.open_to_read(path)
                with k.when(file.value.is_null()):
                    refuse_file("cannot be read: %m")
                handle.value = libc.map_zeros(size)
                with k.when(handle.value.is_null()):
                    fail("cannot allocate the model's %lld bytes: %m", size)
                self._file.emit_reader(file.value, handle.value + self._at.data, refuse_file)
                self._seed_in_new_process(handle.value, lambda: fail("cannot seed the random ops: %m"))
                k.call("fclose", file.value)
                self._initialize(handle.value, threads.value)
                k.return_(handle.value)
            with k.when(~file.value.is_null()):
                k.call("fclose", file.value)
            with k.when(~handle.value.is_null()):
                k.call("munmap", handle.value, size)
            failures.remember_failed_open(message)
            k.return_(k.null())
        return function

    def _seed_in_new_process(self, handle: k.Pointer, fail: Callable[[], None]) -> None:
        """Seeds the unseeded streams unless this process has, so that a forked child does not repeat its parent."""
        streams = {state: offset for state, offset in self._states.items() if state.starts_at_random}
        if not streams:
            return
        seeded_by, process = (handle + self._at.seeded_by).cast(I32), k.call("getpid", returns=I32)
        with k.when(seeded_by[0].ne(process), likely=False):
            for state, offset in streams.items():
                with k.when(k.call("getentropy", handle + offset, state.value.nbytes, returns=I32).ne(0)):
                    fail()
            seeded_by[0] = process

    def _initialize(self, handle: k.Pointer, threads: k.Number) -> None:
        at, context = self._at, self._context(handle)
        addresses = {
            Context.ARENA: handle + at.arena,
            Context.THREAD_MEMORY: handle + at.thread_memory,
            Context.RECORDS: handle + at.records,
            Context.WEIGHTS: handle + at.weights,
            Context.POOL: handle + at.pool,
            Context.PARALLEL_FOR: k.function_address(thread_pool.PARALLEL_FOR),
            Context.POLL: k.function_address(_POLL),
        }
        for field, address in addresses.items():
            context.cast(k.ADDRESS)[field] = address
        context[Context.THREADS], context[Context.LIST_BUDGET] = threads, cgroups.usable_memory()
        context[Context.THREAD_BYTES] = self._image.thread_bytes
        offsets = k.static_bytes(np.array(self._weights, I64).tobytes()).cast(I64)
        for i in k.loop(len(self._weights)):
            (handle + at.weights).cast(k.ADDRESS)[i] = handle + offsets[i]

    def _run(self, name: str) -> k.Function:
        with k.function(name, [BYTES, _TABLE, _TABLE], I32) as function:
            handle, inputs, outputs = function.parameters
            with k.when(handle.is_null()):
                k.return_(c_int(1))
            message, result = handle + self._at.message, k.Variable(c_int(1))
            k.call("pthread_mutex_lock", handle + self._at.mutex)
            message[0] = 0
            with k.escapable() as give_up:
                for side, table, ports in (
                    ("input", inputs, self._program.inputs),
                    ("output", outputs, self._program.outputs),
                ):
                    for missing, what in _null_pointers(side, table, ports):
                        with k.when(missing, likely=False):
                            failures.write(message, libc.literally(f"InvalidArgumentError: {what} is NULL"))
                            give_up()

                def fail_to_seed() -> None:
                    failures.write(message, "UnavailableError: cannot seed the random ops: %m")
                    give_up()

                self._seed_in_new_process(handle, fail_to_seed)
                status = self._call_entry(handle, inputs, outputs)
                with k.when(status.ne(Status.OK), likely=False):
                    failures.describe(status, self._image, handle + self._at.records, message)
                    self._free_lists(handle)  # which may be huge
                    give_up()
                for state, offset in self._states.items():
                    for position in state.outputs:
                        k.copy_bytes(outputs.address(position), handle + offset, state.value.nbytes)
                result.value = 0
            k.call("pthread_mutex_unlock", handle + self._at.mutex)
            k.return_(result.value)
        return function

    def _call_entry(self, handle: k.Pointer, inputs: k.Pointer, outputs: k.Pointer) -> k.Number:
        program, buffers = self._program, (handle + self._at.buffers).cast(k.ADDRESS)
        for state, offset in self._states.items():
            if state.input is not None:
                k.copy_bytes(handle + offset, inputs.address(state.input), state.value.nbytes)
        for i, x in enumerate(program.arguments):
            buffers[i] = handle + self._states[x] if isinstance(x, State) else inputs.address(x)
        for i, position in enumerate(program.results, len(program.arguments)):
            buffers[i] = outputs.address(position)
        thread_pool.forget_threads_if_forked(self._pool(handle))
        return k.call(abi.ENTRY, self._context(handle), buffers, returns=I64)

    def _error(self, name: str) -> k.Function:
        with k.function(name, [BYTES], BYTES) as function:
            (handle,) = function.parameters
            with k.when(handle.is_null()):
                k.return_(failures.last_failed_open())
            k.return_(handle + self._at.message)
        return function

    def _close(self, name: str) -> k.Function:
        with k.function(name, [BYTES]) as function:
            (handle,) = function.parameters
            with k.when(~handle.is_null()):
                thread_pool.join_threads(self._pool(handle))
                self._free_lists(handle)
                k.call("munmap", handle, self._at.total(self._context(handle)[Context.THREADS]))
        return function

    def _free_lists(self, handle: k.Pointer) -> None:
        context = self._context(handle)
        for offset in self._image.list_headers:
            header = (handle + (self._at.records + offset)).cast(I64)
            k.call("free", header.address(ListHeader.DATA))
            context[Context.LIST_BUDGET] = context[Context.LIST_BUDGET] + header[ListHeader.CAPACITY]
            k.zero_bytes(header, HEADER_BYTES)

    def _context(self, handle: k.Pointer) -> k.Pointer:
        return (handle + self._at.context).cast(I64)

    def _pool(self, handle: k.Pointer) -> k.Pointer:
        return (handle + self._at.pool).cast(I64)


def _null_pointers(side: str, table: k.Pointer, ports: Sequence[Port]) -> Iterator[tuple[k.Number, str]]:
    """Yields, for each pointer that will be followed, whether it is null and what it stands for."""
    if ports:
        yield table.is_null(), f"the array of {side}s"
    for position, port in enumerate(ports):
        if port.type.nbytes:
            yield table.address(position).is_null(), f"{side} {position} ({port.key!r})"


def private_functions() -> list[k.Function]:
    """Emits what the public functions and the entry function call."""
    with k.function(_POLL, [BYTES], I64) as poll:
        k.return_(Status.OK)
    return [poll, failures.key_maker(), *thread_pool.functions()]
