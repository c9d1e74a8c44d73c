"""Builds benchmark workloads, each as a case in OUT_DIR/NAME. Needs TensorFlow."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from workloads import core, field, models
from workloads.recording import build

GROUPS = {"core": core.WORKLOADS, "models": models.WORKLOADS, "field": field.WORKLOADS}


def main() -> None:
    known = {make.__name__: (make, group) for group, makers in GROUPS.items() for make in makers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", help=f"groups or workloads (default: all): {', '.join([*GROUPS, *known])}")
    parser.add_argument("--seed", type=int, default=0, help="for weights and inputs")
    parser.add_argument("--variant", action="store_true", help="use other, odd sizes")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - {*GROUPS, *known}:
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    for name, (make, group) in known.items():
        if not args.names or {name, group} & set(args.names):
            start = time.perf_counter()
            workload = build(make, group, args.out_dir / name, args.seed, args.variant)
            print(f"{name:16} {time.perf_counter() - start:5.1f} s  {workload.about}", flush=True)


if __name__ == "__main__":
    main()
