"""Fractional pooling (Graham, 2014), which cuts an image into cells of two sizes in a random order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I32, I64, U64, Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Dim, Shape, TensorType, Value
from tensorkiln.hlo.rng import Stream
from tensorkiln.hlo.sizes import fixed_shape, minimum
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import add_at, flat_positions, int_vector, keep_larger, lowest_finite, shape_from
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.discrete import random_permutation
from tensorkiln.ops.random.samplers import Philox
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_TYPES = {F32, F64, I32, I64}
_WITHIN_CELL = (3, 4)


@dataclass(frozen=True)
class _Cells:
    """The elements of every cell, as [batch, row, column, row in the cell, column in the cell, channel]."""

    rows: Value
    columns: Value
    inside: Value  # a small cell repeats its last element, and this is false there

    @classmethod
    def of(cls, image: Shape, edges: Sequence[Value], widths: Sequence[Dim], overlapping: bool) -> _Cells:
        shape = [edges[0].size - 1, edges[1].size - 1, *(width + overlapping for width in widths)]
        positions, inside = [], []
        for axis, cuts in enumerate(edges):
            first, stop = (hlo.broadcast(hlo.slice(cuts, [i], [shape[axis] + i]), shape, [axis]) for i in (0, 1))
            last = hlo.minimum(stop - int(not overlapping), image[1 + axis] - 1)
            position = first + hlo.iota(I64, shape, 2 + axis)
            positions.append(hlo.minimum(position, last))
            inside.append(position <= last)
        return cls(positions[0], positions[1], hlo.expand_dims(inside[0] & inside[1], 4))

    def read(self, x: Value) -> Value:
        return hlo.gather(x, [self.rows, self.columns], 1)

    def spread(self, name: str, per_cell: Value, image: Shape) -> Value:
        require_shape(name, per_cell, (image[0], *self.rows.shape[:2], image[3]))
        return hlo.broadcast(per_cell, (image[0], *self.rows.shape, image[3]), [0, 1, 2, 5])

    def counts(self, dtype: DType) -> Value:
        return hlo.reduce_sum(hlo.convert(self.inside, dtype), [2, 3])

    def maximum(self, x: Value) -> Value:
        lowest = hlo.constant(lowest_finite(x.dtype), x.dtype)
        return hlo.reduce_max(keep_larger(lowest, self.read(x)), _WITHIN_CELL)

    def average(self, x: Value) -> Value:
        return hlo.reduce_sum(hlo.select(self.inside, self.read(x), 0), _WITHIN_CELL) / self.counts(x.dtype)


def _pseudo_random_edges(stream: Stream, size: int, count: int) -> tuple[Stream, Value]:
    """Returns multiples of the ratio, from a random offset small enough to keep the outer cells' sizes right."""
    ratio, width = size / count, size // count
    limit = min((width + 2) / ratio - 1, (size + 1 - width) / ratio - (count - 1))
    offset = Philox(stream).uniform(TensorType(F64)) * limit
    inner = hlo.convert(hlo.ceil((hlo.iota(F64, [count - 1]) + 1 + offset) * ratio), I64) - 1
    return stream.skip(1), hlo.pad(hlo.pad(inner, 0, [1], [0]), size, [0], [1])


