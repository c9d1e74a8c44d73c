"""Exports models, checks their answers from a C program, and times that beside the JIT.

    python benchmarks/exported.py [--threads N] [--seconds S] [--keep FOLDER] CASE ...

A case is a folder in the format that README.md describes, whose steps call one signature. It is
exported once for each set of shapes. The exit code is 1 if an answer is wrong, or if C is over 10% slower.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import tensorkiln
from harness.cases import mismatch, read_case, read_value

HERE = Path(__file__).resolve().parent
MOST_RATIO = 1.1
ROUNDS = 15


class Case:
    """The steps of a case that have the same shapes."""

    def __init__(self, folder, spec, steps):
        self.model, self.signature = folder / spec["model"], spec["steps"][0]["signature"]
        self.steps = steps
        self.inputs, self.outputs, _ = steps[0]
        self.name = f"`{folder.name}` {' '.join(str(list(x.shape)) for x in self.inputs.values())}"

    def mismatches(self, run):
        for number, (inputs, expected, tolerance) in enumerate(self.steps):
            _, outputs = run(inputs, 1)
            for key, wanted in expected.items():
                if problem := mismatch(outputs[key], wanted, tolerance):
                    yield f"{self.name}, step {number}, {key}: {problem}"


def read_cases(folder):
    (spec, arrays), by_shapes = read_case(folder), defaultdict(list)
    for step in spec["steps"]:
        inputs, outputs = (
            {key: read_value(x[key], arrays) for key in sorted(x)} for x in (step["feeds"], step["expect"])
        )
        shapes = tuple(x.shape for x in inputs.values())
        by_shapes[shapes].append((inputs, outputs, step.get("tolerance", spec.get("tolerance"))))
    return [Case(folder, spec, steps) for steps in by_shapes.values()]


def build(case, folder):
    shapes = [f"--shape={key}={','.join(map(str, x.shape))}" for key, x in case.inputs.items()]
    options = [*shapes, "--signature", case.signature, "--name", "model", "--out", folder]
    subprocess.run([sys.executable, "-m", "tensorkiln", "export", case.model, *options], check=True)
    counts = {"INPUT": len(case.inputs), "OUTPUT": len(case.outputs)}
    (folder / "ports.h").write_text("".join(f"model_{x}_{i}_BYTES,\n" for x in counts for i in range(counts[x])))
    link = ["cc", "-Wl,-z,defs", "model.o", "-lm", "-lpthread"]
    subprocess.run([*link, "-shared", "-o", "model.so"], cwd=folder, check=True)
    subprocess.run([*link, "-O2", "-I.", HERE / "exported.c", "-o", "exported"], cwd=folder, check=True)


def in_c(case, process):
    def run(inputs, count):
        process.stdin.write(b"".join(x.tobytes() for x in (np.int64(count), *inputs.values())))
        process.stdin.flush()
        times = np.frombuffer(process.stdout.read(8 * count), np.int64)
        read = process.stdout.read
        return times, {key: np.frombuffer(read(x.nbytes), x.dtype).reshape(x.shape) for key, x in case.outputs.items()}

    return run


def in_jit(signature):
    def run(inputs, count):
        times = []
        for _ in range(count):
            start = time.perf_counter_ns()
            outputs = signature(inputs)
            times.append(time.perf_counter_ns() - start)
        return times, outputs

    return run


def measure(case, runs, seconds):
    """Each one's median nanoseconds in each round. They take turns, so that both meet the same noise."""
    warm = [np.median(run(case.inputs, 3)[0]) for run in runs]
    count = max(int(seconds * 1e9 / ROUNDS / sum(warm)), 3)
    medians = []
    for _ in range(ROUNDS):
        medians.append([])
        for run in runs:
            time.sleep(0.005)  # until the other's threads have stopped spinning
            medians[-1].append(np.median(run(case.inputs, count)[0]))
    return medians


def check(case, folder, threads, seconds):
    """Prints a row of the table, and yields what is wrong."""
    if not (folder / "exported").exists():
        build(case, folder)
    command = [folder / "exported", folder / "model.weights", str(threads)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        tensorkiln.load(case.model, engine="compiled", threads=threads) as model,
    ):
        runs = in_c(case, process), in_jit(model.signatures[case.signature])
        for run in runs:
            yield from case.mismatches(run)
        medians = measure(case, runs, seconds)
    c, jit = np.median(medians, axis=0) / 1e6
    ratio = statistics.median(c / jit for c, jit in medians)
    print(f"| {case.name} | {c:.3g} | {jit:.3g} | {ratio:.2f} |", flush=True)
    if ratio > MOST_RATIO:
        yield f"{case.name} takes {ratio:.2f} times as long from C"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each case")
    parser.add_argument("--keep", type=Path, help="keep the exports in this folder, and use those that it has")
    options = parser.parse_args()
    problems = []
    print("| model and input shapes | C, ms | JIT, ms | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in options.cases:
            for number, case in enumerate(read_cases(folder.resolve())):
                exported = Path(options.keep or scratch, f"{folder.resolve().name}-{number}").resolve()
                problems += check(case, exported, options.threads, options.seconds)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
