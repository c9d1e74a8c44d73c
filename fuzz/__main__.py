"""Runs the parts of the long run, and exits with 1 if any of them finds a fault."""

import argparse
import importlib
import pkgutil
import sys
import time
from pathlib import Path

_HERE = Path(__file__).parent
PARTS = [module.name for module in pkgutil.iter_modules([str(_HERE)]) if module.ispkg]


def seed_range(text: str) -> range:
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--seeds", type=seed_range, metavar="FIRST[:STOP]", help="by default, each part's own range")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")

    sys.path.append(str(_HERE.parent / "tests"))  # The parts build models with the tests' helpers.
    faults = 0
    for name in options.parts or PARTS:
        part = importlib.import_module(f"fuzz.{name}")
        seeds = part.SEEDS if options.seeds is None else options.seeds
        print(f"== {name}, seeds {seeds.start}:{seeds.stop}", flush=True)
        started = time.monotonic()
        for fault in part.run(seeds):
            faults += 1
            print(f"FAULT {name}: {fault}", flush=True)
        print(f"== {name} took {time.monotonic() - started:.0f} s", flush=True)
    print(f"{faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
