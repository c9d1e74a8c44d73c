"""Dot products, convolutions and Fourier transforms."""

from __future__ import annotations

import itertools

from tensorkiln import hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import fourier, products
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.primitives import FftType
from tensorkiln.hlo.types import shapes_agree
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import Ints, rule
from tensorkiln.stablehlo.rules.movement import edge_pairs


@rule("dot_general")
def dot_general(
    lhs: Value,
    rhs: Value,
    *,
    lhs_batching_dimensions: Ints,
    rhs_batching_dimensions: Ints,
    lhs_contracting_dimensions: Ints,
    rhs_contracting_dimensions: Ints,
    site: Site,
) -> Value:
    """Multiplies in full precision, whatever less the op would allow."""
    batch = lhs_batching_dimensions, rhs_batching_dimensions
    summed = lhs_contracting_dimensions, rhs_contracting_dimensions
    return products.dot_general(lhs, rhs, batch, summed, site.result_type().dtype)


@rule("dot")
def dot(lhs: Value, rhs: Value, *, site: Site) -> Value:
    return products.dot_general(lhs, rhs, ((), ()), ([lhs.rank - 1], [0]), site.result_type().dtype)


@rule("convolution", "dynamic_conv")
def convolution(
    lhs: Value,
    rhs: Value,
    *given_padding: Value,
    input_batch_dimension: int,
    input_spatial_dimensions: Ints,
    input_feature_dimension: int,
    kernel_spatial_dimensions: Ints,
    kernel_input_feature_dimension: int,
    kernel_output_feature_dimension: int,
    output_batch_dimension: int,
    output_spatial_dimensions: Ints,
    output_feature_dimension: int,
    window_strides: Ints,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    window_reversal: Ints,
    feature_group_count: int,
    batch_group_count: int,
    padding: Ints = (),
    site: Site,
) -> Value:
    kernel = hlo.reverse(rhs, itertools.compress(kernel_spatial_dimensions, window_reversal))
    return products.GeneralConvolution(
        [input_batch_dimension, *input_spatial_dimensions, input_feature_dimension],
        [*kernel_spatial_dimensions, kernel_input_feature_dimension, kernel_output_feature_dimension],
        [output_batch_dimension, *output_spatial_dimensions, output_feature_dimension],
        window_strides,
        edge_pairs(site.sizes(given_padding[0]) if given_padding else padding),
        lhs_dilation,
        rhs_dilation,
        feature_group_count,
        batch_group_count,
    ).apply(lhs, kernel, site.result_type().dtype)


@rule("fft")
def fft(x: Value, *, fft_type: str, fft_length: Ints, site: Site) -> Value:
    rank = len(fft_length)
    fits = fft_type in FftType.__members__ and 0 < rank <= x.rank and min(fft_length) >= 0
    need(fits, "cannot take an {} of length {} of {}", fft_type, fft_length, x.type)
    kind, batch = FftType[fft_type], x.shape[:-rank]
    signal = (*batch, *fft_length)
    spectrum = (*signal[:-1], fft_length[-1] and fft_length[-1] // 2 + 1)
    given = spectrum if kind is FftType.IRFFT else signal
    need(shapes_agree(x.shape, given), "an {} of length {} needs shape {}, not {}", kind, fft_length, given, x.shape)
    x = hlo.reshape(x, given)
    if 0 in fft_length:
        return hlo.zeros(spectrum if kind is FftType.RFFT else signal, site.result_type().dtype)
    if kind is FftType.IRFFT:
        return fourier.inverse_real_transform(x, rank, fft_length[-1])
    return fourier.real_transform(x, rank) if kind is FftType.RFFT else fourier.transform(x, range(-rank, 0), kind)
