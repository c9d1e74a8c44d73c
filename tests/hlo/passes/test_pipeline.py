"""What the whole table of passes makes of a program."""

from collections import Counter

import pytest
from support.backend_testing import traced
from support.hlo_testing import assert_equivalent
from support.manual import ROOT

from fuzz.programs.builder import Program
from fuzz.recipes import Recipe
from tensorkiln import hlo
from tensorkiln.backends.cpu.passes import cpu_pipeline
from tensorkiln.hlo.passes import pipeline
from tensorkiln.hlo.passes.invariants import split_weights
from tensorkiln.hlo.passes.pipeline import SPLIT_WEIGHTS, Pipeline
from tensorkiln.support import target

PIPELINE = cpu_pipeline(target.AVX2, "philox")


def optimized(computation, disabled=(), arguments=None, sizes=(), **part):
    """Runs the passes, and checks after each that the program is valid and means the same."""
    return PIPELINE.run(
        computation, disabled, lambda _, new: assert_equivalent(computation, new, arguments, sizes), **part
    )


def opcodes(computation):
    return Counter(x.opcode for x in computation.instructions)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_every_pass_keeps_the_meaning_of_a_random_program(seed):
    program = Program(Recipe(seed), is_open=seed % 2 == 1)
    optimized(program.computation, arguments=program.arguments(), sizes=program.largest)


@pytest.mark.parametrize(
    ("passes", "culprit"),
    [
        ([pipeline.MERGE_FUSIONS], "merge-fusions"),
        ([pipeline.INLINE, pipeline.rng_expander("philox")], "inline-and-drop-empty"),
        ([*PIPELINE.passes, pipeline.SIMPLIFY], "simplify"),
        ([*PIPELINE.passes, pipeline.BLOCK_ROWS], "block-rows"),
    ],
)
def test_a_table_that_is_out_of_order_is_refused(passes, culprit):
    with pytest.raises(AssertionError, match=f"^{culprit} is out of order"):
        Pipeline(*passes)


def test_a_product_takes_its_bias_and_activation_into_one_kernel():
    layer = traced(lambda x, w, b: hlo.tanh(hlo.dot(x, w) + b), "f32[5,7]", "weight f32[7,9]", "weight f32[9]")
    _, request = split_weights(optimized(layer, stop=SPLIT_WEIGHTS))
    assert opcodes(optimized(request, start=SPLIT_WEIGHTS))["fusion"] == 1


def test_a_value_that_is_broadcast_is_computed_once():
    fused = optimized(traced(lambda x, y: hlo.exp(x) * y, "f32[9]", "f32[5,9]"))
    assert opcodes(fused)["fusion"] == 2


def test_softmax_runs_block_by_block_unless_that_pass_is_disabled():
    def softmax(x):
        e = hlo.exp(x - hlo.expand_dims(hlo.reduce_max(x, [1]), 1))
        return e / hlo.expand_dims(hlo.reduce_sum(e, [1]), 1)

    counts = opcodes(optimized(traced(softmax, "f32[64,500]")))
    assert (counts["map"], counts["fusion"]) == (1, 0)
    assert opcodes(optimized(traced(softmax, "f32[64,500]"), disabled=["block-rows", "fusion"]))["fusion"] == 4


def test_what_a_loop_does_not_change_is_computed_before_it():
    def repeat(x, y):
        return hlo.for_loop(30, lambda i, total, same, unused: [total + hlo.exp(same), same, -unused], [x, y, y])[0]

    result = optimized(traced(repeat, "f32[4]", "f32[4]"), stop=SPLIT_WEIGHTS)
    (loop,) = (x for x in result.instructions if x.opcode == "while")
    assert opcodes(result)["exp"] == 1
    assert not opcodes(loop.body).keys() & {"exp", "negate"}


def test_a_check_stays_in_its_branch():
    def guarded(x, take):
        return hlo.cond(take > 100, lambda: hlo.check(x > 100, "too small") or x, lambda: -x)

    assert "check" not in opcodes(optimized(traced(guarded, "weight f32[]", "f32[]")))


def test_every_pass_is_documented():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    assert [x.name for x in PIPELINE.passes if x is not SPLIT_WEIGHTS and f"`{x.name}`" not in page] == []
