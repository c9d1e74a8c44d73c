"""Works out when each node of a frame is live, as a conjunction of predicates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from tensorkiln.graph.frames import EXITS, MERGES, NEXT_ITERATIONS, SWITCHES
from tensorkiln.graph.nodes import Endpoint, Node
from tensorkiln.graph.subgraphs import TensorTypes

# A longer conjunction becomes one opaque condition, which keeps the analysis linear.
MAX_CONDITIONS = 40


class Condition(NamedTuple):
    """Says that the tensor `predicate` has `value`. With None it is opaque, and says only that `predicate` is live."""

    predicate: Endpoint
    value: bool | None


Guard: TypeAlias = frozenset[Condition]
ALWAYS: Guard = frozenset()


class Deadness:
    """The guard of each node. Two nodes with equal guards are live in exactly the same iterations."""

    def __init__(self, nodes: Iterable[Node], types: TensorTypes, known: Mapping[str, Guard] | None = None) -> None:
        """Analyses `nodes`, which come after their inputs. `known` gives the guards of nodes outside them."""
        self.guards: dict[str, Guard] = dict(known or {})
        self.predicates: dict[str, Endpoint] = {}  # of each Switch, traced back through Identity nodes
        self._types = types
        originals: dict[Endpoint, Endpoint] = {}
        for node in nodes:
            if node.op not in NEXT_ITERATIONS and node.op not in EXITS:
                self.guards[node.name] = self.guard_from_inputs(node)
            if node.op in SWITCHES:
                self.predicates[node.name] = originals.get(node.inputs[1], node.inputs[1])
            elif types.forwards(node):
                originals[Endpoint(node.name)] = originals.get(node.inputs[0], node.inputs[0])

    def of_node(self, name: str) -> Guard:
        return self.guards[name] if name in self.guards else _opaque(name)

    def of_tensor(self, tensor: Endpoint) -> Guard:
        guard = self.of_node(tensor.node)
        if (predicate := self.predicates.get(tensor.node)) is None:
            return guard
        # Two Switches may read different values from one reference.
        is_opaque = self._types.is_handle(predicate)
        return guard | {Condition(tensor, None) if is_opaque else Condition(predicate, bool(tensor.port))}

    def guard_from_inputs(self, node: Node) -> Guard:
        if node.op == "ControlTrigger":
            return ALWAYS
        inputs = list(map(self.of_tensor, node.inputs))
        if node.op in MERGES:
            common = frozenset.intersection(*inputs)
            is_exact = len(set(inputs)) == 1 or deciding_predicate(inputs) is not None
            return common if is_exact else common | _opaque(node.name)
        guard = ALWAYS
        for other in (*inputs, *map(self.of_node, node.controls)):
            if other is not guard and not other <= guard:
                guard = other if guard <= other else guard | other
                if len(guard) > MAX_CONDITIONS:
                    return _opaque(node.name)
        return guard


def deciding_predicate(inputs: list[Guard]) -> Endpoint | None:
    """Finds the predicate that is true for one input of a Merge and false for the other.

    Returns None unless that is all that the two guards differ in.
    """
    if len(inputs) != 2:
        return None
    match [*inputs[0] - inputs[1]], [*inputs[1] - inputs[0]]:
        case [first], [second] if first.predicate == second.predicate and {first.value, second.value} == {True, False}:
            return first.predicate
    return None


def _opaque(name: str) -> Guard:
    return frozenset({Condition(Endpoint(name), None)})
