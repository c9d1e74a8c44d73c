"""The uniform and normal distributions, each with an op for every source of randomness."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, FLOATS, I32, I64, INDICES, INTEGERS, U32, U64, Array, DType
from tensorkiln.hlo import TensorType, Value
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import is_zero, shape_from
from tensorkiln.ops.preconditions import require_rank
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import Philox, Sampler
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.symbolic import VariableHandle

op = Lowerings(__name__)

_WIDE_INTEGERS = INDICES | {U32, U64}


def _any_integers(sampler: Sampler, type: TensorType) -> Value:
    return hlo.bitcast(sampler.bits(TensorType(dtypes.unsigned(type.dtype), type.shape)), type.dtype)


def _integers_between(sampler: Sampler, type: TensorType, low: Value, high: Value) -> Value:
    require_rank("minval", low, 0)
    require_rank("maxval", high, 0)
    hlo.check((low < high) | is_zero(type.size), "minval must be below maxval, but ", low, " >= ", high)
    span = hlo.bitcast(high - low, dtypes.unsigned(type.dtype))
    return low + hlo.bitcast(hlo.remainder(sampler.bits(TensorType(span.dtype, type.shape)), span), type.dtype)


class _Distribution(NamedTuple):
    draw: Callable[..., Value]  # from a sampler, the result's type and the bounds
    types: Collection[DType]
    default: DType
    bounds: tuple[str, ...] = ()

    def sample(self, sampler: Sampler, shape: Array, dtype: DType, bounds: tuple[Value, ...]) -> Value:
        return self.draw(sampler, TensorType(dtype, shape_from("shape", shape)), *bounds)

    def signature(self, inputs: list[str], attrs: Attrs, type_attr: str = "dtype") -> Signature:
        return Signature(
            Signature.constraining(type_attr, self.types),
            inputs=[*inputs, *(f"{name}: {type_attr}" for name in self.bounds)],
            outputs=[f"output: {type_attr}"],
            attrs={type_attr: self.default, **attrs},
        )


_UNIFORM = _Distribution(lambda sampler, type: sampler.uniform(type), FLOATS, F32)
_NORMAL = _Distribution(lambda sampler, type: sampler.normal(type), FLOATS, F32)
_TRUNCATED_NORMAL = _Distribution(lambda sampler, type: sampler.truncated_normal(type), FLOATS, F32)
_UNIFORM_INT = _Distribution(_integers_between, _WIDE_INTEGERS, I64, ("minval", "maxval"))
_FULL_INT = _Distribution(_any_integers, _WIDE_INTEGERS, U64)


def _from_node(name: str, distribution: _Distribution) -> None:
    type_attr = "Tout" if distribution.bounds else "dtype"

    @op(
        name,
        distribution.signature(["shape: T"], SEEDS, type_attr),
        constants=["shape"],
        sizes=["shape"],
        stateful=True,
        T=INDICES,
    )
    def lower(shape: Array, *bounds: Value, context: LoweringContext) -> Value:
        with streams.node_sampler(context) as sampler:
            return distribution.sample(sampler, shape, context.node.attrs[type_attr], bounds)


def _from_seeds(name: str, distribution: _Distribution) -> None:
    signature = distribution.signature(["shape: T", "seed: Tseed"], {"T": I32, "Tseed": I64})

    @op(name, signature, constants=["shape"], sizes=["shape"], T=INDICES, Tseed=INDICES)
    def lower(shape: Array, seed: Value, *bounds: Value, dtype: DType) -> Value:
        return distribution.sample(Philox(streams.seeded_stream(seed)), shape, dtype, bounds)


def _from_key(name: str, distribution: _Distribution) -> None:
    signature = distribution.signature(
        ["shape: Tshape", "key: uint64", "counter: uint64", "alg: int32"], {"Tshape": I32}
    )

    @op(name, signature, constants=["shape", "alg"], sizes=["shape"], Tshape=INDICES)
    def lower(shape: Array, key: Value, counter: Value, algorithm: Array, *bounds: Value, dtype: DType) -> Value:
        return distribution.sample(streams.keyed_sampler(key, counter, algorithm), shape, dtype, bounds)


def _from_variable(name: str, distribution: _Distribution) -> None:
    inputs = ["resource: resource", "algorithm: int64", "shape: shape_dtype"]
    signature = distribution.signature(inputs, {"shape_dtype": I64})

    @op(name, signature, constants=["algorithm", "shape"], sizes=["shape"], stateful=True, shape_dtype=INDICES)
    def lower(variable: VariableHandle, algorithm: Array, shape: Array, *bounds: Value, dtype: DType) -> Value:
        with streams.variable_sampler(variable, algorithm) as sampler:
            return distribution.sample(sampler, shape, dtype, bounds)


_from_node("RandomUniform", _UNIFORM)
_from_node("RandomUniformInt", _UNIFORM_INT)
_from_node("RandomStandardNormal", _NORMAL)
_from_node("TruncatedNormal", _TRUNCATED_NORMAL)

_from_seeds("StatelessRandomUniform", _UNIFORM)
_from_seeds("StatelessRandomUniformInt", _UNIFORM_INT)
_from_seeds("StatelessRandomUniformFullInt", _FULL_INT)
_from_seeds("StatelessRandomNormal", _NORMAL)
_from_seeds("StatelessTruncatedNormal", _TRUNCATED_NORMAL)

_from_key("StatelessRandomUniformV2", _UNIFORM)
_from_key("StatelessRandomUniformIntV2", _UNIFORM_INT)
_from_key("StatelessRandomUniformFullIntV2", _FULL_INT)
_from_key("StatelessRandomNormalV2", _NORMAL)
_from_key("StatelessTruncatedNormalV2", _TRUNCATED_NORMAL)

_from_variable("StatefulUniform", _UNIFORM)
_from_variable("StatefulUniformInt", _UNIFORM_INT)
_from_variable("StatefulUniformFullInt", _FULL_INT)
_from_variable("StatefulStandardNormalV2", _NORMAL)
_from_variable("StatefulTruncatedNormal", _TRUNCATED_NORMAL)


@op(
    "NonDeterministicInts",
    _FULL_INT.signature(["shape: shape_dtype"], {"dtype": I64, "shape_dtype": I64}),
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
)
def unseeded_integers(shape: Array, *, dtype: DType, context: LoweringContext) -> Value:
    with streams.node_sampler(context) as sampler:
        return _FULL_INT.sample(sampler, shape, dtype, ())


@op(
    "XlaRngBitGenerator",
    inputs=["algorithm: int32", "initial_state: uint64", "shape: Tshape"],
    outputs=["output_key: uint64", "output: dtype"],
    attrs={"dtype": U64, "Tshape": I32},
    constants=["algorithm", "shape"],
    sizes=["shape"],
    dtype=INTEGERS,
    Tshape=INDICES,
)
def bit_generator(algorithm: Array, state: Value, shape: Array, *, dtype: DType) -> tuple[Value, Value]:
    name = streams.algorithm_name(algorithm)
    state, bits = hlo.rng_bit_generator(state, name, dtypes.unsigned(dtype), shape_from("shape", shape))
    return state, hlo.bitcast(bits, dtype)
