"""Reads a workload that build.py made, and checks a runtime's outputs against it."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from harness.cases import mismatch, read_case, read_value


class BuiltWorkload:
    """A case folder, with its feeds unpacked so that a worker can read them at little cost."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.facts = json.loads((folder / "workload.json").read_text())
        self.spec, arrays = read_case(folder)
        steps = self.spec["steps"]
        self.expected = [{name: read_value(ref, arrays) for name, ref in step["expect"].items()} for step in steps]
        feeds = [{name: read_value(ref, arrays) for name, ref in step["feeds"].items()} for step in steps]
        for index, step in enumerate(feeds):
            np.savez(scratch / f"{index}.npz", **step)
        dtypes = {name: "string" if array.dtype == object else array.dtype.name for name, array in feeds[0].items()}
        self.interface = {
            "signature": steps[0].get("signature"),
            "inputs": {name: (dtypes[name], array.shape) for name, array in feeds[0].items()},
            "outputs": list(self.expected[0]),
        }
        has_tables = "string" in dtypes.values()  # which a frozen graph cannot hold
        self.freezable = (folder / self.spec["model"]).is_dir() and not self.facts["stateful"] and not has_tables

    def check(self, file: Path, step: int, same_stream: bool) -> str | None:
        """Says how the outputs in `file` differ from those of `step`, or returns None."""
        with np.load(file) as outputs:
            for name, want in self.expected[step].items():
                if name not in outputs:
                    return f"step {step}, {name}: missing"
                got, tolerance = outputs[name], self.spec.get("tolerance")
                if not same_stream and (got.shape, got.dtype) == (want.shape, want.dtype):
                    got, want = (np.quantile(x, np.linspace(0.01, 0.99, 15)) for x in (got, want))
                    tolerance = 0.05
                if why := mismatch(got, want, tolerance):
                    return f"step {step}, {name}: {why}"
        return None
