"""Uses a model for long on each engine, and requires the process to grow by no more than llvmlite leaks."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fuzz.isolation import Crash, isolated
from fuzz.leaks.runs import RUNS, Usage, quarters

_TRIALS = list(itertools.product(RUNS, ["compiled", "auto", "dataflow"]))
SEEDS = range(len(_TRIALS))

# The first half of a run fills the caches. The second may add this much.
_ALLOWED = Usage(megabytes=3, mappings=16, descriptors=0, threads=0)
# llvmlite never frees a pass builder's callbacks, and a builder serves one module.
_MEGABYTES_LOST_BY_MODULE = 0.0015


def run(seeds: range) -> Iterator[str]:
    from fuzz.leaks.model import write_model  # The children have no use for TensorFlow.

    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "model"))
        for seed in seeds:
            name, engine = _TRIALS[seed % len(_TRIALS)]
            case = name, engine, model, Path(folder, f"cache{seed}")
            ((_, result),) = isolated(quarters, [case], cpu_seconds=1800)
            if isinstance(result, Crash):
                yield f"seed {seed}: {result.description}"
                continue
            usages, modules = zip(*result)
            lost = (modules[-1] - modules[1]) * _MEGABYTES_LOST_BY_MODULE
            allowance = _ALLOWED._replace(megabytes=_ALLOWED.megabytes + lost)
            sizes = ", ".join(f"{usage.megabytes:.1f}" for usage in usages)
            print(f"{RUNS[name].count:,} {name}, {engine}: {sizes} MB after each quarter", flush=True)
            print(f"    of which llvmlite lost {lost:.1f} MB in the second half", flush=True)
            for what, half, end, allowed in zip(Usage._fields, usages[1], usages[-1], allowance):
                if end - half > allowed:
                    yield f"seed {seed}: the {what} grew from {half:g} to {end:g}"
