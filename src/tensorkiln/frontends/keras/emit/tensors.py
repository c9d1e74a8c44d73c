"""Defines the graph that is being built, its tensors, and the functions that add a node to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import BOOL, F32, I32, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError
from tensorkiln.frontends.keras.emit.probing import probed_shapes
from tensorkiln.frontends.keras.emit.shapes import SHAPES, Items, Shape, product, result_items
from tensorkiln.graph.nodes import ARGUMENT, Attributes, AttrValue, Endpoint, Node
from tensorkiln.limits import MAX_RANK
from tensorkiln.support.records import dataclass

_MAX_ITEMS = 2 * MAX_RANK  # of a tensor whose values are followed, which is enough for any padding


class Graph:
    """The nodes of a model, or of a function inside `outer`."""

    def __init__(self, outer: Graph | None = None) -> None:
        self.outer = outer
        self.nodes: dict[str, Node] = {}
        self.scope = ""  # the prefix of new nodes' names
        self.captures: dict[Endpoint, tuple[Tensor, Tensor]] = {}  # each tensor of `outer`, and its argument here
        self._uses: Counter[str] = Counter()

    def unique_name(self, wanted: str) -> str:
        name = wanted = wanted.replace(":", "_")  # which would start a port
        while name in self.nodes:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        return name

    def argument(self, dtype: DType, shape: Shape) -> Tensor:
        name = self.unique_name("argument")
        self.nodes[name] = Node(name, ARGUMENT, attrs={"T": dtype})
        return Tensor(self, Endpoint(name), dtype, shape)

    def reach(self, x: Tensor) -> Endpoint:
        """Returns the endpoint of `x` in this graph. A tensor from outside becomes an argument."""
        if x.graph is self:
            return x.endpoint
        if x.endpoint not in self.captures:
            self.captures[x.endpoint] = x, self.argument(x.dtype, x.shape)
        return self.captures[x.endpoint][1].endpoint


_current: ContextVar[Graph] = ContextVar("graph")


def current_graph() -> Graph:
    return _current.get()


@contextmanager
def building(graph: Graph, scope: str) -> Iterator[None]:
    """Has the block's new nodes go to `graph`, with names that start with `scope`."""
    token, outer_scope, graph.scope = _current.set(graph), graph.scope, scope
    try:
        yield
    finally:
        graph.scope = outer_scope
        _current.reset(token)


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    endpoint: Endpoint
    dtype: DType
    shape: Shape
    items: Items | None = None
    value: Array | None = None  # of a constant
    mask: Tensor | None = None  # which steps are real, as Keras hands it from layer to layer

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.endpoint.node]

    def with_mask(self, mask: Tensor | None) -> Tensor:
        return replace(self, mask=mask)

    def __add__(self, other: object) -> Tensor:
        return binary("AddV2", self, other)

    def __radd__(self, other: object) -> Tensor:
        return binary("AddV2", other, self)

    def __sub__(self, other: object) -> Tensor:
        return binary("Sub", self, other)

    def __rsub__(self, other: object) -> Tensor:
        return binary("Sub", other, self)

    def __mul__(self, other: object) -> Tensor:
        return binary("Mul", self, other)

    def __rmul__(self, other: object) -> Tensor:
        return binary("Mul", other, self)

    def __truediv__(self, other: object) -> Tensor:
        return binary("RealDiv", self, other)

    def __rtruediv__(self, other: object) -> Tensor:
        return binary("RealDiv", other, self)

    def __floordiv__(self, other: object) -> Tensor:
        return binary("FloorDiv", self, other)

    def __rfloordiv__(self, other: object) -> Tensor:
        return binary("FloorDiv", other, self)

    def __gt__(self, other: object) -> Tensor:
        return binary("Greater", self, other)

    def __ge__(self, other: object) -> Tensor:
        return binary("GreaterEqual", self, other)

    def __lt__(self, other: object) -> Tensor:
        return binary("Less", self, other)

    def __le__(self, other: object) -> Tensor:
        return binary("LessEqual", self, other)

    def __and__(self, other: object) -> Tensor:
        return binary("LogicalAnd", self, other)

    def __or__(self, other: object) -> Tensor:
        return binary("LogicalOr", self, other)

    def __neg__(self) -> Tensor:
        return op("Neg", self)

    def __invert__(self) -> Tensor:
        return op("LogicalNot", self)

    def __getitem__(self, key: object) -> Tensor:
        return _strided_slice(self, key if isinstance(key, tuple) else (key,))

    __iter__ = None  # or Python would index for ever


Size: TypeAlias = int | Tensor  # an int32 scalar if it is known only at run time


