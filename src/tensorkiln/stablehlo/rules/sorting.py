"""Sorts, and the forms of top-k."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.general import bits, sorting
from tensorkiln.hlo.ir import Compare, Direction, need, need_axes
from tensorkiln.hlo.tracing import scalar_function
from tensorkiln.hlo.types import shapes_agree
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import composite, custom_call, rule


def _need_axis(axis: int, *xs: Value) -> None:
    need_axes([axis], xs[0].rank)
    need(all(shapes_agree(x.shape, xs[0].shape) for x in xs), "the operands must have one shape")


@rule("sort")
def sort(first: Value, *others: Value, dimension: int, site: Site) -> list[Value]:
    axis = dimension + first.rank * (dimension < 0)
    _need_axis(axis, first, *others)
    return sorting.sort([first, *others], axis, site.on_scalars())


def _top_k(x: Value, k: Dim, largest: bool) -> list[Value]:
    """Picks by IEEE's total order, as XLA does."""
    keys = hlo.convert(x, dtypes.U8) if x.dtype == dtypes.BOOL else bits.ordinals(x)
    keys, positions = hlo.top_k(keys if largest else ~keys, k)
    return [hlo.convert(bits.from_ordinals(keys if largest else ~keys, x.dtype), x.dtype), positions]


@custom_call("mhlo.topk")
@composite("chlo.top_k", "mhlo.topk")
def top_k(x: Value, *, k: int, largest: bool = True) -> list[Value]:
    return _top_k(x, k, largest)


@custom_call("stablehlo.dynamic_top_k")
def dynamic_top_k(x: Value, k: Value, *, site: Site) -> list[Value]:
    return _top_k(x, site.size(k), largest=True)


@custom_call("ApproxTopK", "stablehlo.dynamic_approx_top_k")
def approx_top_k(*operands: Value, reduction_dim: int, top_k: int = 0, site: Site) -> list[Value]:
    """Finds the exact top k, as XLA does on a CPU. After the inputs come their initial values, and perhaps k."""
    xs, axis = operands[: len(operands) // 2], reduction_dim
    need(xs, "it needs inputs, and an initial value for each")
    _need_axis(axis, *xs)
    if site.operation.attributes.get("aggregate_to_topk") is False:
        shape = site.result_shape()
        need_axes([axis], len(shape))
        k = shape[axis]
    else:
        k = site.size(operands[-1]) if len(operands) % 2 else top_k
    comparator = scalar_function(site.on_scalars(), [x.dtype for x in xs for _ in "lr"])
    match comparator.results:
        case [Compare(operands=pair, direction=Direction.LT | Direction.GT as order)] if (
            pair == comparator.parameters[:2]
        ):
            last = xs[0].rank - 1
            rows = [hlo.move_axis(x, axis, last) for x in xs]
            _, columns = _top_k(rows[0], k, largest=order is Direction.GT)
            places = [*(hlo.iota(dtypes.I32, columns.shape, outer) for outer in range(last)), columns]
            return [hlo.move_axis(hlo.gather(x, places), last, axis) for x in rows]
    return [hlo.slice_axis(x, axis, 0, k) for x in sorting.sort(xs, axis, site.on_scalars())]
