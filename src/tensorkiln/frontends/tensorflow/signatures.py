"""Reads the signatures of a MetaGraph."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.formats import tensors
from tensorkiln.formats.messages import Message
from tensorkiln.frontends.source import NamedTensor, SignatureSpec
from tensorkiln.frontends.specs import TensorSpec, sparse_specs
from tensorkiln.graph.nodes import partial_shape


def read_signatures(meta_graph: Message) -> dict[str, SignatureSpec]:
    """Reads all the signatures but those that TensorFlow adds for its own use."""
    return {
        key: _signature(definition)
        for key, definition in sorted(meta_graph.signature_def.items())
        if not key.startswith("__saved_model_")
    }


def _signature(definition: Message) -> SignatureSpec:
    inputs, outputs = (
        {key: tensor for name, info in sorted(side.items()) for key, tensor in _components(name, info)}
        for side in (definition.inputs, definition.outputs)
    )
    defaults = {key: tensors.to_array(value) for key, value in definition.defaults.items() if key in inputs}
    return SignatureSpec(inputs, outputs, defaults)


def _components(key: str, info: Message) -> Iterator[tuple[str, NamedTensor]]:
    """Yields a tensor under its key, or each dense part of a sparse or other composite tensor."""
    if info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _components(f"{key}.{index}", component)
        return
    # Signatures that were written by hand often leave these out.
    dtype = tensors.to_dtype(info.dtype) if info.dtype else None
    shape = partial_shape(tensors.to_shape(info.tensor_shape)) if info.HasField("tensor_shape") else None
    if info.HasField("coo_sparse"):
        for part, spec in sparse_specs(dtype, len(shape) if shape else None).items():
            yield f"{key}.{part}", NamedTensor(getattr(info.coo_sparse, f"{part}_tensor_name"), spec)
    else:
        yield key, NamedTensor(info.name, TensorSpec(dtype, shape))
