"""Activation functions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Collection

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import FLOATS, REALS, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.math.elementwise import Lowering
from tensorkiln.ops.operands import widened
from tensorkiln.ops.preconditions import require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

SELU_SCALE = 1.0507009873554804934193349852946
SELU_SCALE_ALPHA = 1.7580993408473768599402175208123
_LEAKY = {"alpha": float(dtypes.F32.type(0.2)), "T": dtypes.F32}


def _activation(types: Collection[DType] = FLOATS) -> Signature:
    return Signature(inputs=["features: T"], outputs=["activations: T"], T=types)


def _gradient(name: str, given: str, types: Collection[DType], formula: Lowering) -> None:
    @op(name, inputs=["gradients: T", f"{given}: T"], outputs=["backprops: T"], T=types)
    def lower(gradients: Value, x: Value) -> Value:
        require_shape(given, x, gradients.shape)
        return widened(formula)(gradients, x)


op("Relu", _activation(REALS))(lambda x: hlo.maximum(x, 0))
op("Relu6", _activation(REALS))(lambda x: hlo.clamp(x, 0, 6))
op("Elu", _activation())(lambda x: hlo.select(x < 0, hlo.expm1(x), x))
op("Selu", _activation())(widened(lambda x: hlo.select(x < 0, hlo.expm1(x) * SELU_SCALE_ALPHA, x * SELU_SCALE)))
op("Softsign", _activation())(widened(lambda x: x / (abs(x) + 1)))

# A product, not a selection: TensorFlow turns an infinite gradient into NaN where the unit is off.
_gradient("ReluGrad", "features", REALS, lambda dy, x: dy * hlo.convert(x > 0, x.dtype))
_gradient("Relu6Grad", "features", REALS, lambda dy, x: dy * hlo.convert((x > 0) & (x < 6), x.dtype))
_gradient("EluGrad", "outputs", FLOATS, lambda dy, y: hlo.select(y < 0, (y + 1) * dy, dy))
_gradient("SeluGrad", "outputs", FLOATS, lambda dy, y: dy * hlo.select(y >= 0, SELU_SCALE, y + SELU_SCALE_ALPHA))
_gradient("SoftplusGrad", "features", FLOATS, lambda dy, x: dy / (hlo.exp(-x) + 1))
_gradient("SoftsignGrad", "features", FLOATS, lambda dy, x: dy / ((abs(x) + 1) * (abs(x) + 1)))


@op("Softplus", _activation())
@widened
def softplus(x: Value) -> Value:
    linear_from = -math.log(dtypes.finfo(x.dtype).eps) - 2
    return hlo.select(x > linear_from, x, hlo.log1p(hlo.exp(x)))


@op("LeakyRelu", _activation(), attrs=_LEAKY)
def leaky_relu(features: Value, *, alpha: float) -> Value:
    # maximum(x, alpha * x) would pick the wrong side when alpha > 1.
    return hlo.select(features > 0, features, features * alpha)


@op("LeakyReluGrad", inputs=["gradients: T", "features: T"], outputs=["backprops: T"], attrs=_LEAKY, T=FLOATS)
def leaky_relu_grad(gradients: Value, features: Value, *, alpha: float) -> Value:
    require_shape("features", features, gradients.shape)
    return hlo.select(features > 0, gradients, gradients * alpha)
