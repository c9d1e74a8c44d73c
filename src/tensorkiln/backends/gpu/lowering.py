"""Turns dots and convolutions into contractions, which read through the transposes and slices of their operands."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.codegen.products import Side, contract, strided, widened
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.contractions import Algorithm, Layout
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.rewriting import rebuild
from tensorkiln.hlo.primitives import Convolution, Dot


def _by_group(filters: Side, groups: int) -> Side:
    """Views a filter as [groups, *window, channels, columns]. Joining the depth's axes could need a copy."""
    stored, layout = filters
    *depth, outputs = layout.shape
    columns = outputs // groups
    return Side(
        stored, Layout((groups, *depth, columns), (columns * layout.strides[-1], *layout.strides), layout.offset)
    )


def _lower(it: Instruction) -> Value | None:
    if not isinstance(it, Dot | Convolution):
        return None
    left, right = (strided(widened(x)) for x in it.operands)
    if isinstance(it, Dot):
        return hlo.convert(contract(Algorithm.TILED, left, right), it.dtype)
    return hlo.convert(
        contract(Algorithm.TILED, left, _by_group(right, it.groups), it.window, it.input_dilation), it.dtype
    )


@in_every_region
def lower_for_gpu(computation: Computation) -> Computation:
    return rebuild(computation, _lower)
