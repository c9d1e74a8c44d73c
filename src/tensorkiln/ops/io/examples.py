"""The ops that parse tf.Example and tf.SequenceExample. Versions differ in where keys come from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, STRING
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import minimum
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import attribute_bytes
from tensorkiln.ops.io.features import (
    Dense,
    DenseList,
    Group,
    Ragged,
    RaggedList,
    Request,
    Sparse,
    SparseList,
    read_features,
)
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)

Outputs = list[Sequence[Value]]
_Keys = Value | Sequence[Value] | Sequence[str]  # as a vector, as scalars or as an attribute
_Groups = list[tuple[Group, int]]  # each with how many of a request's results the op gives


def _vector(keys: _Keys) -> Value:
    if isinstance(keys, Value):
        return hlo.reshape(keys, [keys.size])
    parts = [hlo.constant(attribute_bytes(x)) if isinstance(x, str) else x for x in keys]
    return hlo.concatenate([hlo.zeros([0], STRING), *map(_vector, parts)], 0)


def _group(make: Callable[..., Request], keys: _Keys, *specifications: Sequence[object]) -> Group:
    vector, sizes = _vector(keys), [len(specification) for specification in specifications]
    valid = all(vector.size == size for size in sizes)
    require(valid, f"there are {vector.size} keys, but types, shapes or defaults for {sizes}")
    requests = list(map(make, *specifications))
    return Group(requests, vector, hlo.constant([x.is_required for x in requests], BOOL))


def _are_among(keys: _Keys, others: _Keys) -> Value:
    return hlo.reduce_any(hlo.equal(hlo.expand_dims(_vector(keys), 1), _vector(others)), [1])


def _features(
    attrs: Attrs, prefix: str, defaults: list[Value], sparse: _Keys, dense: _Keys, ragged: _Keys | None = None
) -> _Groups:
    groups: _Groups = [
        (_group(Sparse, sparse, attrs[f"{prefix}sparse_types"]), 3),
        (_group(partial(Dense, is_context=bool(prefix)), dense, attrs[f"{prefix}dense_shapes"], defaults), 1),
    ]
    if ragged is not None:
        types = attrs[f"{prefix}ragged_value_types"], attrs[f"{prefix}ragged_split_types"]
        groups.append((_group(Ragged, ragged, *types), 2))
    return groups


def _feature_lists(
    attrs: Attrs,
    optional: Value,
    sparse: _Keys,
    dense: _Keys,
    ragged: _Keys | None = None,
    *,
    has_lengths: bool = True,
) -> _Groups:
    dense_types = attrs["feature_list_dense_types"], attrs["feature_list_dense_shapes"]
    dense_lists = _group(DenseList, dense, *dense_types)
    require_shape("feature_list_dense_missing_assumed_empty", optional, dense_lists.keys.shape)
    groups: _Groups = [
        (_group(SparseList, sparse, attrs["feature_list_sparse_types"]), 3),
        (dense_lists._replace(are_required=~optional), 1 + has_lengths),
    ]
    if ragged is not None:
        types = attrs["feature_list_ragged_value_types"], attrs["feature_list_ragged_split_types"]
        groups.append((_group(RaggedList, ragged, *types), 3))
    return groups


def _parse(
    serialized: Value, names: Value | None, groups: _Groups, context: LoweringContext, *, is_sequence: bool = False
) -> Outputs:
    if names is not None:
        fits = minimum(names.size, 1) * (names.size - serialized.size) == 0
        require(fits, f"there are {names.size} names for {serialized.size} records")
    results = read_features(serialized, [group for group, _ in groups], context, is_sequence=is_sequence)
    return [[x[output] for x in group] for group, (_, outputs) in zip(results, groups) for output in range(outputs)]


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


@op(
    "ParseExample",
    inputs=[
        "serialized: string",
        "names: string",
        "sparse_keys: Nsparse * string",
        "dense_keys: Ndense * string",
        _DEFAULTS,
    ],
    outputs=_outputs("", "Nsparse", "Tdense"),
    host_memory=["sparse_keys", "dense_keys", "dense_defaults"],
)
def parse_example(
    serialized: Value,
    names: Value,
    sparse: list[Value],
    dense: list[Value],
    defaults: list[Value],
    *,
    context: LoweringContext,
) -> Outputs:
    require_rank("serialized", serialized, 1)
    groups = _features(context.node.attrs, "", defaults, sparse, dense)
    return _parse(serialized, names, groups, context)


@op(
    "ParseExampleV2",
    inputs=[
        *(f"{name}: string" for name in ("serialized", "names", "sparse_keys", "dense_keys", "ragged_keys")),
        _DEFAULTS,
    ],
    outputs=[*_outputs("", "num_sparse", "Tdense"), *_ragged_outputs("", "row")],
    host_memory=["sparse_keys", "dense_keys", "ragged_keys", "dense_defaults"],
)
def parse_example_v2(
    serialized: Value,
    names: Value,
    sparse: Value,
    dense: Value,
    ragged: Value,
    defaults: list[Value],
    *,
    context: LoweringContext,
) -> Outputs:
    groups = _features(context.node.attrs, "", defaults, sparse, dense, ragged)
    return _parse(serialized, names, groups, context)


@op(
    "ParseSingleExample",
    inputs=["serialized: string", _DEFAULTS],
    outputs=_outputs("", "num_sparse", "Tdense"),
    host_memory=["dense_defaults"],
)
def parse_single_example(
    serialized: Value,
    defaults: list[Value],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    context: LoweringContext,
) -> Outputs:
    require_rank("serialized", serialized, 0)
    groups = _features(context.node.attrs, "", defaults, sparse_keys, dense_keys)
    return _parse(serialized, None, groups, context)


@op(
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
    host_memory=[
        "feature_list_dense_missing_assumed_empty",
        *(f"{part}_{kind}_keys" for part in _PARTS for kind in ("sparse", "dense")),
        "context_dense_defaults",
    ],
)
def parse_single_sequence_example(
    serialized: Value,
    assumed_empty: Value,
    sparse: list[Value],
    dense: list[Value],
    list_sparse: list[Value],
    list_dense: list[Value],
    defaults: list[Value],
    name: Value,
    *,
    context: LoweringContext,
) -> Outputs:
    require_rank("serialized", serialized, 0)
    attrs, optional = context.node.attrs, _are_among(list_dense, assumed_empty)
    groups = _features(attrs, "context_", defaults, sparse, dense)
    groups += _feature_lists(attrs, optional, list_sparse, list_dense, has_lengths=False)
    return _parse(serialized, None, groups, context, is_sequence=True)


@op(
    "ParseSequenceExample",
    inputs=["serialized: string", "debug_name: string", _CONTEXT_DEFAULTS],
    outputs=[*_CONTEXT_OUTPUTS, *_LIST_OUTPUTS, _LIST_LENGTHS],
    attrs={**_SEQUENCE_ATTRS, "Ncontext_dense": 0},
    host_memory=["context_dense_defaults"],
)
def parse_sequence_example(
    serialized: Value,
    names: Value,
    defaults: list[Value],
    *,
    context_sparse_keys: Sequence[str],
    context_dense_keys: Sequence[str],
    feature_list_sparse_keys: Sequence[str],
    feature_list_dense_keys: Sequence[str],
    feature_list_dense_missing_assumed_empty: Sequence[str],
    context: LoweringContext,
) -> Outputs:
    attrs = context.node.attrs
    optional = _are_among(feature_list_dense_keys, feature_list_dense_missing_assumed_empty)
    groups = _features(attrs, "context_", defaults, context_sparse_keys, context_dense_keys)
    list_keys = feature_list_sparse_keys, feature_list_dense_keys
    return _parse(serialized, names, groups + _feature_lists(attrs, optional, *list_keys), context, is_sequence=True)


@op(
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
    host_memory=[
        "feature_list_dense_missing_assumed_empty",
        *(f"{part}_{kind}_keys" for part in _PARTS for kind in ("sparse", "dense", "ragged")),
        "context_dense_defaults",
    ],
)
def parse_sequence_example_v2(
    serialized: Value,
    names: Value,
    sparse: Value,
    dense: Value,
    ragged: Value,
    list_sparse: Value,
    list_dense: Value,
    list_ragged: Value,
    optional: Value,
    defaults: list[Value],
    *,
    context: LoweringContext,
) -> Outputs:
    groups = _features(context.node.attrs, "context_", defaults, sparse, dense, ragged)
    groups += _feature_lists(
        context.node.attrs, hlo.reshape(optional, [optional.size]), list_sparse, list_dense, list_ragged
    )
    return _parse(serialized, names, groups, context, is_sequence=True)
