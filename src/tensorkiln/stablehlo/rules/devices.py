"""Shardings, placements and collectives, which on one device have nothing to do."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Value
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import Datum, custom_call, rule


@rule("optimization_barrier", "builtin.unrealized_conversion_cast")
@rule("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")
@custom_call("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.FuncResultSharding")
@custom_call("LayoutConstraint", "annotate_device_placement")
def hand_on(*operands: Datum) -> list[Datum]:
    return list(operands)


rule("sdy.sharding_group")(lambda x: [])
rule("replica_id", "partition_id")(lambda: hlo.constant(0, dtypes.U32))


@rule("sdy.manual_computation", "sdy.named_computation")
def on_each_device(*operands: Datum, site: Site) -> list[Datum]:
    return site.run(0, *operands)


def _require_one_device(devices: object, most: int, site: Site) -> None:
    if not (isinstance(devices, np.ndarray) and devices.size <= most and not devices.any()):
        raise UnimplementedError(f"its StableHLO module has a {site.operation.name} among several devices")


@rule("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "cross-replica-sum")
@rule("collective_broadcast", "collective_reduce")
def collective(*operands: Value, site: Site) -> list[Value]:
    _require_one_device(site.operation.attributes.get("replica_groups"), 1, site)
    return [hlo.convert(x, site.result_type(at).dtype) for at, x in enumerate(operands[: len(site.result_types)])]


@rule("collective_permute")
def collective_permute(x: Value, *, source_target_pairs: Array, site: Site) -> Value:
    _require_one_device(source_target_pairs, 2, site)
    return x if source_target_pairs.size else hlo.zeros(x.shape, x.dtype)
