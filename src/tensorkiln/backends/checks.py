"""What a backend keeps of a `check`, to raise its error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import OpError
from tensorkiln.hlo import Origin
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.hlo.structure import Check


class CheckMessage(NamedTuple):
    error: str
    texts: tuple[str, ...]
    origin: Origin | None
    dtypes: tuple[DType, ...]  # of the scalars between the texts

    @classmethod
    def of(cls, check: Check) -> Self:
        return cls(check.error, check.message, check.origin, tuple(x.dtype for x in check.operands[2:]))

    def failure(self, shown: Sequence[Array]) -> OpError:
        return check_failure(self.error, self.texts, self.origin, shown)
