"""Questions that several passes ask of a value."""

from __future__ import annotations

from tensorkiln.dtypes import Array
from tensorkiln.hlo.ir import Apply, Broadcast, Computation, Constant, Cost, Elementwise, Reshape, Value


def repeated_scalar(x: Value) -> Value | None:
    """The scalar that every element of `x` is, if its structure shows one."""
    x = x.operands[0] if isinstance(x, Broadcast) else x
    return None if x.shape else x


def known_scalar(x: Value) -> Array | None:
    """Gives the value that every element of `x` is known to have, as an array of rank 0."""
    scalar = repeated_scalar(x)
    return scalar.value if isinstance(scalar, Constant) else None


def without_reshapes(x: Value) -> Value:
    while isinstance(x, Reshape):
        (x,) = x.operands
    return x


def read_in_order(body: Computation) -> set[int]:
    """The parameters of a fusion of which each element serves only the results' elements at the same place."""
    moved: set[Value] = set()
    for x in reversed(body.instructions):
        if x in moved or not isinstance(x, Elementwise | Reshape):
            moved.update(x.operands)
    return {i for i, x in enumerate(body.parameters) if x not in moved}


def has_cost(x: Value, cost: Cost) -> bool:
    return isinstance(x, Apply) and x.function.cost is cost
