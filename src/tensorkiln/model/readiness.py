"""Tells what would keep a model from running in this installation."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from tensorkiln import ops
from tensorkiln.errors import OpError, UnavailableError
from tensorkiln.frontends.source import Source
from tensorkiln.graph.pruning import prune
from tensorkiln.model.summary import Summary
from tensorkiln.ops.libraries import library
from tensorkiln.runtime.validation import all_needed_nodes, unsupported_nodes


def missing_libraries(summary: Summary) -> dict[str, set[str]]:
    """Gives the ops of the requests and of the initialiser that lack a library, by the error that names its extra."""
    source = summary.source
    initializer = prune(source.graph, (), (), source.initializer_nodes())
    needed = {node.op for request in (*summary.examined.values(), initializer) for node in all_needed_nodes(request)}
    missing: dict[str, set[str]] = {}
    for op in sorted(needed):
        for name in definition.libraries if (definition := ops.lookup(op)) else ():
            try:
                library(name)
            except UnavailableError as error:
                missing.setdefault(str(error), set()).add(op)
    return missing


def obstacles(summary: Summary) -> list[str]:
    """Lists why a request could not run. Unlike the summary, it reads the whole checkpoint."""
    found = [f"{title}: {fault}" for title, fault in summary.faults.items()]
    broken = dict(_broken_resources(summary.source))
    for title, request in summary.examined.items():
        if unsupported := sorted({node.op for node in unsupported_nodes(request)}):
            found.append(f"{title}: needs {', '.join(unsupported)}, which tensorkiln does not support")
        found += [f"{title}: {x!r} is initialised by the unsupported {broken[x]}" for x in broken if x in request.nodes]
    found += [f"{', '.join(sorted(names))} {error}" for error, names in missing_libraries(summary).items()]
    try:
        if state := summary.source.read_state():
            deque(state.values, maxlen=0)
    except OpError as error:
        found.append(str(error))
    return found


def _broken_resources(source: Source) -> Iterator[tuple[str, str]]:
    """Yields each table or variable whose initialiser cannot run, with the op at fault."""
    if step := source.initializer():
        whole = prune(step.graph, step.feeds, (), step.targets)
        for target in whole.targets if unsupported_nodes(whole) else ():
            part = prune(whole, (), (), [target])
            for fault in unsupported_nodes(part)[:1]:
                yield from ((node.name, fault.op) for node in part.nodes.values() if "shared_name" in node.attrs)
