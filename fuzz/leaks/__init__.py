"""Uses a model for long on each engine, and requires the process to stay the same size."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fuzz.isolation import Crash, isolated
from fuzz.leaks.runs import RUNS, Usage, quarters

_TRIALS = list(itertools.product(RUNS, ["compiled", "auto", "dataflow"]))
SEEDS = range(len(_TRIALS))

# The first half of a run fills the caches. The second may add this much: llvmlite loses 1.5 KB for each module.
_ALLOWED = Usage(megabytes=4, mappings=16, descriptors=0, threads=0)


def run(seeds: range) -> Iterator[str]:
    from fuzz.leaks.model import write_model  # The children have no use for TensorFlow.

    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"))
        for seed in seeds:
            name, engine = _TRIALS[seed % len(_TRIALS)]
            case = name, engine, model, Path(folder, f"cache{seed}")
            ((_, usages),) = isolated(quarters, [case], cpu_seconds=1800)
            if isinstance(usages, Crash):
                yield f"seed {seed}: {usages.description}"
                continue
            sizes = ", ".join(f"{usage.megabytes:.1f}" for usage in usages)
            print(f"{RUNS[name].count:,} {name}, {engine}: {sizes} MB after each quarter", flush=True)
            for what, half, end, allowed in zip(Usage._fields, usages[1], usages[-1], _ALLOWED):
                if end - half > allowed:
                    yield f"seed {seed}: the {what} grew from {half:g} to {end:g}"
