"""The GPU's kernels under Oclgrind, which reports data races and accesses out of bounds. PoCL would hide both."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpu_races

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs the program oclgrind")

# Oclgrind lacks some intrinsics that the optimiser brings in.
OCLGRIND = ["oclgrind", "--data-races", "--max-errors", "3", "--build-options", "-cl-opt-disable"]


def under_oclgrind(*arguments):
    """Oclgrind reports to the standard error, and leaves the exit status as it is."""
    folder = Path(gpu_races.__file__).parents[1]
    settings = {"PYOPENCL_NO_CACHE": "1", "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    command = [*OCLGRIND, sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=900)


def test_no_kernel_has_a_race():
    done = under_oclgrind("-m", "support.gpu_races")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert done.stdout.count("on Oclgrind") == len(gpu_races.CASES)


def test_a_missing_barrier_is_reported():
    script = """if True:
        from support import gpu_races
        from tensorkiln.codegen.loops import groups
        groups.barrier = lambda: None
        gpu_races.run("column sums")
    """
    assert "data race at local memory" in under_oclgrind("-c", script).stderr
