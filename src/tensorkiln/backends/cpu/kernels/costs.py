"""Rough costs in cycles. They decide only how work is split, never what is computed."""

from __future__ import annotations

import math

from tensorkiln.hlo import Computation, Instruction, TensorType
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.ir import Cost, Elementwise, Parameter
from tensorkiln.hlo.passes.patterns import has_cost
from tensorkiln.hlo.primitives import Gather, Pad, Reduce, ReduceWindow, Transpose
from tensorkiln.hlo.sizes import Dim, hint, product
from tensorkiln.hlo.types import Shape
from tensorkiln.support.target import Target

CACHE_LINE = 64
BYTES_PER_CYCLE = 24
FMAS_PER_CYCLE = 2  # in vectors, on every current core
FMA_LATENCY = 4


def register_lanes(body: Computation, target: Target) -> int:
    """How many of the widest elements in `body` fill a register.

    Narrow ones count as 32 bits, and so do integers that are never stored, such as the products in an RNG.
    """
    stored = {*body.parameters, *body.results}
    tensors = [x for x in body.instructions if isinstance(x.type, TensorType) and x.shape]
    return target.vector_bytes // max([4, *(x.dtype.itemsize for x in tensors if x in stored or x.dtype.kind == "f")])


def _cycles_per_vector(x: Instruction) -> float:
    if has_cost(x, Cost.TRANSCENDENTAL):
        return 10
    if has_cost(x, Cost.DIVISION):
        return 4 if x.dtype.kind == "f" else 20
    return 0.5 if isinstance(x, Elementwise) else 4 if isinstance(x, Gather | Pad | Transpose) else 0


def fusion_cycles(body: Computation, target: Target) -> float:
    """Estimates a fusion's element functions and memory traffic at its sizes' hints. A product itself is left out."""
    vectors, largest = 0.0, 0
    for x in body.instructions:
        if isinstance(x, Reduce):
            vectors += hint(x.operands[0].size) * len(x.reducer.instructions) / 4
        elif isinstance(x, ReduceWindow):
            vectors += hint(product(x.result_shape + x.window.sizes)) * 2
        elif not isinstance(x, Parameter | Product) and isinstance(x.type, TensorType):
            vectors += hint(x.size) * _cycles_per_vector(x)
            largest = max(largest, hint(x.nbytes))
    traffic = sum(min(hint(x.nbytes), largest or math.inf) for x in body.parameters) + largest
    return vectors / register_lanes(body, target) + traffic / BYTES_PER_CYCLE


def elements_visited(body: Computation, shape: Shape) -> Dim:
    """Counts what the time of a fusion with a loop over `shape` is in proportion to."""
    return next((x.operands[0].size for x in body.instructions if isinstance(x, Reduce)), product(shape))
