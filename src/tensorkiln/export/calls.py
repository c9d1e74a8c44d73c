"""What NAME_run computes, as the user chose it: a signature, tensors to fetch, or tfcompile's configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest
from tensorkiln.graph.nodes import Node
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo import Shape
from tensorkiln.model.inputs import TensorSpec
from tensorkiln.model.source import PLACEHOLDERS, NamedTensor, SignatureDef, Source


class CallerVariable(NamedTuple):
    """A variable that is an input of each run, and unless it is read-only also an output."""

    node: Node
    spec: TensorSpec
    is_read_only: bool


@dataclass(frozen=True)
class Call:
    """Everything is by its key."""

    inputs: Mapping[str, NamedTensor]
    outputs: Mapping[str, NamedTensor]
    shapes: Mapping[str, Shape]  # of inputs, as far as the user gave them
    targets: Sequence[str] = ()
    variables: Mapping[str, CallerVariable] = field(default_factory=dict)
    # What the user's C code counts on. A signature's specs are no such promises, since they are often stale.
    input_promises: Mapping[str, TensorSpec] = field(default_factory=dict)
    output_promises: Mapping[str, TensorSpec] = field(default_factory=dict)


def of_signature(definition: SignatureDef, keys: Sequence[str], shapes: Mapping[str, Shape]) -> Call:
    """With no `keys`, every output."""
    for side, wanted, known in ("input", shapes, definition.inputs), ("output", keys, definition.outputs):
        for key in wanted:
            if key not in known:
                raise NotFoundError(f"the signature has no {side} {key!r}", hint=nearest(key, known))
    return Call(definition.inputs, {key: definition.outputs[key] for key in keys or definition.outputs}, shapes)


def of_fetches(source: Source, fetches: Sequence[str], shapes: Mapping[str, Shape]) -> Call:
    """The inputs are the tensors that have a shape given, and whatever other placeholders are needed."""
    fed = {source.tensor(name): name for name in shapes}
    if repeated := next((name for name in shapes if name not in fed.values()), None):
        raise InvalidArgumentError(f"--shape gives {repeated!r} twice, under two names")
    targets = [name for name in fetches if name in source.nodes and source.output_count(name) == 0]
    outputs = [name for name in fetches if name not in targets]
    needed = prune(source.graph, list(fed), [source.tensor(name) for name in outputs], targets).nodes
    inputs = [*shapes, *(name for name, node in needed.items() if node.op in PLACEHOLDERS)]
    return Call(_by_own_name(inputs), _by_own_name(outputs), shapes, targets)


def _by_own_name(names: Sequence[str]) -> dict[str, NamedTensor]:
    return {name: NamedTensor(name, TensorSpec(None, None)) for name in names}
