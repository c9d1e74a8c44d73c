"""Switch and Merge wired at random, as no `tf.cond` would, mean the same once they are If nodes."""

import itertools
import os
import random

import numpy as np
import pytest
from support.engine_testing import constant, node
from support.twins import RecordingBackend

from tensorkiln import dtypes
from tensorkiln.graph.nodes import Endpoint, Function, parse_endpoint
from tensorkiln.runtime.session import Session

INT = {"T": dtypes.I64}


class Wiring:
    """`guards` tells for each integer tensor which predicates must have which values for it to be live."""

    def __init__(self, seed):
        self.choose, self.targets = random.Random(seed), []
        self.nodes = [node("total", "VarHandleOp", dtype=dtypes.I64, shape=()), constant("zero", np.int64(0))]
        self.nodes += [node(name, "Placeholder", dtype=dtypes.I64) for name in "ab"]
        self.guards, self.predicates = {"a": frozenset(), "b": frozenset()}, {}
        self.compare()
        steps = [self.switch] * 3 + [self.subtract] * 3 + [self.merge] * 4
        for _ in range(40):
            self.choose.choice([*steps, self.compare, self.count, self.trigger])()

    def add(self, op, *inputs, **attrs):
        self.nodes.append(node(f"n{len(self.nodes)}", op, *inputs, **attrs))
        return self.nodes[-1].name

    def pick(self, guard=frozenset()):
        """A tensor that can be live together with `guard`."""
        opposite = {(predicate, not value) for predicate, value in guard}
        return self.choose.choice([x for x, other in self.guards.items() if opposite.isdisjoint(other)][-8:])

    def waiting_for(self, tensor):
        name = self.add("Identity", tensor, **INT)
        return f"^{name}"

    def compare(self):
        x = self.pick()
        self.predicates[self.add("Less", x, "zero", **INT)] = self.guards[x]

    def switch(self):
        predicate, guard = self.choose.choice(list(self.predicates.items()))
        x = self.pick(guard)
        guard |= self.guards[x]
        if predicate not in dict(guard):
            name = self.add("Switch", x, predicate, **INT)
            self.guards |= {f"{name}:{port}": guard | {(predicate, bool(port))} for port in (0, 1)}

    def subtract(self):
        x = self.pick()
        y = self.pick(self.guards[x])
        control = self.pick(self.guards[x] | self.guards[y])
        name = self.add("Sub", x, y, self.waiting_for(control), **INT)
        self.guards[name] = self.guards[x] | self.guards[y] | self.guards[control]

    def merge(self):
        def differ_in_one_predicate(x, y):
            only_x, only_y = self.guards[x] - self.guards[y], self.guards[y] - self.guards[x]
            return len(only_x) == 1 and only_y == {(predicate, not value) for predicate, value in only_x}

        if pairs := [pair for pair in itertools.permutations(self.guards, 2) if differ_in_one_predicate(*pair)]:
            x, y = self.choose.choice(pairs)
            controls = [self.waiting_for(self.pick())] if self.choose.random() < 0.3 else []
            self.guards[self.add("Merge", x, y, *controls, N=2, **INT)] = self.guards[x] & self.guards[y]

    def count(self):
        self.targets.append(self.add("AssignAddVariableOp", "total", self.pick(), dtype=dtypes.I64))

    def trigger(self):
        trigger = self.add("ControlTrigger", self.waiting_for(self.pick()), *(f"^{x}" for x in self.targets[-1:]))
        self.guards[self.add("Neg", "a", f"^{trigger}", **INT)] = frozenset()


def outcomes(wiring, engine):
    session = Session(Function("graph", {x.name: x for x in wiring.nodes}), engine=engine)
    session.compiler.backend = RecordingBackend()
    total = session.resources.variable(wiring.nodes[0])
    total.assign(np.array(0))
    fetches = [parse_endpoint(x) for x, guard in wiring.guards.items() if not guard]
    run = session.prepare([Endpoint("a"), Endpoint("b")], fetches, wiring.targets)
    feeds = itertools.permutations(map(np.array, (-7, -2, 3, 11)), 2)
    return [[*map(int, run(pair, None)), int(total.value)] for pair in feeds]


@pytest.mark.parametrize("seed", range(10 * int(os.environ.get("TENSORKILN_TEST_SEEDS", "4"))))
def test_compiled_equals_the_executor(seed):
    wiring = Wiring(seed)
    assert outcomes(wiring, "compiled") == outcomes(wiring, "dataflow")
