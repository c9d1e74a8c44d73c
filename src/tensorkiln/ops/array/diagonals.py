"""Diagonals and bands of matrices."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, Array
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import maximum, minimum, natural
from tensorkiln.ops.operands import size_scalar
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_ALIGNMENTS = ("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT")
_V2_ALIGNMENT = "LEFT_LEFT"
_V3_ATTRS = {"align": "RIGHT_LEFT"}
_MAIN = np.array(0)
_INFERRED = np.array(-1)


def diagonal_numbers(rows: Dim, columns: Dim) -> Value:
    """Returns how far each element of a matrix lies to the right of the main diagonal."""
    return hlo.iota(I32, (rows, columns), 1) - hlo.iota(I32, (rows, columns), 0)


def _range_of(k: Array) -> tuple[int, int]:
    require(k.ndim <= 1 and k.size in (1, 2), f"k must hold one or two numbers, but has shape {list(k.shape)}")
    lowest, highest = int(k.flat[0]), int(k.flat[-1])
    require(lowest <= highest, f"k must not decrease, but is {k.tolist()}")
    return lowest, highest


@dataclass(frozen=True)
class _Band:
    """Diagonals of a matrix. Packed, they are rows of one length, from the highest diagonal down."""

    rows: Dim
    columns: Dim
    lowest: int
    highest: int
    align: str

    @classmethod
    def of(cls, matrices: Value, k: Array, align: str) -> _Band:
        require_min_rank("the input", matrices, 2)
        rows, columns = matrices.shape[-2:]
        valid = all(number == 0 or -rows < number < columns for number in _range_of(k))
        require(valid, f"k is {k.tolist()}, but must lie between {-rows} and {columns}")
        return cls(rows, columns, *_range_of(k), align)

    @property
    def length(self) -> Dim:
        return minimum(natural(self.rows + min(self.highest, 0)), natural(self.columns - max(self.lowest, 0)))

    @property
    def packed_shape(self) -> Shape:
        return (self.length,) if self.lowest == self.highest else (self.highest - self.lowest + 1, self.length)

    def _padding_before(self, numbers: Value) -> Value:
        require_choice("align", self.align, _ALIGNMENTS)
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        spare = self.length - hlo.minimum(self.rows + hlo.minimum(numbers, 0), self.columns - hlo.maximum(numbers, 0))
        return hlo.select(((numbers < 0) | above) & ((numbers > 0) | below), spare, 0)

    def pack(self, matrices: Value, padding: hlo.Operand) -> Value:
        shape = (self.highest - self.lowest + 1, self.length)
        numbers = self.highest - hlo.iota(I32, shape, 0)
        steps = hlo.iota(I32, shape, 1) - self._padding_before(numbers)
        row, column = steps - hlo.minimum(numbers, 0), steps + hlo.maximum(numbers, 0)
        inside = (steps >= 0) & (row < self.rows) & (column < self.columns)
        packed = hlo.select(inside, hlo.gather(matrices, [row, column], matrices.rank - 2), padding)
        return hlo.reshape(packed, matrices.shape[:-2] + self.packed_shape)

    def unpack(self, packed: Value, others: hlo.Operand) -> Value:
        numbers = diagonal_numbers(self.rows, self.columns)
        inside = (numbers >= self.lowest) & (numbers <= self.highest)
        if self.lowest == self.highest:
            require_choice("align", self.align, _ALIGNMENTS)
            # Each column has at most one element of a lone diagonal, so every row can read the same vector.
            before, none = max(self.lowest, 0), [0] * (packed.rank - 1)
            by_column = hlo.pad(
                packed, hlo.zeros((), packed.dtype), [*none, before], [*none, self.columns - self.length - before]
            )
            return hlo.select(inside, hlo.expand_dims(by_column, packed.rank - 1), others)
        steps = hlo.iota(I32, numbers.shape, 1) - hlo.maximum(numbers, 0) + self._padding_before(numbers)
        return hlo.select(inside, hlo.gather(packed, [self.highest - numbers, steps], packed.rank - 2), others)


def _padding(value: Value) -> Value:
    require(value.size == 1, f"padding_value must be a scalar, but has shape {list(value.shape)}")
    return hlo.reshape(value, ())


_DIAG = Signature(
    inputs=["diagonal: T", "k: int32", "num_rows: int32", "num_cols: int32", "padding_value: T"],
    outputs=["output: T"],
    constants=["k", "num_rows", "num_cols"],
    sizes=["num_rows", "num_cols"],
)
_PART = Signature(inputs=["input: T", "k: int32", "padding_value: T"], outputs=["diagonal: T"], constants=["k"])
_SET = Signature(inputs=["input: T", "diagonal: T", "k: int32"], outputs=["output: T"], constants=["k"])


@op("MatrixDiagV2", _DIAG)
@op("MatrixDiagV3", _DIAG, attrs=_V3_ATTRS)
def banded_matrix(
    diagonal: Value, k: Array, num_rows: Array, num_cols: Array, padding: Value, *, align: str = _V2_ALIGNMENT
) -> Value:
    lowest, highest = _range_of(k)
    require_shape("num_rows", num_rows, ())
    require_shape("num_cols", num_cols, ())
    require_min_rank("diagonal", diagonal, 1 if lowest == highest else 2)
    least = diagonal.shape[-1] - min(highest, 0), diagonal.shape[-1] + max(lowest, 0)
    asked = size_scalar("num_rows", num_rows), size_scalar("num_cols", num_cols)
    rows, columns = (maximum(*least),) * 2 if asked == (-1, -1) else (b if a == -1 else a for a, b in zip(asked, least))
    fits = minimum(rows - least[0], columns - least[1]) == 0
    require(fits, f"diagonals {k.tolist()} of length {diagonal.shape[-1]} do not fit a {rows} by {columns} matrix")
    band = _Band(rows, columns, lowest, highest, align)
    require_shape("diagonal", diagonal, diagonal.shape[: -len(band.packed_shape)] + band.packed_shape)
    return band.unpack(diagonal, _padding(padding))


@op("MatrixDiagPartV2", _PART)
@op("MatrixDiagPartV3", _PART, attrs=_V3_ATTRS)
def band_of(matrices: Value, k: Array, padding: Value, *, align: str = _V2_ALIGNMENT) -> Value:
    return _Band.of(matrices, k, align).pack(matrices, _padding(padding))


@op("MatrixSetDiagV2", _SET)
@op("MatrixSetDiagV3", _SET, attrs=_V3_ATTRS)
def with_band(matrices: Value, diagonal: Value, k: Array, *, align: str = _V2_ALIGNMENT) -> Value:
    band = _Band.of(matrices, k, align)
    require_shape("diagonal", diagonal, matrices.shape[:-2] + band.packed_shape)
    return band.unpack(diagonal, matrices)


@op("BatchMatrixDiag", inputs=["diagonal: T"], outputs=["output: T"])
@op("MatrixDiag", inputs=["diagonal: T"], outputs=["output: T"])
def matrix_diag(diagonal: Value) -> Value:
    return banded_matrix(diagonal, _MAIN, _INFERRED, _INFERRED, hlo.zeros((), diagonal.dtype))


@op("BatchMatrixDiagPart", inputs=["input: T"], outputs=["diagonal: T"])
@op("MatrixDiagPart", inputs=["input: T"], outputs=["diagonal: T"])
def matrix_diag_part(matrices: Value) -> Value:
    return band_of(matrices, _MAIN, hlo.zeros((), matrices.dtype))


@op("BatchMatrixSetDiag", inputs=["input: T", "diagonal: T"], outputs=["output: T"])
@op("MatrixSetDiag", inputs=["input: T", "diagonal: T"], outputs=["output: T"])
def matrix_set_diag(matrices: Value, diagonal: Value) -> Value:
    return with_band(matrices, diagonal, _MAIN)


@op("Diag", inputs=["diagonal: T"], outputs=["output: T"], T=dtypes.INEXACT | dtypes.INDICES)
def diag(diagonal: Value) -> Value:
    require_min_rank("diagonal", diagonal, 1)
    return hlo.reshape(matrix_diag(hlo.reshape(diagonal, [diagonal.size])), diagonal.shape * 2)


@op("DiagPart", inputs=["input: T"], outputs=["diagonal: T"], T=dtypes.INEXACT | dtypes.INDICES)
def diag_part(x: Value) -> Value:
    half = x.shape[: x.rank // 2]
    require(half and x.shape == half * 2, f"the input's shape must be two equal halves, but is {list(x.shape)}")
    return hlo.reshape(matrix_diag_part(hlo.reshape(x, [math.prod(half)] * 2)), half)


@op("BatchMatrixBandPart", inputs=["input: T", "num_lower: int64", "num_upper: int64"], outputs=["band: T"])
@op(
    "MatrixBandPart",
    inputs=["input: T", "num_lower: Tindex", "num_upper: Tindex"],
    outputs=["band: T"],
    attrs={"Tindex": dtypes.I64},
    Tindex=dtypes.INDICES,
)
def matrix_band_part(matrices: Value, num_lower: Value, num_upper: Value) -> Value:
    require_min_rank("the input", matrices, 2)

    def reach(name: str, count: Value, size: Dim) -> Value:
        require_shape(name, count, ())
        hlo.check(count <= size, f"{name} is ", count, f", but must be at most {size}")
        return hlo.convert(hlo.select(count < 0, size, count), I32)

    rows, columns = matrices.shape[-2:]
    numbers = diagonal_numbers(rows, columns)
    inside = (numbers >= -reach("num_lower", num_lower, rows)) & (numbers <= reach("num_upper", num_upper, columns))
    return hlo.select(inside, matrices, hlo.zeros((), matrices.dtype))
