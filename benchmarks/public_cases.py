"""Times the first step of cases on tensorkiln and on TensorFlow's Session.run, in turns.

    python benchmarks/public_cases.py [--seconds S] FOLDER [NAME ...]

Without names it takes every case in FOLDER that TensorFlow can run. The smallest lead comes first, and the exit code
is 1 if tensorkiln is slower on one.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from harness import sessions
from harness.cases import read_case, read_value

ROUNDS = 5


def first_step(runtime, folder):
    spec, arrays = read_case(folder)
    step = next(step for step in spec["steps"] if step.get("expect"))
    load = {key: folder / value if key == "checkpoint" else value for key, value in spec.get("load", {}).items()}
    model = runtime(folder / spec["model"], load)

    def call_of(step):
        feeds = {name: read_value(reference, arrays) for name, reference in step.get("feeds", {}).items()}
        if "signature" in step:
            return partial(model.call, step["signature"], feeds)
        return partial(model.run, step["fetches"], feeds)

    for earlier in spec["steps"][: spec["steps"].index(step) + 1]:
        if "error" not in earlier:
            call_of(earlier)()
    return call_of(step)


def latency(call, seconds):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(calls, seconds):
    rounds = [[latency(call, seconds / ROUNDS) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds a folder for each case")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each runtime on each case")
    options = parser.parse_args()

    rows = []
    for folder in sorted(file.parent for file in options.folder.glob("*/case.json")):
        if folder.name in options.names if options.names else "tensorflow_refuses" not in read_case(folder)[0]:
            calls = [first_step(runtime, folder) for runtime in (sessions.Tensorkiln, sessions.TensorFlow)]
            ours, theirs = compare(calls, options.seconds)
            rows.append((theirs / ours, folder.name, ours, theirs))
    if not rows:
        parser.error(f"no such cases in {options.folder}")
    print("| case | tensorkiln, ms | TensorFlow, ms | lead |\n| --- | --- | --- | --- |")
    for lead, name, ours, theirs in sorted(rows):
        print(f"| `{name}` | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {lead:.1f} |")
    leads = [lead for lead, *_ in rows]
    print(f"\nThe geometric mean of the leads is {statistics.geometric_mean(leads):.1f}.")
    return min(leads) < 1


if __name__ == "__main__":
    sys.exit(main())
