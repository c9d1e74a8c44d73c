"""Turns the Switch and Merge nodes of a graph without loops into If nodes.

Every node has a guard. A Merge that resolves the predicate p takes into an If all that it depends on and that has p
in its guard; inner Merges come first, so inner Ifs are by then nodes like any other. What is needed both there and
later, as gradients need a branch's tensors, leaves the If as an optional.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln import dtypes
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.deadness import ALWAYS, Condition, Deadness, Guard, deciding_predicate
from tensorkiln.graph.frames import MERGES, SWITCHES
from tensorkiln.graph.nodes import Callee, Endpoint, Function, Node, SignatureLookup
from tensorkiln.graph.pruning import execution_order, needed_nodes, predecessors, users_by_name
from tensorkiln.graph.subgraphs import CONTROL, TensorTypes, as_identity, extract, outside_inputs

# The op that hands on a Switch's predicate. Unlike If, it takes only a scalar.
SCALAR_PREDICATE = "_ScalarPredicate"


class UnstructuredError(UnimplementedError):
    """The Switch and Merge nodes do not form branches and loops, so only the executor can run them."""


def structure_branches(function: Function, lookup: SignatureLookup) -> Function:
    """Rewrites a function without Switch, Merge and ControlTrigger, or raises UnstructuredError."""
    nodes = needed_nodes(function)
    if not any(node.op in SWITCHES or node.op in MERGES or node.op == "ControlTrigger" for node in nodes.values()):
        return function
    return _Structurer(replace(function, nodes=nodes), lookup).structure()


class _Structurer:
    """A graph that is being rewritten. A node that moves into an If leaves a stand-in of its name if it is needed."""

    def __init__(self, function: Function, lookup: SignatureLookup) -> None:
        self.function = function
        self.nodes: dict[str, Node] = {}
        self.guards: dict[str, Guard] = {}
        self.uses: defaultdict[str, Counter[int]] = defaultdict(Counter)  # of each node, by port
        self.stand_ins: set[Node] = set()
        self.types = TensorTypes(self.nodes, lookup)
        self.deadness = Deadness(execution_order(function), TensorTypes(function.nodes, lookup))
        self.switches: dict[Endpoint, str] = {}  # the first of each predicate; outer predicates come first
        for switch, predicate in self.deadness.predicates.items():
            self.switches.setdefault(predicate, switch)
        self.ranks = {predicate: rank for rank, predicate in enumerate(self.switches)}
        self.count = 0

    def structure(self) -> Function:
        function = self.function
        self._check_guards()
        for node in function.nodes.values():
            self._add(self._without_switches(node), self.deadness.guards[node.name])
        self._count_tensor_uses([*function.results, *map(_control, function.targets)], 1)
        for joins in self._joins():
            self._join(joins)
        targets = self._wait_within(function.targets, ALWAYS)
        nodes = {name: node for name, node in self.nodes.items() if not self.guards[name]}
        return replace(function, nodes=nodes, targets=tuple(targets))

    def _check_guards(self) -> None:
        nodes = self.function.nodes
        for guard, name in {guard: name for name, guard in reversed(self.deadness.guards.items())}.items():
            for condition in guard:
                if condition.value is None:
                    culprit = nodes[condition.predicate.node]
                    if culprit.op in MERGES:
                        raise UnstructuredError("does not join the two sides of one predicate", node=culprit)
                    raise UnstructuredError("has a reference for a predicate, or too many predicates", node=culprit)
                if Condition(condition.predicate, not condition.value) in guard:
                    raise UnstructuredError("takes inputs from both sides of a Switch", node=nodes[name])
        for result in self.function.results:
            if self.deadness.of_tensor(result):
                raise UnstructuredError("is needed outside its branch, where it may be dead", node=nodes[result.node])

    def _without_switches(self, node: Node) -> Node:
        """Turns a Switch into an Identity that serves both sides. The guards already say all that it did."""
        if (inputs := tuple(map(self._either_side, node.inputs))) != node.inputs:
            node = replace(node, inputs=inputs)
        if node.op in SWITCHES:
            return as_identity(node, node.inputs[0], [*node.controls, node.inputs[1].node])
        return node

    def _either_side(self, tensor: Endpoint) -> Endpoint:
        return Endpoint(tensor.node) if tensor.port == 1 and tensor.node in self.deadness.predicates else tensor

    def _add(self, node: Node, guard: Guard) -> None:
        self.nodes[node.name], self.guards[node.name] = node, guard
        self._count_uses(node, 1)

    def _remove(self, name: str) -> Node:
        self._count_uses(self.nodes[name], -1)
        return self.nodes.pop(name)

    def _count_uses(self, node: Node, change: int) -> None:
        # The If that will hold the node needs the predicates of its guard.
        guard = self._sides(node)[0] if node.op in MERGES else self.guards[node.name]
        predicates = [self._either_side(condition.predicate) for condition in guard]
        self._count_tensor_uses([*node.inputs, *map(_control, node.controls), *predicates], change)

    def _count_tensor_uses(self, tensors: Iterable[Endpoint], change: int) -> None:
        for name, port in tensors:
            self.uses[name][port] += change

    def _sides(self, merge: Node) -> list[Guard]:
        return list(map(self.deadness.of_tensor, self.function.nodes[merge.name].inputs))

    def _joins(self) -> Iterator[list[Node]]:
        """Yields each ControlTrigger, and each group of Merges that can share an If, after those that it depends on.

        Merges wait until nothing else is ready, so that those of one `tf.cond` stay together.
        """
        nodes = self.function.nodes
        position = {name: index for index, name in enumerate(nodes)}
        users = users_by_name(nodes.values())
        waiting = {name: len(predecessors(node)) for name, node in nodes.items()}
        ready = [node for node in nodes.values() if not waiting[node.name]]
        groups: dict[object, list[Node]] = {}
        earliest: list[tuple[int, object]] = []

        def finish(node: Node) -> None:
            for user in users[node.name]:
                waiting[user.name] -= 1
                if not waiting[user.name]:
                    ready.append(user)

        while ready or earliest:
            if not ready:
                group = groups.pop(heapq.heappop(earliest)[1])
                yield sorted(group, key=lambda merge: position[merge.name])
                for merge in group:
                    finish(merge)
            elif (node := ready.pop()).op in MERGES:
                key = deciding_predicate(self._sides(node)), self.guards[node.name]
                if key not in groups:
                    heapq.heappush(earliest, (position[node.name], key))
                groups.setdefault(key, []).append(node)
            else:
                if node.op == "ControlTrigger":
                    yield [node]
                finish(node)

    def _join(self, joins: list[Node]) -> None:
        guard = self.guards[joins[0].name]
        joins = [self._remove(node.name) for node in joins]
        self._count_tensor_uses((_control(name) for node in joins for name in node.controls), 1)
        if joins[0].op not in MERGES:
            replacements = [Node(joins[0].name, "NoOp")]
        elif predicate := deciding_predicate(self._sides(joins[0])):
            replacements = self._merge_sides(joins, predicate, guard)
        else:
            replacements = [self._choose(merge, 0, merge.name, guard) for merge in joins]
        for node in replacements:
            self._add(node, guard)
        for node in joins:
            if node.controls:
                waiter = self._remove(node.name)
                self._count_tensor_uses([*waiter.inputs, *map(_control, waiter.controls)], 1)
                self._add(replace(waiter, controls=(*waiter.controls, *self._wait_within(node.controls, guard))), guard)

    def _choose(self, merge: Node, index: int, name: str, guard: Guard) -> Node:
        """Makes the node that gives what `merge` would if it took the input at `index`."""
        others = [source.node for source in merge.inputs] if name == merge.name else []
        if not self.uses[merge.name][1]:
            return replace(as_identity(merge, merge.inputs[index], others), name=name)
        position = Node(f"{name}:index", "Const", attrs={"dtype": dtypes.I32, "value": np.array(index, dtypes.I32)})
        self._add(position, guard)
        inputs = merge.inputs[index], Endpoint(position.name)
        return Node(name, "IdentityN", inputs, tuple(others), {"T": self.types.of_node(merge)})

    def _merge_sides(self, merges: list[Node], predicate: Endpoint, guard: Guard) -> list[Node]:
        roots: dict[bool, list[Endpoint]] = {True: [], False: []}
        counts = [2 if self.uses[merge.name][1] else 1 for merge in merges]
        for merge, count in zip(merges, counts):
            for index, side in enumerate(self._sides(merge)):
                value = Condition(predicate, True) in side
                choice = self._choose(merge, index, f"{merge.name}:{value}", side)
                self._add(choice, side)
                roots[value] += [Endpoint(choice.name, port) for port in range(count)]
        name = self._conditional(predicate, guard, roots, [])
        ports = iter(range(sum(counts)))
        return [
            Node(
                merge.name,
                "IdentityN",
                tuple(Endpoint(name, next(ports)) for _ in range(count)),
                attrs={"T": self.types.of_node(merge)[:count]},
            )
            for merge, count in zip(merges, counts)
        ]

    def _wait_within(self, names: Sequence[str], guard: Guard) -> list[str]:
        """Returns nodes within `guard` that end when `names` have run or turned out dead.

        They take over the control uses that were counted for `names`.
        """
        settled = []
        while names:
            groups = defaultdict(list)
            for name in names:
                if extra := self.guards[name] - guard:
                    innermost = max(extra, key=lambda condition: self.ranks[condition.predicate])
                    groups[innermost.predicate, self.guards[name] - {innermost}].append(name)
                else:
                    settled.append(name)
            names = []
            for (predicate, outer), group in groups.items():
                self._count_tensor_uses(map(_control, group), -1)
                names.append(self._conditional(predicate, outer, {True: [], False: []}, group))
                self._count_tensor_uses([_control(names[-1])], 1)
        return settled

    def _conditional(
        self, predicate: Endpoint, guard: Guard, results: dict[bool, list[Endpoint]], targets: list[str]
    ) -> str:
        """Moves the results and targets, and all that leads to them from the Switches, into a new If."""
        roots = [*(x.node for side in results.values() for x in side), *targets]
        sides = {value: self._nodes_of_side(roots, Condition(predicate, value), guard) for value in (True, False)}
        self.count += 1
        name = f"{self.switches[predicate]}:if{self.count}"
        claimed = sides[True] | sides[False]
        result_types = [self.types[result] for result in results[True]]
        arguments = {x: self.types[x] for x in outside_inputs(claimed.values(), claimed)}
        controls = dict.fromkeys(x for node in claimed.values() for x in node.controls if x not in claimed)
        for tensors in self._replace_by_stand_ins(claimed, name, len(result_types)):
            optional = Endpoint(f"{name}:optional{len(result_types)}")
            attrs = {"Toutput_types": self.nodes[tensors[0].node].attrs["output_types"]}
            some = Node(optional.node, "OptionalFromValue", tensors, attrs=attrs)
            none = Node(optional.node, "OptionalNone")
            for value, side in sides.items():
                side[optional.node] = some if tensors[0].node in side else none
                results[value].append(optional)
            result_types.append(dtypes.VARIANT)
        branches = {}
        for value, role in ((True, "then_branch"), (False, "else_branch")):
            side = sides[value]
            branches[role] = Callee.of(extract(f"{name}:{role}", side.values(), arguments, results[value], side))
        check_name = f"{self.switches[predicate]}:predicate{self.count}"
        check = Node(check_name, SCALAR_PREDICATE, (self._either_side(predicate),))
        attrs = {"Tcond": dtypes.BOOL, "Tin": [*arguments.values()], "Tout": result_types, "output_shapes": []}
        self._add(check, guard)
        self._add(Node(name, "If", (Endpoint(check.name), *arguments), tuple(controls), attrs | branches), guard)
        return name

    def _nodes_of_side(self, roots: list[str], condition: Condition, guard: Guard) -> dict[str, Node]:
        """Collects the nodes for one side of an If that has `guard`."""
        while True:
            claimed: dict[str, Node] = {}
            pending = list(roots)
            while pending:
                name = pending.pop()
                if name not in claimed and condition in self.guards[name]:
                    claimed[name] = self.nodes[name]
                    pending += predecessors(claimed[name])
            wider = [x for x, node in claimed.items() if node not in self.stand_ins and not guard <= self.guards[x]]
            if not wider:
                return dict(reversed(claimed.items()))
            # These must run even when this If does not, so they get one of their own.
            own = self.guards[wider[0]]
            group = [name for name in wider if self.guards[name] == own]
            self._conditional(condition.predicate, own - {condition}, {True: [], False: []}, group)

    def _replace_by_stand_ins(self, claimed: dict[str, Node], name: str, first_port: int) -> list[tuple[Endpoint, ...]]:
        """Stands in for the nodes of the If `name` that are still used. Returns what each new optional must hold."""
        # A copy stays a compile-time constant, or the same variable.
        copies = {
            node.name: node if node in self.stand_ins else replace(node, controls=(name,))
            for node in claimed.values()
            if node in self.stand_ins or node.op == "Const" or self.types.forwards(node)
        }
        for node in claimed.values():
            self._remove(node.name)
        pending = list(copies)
        while pending:
            copy = copies.get(pending.pop())
            if copy is None or copy.name in self.nodes:
                continue
            if self._used_ports(copy.name) or (copy in self.stand_ins and self.uses[copy.name][CONTROL]):
                self._add_stand_in(copy)
                pending += predecessors(copy)
        optionals: list[tuple[Endpoint, ...]] = []
        for node in claimed.values():
            if node.name in self.nodes:
                continue
            if count := self._used_ports(node.name):
                types = [*self.types.of_node(node), *[None] * count][:count]
                attrs = {"output_types": types, "output_shapes": [None] * count}
                source = Endpoint(name, first_port + len(optionals))
                self._add_stand_in(Node(node.name, "OptionalGetValue", (source,), attrs=attrs))
                optionals.append(tuple(Endpoint(node.name, port) for port in range(count)))
            elif self.uses[node.name][CONTROL]:
                self._add_stand_in(Node(node.name, "NoOp", controls=(name,)))
        return optionals

    def _add_stand_in(self, node: Node) -> None:
        self.stand_ins.add(node)
        self._add(node, self.guards[node.name])

    def _used_ports(self, name: str) -> int:
        return 1 + max((port for port, count in self.uses[name].items() if count), default=CONTROL)


def _control(name: str) -> Endpoint:
    return Endpoint(name, CONTROL)
