"""Plans a checkpoint that holds what the graph's own saver would write, so that TensorFlow can restore it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.formats import latest, slices
from tensorkiln.frontends.specs import declared_spec
from tensorkiln.frontends.state import NamedVariable, SavePlan
from tensorkiln.frontends.tensorflow.saver import Binding, Entry, saved_tensors
from tensorkiln.graph.nodes import QUANTIZED, Function
from tensorkiln.graph.pruning import prune


def plan_save(
    graph: Function, save_op: str | None, bindings: Sequence[Binding], variables: Mapping[str, NamedVariable]
) -> SavePlan:
    """Plans to write the variables, and whatever else `save_op` would, such as tables and TF2's object graph."""
    for node, entry, _ in bindings:
        if (dtype := declared_spec(node).dtype) is not None and dtype not in dtypes.ALL:
            raise UnimplementedError(f"cannot save {entry.key!r}, whose dtype is {dtypes.name(dtype)}", node=node)
    quantized = {name: numbers[0] for name, x in variables.items() if (numbers := x.parts[0].node.attrs.get(QUANTIZED))}
    if not save_op:
        return SavePlan(None, partial(_write, [], quantized))
    saver_graph, saved = saved_tensors(graph, save_op)
    bound = {binding.entry.key for binding in bindings}
    others = [x for x in saved if x.entry.key not in bound]
    quantized |= {x.entry.key: x.quantized for x in others if x.quantized}
    other_state = prune(saver_graph, (), [x.tensor for x in others])
    return SavePlan(other_state, partial(_write, [x.entry for x in others], quantized))


def _write(
    entries: Sequence[Entry],
    quantized: Mapping[str, int],
    prefix: Path,
    variables: Mapping[str, Array],
    results: Sequence[Array],
) -> None:
    parts: dict[str, list[tuple[Entry, Array]]] = defaultdict(list)
    for entry, result in zip(entries, results):
        parts[entry.key].append((entry, result))
    latest.save(prefix, {**variables, **{key: _joined(pieces) for key, pieces in parts.items()}}, quantized)


def _joined(parts: Sequence[tuple[Entry, Array]]) -> Array:
    first, value = parts[0]
    if first.whole_shape is None:
        return value
    return slices.assemble(first.key, first.whole_shape, [(entry.region or (), part) for entry, part in parts])
