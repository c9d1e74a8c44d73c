"""Each kind of device's op filter, which may decline a node that has a lowering."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import flags
from tensorkiln.graph.nodes import Node

# Says why the device declines the node, or gives None if it takes it.
OpFilter = Callable[[Node], str | None]

_PRNG_OPS = frozenset({"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"})


def cpu_filter(node: Node) -> str | None:
    return None


def gpu_filter(node: Node) -> str | None:
    if node.op in _PRNG_OPS and not flags.current().tf_enable_prng_ops_gpu:
        return "a GPU does not run this op while --tf_enable_prng_ops_gpu is off"
    return None
