"""What tensorkiln makes of the system: cgroups, on mock trees, and systems that it cannot run on."""

import ctypes
import os
import subprocess
import sys

import pytest

from tensorkiln.backends.cpu.llvm import jit, linker, llvm_printer
from tensorkiln.backends.cpu.runtime import library
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.export import cgroups as exported_cgroups
from tensorkiln.export import libc
from tensorkiln.support import cgroups, memory, target

CPUS, MIB = 64, 1 << 20
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def version_1(cpu_folder, quota, memory_folder, limit):
    return {
        f"cpu/{cpu_folder}/cpu.cfs_quota_us": quota,
        f"cpu/{cpu_folder}/cpu.cfs_period_us": 100_000,
        f"memory/{memory_folder}/memory.limit_in_bytes": limit,
    }


# The process's groups, the group at the mounts' root, the files, and the CPUs and bytes that those come to.
TREES = {
    "none": ("", "/", {}, CPUS, PHYSICAL),
    "2, unlimited": ("0::/a", "/", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, CPUS, PHYSICAL),
    "2, in a namespace": ("0::/", "/", {"cpu.max": "250000 100000", "memory.max": 64 * MIB}, 3, 64 * MIB),
    "2, at several levels": (
        "0::/a/b:x/c",
        "/",
        {"a/cpu.max": "900 100", "a/b:x/cpu.max": "400 100", "a/b:x/c/cpu.max": "max 100", "c/cpu.max": "1 100"}
        | {"a/memory.max": 32 * MIB, "a/b:x/c/memory.max": 48 * MIB, "a/other/memory.max": MIB},
        4,
        32 * MIB,
    ),
    "2, a part mounted": ("0::/pod 1/a", "/pod\\0401", {"a/cpu.max": "1 100", "memory.max": 9 * MIB}, 1, 9 * MIB),
    "1, at several levels": (
        "5:cpuset:/z\n4:memory:/m/n\n2:cpuacct,cpu:/a/b\n0::/",
        "/",
        version_1("a/b", -1, "m/n", 2**63 - 4096) | version_1("a", 500_000, "m", 7 * MIB) | version_1("z", 1, "z", 1),
        5,
        7 * MIB,
    ),
    "1, a part mounted": (
        "4:memory:/box/1/job\n2:cpu,cpuacct:/box/1/job",
        "/box/1",
        version_1(".", 800_000, ".", 5 * MIB) | version_1("job", 200_000, "job", 6 * MIB),
        2,
        5 * MIB,
    ),
}


@pytest.fixture(params=TREES)
def limits(request, tmp_path):
    groups, root, files, *expected = TREES[request.param]
    for name, contents in files.items():
        path = tmp_path / "mounts" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{contents}\n")
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 20 0:30 {root} {tmp_path}/mounts rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
        f"31 30 0:31 {root} {tmp_path}/mounts/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"32 30 0:32 {root} {tmp_path}/mounts/memory rw - cgroup cgroup rw,memory\n"
    )
    return expected


def test_the_defaults_follow_cgroups(limits, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CPUS))
    assert [target.usable_cpus(), memory.machine_bytes.__wrapped__()] == limits


def test_exported_code_follows_cgroups(limits, tmp_path, monkeypatch):
    monkeypatch.setattr(exported_cgroups, "_MEMBERSHIP", f"{tmp_path}/cgroup")
    monkeypatch.setattr(exported_cgroups, "_MOUNTS", f"{tmp_path}/mounts")
    monkeypatch.setattr(libc, "allowed_cpus", lambda: k.constant(CPUS))
    found = []
    for emit in exported_cgroups.usable_cpus, exported_cgroups.usable_memory:
        with k.function("limit", [], I64) as function:
            k.return_(emit())
        code = jit.object_code(llvm_printer.print_module([function], target.host()), target.host())
        loaded = library.Library(linker.link([code], ["limit"]))
        found.append(ctypes.CFUNCTYPE(ctypes.c_int64)(loaded.address("limit"))())
    assert found == limits


@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        ("sys.platform = 'darwin'", "runs only on Linux, and this is macOS"),
        ("sys.platform = 'win32'; del os.register_at_fork", "runs only on Linux, and this is Windows"),
        ("platform.machine = lambda: 'ppc64le'", "x86-64 or AArch64, and this is a 64-bit one on ppc64le"),
    ],
)
def test_another_system_is_named(disguise, message):
    command = [sys.executable, "-c", f"import os, platform, sys; {disguise}; import tensorkiln"]
    assert message in subprocess.run(command, capture_output=True, text=True, timeout=300).stderr.splitlines()[-1]
