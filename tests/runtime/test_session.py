import numpy as np
import pytest

from tensorkiln import dtypes, errors, ops
from tensorkiln.graph.nodes import Callee, Endpoint, Function, Node
from tensorkiln.runtime.session import ENGINES, Session


def node(name, op, *inputs, **attrs):
    defaults = definition.defaults if (definition := ops.lookup(op)) else {}
    return Node(name, op, tuple(map(Endpoint, inputs)), attrs={**defaults, **attrs})


def graph(*nodes, targets=()):
    return Function("graph", {x.name: x for x in nodes}, targets=targets)


def test_all_unsupported_ops_that_a_request_needs_are_reported_at_once():
    called = Callee.of(graph(node("inner", "Unheard"), targets=("inner",)))
    call = node("call", "PartitionedCall", f=called, Tin=[], Tout=[])
    session = Session(graph(node("outer", "Novel"), node("unused", "Strange"), call))
    with pytest.raises(errors.UnimplementedError, match=r"'outer' \(Novel\).* Unheard \(node 'inner'\)") as caught:
        session.prepare([], [], ["call", "outer"])
    assert "Strange" not in str(caught.value)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_fetched_reference_is_a_copy_and_a_handle_is_no_result(engine):
    variable = {"dtype": dtypes.I32, "shape": ()}
    nodes = node("v", "VariableV2", **variable), node("handle", "VarHandleOp", **variable)
    session = Session(graph(*nodes), engine=engine)
    fetch = session.prepare([], [Endpoint("v")], [])
    with pytest.raises(errors.FailedPreconditionError, match="node 'v'"):
        fetch([], None)
    storage = np.array(3, np.int32)
    session.resources.variable(nodes[0]).assign(storage)
    (value,) = fetch([], None)
    assert value == 3
    assert not np.shares_memory(value, storage)
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'handle'.* cannot be fetched"):
        session.prepare([], [Endpoint("handle")], [])([], None)
