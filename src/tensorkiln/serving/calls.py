"""What passes between the protocols, the scheduler and the models."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorkiln.dtypes import Array
from tensorkiln.support.deadlines import timed_out

if TYPE_CHECKING:
    from tensorkiln.serving.models.servable import Servable

Tensors: TypeAlias = dict[str, Array]

# A request of this size takes less time to decode than to hand to a thread.
BRIEF_BYTES = 16 << 10


class WouldBlockError(Exception):
    """Decoding would take too long for the event loop, and must start again on a thread."""


class Context:
    """One request in flight."""

    __slots__ = ("deadline", "held_bytes", "may_block", "model", "runtime", "started")

    def __init__(self, timeout: float | None, *, may_block: bool = False) -> None:
        self.started = time.monotonic()
        self.deadline = None if timeout is None else self.started + timeout
        self.may_block = may_block
        self.held_bytes = 0
        self.model = ""  # set only if the server has that model, so that clients cannot add labels to the metrics
        self.runtime: float | None = None

    def time_left(self) -> float | None:
        """Returns the seconds to the deadline. Raises if it has passed."""
        if self.deadline is None:
            return None
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise timed_out()
        return seconds

    def require_thread(self) -> None:
        if not self.may_block:
            raise WouldBlockError


class ModelSpec(NamedTuple):
    """The model that a request asks for. With neither a version nor a label, it is the newest version."""

    name: str
    version: int | None = None
    label: str | None = None


class Task(NamedTuple):
    """One run of a signature."""

    signature: str
    outputs: tuple[str, ...]  # sorted, or empty for all
    inputs: Tensors


class Call(NamedTuple):
    """A decoded request. It keeps its version loaded."""

    servable: Servable
    tasks: Sequence[Task]
    encode: Callable[..., bytes]  # takes the outputs of each task


Find: TypeAlias = Callable[[ModelSpec, Context], "Servable"]
Decode: TypeAlias = Callable[[Context], Call]
