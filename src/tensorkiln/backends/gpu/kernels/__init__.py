"""The GPU's kernels, over the loop-level IR. They are the same for CUDA and OpenCL."""

from __future__ import annotations

from tensorkiln.backends.gpu.kernels.fusions import loop_kernel
from tensorkiln.backends.gpu.kernels.lists import list_kernel
from tensorkiln.backends.gpu.kernels.matmul import product_kernel
from tensorkiln.backends.gpu.kernels.phases import Capabilities, Kernel
from tensorkiln.backends.gpu.kernels.reductions import reduce_kernel
from tensorkiln.backends.gpu.kernels.scan import scan_kernel
from tensorkiln.backends.gpu.kernels.scatter import scatter_kernel
from tensorkiln.backends.gpu.kernels.sorting import sort_kernel
from tensorkiln.hlo import Instruction
from tensorkiln.hlo.contractions import Contraction, product_in
from tensorkiln.hlo.primitives import Reduce, Scan, Scatter, Sort, TopK
from tensorkiln.hlo.structure import Fusion, ListOperation


def kernel_for(it: Instruction, capabilities: Capabilities, writes_variable: bool) -> Kernel:
    if isinstance(it, ListOperation):
        return list_kernel(it)
    if isinstance(it, Sort | TopK):
        return sort_kernel(it)
    assert isinstance(it, Fusion), it
    body, root = it.body, it.body.results[0]
    if isinstance(product := product_in(body), Contraction):
        return product_kernel(body, product, capabilities, writes_variable)
    if reduce := next((x for x in body.instructions if isinstance(x, Reduce)), None):
        return reduce_kernel(body, reduce, capabilities)
    if isinstance(root, Scatter):
        return scatter_kernel(body, root, capabilities)
    return scan_kernel(body, root, capabilities) if isinstance(root, Scan) else loop_kernel(body, capabilities)
