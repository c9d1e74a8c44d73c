"""Groups the compilable nodes of a function into clusters, which the executor runs as one program each.

Nodes get levels: even for what is compiled, odd for what is not, and never lower than their inputs'. The nodes of one
frame, level and guard are a cluster. So clusters make no cycle, are live or dead as a whole, and keep every data and
control edge, which are all that orders the reads and writes of variables.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import field, replace

from tensorkiln import dtypes, ops
from tensorkiln.bridge.survey import UNSTRUCTURED, Survey
from tensorkiln.graph.components import strong_components
from tensorkiln.graph.deadness import Deadness, Guard
from tensorkiln.graph.frames import NEXT_ITERATIONS, Frame, find_frames
from tensorkiln.graph.nodes import ARGUMENT, VARIABLES, Callee, Endpoint, Function, Node, callees_of
from tensorkiln.graph.pruning import needed_nodes, predecessors
from tensorkiln.graph.subgraphs import TensorTypes, closure, extract, outside_inputs
from tensorkiln.support.records import dataclass

# The op of a node that stands for a cluster. Its attribute "f" is the cluster's function.
CLUSTER = "_Cluster"
# Each cluster gets its own copy of these, so that it sees constants and weights as such.
SOURCES = VARIABLES | {"Const"}

_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
# The resources of these ops, like lists, cannot pass into or out of a program.
_LOCAL_RESOURCE_OPS = ("TensorArray", "Stack", "TemporaryVariable", "DestroyTemporaryVariable", "_AnonymousVarHandleOp")


@dataclass(frozen=True)
class ClusteringOptions:
    """The bounds on a cluster's size, and what failed compilations have shown."""

    min_size: int
    max_size: int
    excluded: Mapping[str, str] = field(default_factory=dict)  # nodes that failed to compile, and why
    cut_after: frozenset[str] = frozenset()  # nodes whose results others must know before they are compiled


@dataclass(frozen=True)
class Clustering:
    function: Function  # with a CLUSTER node for each cluster
    reasons: Mapping[str, str]  # why each node that does some work is in no cluster


def cluster(function: Function, survey: Survey, options: ClusteringOptions) -> Clustering:
    function = replace(function, nodes=needed_nodes(function))
    types = TensorTypes(function.nodes, ops.lookup)
    clusters: list[list[Node]] = []
    reasons: dict[str, str] = {}
    for frame in find_frames(function):
        partition = _Partition(function, frame, types, survey, options)
        clusters += partition.clusters()
        reasons |= partition.reasons
    result = _encapsulate(function, clusters, types)
    idle = {ARGUMENT, CLUSTER, *SOURCES}
    return Clustering(result, {name: reasons[name] for name, node in result.nodes.items() if node.op not in idle})


