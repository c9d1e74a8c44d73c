import os
import subprocess
import sys

import numpy as np
import pytest
from support.export_testing import needs, needs_arm
from support.kernel_testing import object_code
from support.saved_files import write_saved_model

from tensorkiln.backends.cpu.llvm import linker
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math.exponential import exp
from tensorkiln.dtypes import F32, F64
from tensorkiln.support import target

# What `Library` does, for a processor that has no Python here.
LOADER = """
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
static const unsigned char code[] = {%s};
int main(void) {
    char *start = mmap(0, sizeof code, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(start, code, sizeof code);
    %s
    mprotect(start, sizeof code, PROT_READ | PROT_EXEC);
    float x[5] = {0, 1, 2, 3, 27};
    ((void (*)(float *))(start + %d))(x);
    for (int i = 0; i < 5; i++) printf("%%f ", x[i]);
}
"""


def two_modules():
    """They need constants, a call and an address across modules, and a function of libm."""
    with k.function("inner", [k.pointer_to(F32)]) as inner:
        (x,) = inner.parameters
        x.store(0, exp(x.load(0, 4) * k.constant([0.5, 0.25, 0.125, 0.1], F32)))
    with k.function("through", [k.pointer_to(F32), k.pointer_to(F32)]) as through:
        k.call(*through.parameters)
    with k.function("outer", [k.pointer_to(F32)]) as outer:
        (x,) = outer.parameters
        k.call("inner", x)
        k.call("through", k.function_address("inner"), x)
        x[4] = k.convert(k.call("cbrt", k.convert(x[4], F64), returns=F64) * 1.2345, F32)
    return [outer], [inner, through]


@pytest.mark.parametrize(
    ("machine", "compiler", "emulator"),
    [
        pytest.param(target.host(), "cc", [], marks=needs("cc")),
        pytest.param(target.NEON, "aarch64-linux-gnu-gcc", ["qemu-aarch64"], marks=needs_arm),
    ],
    ids=["host", "neon"],
)
def test_linked_code_runs_wherever_it_is_put(machine, compiler, emulator, tmp_path):
    code, addresses, functions = linker.link([object_code(x, machine) for x in two_modules()], ["outer"])
    patches = " ".join(
        f"*(void **)(start + {place}) = {'' if isinstance(what, str) else 'start + '}{what};"
        for place, what in addresses.items()
    )
    (tmp_path / "main.c").write_text(LOADER % (",".join(map(str, code)), patches, functions["outer"]))
    subprocess.run([compiler, "-static", "main.c", "-lm"], cwd=tmp_path, check=True, timeout=600)
    printed = subprocess.run([*emulator, "./a.out"], cwd=tmp_path, check=True, capture_output=True, timeout=600).stdout
    scales = np.array([0.5, 0.25, 0.125, 0.1])
    expected = [*np.exp(np.exp(np.arange(4) * scales) * scales), 3 * 1.2345]
    np.testing.assert_allclose([*map(float, printed.split())], expected, rtol=1e-5)


def test_a_warm_start_does_not_load_llvm(tmp_path):
    script = """if True:
        import sys, tensorkiln
        y = tensorkiln.load(sys.argv[1], engine="compiled").signatures["serving_default"](x=[[1, 0, 0, 0, 0, 1]])["y"]
        print(y.tolist(), "llvmlite.binding" in sys.modules)
    """
    command = [sys.executable, "-c", script, write_saved_model(tmp_path / "model")]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    printed = [subprocess.check_output(command, env=environment, text=True, timeout=600).strip() for _ in range(2)]
    assert printed == ["[[10.0, 12.0]] True", "[[10.0, 12.0]] False"]
