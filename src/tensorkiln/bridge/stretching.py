"""Broadcasts along axes of which only the program knows whether they have one element.

That takes a gather, and a new late size. So a request first assumes that such axes are equal, as they mostly are.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_

from tensorkiln import hlo
from tensorkiln.bridge.late_sizes import LateSizes, check_unless
from tensorkiln.dtypes import I64
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import hint, identical, is_late
from tensorkiln.hlo.structure import SizeCheck
from tensorkiln.ops.registry import OpDef


def broadcasts(definition: OpDef, node: Node) -> bool:
    return definition.broadcasts and bool(node.attrs.get("incompatible_shape_error", True))


def stretched(operands: Sequence[Value], late: LateSizes) -> list[Value]:
    """Gives the operands one size wherever a late size meets another."""
    results, shapes = list(operands), " and ".join(str(list(x.shape)) for x in operands)
    for back in range(1, max(x.rank for x in operands) + 1):
        sizes = {i: x.shape[-back] for i, x in enumerate(operands) if x.rank >= back}
        sizes = {i: size for i, size in sizes.items() if not identical(size, 1)}
        met = list(sizes.values())
        if not is_late(*met) or all(identical(size, met[0]) for size in met):
            continue
        common = _common_size(met, late, InvalidArgumentError(f"incompatible shapes: {shapes}"))
        for i, size in sizes.items():
            if not identical(size, common):
                positions = hlo.minimum(hlo.iota(I64, [common]), hlo.constant(size - 1, I64))
                results[i] = hlo.gather(results[i], [positions], results[i].rank - back)
    return results


def _common_size(sizes: Sequence[Dim], late: LateSizes, error: InvalidArgumentError) -> Dim:
    values = [hlo.constant(size, I64) for size in sizes]
    common = reduce(lambda a, b: hlo.select(hlo.equal(a, 1), b, a), values)
    check_unless(reduce(and_, (hlo.equal(x, 1) | hlo.equal(x, common) for x in values)), error, SizeCheck)
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed[0] if fixed else late.define(common, max(*map(hint, sizes), 1))
