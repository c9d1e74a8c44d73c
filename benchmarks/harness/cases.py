"""Reads, writes and checks a case: a folder with case.json, data.npz and a model.

benchmarks/README.md describes the fields. Only NumPy and ml_dtypes are needed.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_TOLERANCE = {
    "float16": 1e-2,
    "bfloat16": 4e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}


class Values:
    """Collects the arrays of one case; `add` returns the reference that case.json stores."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def add(self, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        array = np.asarray(value, object if isinstance(value, bytes | str) else None)
        key = f"v{len(self.arrays)}"
        if array.dtype.kind in "OSU":
            items = [s.encode() if isinstance(s, str) else bytes(s) for s in array.ravel().tolist()]
            self.arrays[key] = np.frombuffer(b"".join(items), np.uint8)
            self.arrays[key + "_lengths"] = np.array([len(s) for s in items], np.int64)
            return {"key": key, "dtype": "string", "shape": list(array.shape)}
        if array.dtype == ml_dtypes.bfloat16:
            self.arrays[key] = array.view(np.uint16)
            return {"key": key, "dtype": "bfloat16"}
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a case cannot hold dtype {array.dtype}")
        self.arrays[key] = array
        return {"key": key}


def write_case(folder: Path, spec: dict[str, Any], values: Values) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "case.json").write_text(json.dumps(spec, indent=1) + "\n")
    np.savez_compressed(folder / "data.npz", **values.arrays)


def read_case(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with np.load(folder / "data.npz") as data:
        return json.loads((folder / "case.json").read_text()), dict(data)


def read_value(reference: dict[str, Any], arrays: dict[str, np.ndarray]) -> np.ndarray:
    array = arrays[reference["key"]]
    if reference.get("dtype") == "bfloat16":
        return array.view(ml_dtypes.bfloat16)
    if reference.get("dtype") == "string":
        lengths = arrays[reference["key"] + "_lengths"]
        strings = np.empty(len(lengths), object)
        raw = array.tobytes()
        strings[:] = [raw[end - n : end] for end, n in zip(np.cumsum(lengths), lengths)]
        return strings.reshape(reference["shape"])
    return array


def mismatch(got: Any, want: np.ndarray, tolerance: float | None) -> str | None:
    """Says how `got` differs from `want`, or returns None.

    Types and shapes must agree. Floats must lie within tolerance * (|want| + rms(want)), with
    NaNs and infinities in the same places; everything else must be equal.
    """
    got = np.asarray(got, object if want.dtype == object else None)
    if got.shape != want.shape:
        return f"shape {got.shape}, expected {want.shape}"
    if got.dtype != want.dtype:
        return f"dtype {got.dtype}, expected {want.dtype}"
    if want.dtype.kind in "Obiu":
        wrong = got != want
    else:
        if tolerance is None:
            tolerance = _TOLERANCE[want.dtype.name]
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        got, want = got.astype(wide), want.astype(wide)
        with np.errstate(all="ignore"):
            finite = np.abs(want[np.isfinite(want)])
            # Extreme values (a mask of -1e9, say) must not excuse errors in the others.
            typical = finite[finite <= 1e3 * np.median(finite[finite > 0])] if finite.any() else finite
            peak = typical.max() if typical.size else 0.0
            scale = peak * np.sqrt(np.mean((typical / peak) ** 2)) if peak else 1e-3
            wrong = ~np.isclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    wrong = np.asarray(wrong)
    if not wrong.any():
        return None
    at = tuple(int(i) for i in np.argwhere(wrong)[0]) if wrong.ndim else ()
    return f"{int(wrong.sum())} of {wrong.size} values differ; at {at}: {got[at]!r}, expected {want[at]!r}"
