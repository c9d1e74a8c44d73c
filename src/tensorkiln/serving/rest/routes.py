"""Parses the paths of the REST API."""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import unquote

from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.serving.calls import ModelSpec

_VERSION = r"(?:/versions/([0-9]+)|/labels/([^/:]+))?"
_PATTERNS = {
    "POST": re.compile(rf"/v1/models/([^/:]+){_VERSION}:(classify|regress|predict)", re.IGNORECASE | re.ASCII),
    "GET": re.compile(rf"/v1/models(?:/([^/:]+))?{_VERSION}(?:/(metadata))?", re.IGNORECASE | re.ASCII),
}
_APIS = {"classify": "Classify", "regress": "Regress", "predict": "Predict", "metadata": "GetModelMetadata"}
STATUS = "GetModelStatus"


@lru_cache(256)
def route(method: str, target: str) -> tuple[str, ModelSpec]:
    """Gives the name of the gRPC method that a request stands for, and its model."""
    path = target.partition("?")[0]
    if not path.lower().startswith("/v1/"):
        raise NotFoundError(f"Not Found: {path}", hint="the API is under /v1/models/")
    if not (match := method in _PATTERNS and _PATTERNS[method].fullmatch(path)):
        raise InvalidArgumentError(f"Malformed request: {method} {path}")
    name, version, label, verb = match.groups()
    if not name:
        raise InvalidArgumentError("Missing model name in request.")
    if version and (len(version) > 64 or int(version) >= 1 << 63):
        raise InvalidArgumentError(f"Failed to convert version: {version} to numeric.")
    spec = ModelSpec(unquote(name), int(version) if version else None, unquote(label) if label else None)
    return _APIS[verb.lower()] if verb else STATUS, spec
