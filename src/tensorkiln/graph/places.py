"""Tells where in the user's model a node lies, also after structuring or clustering has moved it."""

from __future__ import annotations

import itertools

from tensorkiln.graph.nodes import Function
from tensorkiln.graph.structuring import functions_within

# The name of a function of the model, or None for its graph, and the name of a node in it.
Place = tuple[str | None, str]


class ModelFunctions:
    """Maps code back to the model's own functions. Any other function was cut out of its caller, and belongs to it."""

    def __init__(self, request: Function) -> None:
        called = itertools.islice(functions_within(request), 1, None)
        self.functions: dict[str | None, Function] = {None: request, **{x.name: x for x in called}}

    def owner(self, callee: Function, callers_owner: str | None) -> str | None:
        """Names the model's function that holds the nodes of `callee`, or None for the model's graph."""
        return callee.name if callee.name in self.functions else callers_owner
