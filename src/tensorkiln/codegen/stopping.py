"""Where a long run of steps can be stopped by a timeout or a signal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorkiln.codegen.schedule import Buffer, Copy, Launch, Space, Step, nested_steps, walk


def _written_refs(step: Step) -> list[Buffer]:
    written = step.outputs if isinstance(step, Launch) else [step.destination] if isinstance(step, Copy) else []
    return [buffer for buffer in written if buffer.space is Space.ARGUMENT]


def stopping_points(steps: Sequence[Step], cost_of: Callable[[Step], float], interval: float) -> Iterator[Step]:
    """The steps after which to poll, about `interval` apart.

    Several steps may build a variable's new value in its own memory, so none lies between two writes of one.
    """
    last_write = {ref: position for position, step in enumerate(steps) for ref in _written_refs(step)}
    spent, safe_from = 0.0, 0
    for position, step in enumerate(steps):
        for nested in nested_steps(step):
            yield from stopping_points(nested, cost_of, interval)
        spent += sum(map(cost_of, walk([step])))
        safe_from = max([safe_from, *map(last_write.__getitem__, _written_refs(step))])
        if spent >= interval and safe_from <= position < len(steps) - 1:
            spent = 0
            yield step
