"""The errors that tensorkiln raises. They have TensorFlow's class names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, Self

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
]


class _Node(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def op(self) -> str: ...


class OpError(Exception):
    """The base of every error. `node_name` and `node_op` identify the node at fault, if there is one."""

    def __init__(self, message: str, *, node: _Node | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint
        self.node_name = node.name if node else None
        self.node_op = node.op if node else None

    def blame(self, node: _Node | None) -> Self:
        """Names `node` as the cause, unless a node nearer to the fault is already named."""
        if node and self.node_name is None:
            self.node_name, self.node_op = node.name, node.op
        return self

    def __str__(self) -> str:
        place = "" if self.node_name is None else f"node {self.node_name!r} ({self.node_op}): "
        return escaped(place + self.message + (f"; {self.hint}" if self.hint else ""))


class AbortedError(OpError):
    """The graph ran an Abort op. `exit_without_error` is that op's attribute."""

    exit_without_error = False


class AlreadyExistsError(OpError):
    """Something that was to be created exists."""


class CancelledError(OpError):
    """The request was stopped before it ended."""


class DataLossError(OpError):
    """A file is damaged, or is not what it should be."""


class DeadlineExceededError(OpError):
    """The request ran past its timeout."""


class FailedPreconditionError(OpError):
    """The model is not in the state that the request needs, such as a variable with no value."""


class InternalError(OpError):
    """An invariant of the graph or of tensorkiln does not hold."""


class InvalidArgumentError(OpError):
    """An input, an attribute or an option has a wrong value, shape or dtype."""


class NotFoundError(OpError):
    """A file, tensor, signature or resource does not exist."""


class OutOfRangeError(OpError):
    """An op went past the end of its valid range."""


class PermissionDeniedError(OpError):
    """A file may not be read or written."""


class ResourceExhaustedError(OpError):
    """The request needs more memory than it may use, or passes a stated limit."""


class UnavailableError(OpError):
    """A device or a library that the request needs is missing."""


class UnimplementedError(OpError):
    """The op, attribute or dtype is not supported, or cannot be compiled."""


class UnknownError(OpError):
    """A failure of no other kind, such as an exception in a custom op."""


class UnmetAssumptionError(UnimplementedError):
    """A size that came from data is not of the kind that the program was compiled for. Nothing has been written."""


BY_NAME: dict[str, type[OpError]] = {
    kind.__name__: kind for kind in list[type[OpError]]([OpError, *OpError.__subclasses__(), UnmetAssumptionError])
}


def escaped(text: str, keep: str = "") -> str:
    """Text that may come from a model, made so that it cannot act on a terminal or forge a line in a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint for a name that does not exist: the most similar one, or else some that do."""
    import difflib

    names = list(known)
    if similar := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {similar[0]!r}?"
    return f"there are {', '.join(map(repr, names[:10])) or 'none'}{', ...' if len(names) > 10 else ''}"
