"""Finds strongly connected components, by Tarjan's method without recursion."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def strong_components(sources: Mapping[Name, Iterable[Name]]) -> list[list[Name]]:
    """Groups the names that depend on each other. Each group comes after those that it depends on."""
    components: list[list[Name]] = []
    open_names: list[Name] = []
    lowest: dict[Name, int] = {}  # the first position in `open_names` that a name is known to reach
    closed = len(sources)
    for root in sources:
        if root in lowest:
            continue
        lowest[root] = 0
        open_names.append(root)
        path = [(root, 0, iter(sources[root]))]
        while path:
            name, position, pending = path[-1]
            for source in pending:
                if source not in lowest:
                    lowest[source] = len(open_names)
                    path.append((source, len(open_names), iter(sources[source])))
                    open_names.append(source)
                    break
                lowest[name] = min(lowest[name], lowest[source])
            else:
                path.pop()
                if lowest[name] == position:
                    components.append(open_names[position:])
                    lowest.update(dict.fromkeys(components[-1], closed))
                    del open_names[position:]
                else:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[name])
    return components
