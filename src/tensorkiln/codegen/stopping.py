"""Where a long run of steps can be stopped by a timeout or a signal."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from tensorkiln.codegen.schedule import Copy, Launch, Space, Step, nested_steps, walk


def _changes(step: Step) -> list[Hashable]:
    """The refs that the step writes to, and the node that it does so for."""
    if not isinstance(step, Launch | Copy):
        return []
    written, origin = (
        (step.outputs, step.instruction.origin) if isinstance(step, Launch) else ([step.destination], step.origin)
    )
    refs: list[Hashable] = [buffer for buffer in written if buffer.space is Space.ARGUMENT]
    return [*refs, origin] if refs and origin else refs


def stopping_points(steps: Sequence[Step], cost_of: Callable[[Step], float], interval: float) -> Iterator[Step]:
    """The steps after which to poll, about `interval` apart.

    Several steps may build a variable's new value in its own memory, so none lies between two writes of one. Nor does
    any lie between the writes of one node, such as an optimiser's to its weights and to their moments.
    """
    last_write = {x: position for position, step in enumerate(steps) for x in _changes(step)}
    spent, safe_from = 0.0, 0
    for position, step in enumerate(steps):
        for nested in nested_steps(step):
            yield from stopping_points(nested, cost_of, interval)
        spent += sum(map(cost_of, walk([step])))
        safe_from = max([safe_from, *map(last_write.__getitem__, _changes(step))])
        if spent >= interval and safe_from <= position < len(steps) - 1:
            spent = 0
            yield step
