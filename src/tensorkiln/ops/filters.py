"""Each kind of device's op filter, which may decline a node that has a lowering."""

from __future__ import annotations

import re
from collections.abc import Callable

from tensorkiln import flags, ops
from tensorkiln.dtypes import STRING
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node, callees_of

# Says why the device declines the node, or gives None if it takes it.
OpFilter = Callable[[Node], str | None]

_PRNG_OPS = frozenset({"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"})
# These compile with constant strings, which are only ever the text of an error.
_STRING_CARRIERS = frozenset({"Assert", "Const", "Identity", "IdentityN"})


def filter_of(device: str) -> OpFilter:
    """Returns a device's filter, for which neither the device nor its driver need be there."""
    if not re.fullmatch(r"cpu|(cuda|opencl)(:[0-9]+)?", device):
        raise InvalidArgumentError(f"device is {device!r}, but must be cpu, cuda, cuda:N, opencl or opencl:N")
    return cpu_filter if device == "cpu" else gpu_filter


def cpu_filter(node: Node) -> str | None:
    return None


def gpu_filter(node: Node) -> str | None:
    if node.op in _PRNG_OPS and not flags.current().tf_enable_prng_ops_gpu:
        return "a GPU does not run this op while --tf_enable_prng_ops_gpu is off"
    definition = ops.lookup(node.op)
    if definition is None or node.op in _STRING_CARRIERS or callees_of(node):
        return None
    if definition.cpu_only:
        return "its op runs only on the host"
    arguments = (x for x in (*definition.inputs, *definition.outputs) if not x.is_ref)
    return "it works on strings" if any(STRING in x.dtypes(node.attrs) for x in arguments) else None
