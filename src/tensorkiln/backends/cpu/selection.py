"""Picks the kernel for an instruction, and compiles each distinct kernel once."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln import hlo
from tensorkiln.backends.cpu import epilogue, jit, winograd
from tensorkiln.backends.cpu.abi import address_at
from tensorkiln.backends.cpu.blocks import map_kernel
from tensorkiln.backends.cpu.depthwise import depthwise_kernel
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.llvm_printer import print_module
from tensorkiln.backends.cpu.loop_nest import loop_kernel
from tensorkiln.backends.cpu.matmul import product_kernel
from tensorkiln.backends.cpu.sequential import scan_kernel, scatter_kernel
from tensorkiln.backends.cpu.sorting import sort_kernel, top_k_kernel
from tensorkiln.dtypes import I64, U8, DType
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.hlo.printer import to_text
from tensorkiln.kernels import loops as k
from tensorkiln.kernels import storage
from tensorkiln.target import Target

_MAX_KEPT_KERNELS = 4096


_BY_KIND = {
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
        case Opcode.MAP:
            return map_kernel(it, lambda fusion: _choose(fusion, target))
    if product := epilogue.product_in(it.body):
        return _BY_KIND[product.kind](it.body, target)
    return _BY_ROOT.get(it.body.results[0].opcode, loop_kernel)(it.body, target)


@dataclass(eq=False)
class NativeKernel:
    """A kernel as functions `(buffers**, begin, end)`, one for each phase."""

    name: str
    kernel: Kernel
    dtypes: Sequence[DType]  # of what each buffer points to
    target: Target

    def phase_name(self, number: int) -> str:
        return f"{self.name}_{number}"

    def llvm(self) -> str:
        functions = []
        for number, phase in enumerate(self.kernel.phases):
            with k.function(self.phase_name(number), [k.pointer_to(k.ADDRESS), I64, I64]) as function:
                table, begin, end = function.parameters
                phase.emit([address_at(table, i, dtype) for i, dtype in enumerate(self.dtypes)], begin, end)
            functions.append(function)
        return print_module(functions, self.target)

    @cached_property
    def code(self) -> bytes:
        return jit.object_code(self.llvm(), self.target)


_kernels: OrderedDict[tuple[str, Target], NativeKernel] = OrderedDict()
_lock = threading.Lock()


def kernel_for(instruction: Instruction, target: Target) -> NativeKernel:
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
