"""Common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.hlo.opcodes import EFFECTS
from tensorkiln.hlo.passes.rewriting import everywhere, rebuild
from tensorkiln.hlo.printer import to_text


def attribute_key(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        content = tuple(attribute.flat) if attribute.dtype == dtypes.STRING else attribute.tobytes()
        return attribute.dtype, attribute.shape, content
    return to_text(attribute) if isinstance(attribute, Computation) else attribute


def _merge(computation: Computation) -> Computation:
    first: dict[Hashable, Instruction] = {}

    def visit(it: Instruction) -> Instruction:
        if it.opcode is Opcode.PARAMETER or it.opcode in EFFECTS:
            return it
        return first.setdefault(
            (it.opcode, it.operands, *[(name, attribute_key(x)) for name, x in it.attrs.items()]), it
        )

    return rebuild(computation, visit)


merge_common_subexpressions = everywhere(_merge)
