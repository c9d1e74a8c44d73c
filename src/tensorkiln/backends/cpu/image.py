"""A compiled computation as plain data, which the disk cache keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.backends.checks import CheckMessage
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.lists import ListHeader
from tensorkiln.backends.weights import Recipe
from tensorkiln.dtypes import I64, Array, DType
from tensorkiln.hlo import Dim, ListType, TensorType
from tensorkiln.hlo.host_calls import CallSite
from tensorkiln.hlo.sizes import round_up, value_of
from tensorkiln.support.buffers import ALIGNMENT
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.codegen.work import StepWork


@dataclass(frozen=True)
class Image:
    buffer_count: int  # of parameters and results
    results: list[TensorType | ListType]
    weights: list[Recipe]  # for each entry in the table of weights: prepared ones, then constants
    arena_bytes: Dim
    thread_bytes: Dim  # that each thread needs besides
    record_bytes: int
    list_headers: list[int]  # offsets in the records
    late_sizes: range  # the words of the records that hold the late symbols' values
    result_headers: dict[int, int]  # for each result that is a list or has a late size
    checks: list[CheckMessage]
    host_calls: list[CallSite]
    # For each argument that holds strings, whether it is a ref. None without any strings or host calls.
    string_arguments: dict[int, bool] | None
    timed: list[StepWork]  # for each timer, in an image that is built for a profile
    cost: list[tuple[Dim, float]] | None  # a call's cycles as sizes times factors, unless it has loops or lists
    code: Linked | None = None

    def grown_result(self, index: int, records: Array, sizes: Sequence[int]) -> tuple[int, tuple[int, ...], DType]:
        """Finds the address, shape and dtype of a result that has a header, from the records that a call has left."""
        words, type, header = records.view(I64), self.results[index], self.result_headers[index] // 8
        late = words[self.late_sizes.start : self.late_sizes.stop].tolist()
        address = round_up(int(words[header + ListHeader.DATA]), ALIGNMENT)
        length, item = (
            ([int(words[header + ListHeader.LENGTH])], type.element) if isinstance(type, ListType) else ([], type)
        )
        return address, (*length, *[value_of(size, sizes, late) for size in item.shape]), item.dtype
