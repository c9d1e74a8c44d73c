"""Decides what runs on a GPU and what stays on the host."""

from __future__ import annotations

from tensorkiln import dtypes, ops
from tensorkiln.backends.base import Backend
from tensorkiln.backends.device_arrays import belongs_on_device
from tensorkiln.bridge.lowered import Lowered
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.ops.filters import OpFilter, cpu_filter, filter_of, gpu_filter

_NEEDING_F64 = {dtypes.F64, dtypes.C128}


def open_device(device: str, memory_limit: int | None) -> tuple[Backend | None, OpFilter]:
    """Gives a device's backend, unless it is the CPU, and its filter. May raise UnavailableError."""
    if filter_of(device) is cpu_filter:
        return None, cpu_filter
    from tensorkiln.backends.gpu import GpuBackend, open_driver

    kind, _, number = device.partition(":")
    backend = GpuBackend(open_driver(kind, int(number or 0)), memory_limit)
    return backend, gpu_filter if backend.has_f64 else _filter_without_f64


def _filter_without_f64(node: Node) -> str | None:
    definition = ops.lookup(node.op)
    types = [*definition.input_dtypes(node.attrs), *definition.output_dtypes(node.attrs)] if definition else []
    lacking = next((dtype for dtype in types if dtype is not None and dtype in _NEEDING_F64), None)
    return gpu_filter(node) if lacking is None else f"the device has no {dtypes.name(lacking)}"


def only_steers(lowered: Lowered) -> bool:
    """Tells whether a lone op or a cluster works only on counters, predicates and shapes, which the host needs."""
    if lowered.guards.variables or lowered.has_xla_op:
        return False
    return not any(isinstance(x.type, TensorType) and belongs_on_device(x.type) for x in lowered.computation.walk())


def kept_results(computation: Computation) -> list[int]:
    """Finds the results of a lone op or a cluster that stay on the device."""
    types = (x.type for x in computation.results)
    return [at for at, type in enumerate(types) if not isinstance(type, TensorType) or belongs_on_device(type)]
