"""Maps errors to gRPC's and HTTP's status codes, as TensorFlow Serving does."""

from __future__ import annotations

import copy
import logging
import traceback
from pathlib import Path
from typing import NamedTuple

from tensorkiln import errors
from tensorkiln.errors import OpError
from tensorkiln.serving.limits import MAX_MESSAGE_BYTES

_log = logging.getLogger("tensorkiln")


class TooLargeError(errors.ResourceExhaustedError):
    """The request passes a limit on its size, so that sending it again cannot help."""


class Code(NamedTuple):
    name: str
    number: int
    http: int


OK = Code("OK", 0, 200)
CANCELLED = Code("CANCELLED", 1, 499)
_CODES: dict[type, Code] = {
    errors.CancelledError: CANCELLED,
    OpError: Code("UNKNOWN", 2, 500),
    errors.InvalidArgumentError: Code("INVALID_ARGUMENT", 3, 400),
    errors.DeadlineExceededError: Code("DEADLINE_EXCEEDED", 4, 504),
    errors.NotFoundError: Code("NOT_FOUND", 5, 404),
    errors.AlreadyExistsError: Code("ALREADY_EXISTS", 6, 409),
    errors.PermissionDeniedError: Code("PERMISSION_DENIED", 7, 403),
    errors.ResourceExhaustedError: Code("RESOURCE_EXHAUSTED", 8, 429),
    TooLargeError: Code("RESOURCE_EXHAUSTED", 8, 413),
    errors.FailedPreconditionError: Code("FAILED_PRECONDITION", 9, 400),
    errors.AbortedError: Code("ABORTED", 10, 409),
    errors.OutOfRangeError: Code("OUT_OF_RANGE", 11, 400),
    errors.UnimplementedError: Code("UNIMPLEMENTED", 12, 501),
    errors.InternalError: Code("INTERNAL", 13, 500),
    errors.UnavailableError: Code("UNAVAILABLE", 14, 503),
    errors.DataLossError: Code("DATA_LOSS", 15, 500),
}


def code_of(error: OpError | None) -> Code:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES) if error else OK


def message_of(error: OpError | None) -> str:
    """Returns the error's message, cut to a length that any client takes."""
    text = str(error or "").encode()
    return text.decode() if len(text) <= MAX_MESSAGE_BYTES else text[:MAX_MESSAGE_BYTES].decode(errors="ignore") + "..."


def detached(error: Exception) -> OpError:
    """Returns the error as an OpError with no traceback, which would keep a request and its model alive."""
    if isinstance(error, OpError):
        return copy.copy(error)
    if isinstance(error, MemoryError):
        return errors.ResourceExhaustedError("the server is out of memory")
    if isinstance(error, TimeoutError):
        return errors.DeadlineExceededError("the request ran past its timeout")
    _log.error("Unexpected %s", described(error))
    return errors.InternalError(f"tensorkiln has a bug: {described(error)}")


def described(error: BaseException) -> str:
    """Names an exception and where it was raised. It leaves out the message, which may quote a request."""
    places = [f" at {Path(x.filename).name}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)[-1:]]
    return type(error).__name__ + "".join(places)


def too_large(what: str, limit: int) -> TooLargeError:
    return TooLargeError(f"{what} passes the limit of {limit:,} bytes", hint="--max_request_bytes sets it")
