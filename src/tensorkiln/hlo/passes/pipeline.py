"""The table of passes, and the code that runs one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tensorkiln.hlo import Computation
from tensorkiln.hlo.passes import control_flow, folding
from tensorkiln.hlo.passes.blocking import block_rows
from tensorkiln.hlo.passes.complex import expand_complex
from tensorkiln.hlo.passes.control_flow import drop_dead_results
from tensorkiln.hlo.passes.cse import merge_common_subexpressions
from tensorkiln.hlo.passes.fusion import fuse
from tensorkiln.hlo.passes.invariants import hoist_invariants
from tensorkiln.hlo.passes.loads import forward_loads
from tensorkiln.hlo.passes.merging import merge_fusions
from tensorkiln.hlo.passes.rewriting import Transformation, until_unchanged
from tensorkiln.hlo.passes.rng import RngBitGeneratorExpander
from tensorkiln.hlo.passes.sharing import share_fusions, split_wide_concatenates
from tensorkiln.hlo.passes.simplify import inline_call, simplify
from tensorkiln.support import progress

Observer = Callable[[str, Computation], None]


@dataclass(frozen=True)
class Pass:
    name: str
    run: Transformation
    required: bool = False  # the backends cannot do without it


def standard_passes(default_rng: str, lower_for_target: Transformation) -> tuple[Pass, ...]:
    """Everything up to the preparation of weights."""
    return (
        Pass("rng-bit-generator-expander", RngBitGeneratorExpander(default_rng), required=True),
        Pass("expand-complex", expand_complex, required=True),
        Pass("simplify", simplify),
        Pass("forward-loads", forward_loads),
        Pass("dce", drop_dead_results),
        Pass("cse", merge_common_subexpressions),
        # Again for loops and branches, whose constants have only now moved inside.
        Pass("simplify", simplify),
        Pass("inline-and-drop-empty", until_unchanged(inline_call, *folding.EMPTINESS), required=True),
        # No simplification may follow: it would undo the layouts that this chooses.
        Pass("lower-for-target", lower_for_target, required=True),
        Pass("hoist", hoist_invariants),
        Pass("cse", merge_common_subexpressions),
        Pass("trim-captures", until_unchanged(control_flow.trim_captures)),
    )


# These follow the preparation of weights, since they hide instructions from all other passes.
FUSION_PASSES = (
    Pass("split-wide-concatenates", split_wide_concatenates),
    Pass("fusion", fuse, required=True),
    Pass("block-rows", block_rows),
    Pass("merge-fusions", merge_fusions),
    Pass("share-fusions", share_fusions),
)


def request_passes(lower_for_target: Transformation) -> tuple[Pass, ...]:
    """For what is left once the weights are split off."""
    # Lowering makes products of its own, and not all of those need only weights.
    return (Pass("lower-for-target", lower_for_target, required=True), *FUSION_PASSES)


def run_passes(entry: Computation, passes: Sequence[Pass], disabled: Collection[str], observe: Observer) -> Computation:
    for step in progress.counted(passes, "passes"):
        if step.required or step.name not in disabled:
            entry = step.run(entry)
            observe(step.name, entry)
    return entry
