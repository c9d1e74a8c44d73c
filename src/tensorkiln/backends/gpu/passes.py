"""The GPU's passes, in order. `--xla_disable_hlo_passes` takes their names."""

from __future__ import annotations

from tensorkiln.backends.gpu.lowering import lower_for_gpu
from tensorkiln.hlo.passes import pipeline as shared
from tensorkiln.hlo.passes.pipeline import Pass, Pipeline
from tensorkiln.hlo.passes.routines import expand_routines


def gpu_pipeline(default_rng: str) -> Pipeline:
    return Pipeline(
        shared.rng_expander(default_rng),
        shared.fft_expander(None),
        Pass("routine-expander", expand_routines, required=True),
        shared.EXPAND_COMPLEX,
        shared.SIMPLIFY,
        shared.FORWARD_LOADS,
        shared.DCE,
        shared.CSE,
        shared.SIMPLIFY,  # again for loops and branches, whose constants have only now moved inside
        shared.INLINE,
        shared.lowering(lower_for_gpu),
        shared.HOIST,
        shared.CSE,
        shared.TRIM_CAPTURES,
        shared.SPLIT_WEIGHTS,
        shared.SPLIT_CONCATENATES,
        shared.FUSE,
        shared.MERGE_FUSIONS,
        shared.SHARE_FUSIONS,
    )
