"""Refuses a request whose calls multiply: forty functions that each call the next twice would never finish."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.graph.components import strong_components
from tensorkiln.graph.nodes import Function, Node, callees_of
from tensorkiln.limits import MAX_NODES


def require_bounded_calls(bodies: Mapping[Function, Mapping[str, Node]], custom_ops: Collection[str]) -> None:
    """Raises if inlining would give too many nodes. A branch counts as its largest side, and a loop as one iteration.

    Recursion is left to the limit on depth.
    """
    calls = {
        function: {x: callees for x in nodes.values() if x.op not in custom_ops and (callees := callees_of(x))}
        for function, nodes in bodies.items()
    }
    called = {function: [x.function for callees in its.values() for x in callees] for function, its in calls.items()}
    sizes: dict[Function, int] = {}
    for component in strong_components(called):
        for function in component:
            size = len(bodies[function])
            for node, callees in calls[function].items():
                size += max(sizes.get(callee.function, 0) for callee in callees)
                if size > MAX_NODES:
                    message = f"with its calls, the request has more nodes than the limit of {MAX_NODES:,}"
                    raise ResourceExhaustedError(message, node=node)
            sizes[function] = size
