import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, traced
from support.hlo_testing import assert_equivalent

from tensorkiln import hlo
from tensorkiln.hlo.passes.fusion import fuse
from tensorkiln.hlo.passes.sharing import share_fusions, split_wide_concatenates


def rows(count, dtype="f32"):
    def scaled(x):
        return [hlo.slice_axis(x, 0, row, row + 1) * (row + 2) + 1 for row in range(count)]

    return traced(scaled, f"{dtype}[{count},5]")


def bodies(computation):
    return {x.body for x in computation.instructions if x.opcode == "fusion"}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "u8", "s64"])
def test_fusions_that_differ_in_offsets_and_constants_get_one_body(dtype):
    shared = share_fusions(fuse(original := rows(20, dtype)))
    (body,) = bodies(shared)
    assert [x.value for x in body.instructions if x.opcode == "constant" and x.value] == [1]
    assert_equivalent(original, shared)
    assert_compiles_right(original)


def test_a_few_fusions_keep_their_constants():
    fused = fuse(rows(8))
    assert share_fusions(fused) is fused


def test_zeros_of_either_sign_stay_apart():
    original = traced(lambda x: [x * np.float32(n or -0.0) for n in range(20)] + [x * np.float32(0)], "f32[2]")
    results = hlo.evaluate(share_fusions(fuse(original)), [np.ones(2, np.float32)])
    assert np.signbit(results[0]).all() and not np.signbit(results[-1]).any()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_wide_concatenate_becomes_updates(axis):
    def joined(x):
        return hlo.concatenate([hlo.slice_axis(x, axis, 0, 1 + n % 3) + n for n in range(60)], axis)

    split = split_wide_concatenates(original := traced(joined, "f32[3,4]"))
    assert "concatenate" not in {x.opcode for x in split.instructions}
    assert_equivalent(original, split)
    assert_compiles_right(original)
