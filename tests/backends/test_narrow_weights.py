"""Weights stay in the narrow type that they were saved in, and the results are those of widening them first."""

from dataclasses import replace

import numpy as np
import pytest
from support.backend_testing import assert_arrays_near, assert_compiles_right, bound, run_natively, traced
from support.hlo_testing import random_arguments

from tensorkiln import hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.backends.cpu.compiler import compile_image
from tensorkiln.backends.cpu.lowering import lower_for_cpu
from tensorkiln.dtypes import F32, I32
from tensorkiln.flags import Flags
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import target

# With so small a cache, these weights count as large.
SMALL = replace(target.instruction_sets()[0], l2_bytes=32 << 10)


def wide(x):
    return hlo.convert(x, F32)


def largest_prepared(module):
    """Gives the dtype of the largest array that the module makes of its weights."""
    made = [x.computation.results[0] for x in module.image.weights if x.computation]
    return max(made, key=lambda x: x.nbytes).dtype


WIDENINGS = {
    "f16": (wide, "f16[790,53]"),
    "bf16": (wide, "bf16[790,53]"),
    "scaled": (lambda q, scale: scale * wide(q), "s8[790,53]", "f32[53]"),
    "shifted": (lambda q, zero, scale: (wide(q) - zero) * scale + 0.25, "u8[790,53]", "f32[53]", "f32[]"),
    "transposed": (lambda q, scale: hlo.swap_last_axes(wide(q) * scale), "s8[53,790]", "f32[53,1]"),
}


@pytest.mark.parametrize(
    ("name", "rows"), [("f16", "n0"), ("bf16", "1"), ("scaled", "n0"), ("shifted", "41"), ("transposed", "7")]
)
def test_a_product_gives_the_bits_of_one_with_widened_weights(name, rows):
    widen, *types = WIDENINGS[name]
    weights = [f"weight {type}" for type in types]
    narrow = traced(lambda x, *stored: hlo.dot(x, widen(*stored)), f"f32[{rows},790]", *weights)
    plain = traced(hlo.dot, f"f32[{rows},790]", "weight f32[790,53]")
    stored = random_arguments(widening := traced(widen, *types))
    backend = CpuBackend(target=SMALL)
    module = backend.compile(narrow)
    if name != "f16" or SMALL.widens_halves:
        assert largest_prepared(module) == stored[0].dtype
    for count in (1, 5, 203) if rows == "n0" else (int(rows),):
        x, sizes = np.random.default_rng(count).standard_normal((count, 790), F32), (count,)
        found = bound(module, narrow, [x, *stored])[0]([x], None, sizes)
        expected = run_natively(plain, [x, *hlo.evaluate(widening, stored)], backend=backend, sizes=sizes)
        np.testing.assert_array_equal(found, expected)


def test_every_half_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    weights = np.stack([halves, np.zeros_like(halves)])
    computation = traced(lambda x, w: hlo.dot(x, wide(w)), "f32[1,2]", "weight f16[2,65536]")
    (found,) = run_natively(computation, [np.ones((1, 2), F32), weights], target=SMALL)
    np.testing.assert_array_equal(found[0], halves.astype(F32))


def test_a_scale_that_varies_along_the_depth_is_applied_beforehand():
    computation = traced(lambda x, q, s: hlo.dot(x, wide(q) * s), "f32[2,99]", "weight s8[99,70]", "weight f32[99,1]")
    assert largest_prepared(CpuBackend(target=SMALL).compile(computation)) == F32
    assert_compiles_right(computation, tolerance=1e-5, target=SMALL)


def test_a_table_that_is_widened_outside_a_loop_is_never_wide_in_memory():
    def generate(tokens, levels, scales):
        table = wide(levels) * scales

        def step(i, total):
            row = hlo.gather(table, [hlo.dynamic_slice(tokens, [i], [1])], 0)
            return [total + hlo.dot(row, hlo.swap_last_axes(table))]

        return hlo.for_loop(40, step, [hlo.zeros((1, 300), F32)])

    computation = traced(generate, "s32[40]", "weight s8[300,64]", "weight f32[300,1]")
    module = CpuBackend(target=SMALL).compile(computation)
    assert largest_prepared(module) == np.int8 and module.image.arena_bytes < 300 * 64
    assert_compiles_right(computation, tolerance=1e-5, target=SMALL)


def centred(levels, zero):
    return hlo.convert(levels, I32) - zero


def convolve(x, kernel):
    return hlo.convolution(x, kernel, strides=[2, 1], padding=[(1, 2), (1, 0)])


def whole_range(computation):
    rng, types = np.random.default_rng(0), [x.type for x in computation.parameters]
    return [rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, x.shape, x.dtype, True) for x in types]


@pytest.mark.parametrize(
    ("multiply", "left", "right"),
    [
        (hlo.dot, "u8[1,301]", "weight u8[301,45]"),
        (hlo.dot, "u8[45,301]", "weight s8[301,45]"),
        (hlo.dot, "s16[2,7,32]", "s16[2,32,19]"),
        (convolve, "u8[2,9,6,17]", "weight u8[3,3,17,35]"),
    ],
)
def test_products_of_levels_are_exact_whatever_the_zero_points(multiply, left, right):
    computation = traced(lambda a, b, c, d: multiply(centred(a, c), centred(b, d)), left, right, "s32[]", "s32[]")
    assert_compiles_right(computation, whole_range(computation), target=SMALL)


def test_the_evaluator_defines_the_lowered_forms():
    def both(x, q, scale, a, b):
        return [hlo.dot(x, wide(q) * scale), hlo.dot(hlo.convert(a, I32), hlo.convert(b, I32))]

    computation = traced(both, "f32[2,99]", "weight s8[99,50]", "weight f32[50]", "u8[2,99]", "weight s8[99,50]")
    lowered, arguments = lower_for_cpu(computation, replace(target.AVX2, l2_bytes=4096)), random_arguments(computation)
    forms = [(x.steps, x.paired) for x in lowered.instructions if isinstance(x, Contraction)]
    assert forms == [(("multiply",), False), ((), True)]
    assert_arrays_near(hlo.evaluate(parse(to_text(lowered)), arguments), hlo.evaluate(computation, arguments), 1e-6)


def test_pairs_of_the_least_integer_wrap_as_single_products_do():
    computation = traced(lambda a, b: hlo.dot(hlo.convert(a, I32), hlo.convert(b, I32)), "s16[3,18]", "s16[18,16]")
    assert_compiles_right(computation, [np.full(x.shape, -32768, np.int16) for x in computation.parameters])


@pytest.mark.parametrize("machine", [target.SSE2, target.AVX512, target.NEON], ids=lambda x: x.cpu)
def test_other_instruction_sets_compile(machine):
    def both(x, w, a, b):
        return [hlo.dot(x, wide(w)), hlo.dot(hlo.convert(a, I32), hlo.convert(b, I32))]

    computation = traced(both, "f32[1,96]", "weight f16[96,64]", "u8[1,96]", "weight s8[96,64]")
    assert compile_image(computation, replace(machine, l2_bytes=32 << 10), Flags()).code
