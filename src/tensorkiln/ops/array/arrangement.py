"""Ops that join, split, pad, repeat or reorder tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, INDICES, NUMBERS, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import are_natural, identical, maximum
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import (
    check_indices,
    distinct_axes,
    int_scalar,
    int_vector,
    normalize_axis,
    scalar_axis,
    size_vector,
    valid_shape,
)
from tensorkiln.ops.preconditions import (
    require,
    require_choice,
    require_min_rank,
    require_one_shape,
    require_rank,
    require_shape,
)
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)


@op(
    "ConcatV2",
    inputs=["values: N * T", "axis: Tidx"],
    outputs=["output: T"],
    attrs={"Tidx": I32},
    constants=["axis"],
    Tidx=INDICES,
)
def concat_v2(pieces: list[Value], axis: Array) -> Value:
    require(pieces, "needs at least one tensor")
    require_min_rank("each input", pieces[0], 1)
    return hlo.concatenate(pieces, normalize_axis(int_scalar("axis", axis), pieces[0].rank))


@op("Concat", inputs=["concat_dim: int32", "values: N * T"], outputs=["output: T"], constants=["concat_dim"])
def concat(axis: Array, pieces: list[Value]) -> Value:
    return concat_v2(pieces, axis)


def _along(axis: int, rank: int, amount: Dim) -> Shape:
    return tuple(amount if other == axis else 0 for other in range(rank))


@op(
    "ConcatOffset",
    inputs=["concat_dim: int32", "shape: N * shape_type"],
    outputs=["offset: N * shape_type"],
    attrs={"shape_type": I32},
    constants=["concat_dim", "shape"],
    sizes=["shape"],
    host_memory=["offset"],
    shape_type=INDICES,
)
def concat_offset(concat_dim: Array, given: list[Array], *, shape_type: DType) -> list[Value]:
    require(given, "needs at least one shape")
    shapes = [size_vector("each shape", shape, given[0].size) for shape in given]
    axis = normalize_axis(int_scalar("concat_dim", concat_dim), given[0].size)
    fits = all(replaced(shape, axis) == replaced(shapes[0], axis) for shape in shapes)
    require(fits, f"cannot join shapes {shapes} along axis {axis}")
    starts = [0, *itertools.accumulate(shape[axis] for shape in shapes[:-1])]
    return [hlo.constant(_along(axis, given[0].size, start), shape_type) for start in starts]


@op("Split", inputs=["split_dim: int32", "value: T"], outputs=["output: num_split * T"], constants=["split_dim"])
def split(split_dim: Array, x: Value, *, num_split: int) -> list[Value]:
    axis = scalar_axis(split_dim, x.rank, "split_dim")
    fits = num_split > 0 and x.shape[axis] % num_split == 0
    require(fits, f"cannot split axis {axis} of shape {list(x.shape)} into {num_split} equal parts")
    return hlo.split(x, axis, [x.shape[axis] // num_split] * num_split)


@op(
    "SplitV",
    inputs=["value: T", "size_splits: Tlen", "split_dim: int32"],
    outputs=["output: num_split * T"],
    attrs={"Tlen": I64},
    constants=["size_splits", "split_dim"],
    sizes=["size_splits"],
    Tlen=INDICES | {dtypes.I8},
)
def split_v(x: Value, size_splits: Array, split_dim: Array, *, num_split: int) -> list[Value]:
    axis = normalize_axis(int_scalar("split_dim", split_dim), x.rank, "split_dim")
    sizes = size_vector("size_splits", size_splits, num_split)
    if -1 in sizes:
        others = sum(sizes) + 1
        sizes[sizes.index(-1)] = x.shape[axis] - others
    fits = are_natural(sizes) and sum(sizes) == x.shape[axis]
    require(fits, f"cannot split axis {axis} of shape {list(x.shape)} into sizes {size_splits.tolist()}")
    return hlo.split(x, axis, sizes)


@op("Pack", inputs=["values: N * T"], outputs=["output: T"], attrs={"axis": 0})
def pack(pieces: list[Value], *, axis: int) -> Value:
    require_one_shape(pieces)
    return hlo.stack(pieces, normalize_axis(axis, pieces[0].rank + 1))


@op("ParallelConcat", inputs=["values: N * T"], outputs=["output: T"])
def parallel_concat(rows: list[Value], *, shape: Shape) -> Value:
    result = concat_v2(rows, np.array(0))
    require_shape("the result", result, shape)
    return result


@op("Unpack", inputs=["value: T"], outputs=["output: num * T"], attrs={"axis": 0})
def unpack(x: Value, *, num: int, axis: int) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis] == num, f"axis {axis} of shape {list(x.shape)} must have size {num}")
    return hlo.unstack(x, axis)


def read_paddings(name: str, paddings: Array, rank: int) -> tuple[list[Dim], list[Dim]]:
    """Returns the amounts before each axis, and those after."""
    require_shape(name, paddings, (rank, 2))
    require((paddings >= 0).all(), f"{name} must not be negative, but is {paddings.tolist()}")
    return paddings[:, 0].tolist(), paddings[:, 1].tolist()


_PADDED = ["input: T", "paddings: Tpaddings"]
_PAD = Signature(
    outputs=["output: T"], attrs={"Tpaddings": I32}, constants=["paddings"], sizes=["paddings"], Tpaddings=INDICES
)


@op("PadV2", _PAD, inputs=[*_PADDED, "constant_values: T"])
def pad_v2(x: Value, paddings: Array, fill: Value) -> Value:
    require_rank("constant_values", fill, 0)
    result = hlo.pad(x, fill, *read_paddings("paddings", paddings, x.rank))
    valid_shape("the padded shape", result.shape)
    return result


@op("Pad", _PAD, inputs=_PADDED)
def pad(x: Value, paddings: Array) -> Value:
    return pad_v2(x, paddings, hlo.zeros((), x.dtype))


def _mirrored_starts(size: Dim, before: Dim, after: Dim, mode: str) -> tuple[Dim, Dim]:
    """Returns the first position that is mirrored before the axis, and the first that is mirrored after it."""
    require_choice("mode", mode, ("REFLECT", "SYMMETRIC"))
    edge = int(mode == "REFLECT")
    fits = before <= size - edge and after <= size - edge
    require(fits, f"cannot {mode} {before} and {after} elements of only {size}")
    return edge, size - edge - after


@op("MirrorPad", _PAD, inputs=_PADDED)
def mirror_pad(x: Value, paddings: Array, *, mode: str) -> Value:
    for axis, amounts in enumerate(zip(*read_paddings("paddings", paddings, x.rank))):
        before, after = (
            [] if identical(amount, 0) else [hlo.reverse(hlo.slice_axis(x, axis, start, start + amount), [axis])]
            for start, amount in zip(_mirrored_starts(x.shape[axis], *amounts, mode), amounts)
        )
        x = hlo.concatenate([*before, x, *after], axis)
    return x


@op("MirrorPadGrad", _PAD, inputs=_PADDED, T=NUMBERS)
def mirror_pad_grad(x: Value, paddings: Array, *, mode: str) -> Value:
    for axis, (before, after) in enumerate(zip(*read_paddings("paddings", paddings, x.rank))):
        size = x.shape[axis] - before - after
        starts = _mirrored_starts(size, before, after, mode)
        head, total, tail = hlo.split(x, axis, [before, size, after])
        for margin, start, amount in zip((head, tail), starts, (before, after)):
            if not identical(amount, 0):
                low, high = _along(axis, x.rank, start), _along(axis, x.rank, size - start - amount)
                total = total + hlo.pad(hlo.reverse(margin, [axis]), 0, low, high)
        x = total
    return x


@op(
    "Tile",
    inputs=["input: T", "multiples: Tmultiples"],
    outputs=["output: T"],
    attrs={"Tmultiples": I32},
    constants=["multiples"],
    sizes=["multiples"],
    Tmultiples=INDICES,
)
def tile(x: Value, multiples: Array) -> Value:
    given = valid_shape("multiples", size_vector("multiples", multiples, x.rank))
    # Old gradients of reductions compute 1 in this way, which gives 0 only for an axis that is empty anyway.
    counts = [1 if identical(count, size // maximum(size, 1)) else count for count, size in zip(given, x.shape)]
    shape = valid_shape("the tiled shape", [count * size for count, size in zip(counts, x.shape)])
    # A broadcast puts a new axis of repeats before each old one, and a reshape merges each pair.
    split_shape: list[Dim] = []
    axes = []
    for count, size in zip(counts, x.shape):
        is_repeated = not identical(count, 1)
        if is_repeated:
            split_shape.append(count)
        if not (is_repeated and identical(size, 1)):
            axes.append(len(split_shape))
            split_shape.append(size)
    source = hlo.reshape(x, [split_shape[axis] for axis in axes])
    return hlo.reshape(hlo.broadcast(source, split_shape, axes), shape)


@op(
    "ReverseV2",
    inputs=["tensor: T", "axis: Tidx"],
    outputs=["output: T"],
    attrs={"Tidx": I32},
    constants=["axis"],
    Tidx=INDICES,
)
def reverse_v2(x: Value, axes: Array) -> Value:
    try:
        return hlo.reverse(x, distinct_axes(int_vector("axis", axes), x.rank))
    except InvalidArgumentError:
        if x.rank and x.size:
            raise
        return x  # TensorFlow does not look at the axes.


@op("Reverse", inputs=["tensor: T", "dims: bool"], outputs=["output: T"], constants=["dims"])
def reverse(x: Value, dims: Array) -> Value:
    return hlo.reverse(x, itertools.compress(range(x.rank), int_vector("dims", dims, x.rank))) if x.rank else x


@op(
    "ReverseSequence",
    inputs=["input: T", "seq_lengths: Tlen"],
    outputs=["output: T"],
    attrs={"batch_dim": 0, "Tlen": I64},
    Tlen=INDICES,
)
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    valid = seq_dim != batch_dim and min(seq_dim, batch_dim) >= 0 and max(seq_dim, batch_dim) < x.rank
    require(valid, f"seq_dim {seq_dim} and batch_dim {batch_dim} must be different axes of shape {list(x.shape)}")
    require_shape("seq_lengths", lengths, [x.shape[batch_dim]])
    check_indices(lengths, x.shape[seq_dim] + 1, "the sequence length")
    first = min(seq_dim, batch_dim)
    shape = x.shape[first : max(seq_dim, batch_dim) + 1]
    indices = [hlo.iota(lengths.dtype, shape, axis) for axis in range(len(shape))]
    step, lengths = indices[seq_dim - first], hlo.broadcast(lengths, shape, [batch_dim - first])
    indices[seq_dim - first] = hlo.select(step < lengths, lengths - 1 - step, step)
    return hlo.gather(x, indices, first)


def _rolled(x: Value, moves: Sequence[tuple[int, int | Value]]) -> Value:
    """Rolls each piece along the later axes before it joins them, so that one kernel can do it all."""
    if not moves:
        return x
    (axis, shift), *later = moves
    size = x.shape[axis]
    if isinstance(shift, int) and isinstance(size, int):
        if not (cut := -shift % max(size, 1)):
            return _rolled(x, later)
        return hlo.concatenate([_rolled(piece, later) for piece in hlo.split(x, axis, [cut, size - cut])[::-1]], axis)
    start = size - hlo.remainder(hlo.convert(hlo.as_value(shift, I64), I64), size)
    return _rolled(hlo.gather(x, [hlo.remainder(hlo.iota(I64, [size]) + start, size)], axis), later)


@op(
    "Roll",
    inputs=["input: T", "shift: Tshift", "axis: Taxis"],
    outputs=["output: T"],
    constants=["axis"],
    Tshift=INDICES,
    Taxis=INDICES,
)
def roll(x: Value, shift: Value, axes: Array, *, context: LoweringContext) -> Value:
    require_min_rank("the input", x, 1)
    require_rank("axis", axes, 0, 1)
    require_shape("shift", shift, axes.shape)
    shift = hlo.reshape(shift, [shift.size])
    known = context.known(shift)
    moves: list[tuple[int, int | Value]] = []
    for position, given in enumerate(axes.ravel().tolist()):
        axis = normalize_axis(given, x.rank)
        # Each axis doubles the pieces, and one that comes again must see them joined.
        if len(moves) == 2 or axis in dict(moves):
            x, moves = _rolled(x, moves), []
        moves.append((axis, hlo.index_axis(shift, 0, position) if known is None else int(known[position])))
    return _rolled(x, moves)
