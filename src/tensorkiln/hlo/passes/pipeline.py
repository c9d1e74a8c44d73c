"""The passes that backends share, and the table in which a backend orders its own."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from tensorkiln.hlo import Computation
from tensorkiln.hlo.passes import control_flow, folding
from tensorkiln.hlo.passes.blocking import block_rows
from tensorkiln.hlo.passes.complex import expand_complex
from tensorkiln.hlo.passes.cse import merge_common_subexpressions
from tensorkiln.hlo.passes.fft import FftLimits, expand_fft
from tensorkiln.hlo.passes.fusion import fuse
from tensorkiln.hlo.passes.invariants import hoist_invariants
from tensorkiln.hlo.passes.loads import forward_loads
from tensorkiln.hlo.passes.merging import merge_fusions
from tensorkiln.hlo.passes.rewriting import Transformation, until_unchanged
from tensorkiln.hlo.passes.rng import expand_rng
from tensorkiln.hlo.passes.sharing import share_fusions, split_wide_concatenates
from tensorkiln.hlo.passes.simplify import inline_call, simplify
from tensorkiln.support import progress
from tensorkiln.support.records import dataclass

Observer = Callable[[str, Computation], None]


@dataclass(frozen=True)
class Pass:
    name: str
    run: Transformation
    required: bool = False  # the backend cannot do without it
    after: tuple[str, ...] = ()  # passes that must have run
    before: tuple[str, ...] = ()  # passes that must not have run


class Pipeline:
    """A backend's passes, in an order that meets what each asks."""

    def __init__(self, *passes: Pass) -> None:
        self.passes = passes
        for position, step in enumerate(passes):
            earlier = {x.name for x in passes[:position]}
            assert earlier.issuperset(step.after) and earlier.isdisjoint(step.before), f"{step.name} is out of order"

    def run(
        self,
        entry: Computation,
        disabled: Collection[str],
        observe: Observer,
        start: Pass | None = None,
        stop: Pass | None = None,
    ) -> Computation:
        """Runs the passes that lie between `start` and `stop`."""
        first, last = self.passes.index(start) + 1 if start else 0, self.passes.index(stop) if stop else None
        for step in progress.counted(self.passes[first:last], "passes"):
            if step.required or step.name not in disabled:
                entry = step.run(entry)
                observe(step.name, entry)
        return entry


def rng_expander(default_algorithm: str) -> Pass:
    return Pass("rng-bit-generator-expander", partial(expand_rng, default_algorithm=default_algorithm), required=True)


def fft_expander(limits: FftLimits | None) -> Pass:
    return Pass("fft-expander", partial(expand_fft, limits=limits), required=True, before=("lower-for-target",))


def lowering(run: Transformation) -> Pass:
    return Pass(
        "lower-for-target", run, required=True, after=("expand-complex", "inline-and-drop-empty"), before=("fusion",)
    )


EXPAND_COMPLEX = Pass("expand-complex", expand_complex, required=True)
# It would undo the layouts that lowering chooses.
SIMPLIFY = Pass("simplify", simplify, before=("lower-for-target",))
FORWARD_LOADS = Pass("forward-loads", forward_loads)
DCE = Pass("dce", control_flow.drop_dead_results)
CSE = Pass("cse", merge_common_subexpressions)
INLINE = Pass(
    "inline-and-drop-empty",
    until_unchanged(inline_call, *folding.EMPTINESS),
    required=True,
    after=("rng-bit-generator-expander",),
)
# It moves packing, which lowering adds.
HOIST = Pass("hoist", hoist_invariants, after=("lower-for-target",))
TRIM_CAPTURES = Pass("trim-captures", until_unchanged(control_flow.trim_captures))
# Marks where the backend calls `invariants.split_weights`, which must still see each instruction.
SPLIT_WEIGHTS = Pass("split-weights", lambda entry: entry, after=("hoist",), before=("fusion",))
SPLIT_CONCATENATES = Pass("split-wide-concatenates", split_wide_concatenates, before=("fusion",))
FUSE = Pass("fusion", fuse, required=True, after=("lower-for-target",))
# It takes only fusions with one result.
BLOCK_ROWS = Pass("block-rows", block_rows, after=("fusion",), before=("merge-fusions",))
MERGE_FUSIONS = Pass("merge-fusions", merge_fusions, after=("fusion",))
SHARE_FUSIONS = Pass("share-fusions", share_fusions, after=("merge-fusions",))
