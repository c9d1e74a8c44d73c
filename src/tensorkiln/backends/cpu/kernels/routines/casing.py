"""Changes the case of strings."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import case_tables, scanning, text, utf8
from tensorkiln.backends.cpu.kernels.case_tables import FINAL_SIGMA, SIGMA, Role
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL
from tensorkiln.hlo.routines.casing import ChangeCase
from tensorkiln.hlo.routines.unicode import REPLACEMENT_CHARACTER
from tensorkiln.support.target import Target

_MAX_GROWTH = 3  # of a string's bytes, as where a malformed one is replaced


def _character(string: Text, at: k.Number) -> tuple[k.Number, k.Number]:
    point, size = utf8.read(string, at)
    return k.select(point < 0, REPLACEMENT_CHARACTER, point), size


def _next_role(string: Text, start: k.Number) -> k.Number:
    """Gives the role of the first character that is not ignorable, if there is one."""
    at, role = k.Variable(start), k.Variable(int(Role.IGNORABLE))
    with k.forever():
        k.leave_if((at.value >= string.length) | role.value.ne(int(Role.IGNORABLE)))
        point, size = _character(string, at.value)
        at.value, role.value = at.value + size, case_tables.look_up(point, False).role
    return role.value


def _change_unicode(heap: text.Heap, string: Text, to_upper: bool) -> k.Number:
    room = heap.reserve(_MAX_GROWTH * string.length)
    at, out, last_role = k.Variable(0), k.Variable(room), k.Variable(int(Role.UNCASED))
    with k.forever():
        k.leave_if(at.value >= string.length)
        point, size = _character(string, at.value)
        k.leave_if(point.eq(0))
        at.value, mapping = at.value + size, case_tables.look_up(point, to_upper)
        changed, further = k.Variable(point + mapping.offset), k.Variable(mapping.further)
        if not to_upper:
            with k.when(point.eq(SIGMA) & last_role.value.eq(int(Role.CASED)), likely=False):
                changed.value = k.select(_next_role(string, at.value).eq(int(Role.CASED)), changed.value, FINAL_SIGMA)
            last_role.value = k.select(mapping.role.eq(int(Role.IGNORABLE)), last_role.value, mapping.role)
        with k.forever():
            out.value = utf8.write(out.value, changed.value)
            k.leave_if(further.value.eq(0))
            changed.value, further.value = further.value & 0xFFFF, further.value >> 16
    return heap.finish(out.value.as_integer() - room.as_integer())


@kernel(ChangeCase)
def change_case(it: ChangeCase, target: Target) -> Kernel:
    letters = b"az" if it.to_upper else b"AZ"

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, results, _ = buffers
        heap = text.Heap()
        for i, string in scanning.each_string(strings, begin, end):
            room, is_plain = heap.reserve(string.length + scanning.BLOCK_BYTES), k.Variable(k.constant(True, BOOL))
            for at, block in scanning.blocks(string, filler=ord(" ")):
                room.store(at, k.select(scanning.is_between(block, *letters), block ^ 0x20, block))
                if it.is_utf8:
                    is_plain.value = ~k.any_lane(~scanning.is_between(block, 1, 0x7F))
                    k.leave_if(~is_plain.value)
            with k.when(is_plain.value):
                results[i] = heap.finish(string.length)
            if it.is_utf8:
                with k.otherwise():
                    results[i] = _change_unicode(heap, string, it.to_upper)

    return scanning.row_kernel(it.size, 80, emit)
