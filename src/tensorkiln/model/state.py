"""Loads a source's state into a session, and takes it out again for a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnimplementedError
from tensorkiln.frontends.state import SetupStep
from tensorkiln.graph.nodes import Function
from tensorkiln.graph.pruning import prune
from tensorkiln.model.requests import RequestCache


def restore(model: RequestCache, threads: int) -> str | None:
    """Restores the model's checkpoint. Returns its digest, or None if there was nothing to restore."""
    saved = model.source.read_state()
    if saved is None:
        return None
    if saved.read_ahead:
        saved.read_ahead(threads)
    for node, value in saved.values:
        model.session.resources.variable(node).assign(value)
    if saved.setup:
        _run_setup(model, saved.setup)
    return saved.digest


def initialize(model: RequestCache) -> None:
    """Runs what must follow the restoring, such as the filling of tables."""
    if step := model.source.initializer():
        _run_setup(model, step)


def _run_setup(model: RequestCache, step: SetupStep) -> None:
    """Runs the supported targets. Any other marks its resources as unusable, which fails the requests that use them."""
    session = model.session
    whole = prune(step.graph, step.feeds, (), step.targets)
    fed = dict(zip(whole.arguments, step.feeds))

    def part(names: Sequence[str]) -> Function:
        function = prune(whole, (), (), names)
        arguments = tuple(name for name in function.nodes if name in fed)
        return Function(function.name, function.nodes, arguments, (), function.targets)

    try:
        run = session.prepare_setup(function := part(whole.targets))
    except UnimplementedError:
        supported = []
        for target in whole.targets:
            try:
                session.prepare_setup(function := part([target]))
                supported.append(target)
            except UnimplementedError as error:
                resources = (node.name for node in function.nodes.values() if "shared_name" in node.attrs)
                model.unusable |= dict.fromkeys(resources, error.with_traceback(None))
        run = session.prepare_setup(function := part(supported))
    run([step.read_feed(fed[name]) for name in function.arguments], None)


def save(model: RequestCache, variables: Mapping[str, Array], prefix: Path) -> None:
    """Writes a checkpoint of the state as it is at one moment."""
    plan, session = model.source.plan_save(), model.session
    results: list[Array] = []
    with session.resources.lock:
        if plan.other_state:
            model.require_usable(plan.other_state)  # A table that could not be restored would be saved empty.
            results = [np.array(result) for result in session.prepare_setup(plan.other_state)([], None)]
        values = {**variables}
    plan.write(prefix, values, results)
