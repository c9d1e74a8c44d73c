"""Emits loops and branches, whose functions take what they use from outside as further arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.dtypes import I32, VARIANT
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.shapes import Shape
from tensorkiln.frontends.keras.emit.tensors import Graph, Tensor, building, current_graph, emit, indices, op
from tensorkiln.graph.nodes import Callee, Function

# Takes one item of each sequence, and the state. Returns an output and the next state.
Step = Callable[[list[Tensor], list[Tensor]], tuple[Tensor, list[Tensor]]]


def _callee(role: str, graph: Graph, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> Callee:
    outer = current_graph()
    name = f"{outer.scope}{role}_{len(outer.nodes)}"
    names = tuple(x.endpoint.node for x in arguments)
    return Callee.of(Function(name, graph.nodes, names, tuple(map(graph.reach, results))))


def _pattern(shape: Shape) -> Tensor:
    return indices([-1 if size is None else size for size in shape])


def scan(
    step: Step, sequences: Sequence[Tensor], start: Sequence[Tensor], *, keeps_outputs: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """Runs `step` along the first axis. Returns its stacked outputs if they are kept, and its last state."""
    outer = current_graph()
    length = indices(arrays.size(sequences[0], 0))
    lists = [op("TensorListFromTensor", x, _pattern(x.shape[1:]), gives=[()]) for x in sequences]

    body = Graph(outer)
    with building(body, f"{outer.scope}while/"):
        time, limit = body.argument(I32, ()), body.argument(I32, ())
        state = [body.argument(x.dtype, x.shape) for x in start]
        written = [body.argument(VARIANT, ())] if keeps_outputs else []
        items = [
            op("TensorListGetItem", items, time, _pattern(x.shape[1:]), element_dtype=x.dtype, gives=[x.shape[1:]])
            for items, x in zip(lists, sequences)
        ]
        output, new_state = step(items, state)
        results = [
            time + 1,
            limit,
            *new_state,
            *(op("TensorListSetItem", x, time, output, gives=[()]) for x in written),
        ]
    captured, passed = zip(*body.captures.values())
    arguments = [time, limit, *state, *written, *passed]

    test = Graph(outer)
    with building(test, f"{outer.scope}while/"):
        tested = [test.argument(x.dtype, x.shape) for x in arguments]
        goes_on = tested[0] < tested[1]

    pattern = _pattern(output.shape)
    empty = [op("TensorListReserve", pattern, length, element_dtype=output.dtype, gives=[()]) for _ in written]
    _, ends = emit(
        "StatelessWhile",
        [indices(0), length, *start, *empty, *captured],
        gives=[x.shape for x in arguments],
        cond=_callee("cond", test, tested, [goes_on]),
        body=_callee("body", body, arguments, [*results, *passed]),
    )
    last_state = ends[2 : 2 + len(start)]
    if not keeps_outputs:
        return None, last_state
    shape = (sequences[0].shape[0], *output.shape)
    return op("TensorListStack", ends[2 + len(start)], pattern, element_dtype=output.dtype, gives=[shape]), last_state


def choose(
    condition: Tensor, x: Tensor, then: Callable[[Tensor], Tensor], otherwise: Callable[[Tensor], Tensor]
) -> Tensor:
    """Applies one of two functions, which use nothing from outside and give results of one shape."""
    outer, branches = current_graph(), {}
    for role, compute in ("then_branch", then), ("else_branch", otherwise):
        graph = Graph(outer)
        with building(graph, f"{outer.scope}{role}/"):
            argument = graph.argument(x.dtype, x.shape)
            result = compute(argument)
        branches[role] = _callee(role, graph, [argument], [result])
    return op("StatelessIf", condition, [x], Tout=[result.dtype], gives=[result.shape], **branches)
