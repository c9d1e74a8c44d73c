"""A TF2 signature is one call, which gives all its outputs. Those that were not asked for need not compile."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tensorkiln.dtypes import I32
from tensorkiln.graph.nodes import CALLS, Callee, Endpoint, Function, Node
from tensorkiln.graph.pruning import needed_nodes
from tensorkiln.limits import MAX_COMPILED_DEPTH


def without_unused_results(function: Function, callers: tuple[str, ...] = ()) -> Function:
    """Makes each call give a zero in place of an output that nothing takes. `function` has been validated."""
    if function.name in callers or len(callers) > MAX_COMPILED_DEPTH:
        return function
    nodes = dict(needed_nodes(function))
    used = {*function.results, *(source for node in nodes.values() for source in node.inputs)}
    for name, node in nodes.items():
        if node.op in CALLS:
            unused = {port for port in range(len(node.attrs["Tout"])) if Endpoint(name, port) not in used}
            if unused:
                body = without_unused_results(_zeroed(node.attrs["f"].function, unused), (*callers, function.name))
                types = [I32 if port in unused else dtype for port, dtype in enumerate(node.attrs["Tout"])]
                nodes[name] = replace(node, attrs={**node.attrs, "f": Callee.of(body), "Tout": types})
    return replace(function, nodes=nodes)


def _zeroed(function: Function, ports: Collection[int]) -> Function:
    name = "unused"
    while name in function.nodes:
        name += "'"
    zero = Node(name, "Const", attrs={"value": np.zeros((), I32), "dtype": I32})
    results = tuple(Endpoint(name) if port in ports else x for port, x in enumerate(function.results))
    return replace(function, nodes={**function.nodes, name: zero}, results=results)
