"""Times each op alone beside TensorFlow, at a small and a large size, and lists the slowest first.

    python benchmarks/sweep.py [PATTERN ...]

Each case is a SavedModel with open sizes, whose answers are checked first. Times are the least CPU time of several
calls on one thread, with NumPy arrays in and out. A ratio below 1 means that tensorkiln is faster. The ops that have no
case are named at the end. If an answer is wrong or a case fails, the exit status is 1.
"""

import argparse
import re
import statistics
import sys
from functools import partial

import numpy as np

from harness.small_graphs import measure, tf
from tensorkiln import errors, ops
from workloads.single_ops import CASES, LARGE, SMALL


def assert_same(found, expected, case):
    """Floats may differ by the case's tolerance, as a share of their own size plus the tensor's mean size."""
    found, expected = case.view(np.asarray(found)), case.view(np.asarray(expected))
    assert found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}"
    wrong = found != expected
    if expected.dtype.kind in "fc" and np.any(wrong):
        typical = np.mean(np.abs(expected), where=np.isfinite(expected), dtype=float)
        wrong = ~np.isclose(found, expected, case.tolerance, case.tolerance * typical, equal_nan=True)
    assert not np.any(wrong), f"{np.count_nonzero(wrong)} of {expected.size} values differ"


def uncovered(is_chosen):
    """Returns, by family, the ops with a lowering or a pure host kernel that no case times."""
    covered, families = {case.op for case in CASES.values()}, {}
    for name, op in sorted(ops.all_ops().items()):
        if is_chosen(name) and name not in covered and (op.lower or (op.host and not op.stateful)):
            families.setdefault(op.modules[0].split(".")[0], []).append(name)
    return families


def print_table(times):
    print("| op | small, µs | TensorFlow | ratio | large, µs | TensorFlow | ratio |\n" + "| --- " * 7 + "|")
    ratios = {name: [ours / theirs for ours, theirs in pairs] for name, pairs in times.items()}
    for name in sorted(times, key=lambda name: -ratios[name][-1]):
        cells = (f"{ours * 1e6:.0f} | {theirs * 1e6:.0f} | {ours / theirs:.2f}" for ours, theirs in times[name])
        print(f"| `{name}` | {' | '.join(cells)} |")
    small, large = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    count = len({CASES[name].op for name in times})
    print(f"\n{len(times)} cases of {count} ops. Geometric mean of the ratios: {small:.2f} small, {large:.2f} large.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="a regular expression to find in a case's name")
    parser.add_argument("--seconds", type=float, default=0.005, help="the least time to spend on each measurement")
    options = parser.parse_args()
    is_chosen = re.compile("|".join(options.patterns)).search
    times, failures = {}, []
    for name in filter(is_chosen, CASES):
        case = CASES[name]
        try:
            times[name] = measure(case.build, [SMALL, LARGE], partial(assert_same, case=case), options.seconds)
        except (AssertionError, errors.OpError, tf.errors.OpError) as error:
            failures.append(f"{name}: {str(error)[:300]}")
    if times:
        print_table(times)
    if families := uncovered(is_chosen):
        print("\nOps without a case:", *(f"{key}: {' '.join(x)}" for key, x in sorted(families.items())), sep="\n")
    if failures:
        sys.exit("\n".join(["\nFailed:", *failures]))


if __name__ == "__main__":
    main()
