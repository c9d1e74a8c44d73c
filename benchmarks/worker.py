"""Does one job of bench.py or traffic.py in a process of its own. harness/jobs.py starts it."""

from __future__ import annotations

import json
import os
import pickle
import re
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from harness import runtimes

Job = dict[str, Any]


def timed_calls(call: runtimes.Call, feeds: runtimes.Arrays, seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < deadline:
        start = time.perf_counter()
        call(feeds)
        times.append(time.perf_counter() - start)
    return times


def peak_rss_mb() -> float:
    # Not getrusage: its ru_maxrss includes the parent's size at the time of the fork.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def model_of(job: Job) -> runtimes.Model:
    return runtimes.Model(Path(job["path"]), job["signature"], job["inputs"], job["outputs"])


def convert(job: Job) -> dict[str, float]:
    getattr(runtimes, job["function"])(model_of(job), Path(job["target"]))
    return {}


def measure(job: Job, folder: Path, replies: TextIO) -> dict[str, float]:
    """Saves a workload's outputs for bench.py to check, and then times its first step."""
    model = model_of(job)

    def feeds_of(step: int) -> runtimes.Arrays:
        # bench.py pickles strings, since NumPy's own string type drops trailing zeros.
        with np.load(Path(job["feeds"]) / f"{step}.npz", allow_pickle=True) as arrays:
            return {name: arrays[name] for name in model.inputs}

    call = getattr(runtimes, job["function"])(model, job["threads"], **job["options"])
    feeds = feeds_of(0)
    outputs = call(feeds)
    first_result = time.time() - job["started"]
    np.savez(folder / "0.npz", **outputs)
    del outputs
    for step in range(1, job["steps"]):
        np.savez(folder / f"{step}.npz", **call(feeds_of(step)))

    print("ready", flush=True, file=replies)
    if not sys.stdin.readline():  # bench.py answers only if the outputs are right
        return {}
    timed_calls(call, feeds, job["seconds"] / 4, at_least=1)
    times = timed_calls(call, feeds, job["seconds"], at_least=3)
    np.savez(folder / "warm.npz", **call(feeds))
    return {"latency_ms": 1e3 * statistics.median(times), "first_result_s": first_result, "rss_mb": peak_rss_mb()}


def build_streams(job: Job) -> dict[str, float]:
    from workloads import streams

    streams.build_missing(Path(job["folder"]), job["names"], job["seed"], job["calls"])
    return {}


def replay(job: Job) -> dict[str, str | float]:
    """Times each call of a stream, and checks its answer. A converted model keeps its open sizes."""
    from harness.cases import mismatch  # Its ml_dtypes would add to the start-up that `measure` times.

    folder = Path(job["folder"])
    shape, inputs, answers = pickle.loads((folder / "calls.pickle").read_bytes())
    dtype = inputs[0].dtype.name
    model = runtimes.Model(folder / "saved_model", "serving_default", {"x": (dtype, shape)}, ["y"])
    if job["converted"]:
        target = folder / job["converted"]
        if not target.exists() and target.suffix == ".xml":
            runtimes.to_openvino(model, target)
        elif not target.exists():
            runtimes.to_onnx(runtimes.Model(model.path, model.signature, {"x": (dtype, [])}, ["y"]), target)
        model.path = target
    call, seconds = getattr(runtimes, job["function"])(model, job["threads"]), []
    for index, (x, want) in enumerate(zip(inputs, answers)):
        start = time.perf_counter()
        got = call({"x": x})["y"]
        seconds.append(time.perf_counter() - start)
        if why := mismatch(got, want, 1e-3):
            return {"status": "WRONG", "note": f"call {index}: {why}"}
    return {"status": "ok", "first_s": seconds[0], "rest_s": sum(seconds[1:]), "worst_ms": 1e3 * max(seconds[1:])}


def describe(error: Exception) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    missing = re.search(r"No conversion rule found for operations: \w+(, \w+)*", text)  # buried by OpenVINO
    return missing[0] if missing else text


def main() -> None:
    # Both peers report their use over the network unless stopped. OpenVINO falls back to a stub.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None

    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a runtime prints goes to the log
    try:
        match job["task"]:
            case "convert":
                result = convert(job)
            case "measure":
                result = measure(job, folder, replies)
            case "build_streams":
                result = build_streams(job)
            case "replay":
                result = replay(job)
    except Exception as error:
        traceback.print_exc()
        result = {"error": describe(error)}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
