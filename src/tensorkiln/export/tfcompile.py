"""Reads tfcompile's configuration, tf2xla.pbtxt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.export.interface import CallerVariable, Interface, require_fed_once, require_inputs
from tensorkiln.export.program import FixedShape
from tensorkiln.formats import messages, tensors
from tensorkiln.formats.messages import Message
from tensorkiln.frontends.source import NamedTensor, Source
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.graph.nodes import VARIABLES, partial_shape
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.partial_shapes import is_complete
from tensorkiln.support import files


def read_interface(path: Path, source: Source, shapes: Mapping[str, FixedShape]) -> Interface:
    """Reads a configuration. `shapes` override those in the file."""
    with files.opened(path) as file:
        text = file.read()
    try:
        return _interface(messages.parse_text(messages.Config, text, strict=True), source, shapes)
    except OpError as error:
        error.message = f"in {files.quoted(path)}: {error.message}"
        raise


def _interface(config: Message, source: Source, shapes: Mapping[str, FixedShape]) -> Interface:
    feeds = [(x.name or _tensor_name(x), x) for x in config.feed]
    fetches = [(x.name or _tensor_name(x), x) for x in config.fetch]
    variables = [(x.name or x.node_name, x) for x in config.variable]
    written = [(key, x) for key, x in variables if not x.readonly]
    if not fetches and not written:
        raise InvalidArgumentError("there is no fetch")
    for side, entries in ("inputs", feeds + variables), ("outputs", fetches + written):
        for key, count in Counter(key for key, _ in entries).items():
            if count > 1:
                raise InvalidArgumentError(f"{count} {side} have the name {key!r}")

    given = dict(feeds + variables)
    require_inputs(shapes, given)
    # To tfcompile, a feed without a shape is a scalar.
    inputs = {key: NamedTensor(_tensor_name(x), _spec(x, unstated=())) for key, x in feeds}
    require_fed_once(inputs, source)
    stated = {key: tensors.to_shape(x.shape) for key, x in given.items() if x.HasField("shape")}
    return Interface(
        inputs,
        {key: str(source.tensor(_tensor_name(x))) for key, x in fetches},
        {**{key: fixed_shape(shape) for key, shape in stated.items() if is_complete(shape)}, **shapes},
        variables={key: _variable(x, source) for key, x in variables},
        promised_inputs={key: TensorSpec(_spec(x, unstated=None).dtype, None) for key, x in given.items()},
        promised_outputs={key: _spec(x, unstated=None) for key, x in fetches},
    )


def _tensor_name(entry: Message) -> str:
    node, port = entry.id.node_name, entry.id.output_index
    return f"{node}:{port}" if port else node


def _spec(entry: Message, unstated: FixedShape | None) -> TensorSpec:
    shape = partial_shape(tensors.to_shape(entry.shape)) if entry.HasField("shape") else unstated
    return TensorSpec(tensors.to_dtype(entry.type) if entry.type else None, shape)


def _variable(entry: Message, source: Source) -> CallerVariable:
    node = source.node(entry.node_name)
    if node.op not in VARIABLES:
        raise InvalidArgumentError("this is not a variable", node=node)
    return CallerVariable(node, _spec(entry, unstated=()), entry.readonly)
