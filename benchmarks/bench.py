"""Times the workloads that build.py made on tensorkiln and its peers, after checking their outputs."""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import tables
from harness.built_workload import BuiltWorkload
from harness.configs import CONVERSIONS, RUNTIMES, Config, configs
from harness.jobs import Failure, Result, run_worker

METRICS = ["latency_ms", "first_result_s", "rss_mb"]
CONTENDER = 2.5  # later runs retry configurations within this factor of the best; one timing can be 2x off


@dataclass
class Bench:
    workload: BuiltWorkload
    args: argparse.Namespace

    def model(self, source: str | None) -> Path:
        """Returns the model in the given form. A conversion is made once, and a refusal is remembered too."""
        if source is None:
            return self.workload.folder / self.workload.spec["model"]
        target = self.workload.folder / "converted" / source
        record = target.with_name(source + ".json")
        if not record.exists():
            function, origin = CONVERSIONS[source]
            job = {"task": "convert", "function": function, "path": str(self.model(origin)), "target": str(target)}
            target.parent.mkdir(exist_ok=True)
            start, error = time.perf_counter(), None
            try:
                run_worker(self.args.peer_python, self.workload.interface | job, 5 * self.args.timeout)
            except Failure as failure:
                if failure.status != "fails" or str(failure).startswith("ModuleNotFoundError"):
                    raise  # may be down to this machine, so try again next time
                error = str(failure)
            record.write_text(json.dumps({"seconds": time.perf_counter() - start, "error": error}))
        if error := json.loads(record.read_text())["error"]:
            raise Failure("no conversion", error)
        return target

    def measure(self, runtime: str, config: Config) -> Result:
        workload = self.workload
        same_stream = True
        if runtime == "litert" and not workload.freezable:
            raise Failure("not tried", "only stateless SavedModels without strings are converted")

        def check(folder: Path) -> None:
            nonlocal same_stream
            for step in range(len(workload.expected)):
                why = workload.check(folder / f"{step}.npz", step, same_stream)
                if why and workload.facts["random"] and runtime not in ("tensorkiln", "tensorflow"):
                    same_stream = False
                    why = workload.check(folder / f"{step}.npz", step, same_stream)
                if why:
                    raise Failure("WRONG", why)

        def recheck(folder: Path) -> None:
            if not workload.facts["stateful"] and (why := workload.check(folder / "warm.npz", 0, same_stream)):
                raise Failure("WRONG", f"once warm, {why}")

        job = {
            **workload.interface,
            "task": "measure",
            "function": config.function,
            "path": str(self.model(config.source)),
            "options": config.options,
            "threads": config.threads or self.args.threads,
            "feeds": str(workload.scratch),
            "steps": len(workload.expected),
            "seconds": self.args.seconds,
        }
        python = sys.executable if runtime == "tensorkiln" else self.args.peer_python
        result = run_worker(python, job, self.args.timeout, config.onednn, check=check, recheck=recheck)
        return {**result, "same_stream": same_stream}

    def attempt(self, runtime: str, config: Config) -> Result:
        try:
            result = {"status": "ok", **self.measure(runtime, config)}
            said = f"{tables.number(result['latency_ms'])} ms"
        except Failure as failure:
            result = {"status": failure.status, "reason": str(failure)}
            said = f"{failure.status}: {str(failure)[:200]}"
        print(f"{self.workload.folder.name}, {runtime} ({config.name}): {said}", file=sys.stderr, flush=True)
        return result

    def search(self, runtime: str) -> dict[str, Result]:
        """Tries a runtime's configurations: all of them once, and in later runs only those that came close."""
        record = self.workload.folder / "converted" / f"contenders-{runtime}-{self.args.threads}.json"
        contenders = json.loads(record.read_text()) if record.exists() else None
        tried = {}
        for config in configs(runtime, self.workload):
            if contenders is None or config.name in contenders:
                tried[config.name] = self.attempt(runtime, config)
                if self.args.quick and tried[config.name]["status"] == "ok":
                    return tried
        times = latencies(tried)
        if contenders is None and times:
            record.parent.mkdir(exist_ok=True)
            record.write_text(json.dumps([name for name in times if times[name] <= CONTENDER * min(times.values())]))
        return tried

    def run(self) -> dict[str, Result]:
        """Searches the configurations in the first round. In the others, the runtimes take turns with their best."""
        tried = {runtime: self.search(runtime) for runtime in self.args.runtimes}
        best: dict[str, Config] = {}
        rounds: dict[str, list[Result]] = {runtime: [] for runtime in tried}
        for runtime in tried:
            if times := latencies(tried[runtime]):
                name = min(times, key=times.get)
                best[runtime] = next(config for config in configs(runtime, self.workload) if config.name == name)
                rounds[runtime].append(tried[runtime][name])
        order = list(best)
        for _ in range(1, self.args.rounds):
            order = order[1:] + order[:1]
            for runtime in order:
                rounds[runtime].append(self.attempt(runtime, best[runtime]))
        return {runtime: summarise(tried[runtime], best.get(runtime), rounds[runtime]) for runtime in tried}


