"""Cuts a graph down to what one request needs, and orders what is left."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.graph.nodes import ARGUMENT, FEEDABLE, Endpoint, Function, Node


def prune(
    graph: Function, feeds: Sequence[Endpoint], fetches: Sequence[Endpoint], targets: Sequence[str] = ()
) -> Function:
    """Returns the function from the feeds to the fetches, without what lies only behind a feed.

    Two inputs of a signature may name one tensor. The last of them counts, as in TensorFlow.
    """
    for name in (*(endpoint.node for endpoint in (*feeds, *fetches)), *targets):
        if name not in graph.nodes:
            raise NotFoundError(f"the graph has no node {name!r}")
    fed: dict[str, Node] = {}
    for feed in feeds:
        name = str(feed)
        while name in fed or name in graph.nodes:
            name += "'"
        origin = graph.nodes[feed.node]
        fed[name] = Node(name, ARGUMENT, attrs={"T": origin.attrs.get("dtype") if origin.op in FEEDABLE else None})
    arguments = dict(zip(feeds, map(Endpoint, fed)))
    # A fed placeholder must not run, even for those that only wait for it.
    replaced = {feed.node: x.node for feed, x in arguments.items() if graph.nodes[feed.node].op in FEEDABLE}

    def rewired(name: str) -> Node | None:
        node = fed.get(name) or graph.nodes.get(name)
        if node is None or (arguments.keys().isdisjoint(node.inputs) and replaced.keys().isdisjoint(node.controls)):
            return node
        inputs = tuple(arguments.get(source, source) for source in node.inputs)
        return replace(node, inputs=inputs, controls=tuple(replaced.get(name, name) for name in node.controls))

    results = tuple(arguments.get(fetch, fetch) for fetch in fetches)
    request = Function(graph.name, {}, tuple(fed), results, tuple(replaced.get(name, name) for name in targets))
    needed = _reachable(request, rewired)
    return replace(request, nodes={name: needed[name] for name in (*fed, *graph.nodes) if name in needed})


def predecessors(node: Node) -> Collection[str]:
    return dict.fromkeys([*(source.node for source in node.inputs), *node.controls])


def users_by_name(nodes: Collection[Node]) -> dict[str, list[Node]]:
    """Lists for each node those that take a tensor from it or wait for it."""
    users: dict[str, list[Node]] = {node.name: [] for node in nodes}
    for node in nodes:
        for source in predecessors(node):
            users[source].append(node)
    return users


def _reachable(function: Function, find: Callable[[str], Node | None]) -> dict[str, Node]:
    """Collects the needed nodes. It looks up no others, since a saved graph converts a node at its first look-up."""
    needed: dict[str, Node] = {}
    roots = (*function.arguments, *(result.node for result in function.results), *function.targets)
    pending: list[tuple[str, Node | None]] = [(name, None) for name in roots]
    while pending:
        name, user = pending.pop()
        if name in needed:
            continue
        node = find(name)
        if node is None:
            raise InvalidArgumentError(f"needs the node {name!r}, which {function.name!r} does not have", node=user)
        needed[name] = node
        pending += [(source, node) for source in predecessors(node)]
    return needed


def needed_nodes(function: Function) -> Mapping[str, Node]:
    """Returns the arguments, and the nodes that the results and targets depend on, in the graph's order."""
    needed = _reachable(function, function.nodes.get)
    return {name: needed[name] for name in function.nodes if name in needed}


def execution_order(function: Function) -> list[Node]:
    """Orders the needed nodes of a function without cycles, each as soon as it is ready.

    Where the graph leaves the order of a read and a write open, that is nearly always what TensorFlow does too.
    """
    nodes = needed_nodes(function)
    users = users_by_name(nodes.values())
    waiting = {name: len(predecessors(node)) for name, node in nodes.items()}
    order = [node for node in nodes.values() if not waiting[node.name]]
    for node in order:
        for user in users[node.name]:
            waiting[user.name] -= 1
            if not waiting[user.name]:
                order.append(user)
    if len(order) < len(nodes):
        stuck = next(node for node in nodes.values() if waiting[node.name])
        raise InvalidArgumentError("depends on a cycle that is no loop", node=stuck)
    return order
