"""Finds the frames of a graph with TF1 loops: which nodes run once for each iteration of which loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field, replace

from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError
from tensorkiln.graph.nodes import Function, Node
from tensorkiln.graph.pruning import execution_order, needed_nodes, predecessors, users_by_name
from tensorkiln.limits import MAX_DEPTH
from tensorkiln.support.records import dataclass

SWITCHES = frozenset({"Switch", "RefSwitch"})
MERGES = frozenset({"Merge", "RefMerge"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
# The ops that only the executor can run, because they make, end or carry deadness, or cross iterations.
PRIMITIVES = SWITCHES | MERGES | ENTERS | EXITS | NEXT_ITERATIONS | {"ControlTrigger"}


@dataclass(eq=False)
class Frame:
    """A loop, or the graph around all loops."""

    name: str = ""
    parent: Frame | None = None
    depth: int = 0
    enters: list[Node] = field(default_factory=list)
    # One iteration in the order in which it runs. The Enters and the last NextIterations have run before it.
    steps: list[Node | Frame] = field(default_factory=list)

    @property
    def exits(self) -> list[Node]:
        return [step for step in self.steps if isinstance(step, Node) and step.op in EXITS]

    def as_node(self) -> Node:
        """Makes the node that stands for this loop in the frame around it: one Enter with the inputs of all."""
        inputs = tuple(source for enter in self.enters for source in enter.inputs)
        return replace(self.enters[0], inputs=inputs, controls=tuple(x for node in self.enters for x in node.controls))

    def __str__(self) -> str:
        return f"the loop {self.name!r}" if self.parent else "no loop"


def find_frames(function: Function) -> list[Frame]:
    """Lists the frames of the nodes that `function` needs, outer ones first. Raises if a loop is malformed."""
    nodes = needed_nodes(function)
    for node in nodes.values():
        _check_inputs(node)
    if not any(node.op in ENTERS or node.op in EXITS or node.op in NEXT_ITERATIONS for node in nodes.values()):
        return [Frame(steps=list(execution_order(function)))]
    frames, places = _assign(list(nodes.values()))
    for result in function.results:
        if (frame := places[result.node][1]).parent:
            raise InvalidArgumentError(f"cannot be fetched from inside {frame}", node=nodes[result.node])
    _order(nodes, frames, places)
    return frames


def _check_inputs(node: Node) -> None:
    if node.op in MERGES and not node.inputs:
        raise InvalidArgumentError("has no inputs", node=node)
    if node.op in PRIMITIVES and node.op not in MERGES:
        needed = 2 if node.op in SWITCHES else 0 if node.op == "ControlTrigger" else 1
        if len(node.inputs) != needed:
            raise InvalidArgumentError(f"has {len(node.inputs)} inputs, but needs {needed}", node=node)


def _assign(nodes: list[Node]) -> tuple[list[Frame], dict[str, tuple[Frame, Frame]]]:
    """Returns the frames, and for each node the frame of its inputs and that of its outputs."""
    root = Frame()
    children: dict[tuple[Frame, str], Frame] = {}

    def output_frame(node: Node, frame: Frame) -> Frame:
        if node.op in ENTERS:
            name = str(node.attrs.get("frame_name", ""))
            if frame.depth == MAX_DEPTH:
                raise ResourceExhaustedError(f"loops may be nested at most {MAX_DEPTH} deep", node=node)
            return children.setdefault((frame, name), Frame(name, frame, frame.depth + 1))
        if node.op not in EXITS and node.op not in NEXT_ITERATIONS:
            return frame
        if frame.parent is None:
            raise InvalidArgumentError("is in no loop: no Enter comes before it", node=node)
        return frame.parent if node.op in EXITS else frame

    users = users_by_name(nodes)
    reached = [node for node in nodes if not node.inputs and not node.controls]
    places = {node.name: (root, output_frame(node, root)) for node in reached}
    for node in reached:
        frame = places[node.name][1]
        for user in users[node.name]:
            if user.name not in places:
                places[user.name] = frame, output_frame(user, frame)
                reached.append(user)
            elif (other := places[user.name][0]) is not frame:
                raise InvalidArgumentError(
                    f"has inputs from different frames: {node.name!r} is in {frame}, and another is in {other}",
                    node=user,
                )
    if len(reached) < len(nodes):
        stuck = next(node for node in nodes if node.name not in places)
        raise InvalidArgumentError("depends on a cycle that nothing enters", node=stuck)
    return [root, *children.values()], places


def _order(nodes: Mapping[str, Node], frames: list[Frame], places: dict[str, tuple[Frame, Frame]]) -> None:
    """Fills in the steps. To the frame around it, a whole loop is one step, for which its first Enter stands."""
    for node in nodes.values():
        if node.op in ENTERS:
            places[node.name][1].enters.append(node)

    def waits_for(node: Node) -> Iterator[str]:
        for name in predecessors(node):
            op = nodes[name].op
            if op in EXITS:
                yield places[name][0].enters[0].name
            elif op not in ENTERS and op not in NEXT_ITERATIONS:
                yield name

    units = [[node] for node in nodes.values() if node.op not in ENTERS] + [frame.enters for frame in frames[1:]]
    skeleton = {
        unit[0].name: Node(unit[0].name, unit[0].op, controls=tuple(name for x in unit for name in waits_for(x)))
        for unit in units
    }
    for step in execution_order(Function("", skeleton, targets=tuple(skeleton))):
        frame, inner = places[step.name]
        frame.steps.append(inner if step.op in ENTERS else nodes[step.name])
