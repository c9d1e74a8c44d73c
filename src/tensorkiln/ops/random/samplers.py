"""The basic distributions, as each algorithm makes them from its bits."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BF16, F16, F32, F64, U16, U32, U64, DType
from tensorkiln.hlo import TensorType, Value, rng
from tensorkiln.hlo.rng import Stream
from tensorkiln.ops.special.numerics import in_float64
from tensorkiln.ops.special.quantiles import ndtri
from tensorkiln.support.records import dataclass

# TensorFlow sets this many blocks aside for each element that an op makes, however few it needs.
BLOCKS_PER_ELEMENT = 256
_TRUNCATION = 2.0  # in standard deviations


@dataclass
class Sampler(ABC):
    """Draws from a stream, and moves it on as a stateful op does."""

    stream: Stream

    @abstractmethod
    def bits(self, type: TensorType) -> Value:
        """Draws unsigned integers over their whole range."""

    @abstractmethod
    def uniform(self, type: TensorType) -> Value: ...

    @abstractmethod
    def normal(self, type: TensorType) -> Value: ...

    @abstractmethod
    def truncated_normal(self, type: TensorType) -> Value: ...


def _unit_interval(bits: Value, dtype: DType) -> Value:
    """Makes floats in [0, 1), whose mantissas are the low bits of `bits`."""
    mantissa = hlo.convert(bits & ((1 << dtypes.finfo(dtype).nmant) - 1), dtypes.unsigned(dtype))
    return hlo.bitcast(mantissa | dtype.type(1).view(mantissa.dtype), dtype) - 1


def uniform_lanes(words: Sequence[Value], dtype: DType) -> list[Value]:
    """Returns the uniform numbers of a Philox block: two of f64, or else four."""
    if dtype == F64:
        words = [rng.join_words(low, high) for high, low in zip(words[::2], words[1::2])]
    return [_unit_interval(word, dtype) for word in words]


def _box_muller(first: Value, angle: Value) -> list[Value]:
    radius = hlo.sqrt(-2 * hlo.log(hlo.maximum(first, 1e-7)))
    return [hlo.sin(angle) * radius, hlo.cos(angle) * radius]


def normal_lanes(words: Sequence[Value], dtype: DType) -> list[Value]:
    """Returns the normal numbers of a Philox block: two of f64, or else four of f32."""
    uniforms = uniform_lanes(words, F64 if dtype == F64 else F32)
    # The angle is rounded once, as in TensorFlow: its last bit can decide whether a sample is rejected.
    angles = [hlo.convert(hlo.convert(turns, F64) * math.tau, turns.dtype) for turns in uniforms[1::2]]
    return [lane for first, angle in zip(uniforms[::2], angles) for lane in _box_muller(first, angle)]


class Philox(Sampler):
    def _reserve(self, type: TensorType) -> Stream:
        start, self.stream = self.stream, self.stream.skip(type.size * BLOCKS_PER_ELEMENT)
        return start

    def _words(self, type: TensorType) -> list[Value]:
        return self._reserve(type).blocks(rng.block_offsets(rng.block_count(type)))

    def bits(self, type: TensorType) -> Value:
        return rng.interleave(rng.integer_lanes(self._words(type), type), type.shape)

    def uniform(self, type: TensorType) -> Value:
        return rng.interleave(uniform_lanes(self._words(type), type.dtype), type.shape)

    def normal(self, type: TensorType) -> Value:
        lanes = normal_lanes(self._words(type), type.dtype)
        return rng.interleave([hlo.convert(lane, type.dtype) for lane in lanes], type.shape)

    def truncated_normal(self, type: TensorType) -> Value:
        """Keeps, for each block of elements, the first normals in range from its own stretch of the stream."""
        stream, groups = self._reserve(type), rng.block_count(type)
        width, dtype = (2, F64) if type.dtype == F64 else (4, F32)

        def draw(offset: Value, rows: Value) -> list[Value]:
            """Shifts candidates into each row from the right, until its NaNs are gone."""
            words = stream.skip(offset).blocks(rng.block_offsets(groups, width * BLOCKS_PER_ELEMENT // 4))
            kept = hlo.unstack(rows, 1)
            for candidate in normal_lanes(words, dtype):
                keep = (abs(candidate) < _TRUNCATION) & hlo.is_nan(kept[0])
                kept = [hlo.select(keep, newer, older) for older, newer in zip(kept, [*kept[1:], candidate])]
            return [offset + 1, hlo.stack(kept, 1)]

        start = [hlo.constant(0, U64), hlo.full([groups, width], math.nan, dtype)]
        _, rows = hlo.while_loop(lambda _, rows: hlo.reduce_any(hlo.is_nan(rows)), draw, start)
        return hlo.convert(rng.leading(rows, type.shape), type.dtype)


def _through_f32(type: TensorType) -> TensorType:
    return TensorType(F32, type.shape) if type.dtype == BF16 else type


def _truncate_to(x: Value, dtype: DType) -> Value:
    """Cuts f32 down to bf16 without rounding, as XLA does, so that no uniform number becomes 1."""
    return hlo.bitcast(hlo.convert(hlo.bitcast(x, U32) >> 16, U16), BF16) if dtype == BF16 else x


class ThreeFry(Sampler):
    def bits(self, type: TensorType) -> Value:
        state, bits = hlo.rng_bit_generator(hlo.stack(self.stream[:2]), "threefry", type.dtype, type.shape)
        self.stream = self.stream._replace(low=hlo.index_axis(state, 0, 1))
        return bits

    def uniform(self, type: TensorType) -> Value:
        dtype = _through_f32(type).dtype
        bits = self.bits(TensorType(dtypes.unsigned(dtype), type.shape))
        if dtype != F16:
            bits >>= 8 * dtype.itemsize - dtypes.finfo(dtype).nmant
        return _truncate_to(_unit_interval(bits, dtype), type.dtype)

    def normal(self, type: TensorType) -> Value:
        halving = rng.Halving.of(type.shape)
        # A scalar takes one pair, and the order of the bits depends on the rank.
        paired = self.uniform(TensorType(_through_f32(type).dtype, halving.sizes(halving.pairs, 2)))
        first, turns = hlo.unstack(paired, halving.axis + 1)
        return _truncate_to(halving.merge(_box_muller(first, turns * math.tau), type.shape), type.dtype)

    def truncated_normal(self, type: TensorType) -> Value:
        """Inverts the distribution function."""
        uniform = self.uniform(_through_f32(type))
        inside = uniform.dtype.type(math.erf(_TRUNCATION / math.sqrt(2)))
        below, above = (1 - inside) / 2, (1 + inside) / 2
        samples = in_float64(ndtri, below + (above - below) * uniform)
        return _truncate_to(hlo.clamp(samples, -_TRUNCATION, _TRUNCATION), type.dtype)