def latencies(tried: dict[str, Result]) -> dict[str, float]:
    return {name: result["latency_ms"] for name, result in tried.items() if result["status"] == "ok"}


def summarise(tried: dict[str, Result], best: Config | None, rounds: list[Result]) -> Result:
    """Combines one runtime's rounds. It counts only if every round succeeded."""
    details = {"config": best and best.name, "rounds": rounds, "tried": tried}
    failures = [result for result in rounds or tried.values() if result["status"] != "ok"]
    if failures:
        reasons = dict.fromkeys(result["reason"] for result in failures)
        status = "WRONG" if any(result["status"] == "WRONG" for result in failures) else failures[0]["status"]
        return {"status": status, "note": "; ".join(reason[:400] for reason in reasons), **details}
    notes = [
        f"not used: {name}: {result['reason'][:200]}" for name, result in tried.items() if result["status"] != "ok"
    ]
    if not rounds[0]["same_stream"]:
        notes.insert(0, "draws other random numbers than TensorFlow, so only the distribution was checked")
    medians = {metric: statistics.median(result[metric] for result in rounds) for metric in METRICS}
    return {"status": "ok", "note": "; ".join(notes), **medians, **details}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload_dir", type=Path)
    parser.add_argument("names", nargs="*", help="groups or workloads (default: all that are built)")
    parser.add_argument("--runtimes", type=lambda text: text.split(","), default=RUNTIMES, help=",".join(RUNTIMES))
    parser.add_argument("--threads", type=int, default=2, help="every process is confined to this many CPUs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timed calls in each round")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a run; a conversion gets 5 times that")
    parser.add_argument("--quick", action="store_true", help="do not search for each peer's best configuration")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has the peers")
    parser.add_argument("--json", type=Path, help="write every result here, after each workload")
    args = parser.parse_intermixed_args()

    facts = sorted(args.workload_dir.resolve().glob("*/workload.json"))
    groups = {path.parent: json.loads(path.read_text())["group"] for path in facts}
    cpus = sorted(os.sched_getaffinity(0))
    if not groups:
        parser.error(f"no workloads in {args.workload_dir}; run build.py first")
    if unknown := set(args.names) - {*groups.values(), *(folder.name for folder in groups)}:
        parser.error(f"not built: {', '.join(sorted(unknown))}")
    if unknown := set(args.runtimes) - set(RUNTIMES):
        parser.error(f"no such runtime: {', '.join(sorted(unknown))}")
    if not 1 <= args.threads <= len(cpus):
        parser.error(f"--threads must be between 1 and {len(cpus)}")
    os.sched_setaffinity(0, cpus[: args.threads])  # workers inherit it; not every pool obeys its own setting
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running worker is stopped too

    results = {}
    for folder in sorted(groups, key=groups.get):
        if args.names and not {folder.name, groups[folder]} & set(args.names):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            workload = BuiltWorkload(folder, Path(scratch))
            results[folder.name] = {**workload.facts, "runtimes": Bench(workload, args).run()}
        if args.json:
            settings = {name: getattr(args, name) for name in ("threads", "rounds", "seconds", "quick")}
            args.json.write_text(json.dumps({**settings, "results": results, **tables.compare(results)}, indent=1))
    print(tables.render(results))
    ours = [entry["runtimes"]["tensorkiln"] for entry in results.values() if "tensorkiln" in args.runtimes]
    return int(any(result["status"] != "ok" for result in ours))


if __name__ == "__main__":
    sys.exit(main())
