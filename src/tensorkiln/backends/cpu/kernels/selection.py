"""Picks the kernel for an instruction, and compiles each distinct kernel once."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import winograd
from tensorkiln.backends.cpu.kernels.blocks import map_kernel
from tensorkiln.backends.cpu.kernels.chains import chain_kernel
from tensorkiln.backends.cpu.kernels.depthwise import depthwise_kernel
from tensorkiln.backends.cpu.kernels.kernel import Kernel, NativeKernel
from tensorkiln.backends.cpu.kernels.loop_nest import loop_kernel
from tensorkiln.backends.cpu.kernels.matmul import product_kernel
from tensorkiln.backends.cpu.kernels.sequential import scan_kernel, scatter_kernel
from tensorkiln.backends.cpu.kernels.sorting import sort_kernel, top_k_kernel
from tensorkiln.codegen import storage
from tensorkiln.codegen.products import has_product, product_in
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.hlo.printer import to_text
from tensorkiln.support import deadlines
from tensorkiln.support.locks import Lock
from tensorkiln.support.target import Target

_MAX_KEPT_KERNELS = 1024


_BY_KIND: dict[str, Callable[[Computation, Target], Kernel]] = {
    "direct": product_kernel,
    "packed": product_kernel,
    "narrow": product_kernel,
    "depthwise": depthwise_kernel,
    "winograd-input": winograd.input_kernel,
    "winograd-output": winograd.output_kernel,
}
_BY_ROOT = {Opcode.SCATTER: scatter_kernel, Opcode.SCAN: scan_kernel}


def _choose(it: Instruction, target: Target) -> Kernel:
    match it.opcode:
        case Opcode.SORT:
            return sort_kernel(it, target)
        case Opcode.TOP_K:
            return top_k_kernel(it, target)
        case Opcode.CALL:
            return chain_kernel(it.body, target, kernel_for)
        case Opcode.MAP:
            return map_kernel(it, target, kernel_for)
    if has_product(it.body):
        return _BY_KIND[product_in(it.body).kind](it.body, target)
    return _BY_ROOT.get(it.body.results[0].opcode, loop_kernel)(it.body, target)


_kernels: OrderedDict[tuple[str, Target], NativeKernel] = OrderedDict()
_lock = Lock()


def kernel_for(instruction: Instruction, target: Target) -> NativeKernel:
    deadlines.check()
    # A copy on parameters of its own, which keeps no graph alive and has no name in it.
    it = instruction.replace(hlo.parameter(x.type) for x in instruction.operands)
    digest = hashlib.sha256(to_text(Computation(it.operands, it.unpack())).encode()).hexdigest()
    with _lock:
        kernel = _kernels.pop((digest, target), None)
        if kernel is None:
            dtypes = [*(storage.memory_dtype(x.dtype) for x in (*it.operands, *it.unpack())), U8]
            kernel = NativeKernel(f"kernel_{digest[:24]}", _choose(it, target), dtypes, target)
        _kernels[digest, target] = kernel
        if len(_kernels) > _MAX_KEPT_KERNELS:
            _kernels.popitem(last=False)
    return kernel
