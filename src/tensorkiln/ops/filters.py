"""Each kind of device's op filter, which may decline a node that has a lowering."""

from __future__ import annotations

import re
from collections.abc import Callable

from tensorkiln import flags
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Node

# Says why the device declines the node, or gives None if it takes it.
OpFilter = Callable[[Node], str | None]

_PRNG_OPS = frozenset({"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"})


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
    return None
