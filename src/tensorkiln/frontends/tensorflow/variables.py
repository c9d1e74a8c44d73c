"""Gives a graph's variables the names that its checkpoint has for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkiln.frontends.state import NamedVariable, VariablePart
from tensorkiln.frontends.tensorflow.saver import Binding, Entry
from tensorkiln.graph.nodes import Node
from tensorkiln.ops.resources import resource_name


def bindings_by_name(variables: Iterable[Node], bindings: Iterable[Binding]) -> dict[str, list[Binding]]:
    """Groups the parts of each variable under its name. One that no saver binds has its resource's name."""
    parts: dict[str, list[Binding]] = {}
    seen = set()
    unsaved = (Binding(node, Entry(resource_name(node))) for node in variables)
    for binding in (*bindings, *unsaved):
        identity = binding.variable.attrs.get("container"), resource_name(binding.variable)
        if identity not in seen:
            seen.add(identity)
            # Variables of one name in different containers are told apart by their nodes' names.
            is_taken = binding.entry.key in parts and binding.entry.region is None
            parts.setdefault(binding.variable.name if is_taken else binding.entry.key, []).append(binding)
    return parts


def named_variable(parts: Sequence[Binding]) -> NamedVariable:
    first = parts[0]
    return NamedVariable(
        [VariablePart(x.variable, x.entry.region) for x in parts], first.entry.whole_shape, first.checks_shape
    )
