"""The GPU's kernels, over the loop-level IR. They are the same for CUDA and OpenCL."""

from __future__ import annotations

from tensorkiln.backends.gpu.kernels.fusions import loop_kernel
from tensorkiln.backends.gpu.kernels.lists import list_kernel
from tensorkiln.backends.gpu.kernels.matmul import product_kernel
from tensorkiln.backends.gpu.kernels.phases import Kernel, Target
from tensorkiln.backends.gpu.kernels.reductions import reduce_kernel
from tensorkiln.backends.gpu.kernels.scan import scan_kernel
from tensorkiln.backends.gpu.kernels.scatter import scatter_kernel
from tensorkiln.backends.gpu.kernels.sorting import sort_kernel
from tensorkiln.codegen.products import has_product
from tensorkiln.hlo import Instruction, Opcode
from tensorkiln.hlo.opcodes import LISTS

_BY_ROOT = {Opcode.SCATTER: scatter_kernel, Opcode.SCAN: scan_kernel}


def kernel_for(it: Instruction, target: Target, writes_variable: bool) -> Kernel:
    if it.opcode in LISTS:
        return list_kernel(it)
    if it.opcode is not Opcode.FUSION:
        return sort_kernel(it)
    if has_product(it.body):
        return product_kernel(it.body, target, writes_variable)
    if reduce := next((x for x in it.body.instructions if x.opcode is Opcode.REDUCE), None):
        return reduce_kernel(it.body, reduce, target)
    return _BY_ROOT.get(it.body.results[0].opcode, loop_kernel)(it.body, target)
