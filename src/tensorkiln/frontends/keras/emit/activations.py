"""The activation functions, with the parameters and defaults that `keras.activations` gives them."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.arrays import Axes, where
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, indices, op


def relu(x: Tensor, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Tensor:
    if negative_slope and max_value is None and not threshold:
        return leaky_relu(x, negative_slope)
    if max_value == 6 and not threshold:
        result = op("Relu6", x)
    else:
        result = where(x > threshold, x, 0) if threshold else op("Relu", x)
        result = result if max_value is None else arrays.clip(result, 0, max_value)
    return result - negative_slope * op("Relu", threshold - x) if negative_slope else result


def leaky_relu(x: Tensor, negative_slope: float = 0.2) -> Tensor:
    return op("LeakyRelu", x, alpha=float(negative_slope))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return op("Elu", x) if alpha == 1 else where(x > 0, x, alpha * op("Elu", x))


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return arrays.maximum(x, 0) + alpha * op("Expm1", arrays.minimum(x, 0) / alpha)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return 0.5 * x * (1 + op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * op("Erfc", -x * math.sqrt(0.5))


def glu(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = arrays.split(x, 2, axis)
    return values * op("Sigmoid", gates)


def silu(x: Tensor, beta: float = 1.0) -> Tensor:
    return x * op("Sigmoid", x if beta == 1 else beta * x)


def hard_sigmoid(x: Tensor) -> Tensor:
    return op("Relu6", x + 3) / 6


def keras2_hard_sigmoid(x: Tensor) -> Tensor:
    return arrays.clip(x * 0.2 + 0.5, 0, 1)


def hard_silu(x: Tensor) -> Tensor:
    return x * op("Relu6", x + 3) / 6


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    axes = arrays.axes_of(x, axis)
    if axes == [x.rank - 1]:
        return op("Softmax", x)
    powers = op("Exp", x - arrays.reduce("Max", x, axes, True))
    return powers / arrays.reduce("Sum", powers, axes, True)


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    axes = arrays.axes_of(x, axis)
    return op("LogSoftmax", x) if axes == [x.rank - 1] else x - arrays.logsumexp(x, axes, True)


def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """Projects onto the simplex: subtracts the level above which the values sum to 1."""
    rows = arrays.swap_axes(x, axis, -1)
    descending = arrays.sort(rows, -1, is_descending=True)[0]
    counts = cast(arrays.arange(arrays.size(rows, -1)) + 1, x.dtype)
    levels = (op("Cumsum", descending, indices(-1)) - 1) / counts
    return arrays.swap_axes(op("Relu", rows - arrays.reduce("Max", levels, -1, True)), axis, -1)


def _applying(kind: str) -> Callable[[Tensor], Tensor]:
    return lambda x: op(kind, x)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name.lower(): _applying(name)
        for name in ("Relu6", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "Exp", "Sin", "Cos", "Abs", "Square")
    },
    **{f.__name__: f for f in (celu, elu, gelu, glu, hard_sigmoid, hard_silu, leaky_relu, relu, silu, sparsemax)},
    **{f.__name__ + suffix: f for f in (softmax, log_softmax) for suffix in ("", "_v2")},  # as tf.nn names its own
    "exponential": _applying("Exp"),
    "hard_shrink": lambda x, threshold=0.5: where(op("Abs", x) > threshold, x, 0),
    "hard_swish": hard_silu,
    "hard_tanh": lambda x: arrays.clip(x, -1, 1),
    "identity": lambda x: x,
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -op("Softplus", -x),
    "mish": lambda x: x * op("Tanh", op("Softplus", x)),
    "soft_shrink": lambda x, threshold=0.5: x - arrays.clip(x, -threshold, threshold),
    "sparse_plus": lambda x: where(x <= -1, 0, where(x < 1, 0.25 * op("Square", x + 1), x)),
    "sparse_sigmoid": lambda x: arrays.clip(0.5 * (x + 1), 0, 1),
    "squareplus": lambda x, b=4: (x + op("Sqrt", op("Square", x) + b)) / 2,
    "swish": silu,
    "tanh_shrink": lambda x: x - op("Tanh", x),
    "threshold": lambda x, threshold, default_value: where(x > threshold, x, default_value),
}
