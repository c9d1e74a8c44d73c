"""The CPU's passes, in order. `--xla_disable_hlo_passes` takes their names."""

from __future__ import annotations

from functools import partial

from tensorkiln.backends.cpu.kernels.chains import chain_kernels
from tensorkiln.backends.cpu.kernels.fft import FFT_LIMITS
from tensorkiln.backends.cpu.lowering import lower_for_cpu
from tensorkiln.hlo.passes import pipeline as shared
from tensorkiln.hlo.passes.pipeline import Pass, Pipeline
from tensorkiln.hlo.passes.strings import expand_strings
from tensorkiln.hlo.passes.sums import merge_sums
from tensorkiln.hlo.passes.widening import sink_widening
from tensorkiln.support.target import Target


def cpu_pipeline(target: Target, default_rng: str) -> Pipeline:
    lowering = shared.lowering(partial(lower_for_cpu, target=target))
    return Pipeline(
        shared.rng_expander(default_rng),
        shared.fft_expander(FFT_LIMITS),
        shared.EXPAND_COMPLEX,
        shared.SIMPLIFY,
        shared.FORWARD_LOADS,
        shared.DCE,
        shared.CSE,
        shared.SIMPLIFY,  # again for loops and branches, whose constants have only now moved inside
        shared.INLINE,
        Pass("expand-strings", expand_strings, required=True, after=("inline-and-drop-empty",)),
        Pass("merge-sums", merge_sums, before=("lower-for-target",)),
        Pass("sink-widening", sink_widening, before=("lower-for-target",)),
        lowering,
        shared.HOIST,
        shared.CSE,
        shared.TRIM_CAPTURES,
        shared.SPLIT_WEIGHTS,
        lowering,  # again, since it makes products of its own, and not all of those need only weights
        shared.SPLIT_CONCATENATES,
        shared.FUSE,
        shared.BLOCK_ROWS,
        shared.MERGE_FUSIONS,
        shared.SHARE_FUSIONS,
        Pass("chain-kernels", partial(chain_kernels, target=target), after=("block-rows", "share-fusions")),
    )
