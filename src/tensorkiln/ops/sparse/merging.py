"""Arithmetic on two sparse tensors, whose entries are merged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import I64, NUMBERS, REALS
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.merging import MergeRows
from tensorkiln.ops.array.masks import true_positions
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_values, is_below
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.entries import check_parts
from tensorkiln.ops.sparse.tensors import sparse_arguments

op = Lowerings(__name__, cpu_only=True)

_BOTH = [*sparse_arguments("a_"), *sparse_arguments("b_")]


class _Operand(NamedTuple):
    indices: Value
    values: Value
    shape: Value


class _Union(NamedTuple):
    """The places where either tensor has an entry. For each, it has the number of that entry in both, or -1."""

    a: _Operand
    b: _Operand
    in_a: Value
    in_b: Value

    @classmethod
    def of(cls, inputs: Sequence[Value]) -> tuple[_Union, Value]:
        """Also gives the number of places. After those come some that neither has."""
        a, b = _Operand(*inputs[:3]), _Operand(*inputs[3:6])
        check_parts(*a)
        check_parts(*b)
        require_shape("b_shape", b.shape, a.shape.shape)
        require(a.shape.size > 0, "the inputs must have at least one dimension")
        check_values(hlo.equal(a.shape, b.shape), "b_shape", b.shape, "so the shapes differ")
        # A merge, unlike a sort, keeps repeated and unordered entries as TensorFlow does.
        in_a, in_b, count = MergeRows((a.indices, b.indices)).unpack()
        return cls(a, b, in_a, in_b), count

    def take(self, places: Value) -> _Union:
        return self._replace(in_a=hlo.gather(self.in_a, [places]), in_b=hlo.gather(self.in_b, [places]))

    def indices(self) -> Value:
        both = hlo.concatenate([self.a.indices, self.b.indices], 0)
        return hlo.gather(both, [hlo.select(self.in_a >= 0, self.in_a, self.in_b + self.a.values.size)])

    def values(self) -> list[Value]:
        """Gives the values of each tensor, with zeros where it has no entry."""
        sides = (self.a, self.in_a), (self.b, self.in_b)
        return [hlo.select(entry >= 0, hlo.gather(x.values, [entry]), 0) for x, entry in sides]


@op("SparseAdd", inputs=[*_BOTH, "thresh: Treal"], outputs=sparse_arguments("sum_"), T=NUMBERS)
def sparse_add(*inputs: Value, context: LoweringContext) -> tuple[Value, Value, Value]:
    require_rank("thresh", threshold := inputs[6], 0)
    union, _ = _Union.of(inputs)
    (left, right), has_a, has_b = union.values(), union.in_a >= 0, union.in_b >= 0
    total = hlo.select(has_a & has_b, left + right, hlo.select(has_a, left, right))
    size = abs(total)
    kept = true_positions(hlo.select(has_a & has_b, size >= hlo.convert(threshold, size.dtype), has_a | has_b), context)
    return union.take(kept).indices(), hlo.gather(total, [kept]), union.a.shape


def _register_sparse_sparse(name: str, combine: Callable[[Value, Value], Value]) -> None:
    @op(name, inputs=_BOTH, outputs=sparse_arguments("output_")[:2], T=REALS)
    def elementwise(*inputs: Value, context: LoweringContext) -> tuple[Value, Value]:
        union, count = _Union.of(inputs)
        for name, x in ("a_indices", union.a), ("b_indices", union.b):
            check_values(is_below(x.indices, x.shape), name, x.indices, "which is outside the shape")
        union = union.take(hlo.iota(I64, [context.late_size(count, union.in_a.size)]))
        return union.indices(), combine(*union.values())


_register_sparse_sparse("SparseSparseMaximum", hlo.maximum)
_register_sparse_sparse("SparseSparseMinimum", hlo.minimum)
