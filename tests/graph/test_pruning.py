import pytest

from tensorkiln.errors import InvalidArgumentError, NotFoundError
from tensorkiln.graph.nodes import Endpoint, Function, Node
from tensorkiln.graph.pruning import execution_order, prune


def node(name, *inputs, op="Any", controls=()):
    return Node(name, op, tuple(x if isinstance(x, Endpoint) else Endpoint(x) for x in inputs), controls)


def graph(*nodes, targets=()):
    return Function("graph", {x.name: x for x in nodes}, targets=targets)


def test_a_feed_cuts_off_what_computes_it():
    whole = graph(node("a"), node("b", "a"), node("c", "b"), node("unused", "a"))
    request = prune(whole, [Endpoint("b")], [Endpoint("c"), Endpoint("b")])
    (argument,) = request.arguments
    assert list(request.nodes) == [argument, "c"]
    assert request.nodes["c"].inputs == (Endpoint(argument),) == request.results[1:]


def test_a_node_still_runs_for_its_other_output():
    whole = graph(node("pair"), node("sum", "pair", Endpoint("pair", 1)))
    assert "pair" in prune(whole, [Endpoint("pair", 1)], [Endpoint("sum")]).nodes


def test_waiting_for_a_fed_placeholder_does_not_run_it():
    whole = graph(node("x", op="Placeholder"), node("effect"), node("done", controls=("x", "effect")))
    request = prune(whole, [Endpoint("x"), Endpoint("effect")], [], ["done", "x"])
    assert {*request.nodes} - {*request.arguments} == {"effect", "done"}


def test_the_last_feed_of_a_tensor_counts():
    request = prune(graph(node("a")), [Endpoint("a"), Endpoint("a")], [Endpoint("a")])
    _, last = request.arguments
    assert request.results == (Endpoint(last),)


def test_bad_requests():
    whole = graph(node("a"), node("b", "gone"))
    with pytest.raises(NotFoundError, match="'c'"):
        prune(whole, [], [Endpoint("c")])
    with pytest.raises(InvalidArgumentError, match=r"node 'b' .* 'gone'"):
        prune(whole, [], [Endpoint("b")])


def test_a_read_that_waits_for_nothing_comes_before_a_write_that_does():
    nodes = node("v"), node("step", "v"), node("write", "v", "step"), node("read", "v")
    order = [x.name for x in execution_order(graph(*nodes, targets=("write", "read")))]
    assert order.index("read") < order.index("write")


def test_a_cycle_is_an_error():
    with pytest.raises(InvalidArgumentError, match="cycle"):
        execution_order(graph(node("a", "b"), node("b", "a"), targets=("a",)))


def test_a_long_chain_needs_no_recursion():
    whole = graph(node("0"), *(node(str(i + 1), str(i)) for i in range(5_000)))
    assert len(execution_order(prune(whole, [], [Endpoint("5000")]))) == 5_001
