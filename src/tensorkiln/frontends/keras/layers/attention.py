"""The attention layers."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from functools import reduce
from string import ascii_lowercase, ascii_uppercase
from typing import Literal

from tensorkiln.dtypes import BOOL, F16
from tensorkiln.frontends.keras.emit import activations, arrays
from tensorkiln.frontends.keras.emit.products import einsum, matmul, tensordot
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, op
from tensorkiln.frontends.keras.layers.activation import masked_softmax
from tensorkiln.frontends.keras.layers.base import Layer, register
from tensorkiln.frontends.keras.layers.normalization import widened
from tensorkiln.frontends.keras.layers.regularization import require_inference


def _distances(query: Tensor, value: Tensor, axis: int) -> Tensor:
    """Returns how far each query's step lies after each value's, as [1, queries, values]."""
    rows, columns = (arrays.arange(arrays.size(x, axis)) for x in (query, value))
    return rows[None, :, None] - columns[None, None, :]


def _all_of(masks: Sequence[Tensor | None]) -> Tensor | None:
    given = [cast(mask, BOOL) for mask in masks if mask]
    return reduce(operator.and_, given) if given else None


@register()
class Attention(Layer):
    use_scale: bool = False
    score_mode: Literal["dot", "concat"] = "dot"
    causal: bool = False
    dropout: float = 0.0
    takes_list = True

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        scale = self.weight("scale", []) if self.use_scale else None
        if self.score_mode == "dot":
            products = matmul(query, key, transpose_b=True)
            return products * scale if scale else products
        sums = arrays.expand_dims(query, -2) + arrays.expand_dims(key, -3)
        return self.weight("concat_score_weight", []) * arrays.reduce(
            "Sum", op("Tanh", scale * sums if scale else sums), -1
        )

    def call(
        self, inputs: list[Tensor], return_attention_scores: bool = False, use_causal_mask: bool = False
    ) -> Tensor | list[Tensor]:
        if self.dropout:
            require_inference(self)
        query, value, key = inputs if len(inputs) != 2 else [*inputs, inputs[1]]
        scores = self.scores(query, key)
        causal = _distances(query, value, -2) >= 0 if use_causal_mask or self.causal else None
        mask = _all_of([value.mask and arrays.expand_dims(value.mask, -2), causal])
        lowest = -65504.0 if scores.dtype == F16 else -1e9
        if mask is None:
            weights = op("Softmax", scores)
        elif not self.context.since(3, 16):
            weights = op("Softmax", scores + lowest * cast(~mask, scores.dtype))
        else:
            weights = arrays.where(mask, op("Softmax", arrays.where(mask, scores, lowest)), 0)
        result = matmul(weights, value)
        if query.mask:
            result = arrays.where(arrays.expand_dims(query.mask, -1), result, 0).with_mask(query.mask)
        return [result, weights] if return_attention_scores else result


@register()
class AdditiveAttention(Attention):
    use_scale: bool = True

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        terms = op("Tanh", arrays.expand_dims(query, -2) + arrays.expand_dims(key, -3))
        return arrays.reduce("Sum", self.weight("scale", query.shape[-1:]) * terms if self.use_scale else terms, -1)


class Heads(Layer):
    """Attention with several heads, each of which has its own projections."""

    dropout: float = 0.0
    use_bias: bool = True
    use_gate: bool = False
    sliding_window: int | None = None
    attention_axes: int | list[int] | None = None
    output_shape: int | list[int] | None = None
    softmax_robust_masking: bool = False
    irrelevant = re.compile("flash_attention|query_shape|key_shape|value_shape")

    def sizes(self) -> tuple[int, int, int, int]:
        """Returns the numbers of the queries' and the keys' heads, and the sizes of a key and of a value."""
        raise NotImplementedError

    def _project(self, role: str, x: Tensor, axes: int, shape: Sequence[int | None]) -> Tensor:
        dense = self.holder(f"{role}_dense", "attention_output" if role == "output" else role)
        y = tensordot(x, dense.weight("kernel", [*x.shape[-axes:], *shape]), axes)
        return y + dense.weight("bias", shape) if self.use_bias else y

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Tensor | list[Tensor]:
        if self.dropout:
            require_inference(self)
        key = key or value
        if not self.context.since(2, 10):  # Until then it ignored its inputs' masks.
            query, value, key = (x.with_mask(None) for x in (query, value, key))
        steps = [(query_mask or query.mask, -1), (value_mask or value.mask, -2), (key_mask or key.mask, -2)]
        masks = [attention_mask, *(mask and arrays.expand_dims(mask, axis) for mask, axis in steps)]
        if use_causal_mask:
            masks.append(_distances(query, value, 1) >= 0)
        if self.sliding_window is not None:
            masks.append(op("Abs", _distances(query, value, 1)) < self.sliding_window)

        heads, key_heads, key_size, value_size = self.sizes()
        queries = self._project("query", query, 1, [heads, key_size])
        keys = self._project("key", key, 1, [key_heads, key_size])
        gate = self._project("gate", query, 1, [heads, value_size]) if self.use_gate else None
        values = self._project("value", value, 1, [key_heads, value_size])
        if key_heads != heads:
            keys, values = (arrays.repeat(x, heads // key_heads, -2) for x in (keys, values))
        is_fused = self.context.since(3, 7) and not (self.dropout or return_attention_scores or query.rank != 3)
        mixed, weights = self._attend(queries, keys, values, _all_of(masks), is_fused)

        shape = [self.output_shape] if isinstance(self.output_shape, int) else self.output_shape or query.shape[-1:]
        result = self._project("output", mixed * op("Sigmoid", gate) if gate else mixed, 2, shape).with_mask(query.mask)
        return [result, weights] if return_attention_scores else result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_fused: bool) -> list[Tensor]:
        stated = [self.attention_axes] if isinstance(self.attention_axes, int) else self.attention_axes
        axes = [axis % (query.rank - 1) for axis in stated] if stated else list(range(1, query.rank - 2))
        target = ascii_lowercase[: query.rank]
        source = "".join(ascii_uppercase[axis] if axis in axes else label for axis, label in enumerate(target))
        batch = "".join(label for axis, label in enumerate(target[:-1]) if axis not in axes)
        pairs = batch + "".join(labels[axis] for labels in (target, source) for axis in axes)
        mask = mask and arrays.with_rank(mask, len(pairs), -2 * len(axes) - 1)
        scale = 1 / math.sqrt(self.sizes()[2])
        if is_fused:  # There, a row that is all masked attends to everything alike.
            scores = widened(einsum(f"{target},{source}->{pairs}", query, key)) * scale
            weights = cast(activations.softmax(arrays.where(mask, scores, -2e38) if mask else scores), query.dtype)
        else:
            scores = einsum(f"{source},{target}->{pairs}", key, query * scale)
            weights = masked_softmax(self, scores, mask, list(range(-len(axes), 0)), self.softmax_robust_masking)
        return [einsum(f"{pairs},{source}->{target}", weights, value), weights]


@register()
class MultiHeadAttention(Heads):
    num_heads: int
    key_dim: int
    value_dim: int | None = None

    def sizes(self) -> tuple[int, int, int, int]:
        return self.num_heads, self.num_heads, self.key_dim, self.value_dim or self.key_dim


@register("GroupedQueryAttention", "GroupQueryAttention")
class GroupedQueryAttention(Heads):
    head_dim: int
    num_query_heads: int
    num_key_value_heads: int

    def sizes(self) -> tuple[int, int, int, int]:
        return self.num_query_heads, self.num_key_value_heads, self.head_dim, self.head_dim
