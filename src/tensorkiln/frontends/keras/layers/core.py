"""Dense layers, embeddings and masking."""

from __future__ import annotations

import re

from tensorkiln.dtypes import F32, I32, INDICES
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.products import einsum, matmul
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, op
from tensorkiln.frontends.keras.layers.activation import Activated
from tensorkiln.frontends.keras.layers.base import Layer, register
from tensorkiln.frontends.keras.layers.values import dtype_named


@register("Identity", "Layer")
class Identity(Layer):
    def call(self, x: object) -> object:
        return x


@register()
class Dense(Activated):
    units: int
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        kernel = self.weight("kernel", [x.shape[-1], self.units])
        return self.activate(self.biased(matmul(cast(x, self.dtype), kernel)))


@register()
class TernaryDense(Activated):
    units: int
    threshold: float | None = None
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        kernel = self.weight("kernel", [x.shape[-1], self.units], F32)
        scale = arrays.reduce("Mean", op("Abs", kernel))
        is_kept = op("Abs", kernel) > (0.5 * scale if self.threshold is None else self.threshold)
        product = matmul(x, cast(arrays.where(is_kept, op("Sign", kernel), 0), self.dtype))
        return self.activate(self.biased(product * cast(scale, self.dtype) if self.threshold is None else product))


@register()
class EinsumDense(Activated):
    equation: str
    output_shape: int | list[int | None]
    bias_axes: str | None = None

    def call(self, x: Tensor) -> Tensor:
        given, kernel, result = re.split(",|->", self.equation.replace("...", "."))
        stated = [self.output_shape] if isinstance(self.output_shape, int) else self.output_shape
        named = result.replace(".", "")
        # The stated shape leaves out the batch, or the axes that the ellipsis stands for.
        sizes = dict(zip(named if "." in result else named[1:], stated, strict=True))
        known = zip(given[:0:-1], x.shape[::-1]) if given.startswith(".") else zip(given.rstrip("."), x.shape)
        sizes |= {label: size for label, size in known if size is not None or label not in sizes}
        y = einsum(self.equation, cast(x, self.dtype), self.weight("kernel", [sizes[label] for label in kernel]))
        if self.bias_axes:
            first = min(map(named.index, self.bias_axes))
            shape = [sizes[label] if label in self.bias_axes else 1 for label in named[first:]]
            y += self.weight("bias", shape + [1] * (y.rank - len(named) if result.endswith(".") else 0))
        return self.activate(y)


@register()
class Embedding(Layer):
    input_dim: int
    output_dim: int
    mask_zero: bool = False
    casts_inputs = False
    irrelevant = re.compile("sparse")

    def input_rank(self) -> int:
        return 2

    def table(self) -> Tensor:
        return self.weight("embeddings", [self.input_dim, self.output_dim], self.variable_dtype)

    def call(self, x: Tensor) -> Tensor:
        ids = x if x.dtype in INDICES else cast(x, I32)
        if not self.context.is_keras2:  # Keras 3 counts negative ids from the end.
            ids = arrays.where(ids < 0, ids + self.input_dim, ids)
        rows = cast(arrays.gather(self.table(), ids), self.dtype)
        return rows.with_mask(binary("NotEqual", x, 0) if self.mask_zero else None)


@register()
class ReversibleEmbedding(Embedding):
    tie_weights: bool = True
    reverse_dtype: str | None = None
    logit_soft_cap: float | None = None

    def call(self, x: Tensor, reverse: bool = False) -> Tensor:
        table = self.table()
        shape = [self.output_dim, self.input_dim]
        kernel = arrays.transpose(table) if self.tie_weights else self.weight("reverse_embeddings", shape)
        if not reverse:
            return super().call(x)
        dtype = dtype_named(self.reverse_dtype) if self.reverse_dtype else self.dtype
        logits = matmul(cast(x, dtype), cast(kernel, dtype))
        return logits if (cap := self.logit_soft_cap) is None else op("Tanh", logits / cap) * cap


@register()
class Masking(Layer):
    mask_value: float = 0.0

    def call(self, x: Tensor) -> Tensor:
        is_real = arrays.reduce("Any", binary("NotEqual", x, self.mask_value), -1, True)
        kept = x * cast(is_real, x.dtype) if self.context.is_keras2 else arrays.where(is_real, x, 0)
        return kept.with_mask(arrays.squeeze(is_real, -1))
