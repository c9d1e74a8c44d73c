"""Turns the frame of a TF1 loop into a While node."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from tensorkiln.graph.branches import SCALAR_PREDICATE, UnstructuredError, structure_branches
from tensorkiln.graph.deadness import ALWAYS, Condition, Deadness, Guard
from tensorkiln.graph.frames import EXITS, MERGES, NEXT_ITERATIONS, Frame
from tensorkiln.graph.nodes import Callee, Endpoint, Node, SignatureLookup
from tensorkiln.graph.pruning import predecessors
from tensorkiln.graph.subgraphs import TensorTypes, as_identity, extract


def entry_guards(frame: Frame, types: TensorTypes) -> dict[str, Guard]:
    """Finds the guard of each Enter into a loop directly inside `frame`, assuming those loops are well-formed."""
    loops = [step for step in frame.steps if isinstance(step, Frame)]
    if not loops:
        return {}
    merges = _loop_merges([step for step in frame.steps if isinstance(step, Node)])
    nodes = []
    for step in frame.steps:
        if isinstance(step, Frame):
            nodes += [step.as_node(), *(Node(x.name, "NoOp", controls=(step.enters[0].name,)) for x in step.exits)]
        elif step.name not in merges:
            nodes.append(step)
    deadness = Deadness(nodes, types, dict.fromkeys((*merges, *(enter.name for enter in frame.enters)), ALWAYS))
    return {enter.name: deadness.guard_from_inputs(enter) for loop in loops for enter in loop.enters}


def _loop_merges(nodes: list[Node]) -> dict[str, Node]:
    nexts = {node.name for node in nodes if node.op in NEXT_ITERATIONS}
    return {node.name: node for node in nodes if node.op in MERGES and any(x.node in nexts for x in node.inputs)}


def _sinks(nodes: Collection[Node]) -> list[str]:
    """Names those of `nodes` for which none of the others waits."""
    awaited = {name for node in nodes for name in predecessors(node)}
    return [node.name for node in nodes if node.name not in awaited]


def structure_loop(
    frame: Frame, nodes: list[Node], entries: Mapping[str, Guard], types: TensorTypes, lookup: SignatureLookup
) -> list[Node]:
    """Returns the While node, and then an Identity for each Exit. Raises UnstructuredError if there is none.

    `nodes` are the frame's steps, in which every inner loop is a While already. `entries` are `entry_guards`.
    """
    return _Loop(frame, nodes, types, lookup).structure(entries)


class _Loop:
    """A frame that is being rewritten. Its header runs in every iteration, and its body in all but the last."""

    def __init__(self, frame: Frame, nodes: list[Node], types: TensorTypes, lookup: SignatureLookup) -> None:
        self.frame, self.types, self.lookup = frame, types, lookup
        self.enters = {node.name: node for node in frame.enters}
        self.nexts = {node.name: node for node in nodes if node.op in NEXT_ITERATIONS}
        self.exits = frame.exits
        self.merges = _loop_merges(nodes)
        self.constants = {name: node for name, node in self.enters.items() if node.attrs.get("is_constant")}
        self.variables = {Endpoint(name): types[Endpoint(name)] for name in (*self.merges, *self.constants)}
        self.nodes = {node.name: node for node in nodes if node.name not in self.merges and node.op not in EXITS}

        conditions = [node for node in nodes if node.op == "LoopCond" and len(node.inputs) == 1]
        if len(conditions) != 1:
            message = f"enters a frame with {len(conditions)} LoopCond nodes, not one"
            raise UnstructuredError(message, node=frame.enters[0])
        self.predicate = Endpoint(conditions[0].name)
        self.deadness = Deadness(self.nodes.values(), types, dict.fromkeys((*self.merges, *self.constants), ALWAYS))
        self.switches = {name for name, x in self.deadness.predicates.items() if x == self.predicate}

    def structure(self, entries: Mapping[str, Guard]) -> list[Node]:
        starts, steps = map(list, zip(*map(self._ends, self.merges.values()))) if self.merges else ([], [])
        self._check_edges()
        self._check_entries(entries, starts)
        in_body = self._find_body()
        header = {name: self._rewritten(node) for name, node in self.nodes.items() if name not in in_body}
        body = {name: self._rewritten(node) for name, node in self.nodes.items() if name in in_body}
        shared = self._shared(header, body)

        name = f"{self.predicate.node}:while"
        # What the body computes for itself, the condition needs only if the predicate depends on it.
        targets = _sinks([node for x, node in header.items() if x not in shared and x not in self.switches])
        condition = extract(f"{name}:cond", header.values(), self.variables, [self.predicate], targets)
        results = [*(Endpoint(step.name) for step in steps), *map(Endpoint, self.constants)]
        repeated = [*shared.values(), *body.values()]
        step = extract(f"{name}:body", repeated, self.variables, results, _sinks(body.values()))
        enters = [*starts, *self.constants.values()]
        attrs = {
            "T": [self.types[Endpoint(enter.name)] for enter in enters],
            "cond": Callee.of(structure_branches(condition, self.lookup)),
            "body": Callee.of(structure_branches(step, self.lookup)),
            "output_shapes": [],
            "parallel_iterations": 1,
        }
        controls = tuple(dict.fromkeys(control for enter in self.frame.enters for control in enter.controls))
        loop = Node(name, "While", tuple(enter.inputs[0] for enter in enters), controls, attrs)
        ports = {variable: port for port, variable in enumerate(self.variables)}
        return [loop, *(as_identity(x, Endpoint(name, ports[self._variable_of(x)])) for x in self.exits)]

    def _ends(self, merge: Node) -> tuple[Node, Node]:
        """Finds the Enter and the NextIteration of a loop variable."""
        sources = [source.node for source in merge.inputs]
        starts = [self.enters[x] for x in sources if x in self.enters and x not in self.constants]
        if len(sources) != 2 or not starts or merge.controls:
            raise UnstructuredError("takes more than one Enter and one NextIteration", node=merge)
        return starts[0], next(self.nexts[x] for x in sources if x in self.nexts)

    def _variable_of(self, exit: Node) -> Endpoint:
        (source,) = exit.inputs
        if source.node in self.switches and source.port == 0 and not self.deadness.guards[source.node]:
            data = self.nodes[source.node].inputs[0]
            if data in self.variables and not any(map(self.deadness.of_node, exit.controls)):
                return data
        raise UnstructuredError("does not take a loop variable from the false side of the loop's Switch", node=exit)

    def _check_edges(self) -> None:
        for node in self.nodes.values():
            for name in predecessors(node):
                if name in self.nexts or (name in self.enters and name not in self.constants):
                    raise UnstructuredError(f"runs only in some iterations, since it takes {name!r}", node=node)
            for source in node.inputs:
                if (source.node in self.switches and source.port != 1) or (source.node in self.merges and source.port):
                    raise UnstructuredError(f"takes {str(source)!r}, which a While has no place for", node=node)

    def _check_entries(self, entries: Mapping[str, Guard], starts: list[Node]) -> None:
        """Raises if a part of the frame could run while one of its Enters is dead. A While would be dead as a whole."""
        known = {name: entries[name] for name in self.constants}
        known |= {name: entries[start.name] for name, start in zip(self.merges, starts)}
        whole = ALWAYS.union(*known.values())
        if all(guard == whole for guard in known.values()):
            return
        deadness = Deadness(self.nodes.values(), self.types, known)
        effects = [x for x in self.nodes.values() if x.name not in self.nexts and not self._can_repeat(x)]
        for node in (*self.exits, *effects):
            if not whole <= deadness.guard_from_inputs(node):
                raise UnstructuredError("may be live while another input of its loop is dead", node=node)

    def _find_body(self) -> set[str]:
        body: set[str] = set()
        continues = Condition(self.predicate, True)
        for name, node in self.nodes.items():
            if name in self.nexts:
                guards = [self.deadness.of_tensor(node.inputs[0]), *map(self.deadness.of_node, node.controls)]
            else:
                guards = [self.deadness.guards[name]]
            if any(continues in guard for guard in guards):
                body.add(name)
            elif name in self.nexts or not body.isdisjoint(predecessors(node)):
                # Such a node runs once more than the body. Gradients have them only to wait for Stack ops.
                if node.op not in ("ControlTrigger", "NoOp"):
                    raise UnstructuredError("is live even when the loop's condition is false", node=node)
                body.add(name)
        return body

    def _rewritten(self, node: Node) -> Node:
        if not self.switches.isdisjoint(source.node for source in node.inputs):
            node = replace(node, inputs=tuple(Endpoint(x.node) if x.node in self.switches else x for x in node.inputs))
        if node.name in self.switches or node.name in self.nexts:
            return as_identity(node, node.inputs[0], node.controls)
        return replace(node, op=SCALAR_PREDICATE) if node.name == self.predicate.node else node

    def _shared(self, header: Mapping[str, Node], body: Mapping[str, Node]) -> dict[str, Node]:
        """Finds the nodes of the header that the body takes tensors or deadness from, and so computes again."""
        needed: set[str] = set()
        pending = list(body.values())
        while pending:
            user = pending.pop()
            for name in (*(x.node for x in user.inputs), *filter(self.deadness.of_node, user.controls)):
                if name in header and name not in needed:
                    if not self._can_repeat(header[name]):
                        message = "has state, and serves both the condition and the body"
                        raise UnstructuredError(message, node=header[name])
                    needed.add(name)
                    pending.append(header[name])
        return {name: node for name, node in header.items() if name in needed}

    def _can_repeat(self, node: Node) -> bool:
        if node.name in self.switches or self.types.forwards(node):
            return True
        signature = self.lookup(node.op)
        return signature is not None and not signature.stateful and not any(map(self.types.is_handle, node.inputs))
