"""Reads the Python values that TF2 saves with a function: its parameters, and the nests that it takes and returns."""

from __future__ import annotations

import itertools
from collections import namedtuple
from functools import lru_cache

from tensorkiln.errors import DataLossError
from tensorkiln.formats import tensors
from tensorkiln.formats.messages import Message
from tensorkiln.frontends.functions import Components, Parameters, Slot, SparseTensor, children
from tensorkiln.frontends.specs import TensorSpec, sparse_specs
from tensorkiln.graph.nodes import partial_shape
from tensorkiln.limits import MAX_RANK

_SPARSE, _RAGGED = 1, 3  # values of TypeSpecClass
_MAX_COMPONENTS = 10_000


@lru_cache(256)
def _tuple_type(name: str, fields: tuple[str, ...]) -> type | None:
    """`namedtuple` refuses any name that is not an identifier."""
    try:
        return namedtuple(name, fields)
    except ValueError:
        return None


class NestReader:
    """Reads a StructuredValue. It numbers the tensors in the order in which TensorFlow flattens them."""

    def __init__(self) -> None:
        self._positions = itertools.count()

    def read(self, value: Message) -> object:
        if (kind := value.WhichOneof("kind")) in (None, "none_value"):
            return None
        item = getattr(value, kind)
        match kind:
            case "list_value":
                return list(map(self.read, item.values))
            case "tuple_value":
                return tuple(map(self.read, item.values))
            case "dict_value":
                return {key: self.read(item.fields[key]) for key in sorted(item.fields)}
            case "named_tuple_value":
                fields = {pair.key: self.read(pair.value) for pair in item.values}
                named = _tuple_type(item.name, tuple(fields))
                return named(*fields.values()) if named else fields
            case "tensor_spec_value" | "bounded_tensor_spec_value":
                return self._slot(TensorSpec(tensors.to_dtype(item.dtype), partial_shape(tensors.to_shape(item.shape))))
            case "type_spec_value":
                return self._composite(item)
            case "tensor_shape_value":
                shape = partial_shape(tensors.to_shape(item))
                return None if shape is None else list(shape)
            case "tensor_dtype_value":
                return tensors.to_dtype(item)
            case "tensor_value" | "numpy_value":
                return tensors.to_array(item)
        return item

    def _slot(self, spec: TensorSpec) -> Slot:
        return Slot(next(self._positions), spec)

    def _composite(self, spec: Message) -> object:
        state = spec.type_state.tuple_value.values
        if spec.type_spec_class not in (_SPARSE, _RAGGED):
            # A variable is one handle. So is a dataset or an optional, which old files do not count.
            count = min(max(spec.num_flat_components, 1), _MAX_COMPONENTS)
            return Components(self._slot(TensorSpec(None, None)) for _ in range(count))
        if len(state) != (2 if spec.type_spec_class == _SPARSE else 4):
            raise DataLossError("a sparse or ragged tensor's description is malformed")
        shape = partial_shape(tensors.to_shape(state[0].tensor_shape_value))
        dtype = tensors.to_dtype(state[1].tensor_dtype_value)
        if spec.type_spec_class == _SPARSE:
            return SparseTensor(*map(self._slot, sparse_specs(dtype, None if shape is None else len(shape)).values()))
        if not 0 <= (depth := state[2].int64_value) <= MAX_RANK:
            raise DataLossError(f"a tensor cannot have {depth} ragged axes")
        if not depth:
            return self._slot(TensorSpec(dtype, shape))
        values = TensorSpec(dtype, None if shape is None else (None, *shape[depth + 1 :]))
        splits = TensorSpec(tensors.to_dtype(state[3].tensor_dtype_value), (None,))
        return Components(map(self._slot, [values, *[splits] * depth]))


def read_parameters(function_spec: Message) -> Parameters:
    spec = children(NestReader().read(function_spec.fullargspec)) or {}
    positional, keyword_only, defaults = (
        list((children(spec.get(key)) or {}).values()) for key in ("args", "kwonlyargs", "defaults")
    )
    if function_spec.is_method or positional[:1] == ["self"]:
        positional = positional[1:]
    names = list(map(str, positional))
    return Parameters(
        names,
        list(map(str, keyword_only)),
        {**dict(zip(reversed(names), reversed(defaults))), **(children(spec.get("kwonlydefaults")) or {})},
        rest if isinstance(rest := spec.get("varargs"), str) else None,
        spec.get("varkw") is not None,
    )