class _Partition:
    """Divides one frame into clusters."""

    def __init__(
        self, function: Function, frame: Frame, types: TensorTypes, survey: Survey, options: ClusteringOptions
    ) -> None:
        self.types, self.options = types, options
        self._local_dtypes = {dtypes.VARIANT} if survey.takes_strings else {dtypes.VARIANT, dtypes.STRING}
        self._local = "list or optional" if survey.takes_strings else "list, optional or string"
        self.nodes = {node.name: node for node in (x.as_node() if isinstance(x, Frame) else x for x in frame.steps)}
        plain = [step for step in frame.steps if isinstance(step, Node)]
        self.deadness = Deadness(plain, types)
        self.sources = _sources(frame, self.nodes)
        self.sizes: dict[str, int] = {}
        self.reasons = {enter.name: UNSTRUCTURED for enter in frame.enters}
        for node in self.nodes.values():
            self.sizes[node.name], obstacle, _ = survey.of_node(node)
            if node.op == ARGUMENT or node.name in options.excluded:
                self.reasons[node.name] = options.excluded.get(node.name, "it is an input")
            elif obstacle:
                inner = f"it calls {obstacle.node.name!r} ({obstacle.node.op}), and "
                self.reasons[node.name] = ("" if obstacle.node is node else inner) + obstacle.reason
            elif self.sizes[node.name] > options.max_size:
                self.reasons[node.name] = "it has more ops than --tf_xla_max_cluster_size"
        for node in reversed(self.nodes.values()):
            for source in node.inputs if node.name in self.reasons else ():
                # It may be a queue, which no program can return.
                if source.node in self.nodes and types.is_handle(source) and types.forwards(self.nodes[source.node]):
                    self.reasons.setdefault(source.node, "it hands a resource to a node that is not compiled")
        self.ties = self._find_ties(plain, function.results)

    def clusters(self) -> list[list[Node]]:
        units = self._units()
        levels = self._levels(units)
        groups: defaultdict[tuple[int, Guard], list[list[str]]] = defaultdict(list)
        for unit in units:
            if members := list(filter(self._is_member, unit)):
                groups[levels[members[0]], self.deadness.guards[members[0]]].append(members)
        clusters = []
        for names in (piece for group in groups.values() for piece in self._pieces(group)):
            copies = {x for name in names for x in self.sources[name] if self._is_copied(x)}
            if sum(self.sizes[name] for name in (*names, *copies)) >= self.options.min_size:
                clusters.append([self.nodes[name] for name in names])
            else:
                self.reasons |= dict.fromkeys(names, "it is in fewer ops than --tf_xla_min_cluster_size")
        return clusters

    def _is_copied(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].op in SOURCES

    def _is_member(self, name: str) -> bool:
        return name not in self.reasons and not self._is_copied(name)

    def _find_ties(self, nodes: list[Node], results: tuple[Endpoint, ...]) -> dict[str, list[str]]:
        """Maps each node to those that share with it what cannot leave a program, such as a list."""
        ties = defaultdict(list)
        has_local_resources: set[str] = set()

        def is_local(tensor: Endpoint, taken_as: dtypes.DType | None = None) -> bool:
            if self.types.is_handle(tensor):
                return tensor.node in has_local_resources
            return not {self.types[tensor], taken_as}.isdisjoint(self._local_dtypes)

        for node in nodes:
            definition = ops.lookup(node.op)
            takes_local_resources = node.op.startswith(_LOCAL_RESOURCE_OPS)
            if takes_local_resources:
                has_local_resources.add(node.name)
            for source, dtype in zip(node.inputs, definition.input_dtypes(node.attrs) if definition else []):
                is_handle = self.types.is_handle(source)
                is_shared = is_local(source, dtype) or (is_handle and takes_local_resources)
                if is_shared and not self._is_copied(source.node):
                    ties[node.name].append(source.node)
                    ties[source.node].append(node.name)
                    if is_handle:
                        has_local_resources.add(node.name)
        for step in self.nodes.values():
            if step.name not in self.deadness.guards or ops.lookup(step.op) is None:
                results += step.inputs
        for tensor in results:
            if tensor.node in self.nodes and self._is_member(tensor.node) and is_local(tensor):
                self.reasons[tensor.node] = f"its {self._local} leaves the program"
        return dict(ties)

    def _units(self) -> list[list[str]]:
        """Sorts the nodes into groups that no cluster may split: tied nodes, and all that lies between them."""
        while True:
            self._spread_reasons()
            tied = {name: others for name, others in self.ties.items() if name in self.nodes and self._is_member(name)}
            if not tied:
                return [[name] for name in self.nodes]
            units = strong_components({name: [*x, *tied.get(name, ())] for name, x in self.sources.items()})
            broken = [name for unit in units if not self._fits_a_cluster(unit) for name in unit if name in tied]
            if not broken:
                return units
            self.reasons |= dict.fromkeys(broken, f"its {self._local} would cross between programs")

    def _spread_reasons(self) -> None:
        pending = [name for name in self.ties if name in self.reasons or name not in self.nodes]
        while pending:
            name = pending.pop()
            for other in self.ties[name]:
                if other in self.nodes and other not in self.reasons:
                    self.reasons[other] = f"it shares a {self._local} with {name!r}, which is not compiled"
                    pending.append(other)

    def _fits_a_cluster(self, unit: list[str]) -> bool:
        return (
            all(name not in self.reasons for name in unit)
            and len({self.deadness.guards[name] for name in unit}) == 1
            and sum(self.sizes[name] for name in unit) <= self.options.max_size
        )

    def _levels(self, units: list[list[str]]) -> dict[str, int]:
        """Schedules each unit as early as it can be, but what only prepares weights as late as it can be."""
        late_constants = self._late_constants()

        def gap(source: str, user: str) -> int:
            if (source in self.reasons) != (user in self.reasons):
                return 1
            if source in self.reasons or self._is_copied(source):
                return 0
            is_cut = source in self.options.cut_after or (source, user) in late_constants
            return 2 if is_cut or self.deadness.guards[source] != self.deadness.guards[user] else 0

        levels: dict[str, int] = {}
        for unit in units:
            earliest = [levels[x] + gap(x, name) for name in unit for x in self.sources[name] if x in levels]
            # Host ops that take only inputs and constants come before the first cluster.
            lowest = -1 if unit[0] in self.reasons else 0 if any(map(self._is_member, unit)) else -2
            levels |= dict.fromkeys(unit, max([lowest, *earliest]))
        weights = self._weights()
        latest = dict.fromkeys(self.nodes, max(levels.values(), default=0) // 2 * 2)
        for name in (name for unit in reversed(units) for name in unit):
            if name in weights:
                levels[name] = latest[name]
            for source in self.sources[name]:
                latest[source] = min(latest[source], levels[name] - gap(source, name))
        return levels

    def _late_constants(self) -> set[tuple[str, str]]:
        """Finds the edges that bring a compile-time constant which does not follow from constants and shapes alone."""
        static: set[str] = set()
        edges = set()
        for name, node in self.nodes.items():
            definition = ops.lookup(node.op)
            if definition is None or name in self.reasons:
                continue
            ports = definition.input_ports(node.attrs)
            shapes = {port for argument in definition.shape_only for port in ports[argument]}
            late = {port: x.node for port, x in enumerate(node.inputs) if port not in shapes and x.node not in static}
            edges |= {(late[port], name) for port in definition.constant_ports(node.attrs) if port in late}
            if not late and not definition.stateful:
                static.add(name)
        return edges

    def _weights(self) -> set[str]:
        """Finds the nodes that depend only on constants and on variables that nothing here writes."""
        handles = [(node, x) for node in self.nodes.values() for x in node.inputs if self.types.is_handle(x)]
        written = {x for node, x in handles if node.op not in _READERS and _takes_handles(node)}
        weights: set[str] = set()

        def is_fixed(name: str) -> bool:
            return name in weights or (self.nodes[name].op == ARGUMENT and self.types.is_handle(Endpoint(name)))

        for name, node in self.nodes.items():
            if name in self.reasons or name in self.ties or not written.isdisjoint(node.inputs):
                continue
            is_pure = node.op in _READERS or node.op in SOURCES or not ops.definition(node.op).stateful
            if is_pure and all(x in self.nodes and is_fixed(x) for x in predecessors(node)):
                weights.add(name)
        return weights

    def _pieces(self, units: list[list[str]]) -> Iterator[list[str]]:
        piece: list[str] = []
        size = 0
        for unit in units:
            extra = sum(self.sizes[name] for name in unit)
            if piece and size + extra > self.options.max_size:
                yield piece
                piece, size = [], 0
            piece += unit
            size += extra
        yield piece


def _takes_handles(node: Node) -> bool:
    definition = ops.lookup(node.op)
    if definition is None or callees_of(node):
        return True
    return definition.stateful or any(x.is_ref for x in definition.inputs)


def _sources(frame: Frame, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    """Finds the steps that each step waits for within one iteration."""
    steps = {name: name for name, node in nodes.items() if node.op not in NEXT_ITERATIONS}
    for loop in frame.steps:
        if isinstance(loop, Frame):
            steps |= {x.name: loop.enters[0].name for x in loop.exits}
    return {name: [steps[x] for x in predecessors(node) if x in steps] for name, node in nodes.items()}


def _encapsulate(function: Function, clusters: list[list[Node]], types: TensorTypes) -> Function:
    """Puts a CLUSTER node in the place of each cluster."""
    cluster_of = {node.name: f"{members[0].name}:cluster" for members in clusters for node in members}
    position = {name: index for index, name in enumerate(function.nodes)}
    copyable = {name for name, node in function.nodes.items() if node.op in SOURCES}
    exports: defaultdict[str, dict[Endpoint, int]] = defaultdict(dict)

    def moved(tensor: Endpoint) -> Endpoint:
        if tensor.node not in cluster_of:
            return tensor
        ports = exports[cluster_of[tensor.node]]
        return Endpoint(cluster_of[tensor.node], ports.setdefault(tensor, len(ports)))

    def rewired(node: Node) -> Node:
        controls = tuple(dict.fromkeys(cluster_of.get(name, name) for name in node.controls))
        return replace(node, inputs=tuple(map(moved, node.inputs)), controls=controls)

    nodes = {name: rewired(node) for name, node in function.nodes.items() if name not in cluster_of}
    results = tuple(map(moved, function.results))
    bodies = []
    for members in clusters:
        copies = closure(members, lambda node: (function.nodes[x] for x in predecessors(node) if x in copyable))
        body = {node.name: node for node in sorted(copies, key=lambda node: position[node.name])}
        arguments = outside_inputs(body.values(), body)
        controls = tuple(x for node in body.values() for x in node.controls if x not in body)
        name = cluster_of[members[0].name]
        nodes[name] = rewired(Node(name, CLUSTER, tuple(arguments), controls))
        bodies.append((name, body, arguments))
    for name, body, arguments in bodies:
        inner = extract(name, body.values(), {x: types[x] for x in arguments}, list(exports[name]), body)
        nodes[name] = replace(nodes[name], attrs={"f": Callee.of(inner)})
    whole = replace(
        function, nodes=nodes, results=results, targets=tuple(cluster_of.get(x, x) for x in function.targets)
    )
    return replace(whole, nodes=needed_nodes(whole))
