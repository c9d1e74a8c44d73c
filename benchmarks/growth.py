"""Measures how the time and memory of loading and compiling grow with the number of nodes.

    python benchmarks/growth.py [--nodes N] [--engine ENGINE] [FORM ...]

Each graph gets a fresh process and an empty cache, and its answer is checked. Times are CPU seconds of all threads.
Memory is how far the peak resident size rises above that of a process that has compiled a graph of 30 nodes.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkiln

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import large_graphs


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def timed_run(path, expected, engine):
    start = time.process_time()
    with tensorkiln.load(path, engine=engine) as model:
        loaded = time.process_time()
        y = model.run("y:0", {"x:0": large_graphs.X})
        times = loaded - start, time.process_time() - loaded
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-3)
    return times


def measure(small, large, engine):
    timed_run(*small, engine)
    before = peak_megabytes()
    return *timed_run(*large, engine), peak_megabytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"some of {', '.join(large_graphs.FORMS)}")
    parser.add_argument("--nodes", type=int, action="append", help="by default, 10,000 and 100,000")
    parser.add_argument("--engine", default="auto")
    options = parser.parse_args()
    print("| form | nodes | load, s | first call, s | memory, MB |\n| --- | --- | --- | --- | --- |")
    for form in options.forms or ["chain", "varied_chain", "wide_sum", "wide_concat"]:
        for nodes in options.nodes or [10_000, 100_000]:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                graphs = [large_graphs.write(Path(folder, f"{size}.pb"), form, size) for size in (30, nodes)]
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    load, first_call, memory = pool.apply(measure, [*graphs, options.engine])
            print(f"| `{form}` | {nodes:,} | {load:.2f} | {first_call:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
