"""Code for other instruction sets, the symbols that it needs, threads and the disk cache."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, traced
from support.hlo_testing import random_arguments

from tensorkiln import dtypes, flags, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.cpu.compiler import compile_image
from tensorkiln.support import target

SAME = [(1, 1)] * 2


def network(x, first, depthwise, wide, dense, total):
    x = hlo.maximum(hlo.convolution(x, first, padding=SAME), 0)
    x = hlo.logistic(hlo.convolution(x, depthwise, padding=SAME, groups=40))
    x = hlo.erf(hlo.convolution(x, wide * 0.02, padding=SAME))
    (x,) = hlo.reduce_window([x], [-np.inf], hlo.maximum, [1, 2, 2, 1], [1, 2, 2, 1])
    (x,) = hlo.for_loop(2, lambda i, y: hlo.sin(hlo.dot(y, dense * 0.1)), [hlo.reshape(x, [100, 70])])
    x = x - hlo.expand_dims(hlo.reduce_max(x, [1]), 1)
    hlo.store(total, hlo.load(total) + hlo.convert(hlo.convert(hlo.load(total), dtypes.BF16), dtypes.F16))
    return hlo.reduce_sum(x, [0])


NETWORK = traced(
    network,
    *("f32[1,20,20,3]", "weight f32[3,3,3,40]", "weight f32[3,3,1,40]", "weight f32[3,3,40,70]", "weight f32[70,70]"),
    "ref f16[19]",
)
LIBC = {"memcpy", "memset", "memmove", "realloc", "floorf", "ceilf", "rintf", "fmodf"}


@pytest.mark.parametrize("machine", [target.SSE2, target.AVX2, target.AVX512, target.NEON], ids=lambda t: t.cpu)
def test_every_instruction_set_compiles_with_its_own_vectors_and_needs_only_libc(machine, tmp_path):
    compile_image(NETWORK, machine, flags.Flags(xla_dump_to=tmp_path))
    assembly = "".join(file.read_text() for file in tmp_path.glob("*.s"))
    assert {target.SSE2: "mulps", target.AVX2: "%ymm", target.AVX512: "%zmm", target.NEON: "fmla"}[machine] in assembly
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+([a-z_]\w*)", assembly, re.MULTILINE))
    assert {name for name in called if not name.startswith("kernel_")} <= LIBC


def test_the_tiles_of_avx512_give_the_right_answers_on_any_x86_machine(monkeypatch):
    """LLVM splits vectors that are too wide, so the shapes of that code can be run without the hardware."""
    monkeypatch.setattr(target.Target, "vector_bytes", 64)
    monkeypatch.setattr(target.Target, "vector_registers", 32)
    host = target.host()
    assert_compiles_right(
        NETWORK, tolerance=1e-4, target=target.Target(host.triple, host.cpu, host.features, 48 << 10, 1 << 21)
    )


@pytest.mark.skipif(not target.host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(("dtype", "before"), [("s32", 8), ("s32", 9), ("f32", 13), ("s64", 5)])
def test_a_masked_load_of_an_odd_width_leaves_a_register_that_is_all_masked_unread(dtype, before):
    computation = traced(lambda x: hlo.pad(x, -43, [0, before, before], [0, 0, 0]), f"{dtype}[2,2,2]")
    assert_compiles_right(computation, target=target.AVX2)


def test_results_do_not_depend_on_the_thread_count():
    results = [run_natively(NETWORK, random_arguments(NETWORK), threads=count)[0] for count in (1, 2, 7)]
    assert len({result.tobytes() for result in results}) == 1


def test_compiling_works_where_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    assert_compiles_right(traced(lambda x: hlo.reduce_sum(hlo.cos(x), [0]), "f32[123,457]"), tolerance=1e-5, threads=1)


def test_several_threads_may_call_one_executable():
    computation = traced(lambda x: hlo.reduce_sum(hlo.scan(x, 1, hlo.add), [0]), "s32[64,3000]")
    run = CpuBackend(threads=3).compile(computation).bind([], [])

    def is_right(seed):
        (x,) = random_arguments(computation, seed)
        return all((run([x], None)[0] == x.cumsum(1).sum(0)).all() for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(32)))


@pytest.mark.parametrize("harm", ["none", "truncated", "writable by others"])
def test_the_disk_cache_serves_only_sound_entries(harm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    computation, builds = traced(lambda x: x * 3, "f32[5]"), []
    assert_compiles_right(computation)
    for entry in (tmp_path / "tensorkiln").iterdir():
        if harm == "truncated":
            entry.write_bytes(entry.read_bytes()[:-9])
        elif harm == "writable by others":
            entry.chmod(0o666)
    monkeypatch.setattr(
        "tensorkiln.backends.cpu.compiler.compile_image",
        lambda *args, **options: builds.append(args) or compile_image(*args, **options),
    )
    assert_compiles_right(computation)
    assert len(builds) == (harm != "none")


def test_a_large_result_is_recycled_only_when_no_view_of_it_is_left():
    run = CpuBackend().compile(traced(lambda x: hlo.broadcast_to(x, [300, 1000]), "s32[]")).bind([], [])
    view = run([np.array(1, np.int32)], None)[0][5:].T[3]
    addresses = {run([np.array(value, np.int32)], None)[0].ctypes.data for value in range(2, 9)}
    assert (view == 1).all()
    assert len(addresses) == 1
