"""The ops and custom calls of a StableHLO module that share their lowerings with TensorFlow's math ops."""

from __future__ import annotations

import math
import secrets
from typing import cast

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F64, FLOATS, INTEGERS, U64
from tensorkiln.hlo import Value
from tensorkiln.hlo.ir import Broadcast, Reshape
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.math import matmul, trigonometry
from tensorkiln.ops.math.elementwise import fixed_power
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import composite, custom_call, rule

for _function in (
    *(trigonometry.acos, trigonometry.acosh, trigonometry.asin, trigonometry.asinh),
    *(trigonometry.atan, trigonometry.atanh, trigonometry.cosh, trigonometry.sinh),
):
    custom_call(f"mhlo.{_function.__name__}")(composite(f"chlo.{_function.__name__}")(_function))


def _integer_power(x: Value, y: Value) -> Value:
    result, square = hlo.full_like(x, 1), x
    for bit in range(8 * y.dtype.itemsize):
        result, square = hlo.select(hlo.equal((y >> bit) & 1, 1), result * square, result), square * square
    return hlo.select((y >= 0) | hlo.equal(abs(x), 1), result, 0)


@rule("power")
def power(x: Value, y: Value, *, site: Site) -> Value:
    result = _integer_power(x, y) if x.dtype in INTEGERS and x.dtype == y.dtype else hlo.power(x, y)
    while isinstance(y, Broadcast | Reshape):
        (y,) = y.operands
    exponent = site.host.known(y) if x.dtype in FLOATS and not y.shape else None
    return result if exponent is None else fixed_power(x, float(exponent))


@rule("einsum", "unary_einsum")
def einsum(first: Value, *others: Value, einsum_config: str) -> Value:
    return matmul.einsum([first, *others], equation=einsum_config)


@rule("rng")
def rng(a: Value, b: Value, shape: Value, *, rng_distribution: str, site: Site) -> Value:
    """Draws from [a, b), or with mean a and deviation b. There is no seed, so any generator will do."""
    require_rank("a", a, 0)
    require(a.type == b.type and a.dtype in dtypes.REALS, f"cannot draw between {a.type} and {b.type}")
    context, sizes = cast(TracingContext, site.host), site.sizes(shape)
    state = context.node_state(lambda: np.array([secrets.randbits(64), 0, 0], U64), is_random=True)
    advanced, drawn = hlo.rng_bit_generator(state.read(), "philox", U64, (2, *sizes))
    state.write(advanced)
    first, second = hlo.unstack(drawn)
    if a.dtype in INTEGERS:
        return a + hlo.convert(hlo.remainder(first, hlo.convert(b, U64) - hlo.convert(a, U64)), a.dtype)
    u, v = (hlo.convert(x >> 11, F64) * 2.0**-53 for x in (first, second))
    low, high = hlo.convert(a, F64), hlo.convert(b, F64)
    if rng_distribution == "NORMAL":
        return hlo.convert(low + high * hlo.sqrt(-2 * hlo.log1p(-u)) * hlo.cos(2 * math.pi * v), a.dtype)
    uniform = hlo.convert(low + (high - low) * u, a.dtype)
    return hlo.select(uniform < b, uniform, a)  # It may have been rounded up.
