"""Times streams of calls whose shapes keep changing, on tensorkiln and its peers. README.md has the method."""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import tables
from harness.jobs import Failure, Result, run_worker


class Config(NamedTuple):
    runtime: str
    function: str  # in harness/runtimes.py
    converted: str | None = None  # the file that it opens in place of the SavedModel
    onednn: bool = False


CONFIGS = {
    "tensorkiln": Config("tensorkiln", "open_tensorkiln"),
    "tensorflow": Config("tensorflow", "open_session"),
    "tensorflow, oneDNN": Config("tensorflow", "open_session", onednn=True),
    "onnxruntime": Config("onnxruntime", "open_onnxruntime", "model.onnx"),
    "openvino": Config("openvino", "open_openvino", "model.xml"),
}
RUNTIMES = list(dict.fromkeys(config.runtime for config in CONFIGS.values()))
BUILD_TIMEOUT = 3600


def measure(folder: Path, config: Config, args: argparse.Namespace) -> Result:
    python = sys.executable if config.runtime == "tensorkiln" else args.peer_python
    job = {"task": "replay", "folder": str(folder), "threads": args.threads, **config._asdict()}
    with tempfile.TemporaryDirectory() as cache:
        try:
            return run_worker(python, job, args.timeout, config.onednn, cache)
        except Failure as failure:
            return {"status": failure.status, "note": str(failure)[:400]}


def summarise(results: dict[str, Result]) -> Result:
    """Finds a stream's fastest peer and our lead over it, which is None if either side has no time."""
    seconds = {name: result["rest_s"] for name, result in results.items() if result["status"] == "ok"}
    ours = seconds.pop("tensorkiln", None)
    peer = min(seconds, key=seconds.get, default=None)
    return {"peer": peer, "lead": seconds[peer] / ours if peer and ours else None, "configs": results}


def render(streams: dict[str, Result], mean: float | None) -> str:
    def figure(value: float | None) -> str:
        return "-" if value is None else tables.number(value)

    def cell(result: Result) -> str:
        if result["status"] != "ok":
            return result["status"]
        return " / ".join(figure(result[key]) for key in ("first_s", "rest_s", "worst_ms"))

    rows = [["stream", *next(iter(streams.values()))["configs"], "lead"]]
    rows += [[name, *map(cell, x["configs"].values()), figure(x["lead"])] for name, x in streams.items()]
    notes = {name: x["configs"].get("tensorkiln", {}).get("note") for name, x in streams.items()}
    return "\n\n".join(
        [
            "First call, s / all the other calls, s / the slowest of those, ms",
            tables.table(rows),
            *(f"{name}: {note}" for name, note in notes.items() if note),
            f"Geometric mean of the lead over the fastest peer: {figure(mean)}",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="streams are built here if they are missing")
    parser.add_argument("names", nargs="*", help="streams (default: all)")
    parser.add_argument("--runtimes", type=lambda text: text.split(","), default=RUNTIMES, help=",".join(RUNTIMES))
    parser.add_argument("--seed", type=int, default=0, help="of the streams that are built")
    parser.add_argument("--calls", type=int, default=200, help="in each stream that is built")
    parser.add_argument("--threads", type=int, default=2, help="every process is confined to this many CPUs")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one runtime on one stream")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has the peers")
    parser.add_argument("--json", type=Path, help="write every result here")
    args = parser.parse_intermixed_args()
    cpus = sorted(os.sched_getaffinity(0))
    if unknown := set(args.runtimes) - set(RUNTIMES):
        parser.error(f"no such runtime: {', '.join(sorted(unknown))}")
    if not 1 <= args.threads <= len(cpus):
        parser.error(f"--threads must be between 1 and {len(cpus)}")
    if args.calls < 2:
        parser.error("--calls must be at least 2")
    os.sched_setaffinity(0, cpus[: args.threads])  # workers inherit it
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running worker is stopped too

    job = {
        "task": "build_streams",
        "folder": str(args.folder),
        "names": args.names,
        "seed": args.seed,
        "calls": args.calls,
    }
    try:
        run_worker(args.peer_python, job, BUILD_TIMEOUT)
    except Failure as failure:
        parser.error(f"cannot build the streams: {failure}")
    configs = {name: config for name, config in CONFIGS.items() if config.runtime in args.runtimes}
    folders = [path.parent for path in sorted(args.folder.glob("*/calls.pickle"))]
    streams = {
        folder.name: summarise({name: measure(folder, config, args) for name, config in configs.items()})
        for folder in folders
        if not args.names or folder.name in args.names
    }
    leads = [stream["lead"] for stream in streams.values()]
    mean = statistics.geometric_mean(leads) if all(leads) else None
    if args.json:
        args.json.write_text(json.dumps({"streams": streams, "geometric_mean": mean}, indent=1))
    print(render(streams, mean))
    ours = [stream["configs"]["tensorkiln"] for stream in streams.values() if "tensorkiln" in configs]
    return int(any(result["status"] != "ok" for result in ours))


if __name__ == "__main__":
    sys.exit(main())
