"""Common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorkiln import dtypes
from tensorkiln.hlo import Computation, Instruction
from tensorkiln.hlo.ir import Effect, Parameter
from tensorkiln.hlo.passes.rewriting import everywhere, rebuild
from tensorkiln.hlo.printer import to_text


def attribute_key(attribute: object) -> Hashable:
    if isinstance(attribute, np.ndarray):
        content = tuple(attribute.flat) if attribute.dtype == dtypes.STRING else attribute.tobytes()
        return attribute.dtype, attribute.shape, content
    return to_text(attribute) if isinstance(attribute, Computation) else attribute


def _merge(computation: Computation) -> Computation:
    first: dict[Hashable, Instruction] = {}

    def visit(it: Instruction) -> Instruction:
        if isinstance(it, Parameter | Effect):
            return it
        return first.setdefault((it.opcode, it.operands, *map(attribute_key, it.attributes.values())), it)

    return rebuild(computation, visit)


merge_common_subexpressions = everywhere(_merge)
