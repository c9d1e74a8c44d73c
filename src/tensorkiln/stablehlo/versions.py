"""The versioned ops of VHLO, the dialect in which StableHLO is stored, from 0.9.0 to 1.20.

A later version of an op only adds attributes, whose defaults give the earlier meaning.
"""

from __future__ import annotations

_CONVOLUTION = """
    batch_group_count feature_group_count input_batch_dimension input_feature_dimension input_spatial_dimensions
    kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions lhs_dilation
    output_batch_dimension output_feature_dimension output_spatial_dimensions precision_config rhs_dilation
    window_reversal window_strides
"""
_COLLECTIVE = "channel_id replica_groups"
_GATHER = "collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims start_index_map"
_GATHER_BATCHING = "operand_batching_dims start_indices_batching_dims"
_APPROXIMATED = "cbrt cosine exponential exponential_minus_one log log_plus_one logistic rsqrt sine sqrt tan tanh"

# For each op, the attributes of its first version, and then those that each later one adds.
_HISTORY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_APPROXIMATED.split(), ("", "result_accuracy")),
    **{f"batch_norm_{kind}": ("epsilon feature_index",) for kind in ("grad", "inference", "training")},
    "all_gather": (f"{_COLLECTIVE} all_gather_dim use_global_device_ids", ""),
    "all_reduce": (f"{_COLLECTIVE} use_global_device_ids", ""),
    "all_to_all": (f"{_COLLECTIVE} concat_dimension split_count split_dimension", ""),
    "broadcast": ("broadcast_sizes",),
    "broadcast_in_dim": ("broadcast_dimensions",),
    "call": ("callee",),
    "cholesky": ("lower",),
    "collective_broadcast": (_COLLECTIVE, "has_dynamic_root"),
    "collective_permute": ("channel_id source_target_pairs",),
    "collective_reduce": (f"{_COLLECTIVE} has_dynamic_root use_global_device_ids",),
    "compare": ("compare_type comparison_direction",),
    "composite": ("composite_attributes decomposition name version", ""),
    "concatenate": ("dimension",),
    "constant": ("value",),
    "convolution": (f"{_CONVOLUTION} padding",),
    "cross-replica-sum": ("replica_groups",),
    "custom_call": (
        """api_version backend_config call_target_name called_computations has_side_effect operand_layouts
        output_operand_aliases result_layouts""",
        "result_tilings",
    ),
    "dot_general": (
        """lhs_batching_dimensions lhs_contracting_dimensions precision_config rhs_batching_dimensions
        rhs_contracting_dimensions""",
        """accumulation_type allow_imprecise_accumulation lhs_component_count lhs_precision_type
        num_primitive_operations rhs_component_count rhs_precision_type""",
    ),
    "dynamic_broadcast_in_dim": ("broadcast_dimensions known_expanding_dimensions known_nonexpanding_dimensions",),
    "dynamic_conv": (_CONVOLUTION, ""),
    "dynamic_gather": (_GATHER, _GATHER_BATCHING),
    "dynamic_iota": ("iota_dimension",),
    "dynamic_slice": ("slice_sizes",),
    "einsum": ("einsum_config",),
    "fft": ("fft_length fft_type",),
    "func": ("arg_attrs function_type res_attrs sym_name sym_visibility",),
    "gather": (f"{_GATHER} slice_sizes", _GATHER_BATCHING),
    "get_dimension_size": ("dimension",),
    "get_tuple_element": ("index",),
    "iota": ("iota_dimension",),
    "map": ("dimensions",),
    "pad": ("edge_padding_high edge_padding_low interior_padding",),
    "reduce": ("dimensions",),
    "reduce_precision": ("exponent_bits mantissa_bits",),
    "reduce_scatter": (f"{_COLLECTIVE} scatter_dimension use_global_device_ids",),
    "reduce_window": ("base_dilations padding window_dilations window_dimensions window_strides",),
    "reverse": ("dimensions",),
    "rng": ("rng_distribution",),
    "rng_bit_generator": ("rng_algorithm",),
    "scatter": (
        """index_vector_dim indices_are_sorted inserted_window_dims scatter_dims_to_operand_dims unique_indices
        update_window_dims""",
        "input_batching_dims scatter_indices_batching_dims",
    ),
    "select_and_scatter": ("padding window_dimensions window_strides",),
    "set_dimension_size": ("dimension",),
    "slice": ("limit_indices start_indices strides",),
    "sort": ("dimension is_stable",),
    "torch_index_select": ("batch_dims dim",),
    "transpose": ("permutation",),
    "triangular_solve": ("left_side lower transpose_a unit_diagonal",),
    "unary_einsum": ("einsum_config",),
}
# The one attribute that a second version has dropped. It never meant anything, since an operand gives the padding.
_DROPPED = {"dynamic_conv_v1": ["padding"]}


def unversioned(dialect: str, name: str) -> tuple[str, list[str]]:
    """Returns an op's plain name, and its attributes in the order in which they are stored as properties.

    An op of another dialect, or of a version that is not known here, keeps its full name.
    """
    plain, _, version = name.rpartition("_v")
    history = _HISTORY.get(plain, ("",))
    if dialect != "vhlo" or version not in map(str, range(1, len(history) + 1)):
        return f"{dialect}.{name}", []
    return plain, sorted(" ".join(history[: int(version)]).split() + _DROPPED.get(name, []))
