"""Takes several sums down the columns of one large tensor in one pass, as a batch norm's gradient needs them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Broadcast, Constant, Elementwise, applies
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.primitives import Reduce
from tensorkiln.hlo.sizes import hint
from tensorkiln.hlo.structure import stages

_MIN_BYTES = 256 << 10
_MAX_SUMS = 3


def _sums_columns(it: Reduce) -> bool:
    x, root = it.operands[0], it.reducer.results[0]
    is_sum = len(it.inputs) == 1 and applies(root, hlo.add) and root.operands == tuple(it.reducer.parameters)
    is_down = it.axes == tuple(range(len(it.axes))) and len(it.axes) < x.rank
    return is_sum and is_down and isinstance(it.identities[0], Constant) and hint(x.nbytes) >= _MIN_BYTES


def _sources(x: Value) -> list[Value]:
    return [x, *(y for y in x.operands if isinstance(x, Elementwise) and not isinstance(y, Broadcast))]


def _find_groups(computation: Computation) -> list[list[Reduce]]:
    # Sums with equally many reductions before them need nothing of each other, so no group makes a cycle.
    level: dict[Value, int] = {}
    stage = stages(computation)
    readers: dict[Hashable, list[Reduce]] = {}
    groups: list[list[Reduce]] = []
    for x in computation.instructions:
        level[x] = max((level[y] for y in x.operands), default=0) + isinstance(x, Reduce)
        if isinstance(x, Reduce) and _sums_columns(x):
            keys = [(y, x.axes, level[x], stage[x]) for y in _sources(x.operands[0])]
            group = next((readers[key] for key in keys if key in readers and len(readers[key]) < _MAX_SUMS), [])
            if not group:
                groups.append(group)
            group.append(x)
            readers.update(dict.fromkeys(keys, group))
    return [group for group in groups if len(group) > 1]


def _join(members: Sequence[Reduce], outputs: Sequence[Reduce], new: Mapping[Value, Value]) -> Instruction:
    def add(*values: Value) -> list[Value]:
        return [total + term for total, term in zip(values, values[len(outputs) :])]

    inputs = [hlo.reshape(new[without_reshapes(x.inputs[0])], x.inputs[0].shape) for x in outputs]
    totals = hlo.reduce(inputs, [new[x.identities[0]] for x in outputs], outputs[0].axes, add)
    return totals[0].operands[0]


@in_every_region
def merge_sums(computation: Computation) -> Computation:
    return replace_groups(computation, _find_groups(computation), _join)
