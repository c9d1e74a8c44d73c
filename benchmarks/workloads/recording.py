"""Builds one workload, and saves it as a case with TensorFlow's answers."""

from __future__ import annotations

import json
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from harness.cases import Values, mismatch, write_case
from harness.sessions import TensorFlow
from workloads.builder import GRAPH, SAVED_MODEL, SIGNATURE, Builder, Feeds, Workload


def reference_outputs(model: Path, workload: Workload) -> list[Feeds]:
    """Runs each step on TensorFlow, with the model loaded back from disk."""
    reference = TensorFlow(model, {})
    with reference.session:
        if workload.fetches:
            return [dict(zip(workload.fetches, reference.run(workload.fetches, feeds))) for feeds in workload.steps]
        return [reference.call(SIGNATURE, feeds) for feeds in workload.steps]


def reject_trivial_outputs(outputs: list[Feeds], tolerance: float | None) -> None:
    """Refuses outputs that a runtime could match without doing the work."""
    for name, first in outputs[0].items():
        if not all(np.isfinite(step[name]).all() for step in outputs):
            raise RuntimeError(f"{name} is not finite")
        if np.abs(first).max() < 1e-6:
            raise RuntimeError(f"{name} is all but zero")
        if mismatch(outputs[1][name], np.asarray(first), tolerance) is None:
            raise RuntimeError(f"{name} is the same in the first two steps")


def build(make: Callable[[Builder], Workload], group: str, folder: Path, seed: int, variant: bool) -> Workload:
    if folder.exists():
        shutil.rmtree(folder)  # with the peers' conversions of the old model
    folder.mkdir(parents=True)
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    workload = make(Builder(folder, np.random.default_rng([seed, zlib.crc32(folder.name.encode())]), variant))
    model = GRAPH if workload.fetches else SAVED_MODEL
    outputs = reference_outputs(folder / model, workload)
    reject_trivial_outputs(outputs, workload.tolerance)

    values = Values()
    entry = {"fetches": workload.fetches} if workload.fetches else {"signature": SIGNATURE}
    steps = [
        {
            **entry,
            "feeds": {name: values.add(array) for name, array in feeds.items()},
            "expect": {name: values.add(expect[name]) for name in sorted(expect)},
        }
        for feeds, expect in zip(workload.steps, outputs, strict=True)
    ]
    tolerance = {} if workload.tolerance is None else {"tolerance": workload.tolerance}
    spec = {"about": workload.about, "model": model, "compiles": workload.compiles, **tolerance, "steps": steps}
    write_case(folder, spec, values)
    facts = {name: getattr(workload, name) for name in ("flops", "bytes", "stateful", "random")}
    facts = {"group": group, "seed": seed, "variant": variant, **facts}
    (folder / "workload.json").write_text(json.dumps(facts, indent=1) + "\n")
    return workload
