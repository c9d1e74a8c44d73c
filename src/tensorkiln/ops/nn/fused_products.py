"""The fusions that Grappler's remapper leaves in an optimised graph. They are lowered as their parts."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln import hlo, ops
from tensorkiln.dtypes import FLOATS
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Value
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_EPILOGUE = {"fused_ops": [], "epsilon": 1e-4, "leakyrelu_alpha": 0.2}
_ARGUMENT_COUNTS = {"BiasAdd": 1, "Add": 1, "FusedBatchNorm": 4}
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid")


def _part(name: str, operands: list[Value], context: LoweringContext, **attrs: object) -> Value:
    definition = ops.definition(name)
    assert definition.lower
    node = replace(context.node, attrs={**definition.defaults, **context.node.attrs, **attrs})
    return definition.invoke(definition.lower, node, operands, context)[0]


def _fused(product: str, operands: list[Value], arguments: list[Value], context: LoweringContext) -> Value:
    attrs = context.node.attrs
    needed = sum(_ARGUMENT_COUNTS.get(name, 0) for name in attrs["fused_ops"])
    require(len(arguments) == needed, f"{attrs['fused_ops']} takes {needed} arguments, but {len(arguments)} are given")
    x, unused = _part(product, operands, context), iter(arguments)
    for name in attrs["fused_ops"]:
        if name in _ARGUMENT_COUNTS or name in _ACTIVATIONS:
            taken = [next(unused) for _ in range(_ARGUMENT_COUNTS.get(name, 0))]
            x = _part(name, [x, *taken], context, is_training=False, alpha=attrs["leakyrelu_alpha"])
        elif name == "GeluExact":
            x = 0.5 * x * hlo.erfc(x * -math.sqrt(0.5))
        elif name == "GeluApproximate":
            x = 0.5 * x * (1 + hlo.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        else:
            raise UnimplementedError(f"cannot fuse {name!r} into a product")
    return x


def _register(product: str, operands: list[str], output: str, **attrs: str) -> None:
    # Only newer graphs list the arguments' types, but all say how many there are.
    inputs = [*operands, "args: num_args * T"]

    @op(f"_Fused{product}", inputs=inputs, outputs=[output], attrs=_EPILOGUE | attrs, T=FLOATS)
    def lower(left: Value, right: Value, arguments: list[Value], *, context: LoweringContext) -> Value:
        return _fused(product, [left, right], arguments, context)


_register("MatMul", ["a: T", "b: T"], "product: T")
_register("Conv2D", ["input: T", "filter: T"], "output: T", data_format="NHWC")
_register("DepthwiseConv2dNative", ["input: T", "filter: T"], "output: T", data_format="NHWC")
