"""Polymorphic shapes: sizes as values, and the assertions about them."""

from __future__ import annotations

import re

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.ir import need, need_axes
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import custom_call, rule

_FIELD = re.compile(r"\{([0-9]{1,9})(?:[,:][^{}]*)?\}")


@rule("get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int) -> Value:
    need_axes([dimension], x.rank)
    return hlo.constant(x.shape[dimension], dtypes.I32)


@rule("set_dimension_size")
def set_dimension_size(x: Value, size: Value, *, dimension: int, site: Site) -> Value:
    need_axes([dimension], x.rank)
    return hlo.slice_axis(x, dimension, 0, site.size(size))


@custom_call("shape_assertion")
def shape_assertion(holds: Value, *shown: Value, error_message: str, site: Site) -> list[Value]:
    pieces = _FIELD.split(error_message)
    need(all(int(field) < len(shown) for field in pieces[1::2]), "the message shows a value that it is not given")
    if site.lowerer.checks_shapes:
        hlo.check(holds, *(shown[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)))
    return []
