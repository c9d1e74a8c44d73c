"""Measures throughput and latency while several threads call one model at once.

    python benchmarks/callers.py [--callers N ...] [--seconds S] CASE [CASE ...]

Each thread repeats the case's first step.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness import sessions
from public_cases import first_step


def latencies(call, end):
    times = []
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def measure(call, callers, seconds):
    """Gives the calls a second, and each caller's latencies."""
    with ThreadPoolExecutor(callers) as threads:
        start = time.perf_counter()
        times = list(threads.map(latencies, [call] * callers, [start + seconds] * callers))
        return sum(map(len, times)) / (time.perf_counter() - start), times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+", help="folders, such as build/workloads/resnet50")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--seconds", type=float, default=2, help="for each number of callers on each case")
    options = parser.parse_args()

    print(
        "| case | callers | calls a second | median, ms | 99th percentile, ms | slowest caller's rate over fastest's |"
    )
    print("| --- " * 6 + "|")
    for folder in options.cases:
        call = first_step(sessions.Tensorkiln, folder)
        for callers in options.callers:
            measure(call, callers, 0)  # so that each caller's buffers exist
            rate, times = measure(call, callers, options.seconds)
            median, tail = 1e3 * np.percentile(np.concatenate(times), [50, 99])
            means = [np.mean(one_caller) for one_caller in times]
            fairness = min(means) / max(means)
            print(
                f"| `{folder.name}` | {callers} | {rate:.4g} | {median:.3g} | {tail:.3g} | {fairness:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
