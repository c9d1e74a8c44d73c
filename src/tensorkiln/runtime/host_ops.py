"""The Python functions behind custom ops and behind a program's host calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError, UnknownError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import ASSUMED_OUTPUT, Callee, Node
from tensorkiln.hlo.host_calls import HostFunction
from tensorkiln.ops.resources import Resources
from tensorkiln.support.records import dataclass

CustomOp = Callable[..., object]


@dataclass(frozen=True)
class _Context:
    """A `HostContext` that cannot call functions, as no op with a shape rule does."""

    node: Node
    resources: Resources
    assets: Assets


@dataclass(frozen=True)
class ModelHostOps:
    """What the programs of one model may call."""

    resources: Resources
    assets: Assets
    custom_ops: Mapping[str, CustomOp]

    def function(self, node: Node, ports: Sequence[int]) -> HostFunction:
        """Makes the function that gives the node's outputs at `ports`."""
        run = custom_function(node, self.custom_ops[node.op]) if node.op in self.custom_ops else self._builtin(node)

        def picked(inputs: list[Array]) -> list[Array]:
            results = run(inputs)
            if ports and ports[-1] >= len(results):
                raise InvalidArgumentError(f"has {len(results)} outputs, but output {ports[-1]} is used")
            return [results[port] for port in ports]

        return picked

    def _builtin(self, node: Node) -> HostFunction:
        definition, context = ops.definition(node.op), _Context(node, self.resources, self.assets)
        kernel, gives = definition.host, definition.output_dtypes(node.attrs)
        assert kernel

        def run(inputs: list[Array]) -> list[Array]:
            results = zip(definition.invoke(kernel, node, inputs, context), gives)
            # NumPy makes a scalar of a result of rank 0.
            return [x if isinstance(x, np.ndarray) else np.asarray(x, dtype) for x, dtype in results]

        return run


def custom_function(node: Node, function: CustomOp) -> HostFunction:
    attrs = {name: _plain(value) for name, value in node.attrs.items() if not name.startswith("_")}
    # An attribute gives the length of any list of outputs, as a number or as a list of dtypes.
    list_lengths = {1, *(len(x) if isinstance(x, list) else x for x in attrs.values() if type(x) in (int, list))}

    def run(inputs: list[Array]) -> list[Array]:
        arrays = list(map(_read_only, inputs))
        try:
            results = function(*arrays, **attrs)
        except OpError:
            raise
        except Exception as error:
            raise UnknownError(f"the custom op raised {type(error).__name__}: {error}") from error
        if not isinstance(results, tuple | list):
            raise InvalidArgumentError(f"the custom op must return a tuple, but returned {type(results).__name__}")
        if ASSUMED_OUTPUT in node.attrs and len(results) not in list_lengths:
            raise UnimplementedError(
                f"the file does not say which of the {len(results)} results is {node.attrs[ASSUMED_OUTPUT]!r}",
                hint="load a SavedModel or a .meta file, which describes its ops",
            )
        return list(map(_custom_result, results))

    return run


def _plain(attribute: object) -> object:
    if isinstance(attribute, list):
        return list(map(_plain, attribute))
    if isinstance(attribute, Callee):
        attribute = attribute.name
    return attribute.encode(errors="surrogateescape") if isinstance(attribute, str) else attribute


def _read_only(x: object) -> Array:
    if not isinstance(x, np.ndarray):
        raise InvalidArgumentError("a custom op cannot take a resource, a list or an optional")
    view = x.view()
    view.flags.writeable = False
    return view


def _custom_result(result: object) -> Array:
    """Checks a result and copies it, since the function may use its buffer again."""
    try:
        array = np.asarray(result)
    except ValueError as error:
        raise InvalidArgumentError(f"the custom op returned something that is no array: {error}") from None
    if array.dtype.kind in "OSU":
        items = [x.encode() if isinstance(x, str) else x for x in np.array(result, object).flat]
        if all(isinstance(x, bytes) for x in items):
            return np.array(items, object).reshape(array.shape)
    elif (dtype := array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype) in dtypes.PLAIN:
        return np.array(array, dtype, order="C")
    raise InvalidArgumentError(f"the custom op returned {array.dtype} values, which are neither numbers nor strings")