def _random_edges(stream: Stream, size: int, count: int) -> tuple[Stream, Value]:
    width, larger_cells = divmod(size, count)
    widths = hlo.convert(random_permutation(stream, count) < larger_cells, I64) + width
    return stream.skip((count + 3) // 4), hlo.pad(hlo.scan(widths, 0, hlo.add), 0, [1], [0])


def _stream(context: LoweringContext, deterministic: bool, blocks: int) -> Stream:
    seed, seed2 = streams.node_seeds(context)
    if seed or seed2:
        require(deterministic, "seed and seed2 must be 0 unless deterministic is set")
        return Stream(*(hlo.constant(word, U64) for word in (seed, 0, seed2)))
    return streams.reserve(context, 0 if deterministic else blocks)


def _pool(name: str, reduce: Callable[[_Cells, Value], Value]) -> None:
    @op(
        name,
        inputs=["value: T"],
        outputs=["output: T", "row_pooling_sequence: int64", "col_pooling_sequence: int64"],
        attrs={"pseudo_random": False, "overlapping": False, "deterministic": False, **SEEDS},
        stateful=True,
        T=_TYPES,
    )
    def lower(
        x: Value,
        *,
        pooling_ratio: list[float],
        pseudo_random: bool,
        overlapping: bool,
        deterministic: bool,
        context: LoweringContext,
    ) -> list[Value]:
        require_rank("value", x, 4)
        valid = len(pooling_ratio) == 4 and all(
            1 <= ratio < math.inf and math.ceil(ratio) <= size for ratio, size in zip(pooling_ratio, x.shape)
        )
        require(valid, f"pooling_ratio is {pooling_ratio}, but must lie between 1 and the shape {list(x.shape)}")
        if pooling_ratio[0] != 1 or pooling_ratio[3] != 1:
            raise UnimplementedError("cannot pool over the batch or the channels")
        space = fixed_shape(x.shape[1:3])
        stream, edges, widths = _stream(context, deterministic, sum(space)), [], []
        for size, ratio in zip(space, pooling_ratio[1:3]):
            count = math.floor(F32.type(size) / F32.type(ratio))
            stream, cuts = (_pseudo_random_edges if pseudo_random else _random_edges)(stream, size, count)
            edges.append(cuts)
            widths.append(size // count + 1)
        return [reduce(_Cells.of(x.shape, edges, widths, overlapping), x), *edges]


_pool("FractionalMaxPool", _Cells.maximum)
_pool("FractionalAvgPool", _Cells.average)


def _given_cells(image: Shape, rows: Array, columns: Array, overlapping: bool) -> _Cells:
    require(len(image) == 4, f"the input must have rank 4, but has shape {list(image)}")
    widths = []
    for name, given, size in (("row_pooling_sequence", rows, image[1]), ("col_pooling_sequence", columns, image[2])):
        cuts = int_vector(name, given)
        steps = [stop - start for start, stop in itertools.pairwise(cuts)]
        valid = steps and min(steps) > 0 and cuts[0] >= 0 and cuts[-2] < size
        require(valid, f"{name} must increase from 0 up to {size}, but is {cuts}")
        widths.append(minimum(max(steps), size))
    return _Cells.of(image, [hlo.constant(rows), hlo.constant(columns)], widths, overlapping)


_EDGES = ["row_pooling_sequence", "col_pooling_sequence"]
_BACKPROP = ["out_backprop: T", *(f"{name}: int64" for name in _EDGES)]
_GRADIENT = Signature(outputs=["output: T"], attrs={"overlapping": False}, T=_TYPES)


@op("FractionalMaxPoolGrad", _GRADIENT, inputs=["orig_input: T", "orig_output: T", *_BACKPROP], constants=_EDGES)
def fractional_max_pool_grad(
    x: Value, output: Value, gradient: Value, rows: Array, columns: Array, *, overlapping: bool
) -> Value:
    cells = _given_cells(x.shape, rows, columns, overlapping)
    is_largest = hlo.equal(cells.read(x), cells.spread("orig_output", output, x.shape))
    first = hlo.reduce_min(hlo.select(is_largest, cells.read(flat_positions(x.shape)), x.size), _WITHIN_CELL)
    hlo.check(hlo.reduce_all(first < x.size), "orig_output does not hold the largest elements of orig_input")
    return add_at(first, gradient, x.shape)


@op(
    "FractionalAvgPoolGrad",
    _GRADIENT,
    inputs=["orig_input_tensor_shape: int64", *_BACKPROP],
    constants=["orig_input_tensor_shape", *_EDGES],
    sizes=["orig_input_tensor_shape"],
)
def fractional_avg_pool_grad(shape: Array, gradient: Value, rows: Array, columns: Array, *, overlapping: bool) -> Value:
    image = shape_from("orig_input_tensor_shape", shape)
    cells = _given_cells(image, rows, columns, overlapping)
    counts = hlo.broadcast(cells.counts(F64), (*cells.rows.shape, 1), [0, 1, 4])
    shares = cells.spread("out_backprop", hlo.convert(gradient, F64), image) / counts
    positions = cells.read(flat_positions(image))
    return hlo.convert(add_at(positions, hlo.select(cells.inside, shares, 0), image), gradient.dtype)
