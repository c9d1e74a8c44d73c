"""The ops that parse tf.Example, tf.SequenceExample and TensorProto. Versions differ in where keys come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import ALL, Array, DType
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages, tensors
from tensorkiln.ops.attribute_kinds import Attrs, AttrValue
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import elements, string
from tensorkiln.ops.io.features import FeatureLists, Features
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.support import memory

host_op = HostKernels(__name__)

Outputs = list[Sequence[Array]]
_Feature = TypeVar("_Feature", bound=Array | tuple[Array, ...])


def parse_records(
    kind: type[messages.Message], serialized: Array, names: Array | None = None
) -> list[messages.Message]:
    require(serialized.ndim <= 1, f"serialized has shape {list(serialized.shape)}, but must be a scalar or a vector")
    if names is not None and names.size:
        require_shape("names", names, serialized.shape)
    try:
        return [messages.parse(kind, record) for record in elements(serialized)]
    except DataLossError as error:
        raise InvalidArgumentError(error.message) from None


def _keys(*arrays: Array) -> list[str]:
    return [key.decode(errors="replace") for array in arrays for key in elements(array)]


def _read_each(read: Callable[..., _Feature], keys: Sequence[str], *specifications: Sequence[object]) -> list[_Feature]:
    sizes = [len(specification) for specification in specifications]
    require(set(sizes) == {len(keys)}, f"there are {len(keys)} keys, but types, shapes or defaults for {sizes}")
    results, budget = [], memory.budget()
    for result in map(read, keys, *specifications):
        results.append(result)
        for array in result if isinstance(result, tuple) else [result]:
            if array.nbytes >= budget.least_counted:
                budget.count(array)  # Features that fit one by one may not fit together.
    return results


def _by_output(results: Sequence[tuple[Array, ...]], outputs: int) -> Outputs:
    return [[result[output] for result in results] for output in range(outputs)]


def _read_features(
    features: Features,
    attrs: Attrs,
    prefix: str,
    defaults: list[Array],
    sparse: Sequence[str],
    dense: Sequence[str],
    ragged: Sequence[str] | None = None,
) -> Outputs:
    outputs = _by_output(_read_each(features.sparse, sparse, attrs[f"{prefix}sparse_types"]), 3)
    outputs.append(_read_each(features.dense, dense, attrs[f"{prefix}dense_shapes"], defaults))
    if ragged is not None:
        types = attrs[f"{prefix}ragged_value_types"], attrs[f"{prefix}ragged_split_types"]
        outputs += _by_output(_read_each(features.ragged, ragged, *types), 2)
    return outputs


def _read_feature_lists(
    lists: FeatureLists,
    attrs: Attrs,
    optional: Sequence[bool],
    sparse: Sequence[str],
    dense: Sequence[str],
    ragged: Sequence[str] = (),
) -> Outputs:
    def specifications(*names: str) -> list[AttrValue]:
        return [attrs.get(f"feature_list_{name}", []) for name in names]

    return [
        *_by_output(_read_each(lists.sparse, sparse, *specifications("sparse_types")), 3),
        *_by_output(_read_each(lists.dense, dense, *specifications("dense_types", "dense_shapes"), optional), 2),
        *_by_output(_read_each(lists.ragged, ragged, *specifications("ragged_value_types", "ragged_split_types")), 3),
    ]


def _examples(serialized: Array, names: Array | None = None) -> Features:
    records = parse_records(messages.Example, serialized, names)
    return Features([record.features.feature for record in records], serialized.ndim == 1)


def _sequence_examples(serialized: Array, names: Array | None = None) -> tuple[Features, FeatureLists]:
    records, is_batch = parse_records(messages.SequenceExample, serialized, names), serialized.ndim == 1
    return (
        Features([record.context.feature for record in records], is_batch),
        FeatureLists([record.feature_lists.feature_list for record in records], is_batch),
    )


def _outputs(prefix: str, sparse_count: str, dense_types: str) -> list[str]:
    return [
        f"{prefix}sparse_indices: {sparse_count} * int64",
        f"{prefix}sparse_values: list({prefix}sparse_types)",
        f"{prefix}sparse_shapes: {sparse_count} * int64",
        f"{prefix}dense_values: list({dense_types})",
    ]


def _ragged_outputs(prefix: str, *splits: str) -> list[str]:
    return [
        f"{prefix}ragged_values: list({prefix}ragged_value_types)",
        *(f"{prefix}ragged_{name}_splits: list({prefix}ragged_split_types)" for name in splits),
    ]


_DEFAULTS = "dense_defaults: list(Tdense)"
_CONTEXT_DEFAULTS = "context_dense_defaults: list(Tcontext_dense)"
_CONTEXT_OUTPUTS = _outputs("context_", "Ncontext_sparse", "Tcontext_dense")
_LIST_OUTPUTS = _outputs("feature_list_", "Nfeature_list_sparse", "feature_list_dense_types")
_LIST_LENGTHS = "feature_list_dense_lengths: Nfeature_list_dense * int64"
_PARTS = ("context", "feature_list")
_SEQUENCE_ATTRS: Attrs = {
    "Ncontext_sparse": 0,
    "Nfeature_list_sparse": 0,
    "Nfeature_list_dense": 0,
    "Tcontext_dense": [],
    "feature_list_dense_types": [],
    **{f"{part}_{name}": [] for part in _PARTS for name in ("sparse_types", "dense_shapes")},
}


@host_op(
    "ParseExample",
    inputs=[
        "serialized: string",
        "names: string",
        "sparse_keys: Nsparse * string",
        "dense_keys: Ndense * string",
        _DEFAULTS,
    ],
    outputs=_outputs("", "Nsparse", "Tdense"),
)
def parse_example(
    serialized: Array,
    names: Array,
    sparse: list[Array],
    dense: list[Array],
    defaults: list[Array],
    *,
    context: HostContext,
) -> Outputs:
    require_rank("serialized", serialized, 1)
    return _read_features(_examples(serialized, names), context.node.attrs, "", defaults, _keys(*sparse), _keys(*dense))


@host_op(
    "ParseExampleV2",
    inputs=[
        *(f"{name}: string" for name in ("serialized", "names", "sparse_keys", "dense_keys", "ragged_keys")),
        _DEFAULTS,
    ],
    outputs=[*_outputs("", "num_sparse", "Tdense"), *_ragged_outputs("", "row")],
)
def parse_example_v2(
    serialized: Array,
    names: Array,
    sparse: Array,
    dense: Array,
    ragged: Array,
    defaults: list[Array],
    *,
    context: HostContext,
) -> Outputs:
    keys = map(_keys, (sparse, dense, ragged))
    return _read_features(_examples(serialized, names), context.node.attrs, "", defaults, *keys)


@host_op("ParseSingleExample", inputs=["serialized: string", _DEFAULTS], outputs=_outputs("", "num_sparse", "Tdense"))
def parse_single_example(
    serialized: Array,
    defaults: list[Array],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    context: HostContext,
) -> Outputs:
    require_rank("serialized", serialized, 0)
    return _read_features(_examples(serialized), context.node.attrs, "", defaults, sparse_keys, dense_keys)


@host_op(
    "ParseSingleSequenceExample",
    inputs=[
        "serialized: string",
        "feature_list_dense_missing_assumed_empty: string",
        *(f"{part}_{kind}_keys: N{part}_{kind} * string" for part in _PARTS for kind in ("sparse", "dense")),
        _CONTEXT_DEFAULTS,
        "debug_name: string",
    ],
    outputs=[*_CONTEXT_OUTPUTS, *_LIST_OUTPUTS],
    attrs={**_SEQUENCE_ATTRS, "Ncontext_dense": 0},
)
def parse_single_sequence_example(
    serialized: Array,
    assumed_empty: Array,
    context_sparse: list[Array],
    context_dense: list[Array],
    feature_list_sparse: list[Array],
    feature_list_dense: list[Array],
    defaults: list[Array],
    name: Array,
    *,
    context: HostContext,
) -> Outputs:
    require_rank("serialized", serialized, 0)
    (features, lists), attrs = _sequence_examples(serialized), context.node.attrs
    sparse, dense, list_sparse, list_dense = (
        _keys(*keys) for keys in (context_sparse, context_dense, feature_list_sparse, feature_list_dense)
    )
    optional = [key in _keys(assumed_empty) for key in list_dense]
    return [
        *_read_features(features, attrs, "context_", defaults, sparse, dense),
        *_read_feature_lists(lists, attrs, optional, list_sparse, list_dense)[: len(_LIST_OUTPUTS)],
    ]


@host_op(
    "ParseSequenceExample",
    inputs=["serialized: string", "debug_name: string", _CONTEXT_DEFAULTS],
    outputs=[*_CONTEXT_OUTPUTS, *_LIST_OUTPUTS, _LIST_LENGTHS],
    attrs={**_SEQUENCE_ATTRS, "Ncontext_dense": 0},
)
def parse_sequence_example(
    serialized: Array,
    names: Array,
    defaults: list[Array],
    *,
    context_sparse_keys: Sequence[str],
    context_dense_keys: Sequence[str],
    feature_list_sparse_keys: Sequence[str],
    feature_list_dense_keys: Sequence[str],
    feature_list_dense_missing_assumed_empty: Sequence[str],
    context: HostContext,
) -> Outputs:
    (features, lists), attrs = _sequence_examples(serialized, names), context.node.attrs
    optional = [key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys]
    from_lists = _read_feature_lists(lists, attrs, optional, feature_list_sparse_keys, feature_list_dense_keys)
    return [
        *_read_features(features, attrs, "context_", defaults, context_sparse_keys, context_dense_keys),
        *from_lists[: len(_LIST_OUTPUTS) + 1],
    ]


@host_op(
    "ParseSequenceExampleV2",
    inputs=[
        "serialized: string",
        "debug_name: string",
        *(f"{part}_{kind}_keys: string" for part in _PARTS for kind in ("sparse", "dense", "ragged")),
        "feature_list_dense_missing_assumed_empty: bool",
        _CONTEXT_DEFAULTS,
    ],
    outputs=[
        *_CONTEXT_OUTPUTS,
        *_ragged_outputs("context_", "row"),
        *_LIST_OUTPUTS,
        _LIST_LENGTHS,
        *_ragged_outputs("feature_list_", "outer", "inner"),
    ],
    attrs={**_SEQUENCE_ATTRS, **{f"{part}_ragged_{kind}_types": [] for part in _PARTS for kind in ("value", "split")}},
)
def parse_sequence_example_v2(
    serialized: Array,
    names: Array,
    sparse: Array,
    dense: Array,
    ragged: Array,
    list_sparse: Array,
    list_dense: Array,
    list_ragged: Array,
    optional: Array,
    defaults: list[Array],
    *,
    context: HostContext,
) -> Outputs:
    (features, lists), attrs = _sequence_examples(serialized, names), context.node.attrs
    return [
        *_read_features(features, attrs, "context_", defaults, *map(_keys, (sparse, dense, ragged))),
        *_read_feature_lists(lists, attrs, elements(optional), *map(_keys, (list_sparse, list_dense, list_ragged))),
    ]


@host_op("ParseTensor", inputs=["serialized: string"], outputs=["output: out_type"], out_type=ALL)
def parse_tensor(serialized: Array, *, out_type: DType) -> Array:
    require_rank("serialized", serialized, 0)
    (proto,) = parse_records(messages.TensorProto, serialized)
    dtype, shape = tensors.to_element_dtype(proto.dtype), tensors.to_known_shape(proto.tensor_shape)
    require(dtype == out_type, f"the tensor is {dtypes.name(dtype)}, not {dtypes.name(out_type)}")
    if not proto.tensor_content:  # A few values may be listed for a tensor of any size.
        memory.require_array((2, *shape), dtype)
    return np.require(tensors.to_array(proto), requirements="W")  # Only what is writable counts as the request's.


@host_op("SerializeTensor", inputs=["tensor: T"], outputs=["serialized: string"], T=ALL)
def serialize_tensor(tensor: Array) -> Array:
    return string(tensors.from_array(tensor).SerializeToString())
