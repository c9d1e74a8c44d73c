"""Where machine code runs: in this process, or in an AArch64 one under qemu-user."""

import ctypes
import mmap
import platform
import shutil
import struct
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np

from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.llvm import jit, linker, llvm_printer
from tensorkiln.backends.cpu.runtime import string_heap, thread_pool
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.support import target
from tensorkiln.support.target import Target

_Function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)
_ARM_COMPILER, _ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_LIBC = """bcmp calloc clock_gettime fmod fmodf free getpid malloc memchr memcmp memcpy memmem memmove memset mmap
mprotect munmap pthread_cond_broadcast pthread_cond_wait pthread_create pthread_mutex_lock pthread_mutex_unlock realloc
sched_yield snprintf strtod strtof"""
_SERVED = ["receive", "send", *_LIBC.split()]
# Tells where its functions are, and then calls what it is asked to. A request is a flag, an address and six arguments.
_SERVER = """
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
static long receive(void *data, long size) { return fread(data, 1, size, stdin) == size; }
static void send(void *data, long size) { fwrite(data, 1, size, stdout); fflush(stdout); }
int main(void) {
    void *functions[] = {%s};
    send(functions, sizeof functions);
    for (long x[8]; receive(x, sizeof x);) {
        long result = ((long (*)(long, long, long, long, long, long))x[1])(x[2], x[3], x[4], x[5], x[6], x[7]);
        if (x[0]) send(&result, sizeof result);
    }
}
"""


class Process(ABC):
    baseline: Target

    @abstractmethod
    def address(self, name: str) -> int:
        """Of a function of libc."""

    @abstractmethod
    def call(self, address: int, *arguments: int) -> int: ...

    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    def do(self, name: str, *arguments: int) -> None:
        self.call(self.address(name), *arguments)

    def map(self, size: int, access: int = mmap.PROT_READ | mmap.PROT_WRITE) -> int:
        return self.call(self.address("mmap"), 0, size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    def load(self, linked: Linked) -> int:
        """The address of the code."""
        code, addresses, _ = linked
        start, patched = self.map(len(code)), bytearray(code)
        for place, what in addresses.items():
            struct.pack_into("Q", patched, place, self.address(what) if isinstance(what, str) else start + what)
        self.write(start, bytes(patched))
        self.do("mprotect", start, len(code), mmap.PROT_READ | mmap.PROT_EXEC)
        return start

    @contextmanager
    def loaded(self, linked: Linked) -> Iterator[int]:
        start = self.load(linked)
        yield start
        self.do("munmap", start, len(linked[0]))

    @cached_property
    def fields(self) -> dict[Context, int]:
        """What a context needs of its process: a thread pool, a heap, and a poll that never stops a program."""
        with k.function("poll", [k.pointer_to(I64)], I64) as poll:
            k.return_(Status.OK)
        text = llvm_printer.print_module(
            [*thread_pool.functions(), string_heap.allocate_function(), poll], self.baseline
        )
        names = [thread_pool.PARALLEL_FOR, string_heap.ALLOCATE, poll.name]
        linked = linker.link([jit.object_code(text, self.baseline)], names)
        start, offsets = self.load(linked), linked[2]
        return {
            Context.POOL: self.map(8 * thread_pool.POOL_WORDS),
            Context.PARALLEL_FOR: start + offsets[thread_pool.PARALLEL_FOR],
            Context.ALLOCATE: start + offsets[string_heap.ALLOCATE],
            Context.POLL: start + offsets[poll.name],
        }


def _six(arguments: tuple[int, ...]) -> list[int]:
    return [*map(int, arguments), *[0] * (6 - len(arguments))]


class _ThisProcess(Process):
    baseline, _symbols = target.host(), ctypes.CDLL(None)

    def address(self, name: str) -> int:
        return ctypes.cast(getattr(self._symbols, name), ctypes.c_void_p).value

    def call(self, address: int, *arguments: int) -> int:
        return _Function(address)(*_six(arguments))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))


class _EmulatedArm(Process):
    baseline = target.NEON

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            command = [_ARM_COMPILER, "-static", "-xc", "-", "-lm", "-lpthread"]
            subprocess.run(command, input=_SERVER % ", ".join(_SERVED), text=True, cwd=folder, check=True)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._server = subprocess.Popen([_ARM_EMULATOR, "-cpu", "cortex-a72", "a.out"], cwd=folder, **pipes)
            self._addresses = dict(zip(_SERVED, np.frombuffer(self._reply(8 * len(_SERVED)), I64).tolist()))

    def _request(self, wants_result: bool, address: int, *arguments: int) -> None:
        self._server.stdin.write(struct.pack("8q", wants_result, address, *_six(arguments)))

    def _reply(self, size: int) -> bytes:
        self._server.stdin.flush()
        if len(data := self._server.stdout.read(size)) < size:
            _emulated_arm.cache_clear()
            raise ChildProcessError(f"the emulator ended with {self._server.wait()}")
        return data

    def address(self, name: str) -> int:
        return self._addresses[name]

    def do(self, name: str, *arguments: int) -> None:
        self._request(False, self.address(name), *arguments)

    def call(self, address: int, *arguments: int) -> int:
        self._request(True, address, *arguments)
        return struct.unpack("q", self._reply(8))[0]

    def read(self, address: int, size: int) -> bytes:
        self.do("send", address, size)
        return self._reply(size)

    def write(self, address: int, data: bytes) -> None:
        self.do("receive", address, len(data))
        self._server.stdin.write(data)


HERE = _ThisProcess()
_emulated_arm = cache(_EmulatedArm)


def process_for(machine: Target) -> Process | None:
    """None if code for that machine cannot run here."""
    if machine.triple.startswith(platform.machine()):
        return HERE if machine.cpu in [x.cpu for x in target.instruction_sets()] else None
    return _emulated_arm() if not machine.is_x86 and all(map(shutil.which, (_ARM_COMPILER, _ARM_EMULATOR))) else None
