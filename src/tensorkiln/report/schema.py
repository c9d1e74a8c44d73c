"""The types of the JSON that `inspect --json` prints. docs/inspect.md explains each key. The schema may only grow."""

from __future__ import annotations

from typing import TypedDict

VERSION = 1


class SpecJson(TypedDict):
    dtype: str | None
    shape: tuple[int | None, ...] | None


class TensorJson(SpecJson):
    tensor: str


class SignatureJson(TypedDict):
    inputs: dict[str, TensorJson]
    outputs: dict[str, TensorJson]


class TraceJson(TypedDict):
    arguments: str
    inputs: dict[str, SpecJson]
    outputs: dict[str, SpecJson]


class UncompiledJson(TypedDict):
    op: str
    reason: str
    nodes: list[str]


class NodeJson(TypedDict):
    name: str
    op: str
    supported: bool
    inputs: list[str]
    controls: tuple[str, ...]
    calls: dict[str, str]
    attributes: dict[str, str]


class FunctionJson(TypedDict):
    arguments: tuple[str, ...]
    results: list[str]
    nodes: list[NodeJson]


class PlanJson(TypedDict):
    cluster: int | None
    device: str
    reason: str | None
    outputs: list[SpecJson]


class RequestJson(TypedDict):
    signature: str | None
    nodes: dict[str, PlanJson]
    functions: dict[str, dict[str, PlanJson]]


class ModelJson(TypedDict):
    schema_version: int
    path: str
    format: str
    tags: list[str]
    tag_sets: list[list[str]]
    checkpoint: str | None
    device: str
    signatures: dict[str, SignatureJson]
    saved_functions: dict[str, list[TraceJson]]
    likely_inputs: list[TensorJson]
    likely_outputs: list[TensorJson]
    variables: dict[str, SpecJson]
    op_counts: dict[str, int]
    unsupported: dict[str, list[str]]
    unsupported_elsewhere: dict[str, list[str]]
    missing_libraries: dict[str, list[str]]
    uncompiled: list[UncompiledJson]
    faults: dict[str, str]
    nodes: list[NodeJson]
    functions: dict[str, FunctionJson]
    requests: list[RequestJson]
