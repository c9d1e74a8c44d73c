"""Recognises files of other formats, so that an error can say how to get a TensorFlow graph from them."""

from __future__ import annotations

import re
from pathlib import Path

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.support.files import quoted

HEAD_BYTES = 512

_USE_ORIGINAL = "load the SavedModel or frozen graph that it was converted from"
_LITE = "a TensorFlow Lite model", _USE_ORIGINAL
_ONNX = "an ONNX model", f"{_USE_ORIGINAL}, or run it with ONNX Runtime"
_ARCHIVE = "an archive", "unpack it, and load the SavedModel folder or the graph inside"
_WEIGHTS = "a file of weights without a TensorFlow graph", "export the whole model as a SavedModel"

_BY_SUFFIX = {
    **dict.fromkeys([".tflite", ".lite"], _LITE),
    ".onnx": _ONNX,
    **dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".zst"], _ARCHIVE),
    **dict.fromkeys([".safetensors", ".pt", ".pth", ".npz", ".npy"], _WEIGHTS),
    ".json": ("a JSON file, such as a TensorFlow.js model", _USE_ORIGINAL),
}
_BY_HEAD = {
    rb"....TFL3": _LITE,
    rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar": _ARCHIVE,
    rb"\x08[\x03-\x20]\x12[\x01-\x40]\w|\x08[\x03-\x20]\x3a": _ONNX,  # a version, then a producer's name or the graph
    rb"\xff\xfe|\xfe\xff": ("UTF-16 text", "save it as UTF-8"),
    rb"(?i)\s*<(!doctype html|html)": ("a web page", "download the file itself, not the page about it"),
}


def explain(path: Path, head: bytes) -> InvalidArgumentError | None:
    """Makes the error for a file that starts with `head`. Returns None if its format is not recognised."""
    by_head = (kind for pattern, kind in _BY_HEAD.items() if re.match(pattern, head, re.DOTALL))
    if kind := _BY_SUFFIX.get(path.suffix.lower()) or next(by_head, None):
        return InvalidArgumentError(f"{quoted(path)} is {kind[0]}, which tensorkiln does not load", hint=kind[1])
    return None
