"""What NAME_run takes and gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from tensorkiln.errors import InvalidArgumentError, NotFoundError, nearest
from tensorkiln.export.program import FixedShape
from tensorkiln.frontends.source import NamedTensor, Source
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.graph.nodes import PLACEHOLDERS, Node
from tensorkiln.model.calls import Call, pruned
from tensorkiln.support.records import dataclass


class CallerVariable(NamedTuple):
    """A variable that is an input of each run, and unless it is read-only also an output."""

    node: Node
    spec: TensorSpec
    is_read_only: bool


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs that the user has asked for. Every mapping is by key."""

    inputs: Mapping[str, NamedTensor]
    outputs: Mapping[str, str]  # tensors' names
    shapes: Mapping[str, FixedShape]  # of inputs, as far as the user gave them
    targets: Sequence[str] = ()
    variables: Mapping[str, CallerVariable] = field(default_factory=dict)
    # What a configuration says, and so the user's C code counts on.
    promised_inputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    promised_outputs: Mapping[str, TensorSpec] = field(default_factory=dict)


def of_call(call: Call, source: Source, shapes: Mapping[str, FixedShape]) -> Interface:
    """Makes a call's interface. Without a signature, it takes the tensors in `shapes` and the placeholders needed."""
    fetches = {key: call.fetches[key] for key in call.keys}
    if call.signature is None:
        needed = pruned(source, shapes, fetches.values()).nodes
        names = [*shapes, *(name for name, node in needed.items() if node.op in PLACEHOLDERS)]
        inputs: Mapping[str, NamedTensor] = {name: NamedTensor(name, TensorSpec(None, None)) for name in names}
        require_fed_once(inputs, source)
    else:
        inputs = source.signatures[call.signature].inputs
        require_inputs(shapes, inputs)
    outputs = {key: name for key, name in fetches.items() if name not in source.nodes}
    return Interface(inputs, outputs, shapes, [name for name in fetches.values() if name in source.nodes])


def require_inputs(shaped: Iterable[str], inputs: Mapping[str, object]) -> None:
    for key in shaped:
        if key not in inputs:
            raise NotFoundError(f"--shape names {key!r}, but there is no such input", hint=nearest(key, inputs))


def require_fed_once(inputs: Mapping[str, NamedTensor], source: Source) -> None:
    keys = {source.tensor(x.name): key for key, x in inputs.items()}
    for key, x in inputs.items():
        if (other := keys[source.tensor(x.name)]) != key:
            raise InvalidArgumentError(f"the inputs {key!r} and {other!r} are the same tensor")