def emit(
    kind: str,
    /,
    *inputs: Tensor | Sequence[Tensor],
    gives: Sequence[Shape] | None = None,
    node_name: str | None = None,
    after: Sequence[str] = (),
    **given: AttrValue,
) -> tuple[Node, list[Tensor]]:
    """Adds a node, with a sequence for each input that is a list. `gives` has its shapes if no rule says them."""
    graph, definition = current_graph(), ops.definition(kind)
    attrs = Attributes({**definition.defaults, **given})
    flat: list[Tensor] = []
    for argument, group in zip(definition.inputs, inputs, strict=True):
        members = [group] if isinstance(group, Tensor) else list(group)
        flat += members
        if argument.count_attr:
            attrs[argument.count_attr] = len(members)
        if argument.is_type_list:
            attrs[argument.type] = [x.dtype for x in members]
        elif members and argument.type in definition.argument_attrs:
            attrs[argument.type] = members[0].dtype
    definition.check_attrs(attrs)
    name = graph.unique_name(node_name or graph.scope + kind)
    node = graph.nodes[name] = Node(name, kind, tuple(map(graph.reach, flat)), tuple(after), attrs)
    if gives is None:
        found = SHAPES[kind](flat, attrs) if kind in SHAPES else probed_shapes(definition, node, flat)
        gives = found if isinstance(found, list) else [found]
    results = []
    for port, (dtype, shape) in enumerate(zip(definition.output_dtypes(attrs), gives, strict=True)):
        if dtype is None:
            raise InvalidArgumentError(f"the op {kind!r} is not told the dtype of its result")
        if len(shape) > MAX_RANK:
            raise ResourceExhaustedError(f"a tensor has rank {len(shape)}, which passes the limit of {MAX_RANK}")
        is_followed = dtype in dtypes.INDICES and 0 <= (product(shape) or -1) <= _MAX_ITEMS
        items = result_items(kind, flat, attrs, port) if is_followed else None
        results.append(Tensor(graph, Endpoint(name, port), dtype, shape, items))
    return node, results


def op(kind: str, /, *inputs: Tensor | Sequence[Tensor], **attrs: AttrValue) -> Tensor:
    """Adds a node as `emit` does, and returns its first result."""
    return emit(kind, *inputs, **attrs)[1][0]


def constant(value: object, dtype: DType | None = None) -> Tensor:
    """Makes a constant. Python's numbers become float32 and int32 unless told otherwise."""
    array = np.asarray(value)
    if array.dtype.kind in "SUO":
        array = np.array(value, object)
        if not all(isinstance(x, str | bytes) for x in array.flat):
            raise InvalidArgumentError("a constant holds something that is neither a number nor a string")
        array.flat[:] = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in array.flat]
    else:
        usual = (
            array.dtype if isinstance(value, np.ndarray) else {"f": F32, "i": I32}.get(array.dtype.kind, array.dtype)
        )
        if dtype == STRING and array.size:
            raise InvalidArgumentError("a number stands where a string is needed")
        with np.errstate(all="ignore"):
            array = array.astype(usual if dtype is None else dtype)
    array.flags.writeable = False
    result = op("Const", gives=[array.shape], dtype=array.dtype, value=array)
    is_followed = array.dtype in dtypes.INDICES and array.size <= _MAX_ITEMS
    return replace(result, value=array, items=tuple(array.ravel().tolist()) if is_followed else None)


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def tensor(value: object, dtype: DType | None = None) -> Tensor:
    """Converts a tensor, a constant, or a nested list of both."""
    if isinstance(value, Tensor):
        return value if dtype is None else cast(value, dtype)
    if isinstance(value, list | tuple) and (inner := _tensors_in(value)):
        return op("Pack", [tensor(x, inner[0].dtype if dtype is None else dtype) for x in value], axis=0)
    return constant(value, dtype)


def indices(value: object) -> Tensor:
    return tensor(value, I32)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else op("Cast", x, DstT=dtype).with_mask(x.mask)


def floating(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.INEXACT else cast(x, F32)


def promoted(values: Sequence[object]) -> list[Tensor]:
    """Converts operands to one dtype. As in Keras, a float wins over an integer, and a constant follows the tensors."""
    kinds = {x.dtype for value in values for x in _tensors_in(value)}
    if not kinds:
        return promoted([constant(x) for x in values])
    plain = {np.asarray(x).dtype.kind for x in values if not _tensors_in(x)}
    kinds = (kinds & dtypes.INEXACT) or (
        {F32} if "f" in plain else {I32} if "i" in plain and kinds == {BOOL} else kinds
    )
    if len(kinds) > 1 and dtypes.BF16 in kinds:
        kinds = kinds - {dtypes.BF16} | {F32}
    dtype = next(iter(kinds)) if len(kinds) == 1 else np.result_type(*kinds)
    return [tensor(x, dtype) for x in values]


def binary(kind: str, left: object, right: object) -> Tensor:
    operands = promoted([left, right])
    return op(kind, *(map(floating, operands) if kind == "RealDiv" else operands))


def _strided_slice(x: Tensor, key: Sequence[object]) -> Tensor:
    masks = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
    bounds: list[tuple[object, object, object]] = []
    for index, item in enumerate(key):
        if isinstance(item, slice):
            masks["begin_mask"] |= (item.start is None) << index
            masks["end_mask"] |= (item.stop is None) << index
            bounds.append((item.start or 0, item.stop or 0, 1 if item.step is None else item.step))
        elif item is None or item is Ellipsis:
            masks["new_axis_mask" if item is None else "ellipsis_mask"] |= 1 << index
            bounds.append((0, 0, 1))
        elif isinstance(item, int) or (isinstance(item, Tensor) and not item.rank):
            masks["shrink_axis_mask"] |= 1 << index
            bounds.append((item, item + 1, 1))
        else:
            raise InvalidArgumentError("an index must be an integer, a slice, None or an ellipsis")
    return op("StridedSlice", x, *map(indices, zip(*bounds)), **masks) if key else x
