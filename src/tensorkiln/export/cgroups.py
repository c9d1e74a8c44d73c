"""Generates the code by which an exported model heeds the limits of its cgroups, of version 1 or 2."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8
from tensorkiln.export import libc
from tensorkiln.export.libc import BYTES, c_int

_MEMBERSHIP, _MOUNTS = "/proc/self/cgroup", "/sys/fs/cgroup"
_PATH_BYTES, _NUMBERS_BYTES = 2048, 64
_SLASH = ord("/")


def usable_cpus() -> k.Number:
    """The CPUs that the process may use, by its affinity and its quotas."""
    count = k.Variable(libc.allowed_cpus())

    def heed(quota: k.Number, period: k.Number) -> None:
        with k.when((quota > 0) & (period > 0)):
            count.value = k.minimum(count.value, (quota + period - 1) // period)

    for folder in _folders("cpu"):
        heed(*_numbers(folder, "cpu.max"))
        heed(_numbers(folder, "cpu.cfs_quota_us")[0], _numbers(folder, "cpu.cfs_period_us")[0])
    return count.value


def usable_memory() -> k.Number:
    """The bytes that the process may use."""
    size = k.Variable(libc.physical_memory())
    for folder in _folders("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            limit, _ = _numbers(folder, name)
            with k.when(limit > 0):
                size.value = k.minimum(size.value, limit)
    return size.value


def _folders(controller: str) -> Iterator[k.Pointer]:
    """Loops, as `k.loop` does, over the folders of the process's groups and of those above them."""
    line, folder, names = (k.stack_array(U8, _PATH_BYTES) for _ in range(3))
    rest = k.stack_array(k.ADDRESS, 1)
    file = libc.open_to_read(k.text(_MEMBERSHIP))
    with k.when(~file.is_null()):
        with k.forever():
            k.leave_if(k.call("fgets", line, c_int(_PATH_BYTES), file, returns=BYTES).is_null())
            rest[0] = line
            _, controllers, group = (k.call("strsep", rest, k.text(end), returns=BYTES) for end in "::\n")
            k.leave_if(group.is_null())
            k.format_text(names, _PATH_BYTES, ",%s,", controllers)
            is_version_2 = controllers[0].eq(0)
            with k.when(is_version_2 | ~k.call("strstr", names, k.text(f",{controller},"), returns=BYTES).is_null()):
                mount = k.select(is_version_2, k.text(_MOUNTS), k.text(f"{_MOUNTS}/{controller}"))
                _locate(folder, mount, group)
                inner = folder + k.call("strlen", mount, returns=I64)
                with k.forever():
                    yield folder
                    last_slash = k.call("strrchr", inner, c_int(_SLASH), returns=BYTES)
                    k.leave_if(last_slash.is_null())
                    last_slash[0] = 0
        k.call("fclose", file)


def _locate(folder: k.Pointer, mount: k.Pointer, group: k.Pointer) -> None:
    """Writes the group's folder. A container mounts only its own part of the tree, so the path may lose its start."""
    tail = k.Variable(group)
    with k.forever():
        k.format_text(folder, _PATH_BYTES, "%s%s", mount, tail.value)
        k.leave_if(tail.value[0].eq(0) | k.call("access", folder, c_int(0), returns=I32).eq(0))
        tail.value = k.call("strchrnul", tail.value + 1, c_int(_SLASH), returns=BYTES)


def _numbers(folder: k.Pointer, name: str) -> tuple[k.Number, k.Number]:
    """Reads a file's first two numbers. One that is missing, or is "max", is 0."""
    text, rest = k.stack_array(U8, _PATH_BYTES), k.stack_array(k.ADDRESS, 1)
    k.format_text(text, _PATH_BYTES, f"%s/{name}", folder)
    file = libc.open_to_read(text)
    text[0] = 0
    with k.when(~file.is_null()):
        text[libc.read(file, text, _NUMBERS_BYTES)] = 0
        k.call("fclose", file)
    first = k.call("strtol", text, rest, c_int(10), returns=I64)
    return first, k.call("strtol", rest.address(), k.null(), c_int(10), returns=I64)
