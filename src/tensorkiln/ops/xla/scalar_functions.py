"""Turns a function of the graph's library into a comparator, reducer or combiner."""

from __future__ import annotations

from typing import cast

from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.hlo.general.scalar_functions import OnScalars, straight_line
from tensorkiln.ops.context import LoweringContext


def scalar_function(context: LoweringContext, callee: Callee) -> OnScalars:
    return straight_line(lambda *arguments: cast("list[Value]", context.call(callee, arguments)))
