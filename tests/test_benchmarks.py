"""Runs the benchmark suite on its smallest workload and stream. No test looks at a time."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
OURS_ONLY = ["--runtimes", "tensorkiln", "--threads", 1, "--timeout", 600]


def run(script, *arguments, status=0):
    done = subprocess.run([sys.executable, BENCHMARKS / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def workloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")
    run("build.py", folder, "mlp_b1")
    return folder


def test_bench_times_a_right_answer_and_refuses_a_wrong_one(workloads, tmp_path):
    folder = shutil.copytree(workloads, tmp_path / "workloads")
    spec_file = shutil.copytree(folder / "mlp_b1", folder / "swapped") / "case.json"
    spec = json.loads(spec_file.read_text())
    spec["steps"][1]["expect"] = spec["steps"][0]["expect"]
    spec_file.write_text(json.dumps(spec))

    options = ["--quick", "--rounds", 1, "--seconds", 0, "--json", tmp_path / "bench.json"]
    assert "swapped, tensorkiln: step 1, logits" in run("bench.py", folder, *OURS_ONLY, *options, status=1)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    right, wrong = (results[name]["runtimes"]["tensorkiln"] for name in ("mlp_b1", "swapped"))
    assert right["status"] == "ok" and "latency_ms" in right
    assert wrong["status"] == "WRONG" and "latency_ms" not in wrong


def test_serving_times_both_protocols(workloads):
    table = run("serving.py", workloads / "mlp_b1", "--seconds", 0, "--clients", 2)
    assert all(f"| {x} | {y} |" in table for x in ("REST", "gRPC") for y in ("tensorkiln", "TensorFlow", "empty"))


def test_traffic_builds_and_replays_a_stream(tmp_path):
    run("traffic.py", tmp_path, "ranking", "--calls", 3, *OURS_ONLY, "--json", tmp_path / "traffic.json")
    streams = json.loads((tmp_path / "traffic.json").read_text())["streams"]
    assert {name: x["configs"]["tensorkiln"]["status"] for name, x in streams.items()} == {"ranking": "ok"}


def test_the_sweep_times_the_ops_that_match_and_names_those_without_a_case():
    printed = run("sweep.py", "^(Relu6|ResourceScatterAdd|Identity)$", "--seconds", 0)
    rows = {line.split("`")[1] for line in printed.splitlines() if line.startswith("| `")}
    assert rows == {"Relu6", "ResourceScatterAdd"}
    assert "control: Identity\n" in printed


@pytest.mark.parametrize("script", ["exported.py", "growth.py", "public_cases.py", "scaling.py"])
def test_the_other_commands_start(script):
    assert "usage:" in run(script, "--help")


def test_a_case_gives_back_its_arrays(tmp_path):
    cases = runpy.run_path(BENCHMARKS / "harness/cases.py")
    arrays = [np.array([[b"a\0", b""]], object), np.array([1.5, np.nan], ml_dtypes.bfloat16), np.arange(3)]
    values = cases["Values"]()
    cases["write_case"](tmp_path, {"arrays": [values.add(array) for array in arrays]}, values)
    spec, stored = cases["read_case"](tmp_path)
    for reference, array in zip(spec["arrays"], arrays, strict=True):
        assert cases["mismatch"](cases["read_value"](reference, stored), array, None) is None
        assert cases["mismatch"](np.flip(array), array, None) is not None
