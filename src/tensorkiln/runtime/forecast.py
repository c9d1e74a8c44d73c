"""Predicts where `auto` will run each node of a request, as far as that can be told before its inputs are known."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.bridge.clustering import CLUSTER, SOURCES, Clustering, cluster
from tensorkiln.bridge.survey import Survey
from tensorkiln.graph.branches import UnstructuredError
from tensorkiln.graph.nodes import ARGUMENT, Function, Node, callees_of
from tensorkiln.graph.places import ModelFunctions, Place
from tensorkiln.graph.pruning import needed_nodes, predecessors
from tensorkiln.graph.structuring import Structurer
from tensorkiln.ops.filters import filter_of
from tensorkiln.runtime.engines import clustering_options, may_be_one_program

# A function, and the name of the model's function that its nodes come from.
_Body = tuple[Function, str | None]
_HOST_CALL = "it is a host call of the one program"


class Placement(NamedTuple):
    """Where a node runs. One with neither a cluster nor a reason is an input or a constant of the executor."""

    node: Node
    cluster: int | None = None  # numbered from 1
    reason: str | None = None  # why it is not compiled
    device: str = "cpu"


def forecast(request: Function, device: str = "cpu") -> dict[Place, Placement]:
    """Places the nodes of a pruned request. A function that several clusters call counts for the first."""
    return _Forecast(request, device).placements


class _Forecast:
    def __init__(self, request: Function, device: str) -> None:
        self.placements: dict[Place, Placement] = {}
        self._device = device
        self._model_functions, self._survey, self._options = (
            ModelFunctions(request),
            Survey((), filter_of(device)),
            clustering_options(),
        )
        self._whole = Survey((), filter_of(device), calls_host=device == "cpu")
        self._failures: list[UnstructuredError] = []
        request = Structurer(ops.lookup, self._failures.append).structure(request)
        clusters: list[_Body] = [(request, None)] if self._is_one_program(request) else self._execute(request)
        for number, body in enumerate(clusters, 1):
            self._compile(body, number)
        for owner, function in self._model_functions.functions.items():
            self._add_dissolved(owner, function)

    def _is_one_program(self, request: Function) -> bool:
        if self._options is None or self._whole.of_function(request).obstacle:
            return False
        return may_be_one_program(request, self._whole, self._options)

    def _execute(self, request: Function) -> list[_Body]:
        """Notes what is left to the executor, and returns the clusters."""
        clusters: list[_Body] = []
        bodies: list[_Body] = [(request, None)]
        seen = {request}
        for function, owner in bodies:
            clustering = self._clustering(function)
            explained = {failure.node_name: f"it {failure.message}" for failure in self._failures}
            for name, node in clustering.function.nodes.items():
                if node.op == CLUSTER:
                    clusters.append((node.attrs["f"].function, owner))
                    continue
                reason = clustering.reasons.get(name)
                self.placements[owner, name] = Placement(
                    node, None, reason and explained.get(name, reason), self._device_of(node)
                )
                bodies += self._called(node, owner, seen)
        return clusters

    def _device_of(self, node: Node) -> str:
        """Places a node that is in no cluster. It gets a program of its own, unless it has a host kernel."""
        definition = ops.lookup(node.op)
        if definition is None or definition.prefers_host(node.attrs) or node.op in SOURCES:
            return "cpu"
        return "cpu" if self._survey.of_node(node).obstacle else self._device

    def _clustering(self, function: Function) -> Clustering:
        if self._options:
            return cluster(function, self._survey, self._options)
        working = (name for name, node in function.nodes.items() if node.op != ARGUMENT)
        return Clustering(function, dict.fromkeys(working, "clustering is turned off"))

    def _compile(self, body: _Body, number: int) -> None:
        bodies, seen = [body], {body[0]}
        for function, owner in bodies:
            for name, node in function.nodes.items():
                called = Placement(node, None, _HOST_CALL) if self._whole.is_host_call(node) else None
                self.placements.setdefault((owner, name), called or Placement(node, number, None, self._device))
                bodies += self._called(node, owner, seen)

    def _called(self, node: Node, owner: str | None, seen: set[Function]) -> Iterator[_Body]:
        for function in (callee.function for callee in callees_of(node)):
            if function not in seen:
                seen.add(function)
                yield function, self._model_functions.owner(function, owner)

    def _add_dissolved(self, owner: str | None, function: Function) -> None:
        """Places each Enter and Merge, of which structuring leaves nothing, with a node that uses it."""
        nodes = needed_nodes(function)
        placed = [name for name in nodes if (owner, name) in self.placements]
        for name in placed:
            for source in predecessors(nodes[name]):
                if (owner, source) not in self.placements:
                    self.placements[owner, source] = self.placements[owner, name]._replace(
                        node=nodes[source], reason=None
                    )
                    placed.append(source)
