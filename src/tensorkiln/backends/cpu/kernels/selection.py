"""Picks the kernel for an instruction, and compiles each distinct kernel once."""

from __future__ import annotations

import hashlib
from collections import OrderedDict

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import winograd
from tensorkiln.backends.cpu.kernels.chains import Chain, chain_kernel
from tensorkiln.backends.cpu.kernels.depthwise import depthwise_phase
from tensorkiln.backends.cpu.kernels.depthwise_gradient import DepthwiseGradient, depthwise_gradient_phase
from tensorkiln.backends.cpu.kernels.fft import fft_kernel
from tensorkiln.backends.cpu.kernels.kernel import Kernel, NativeKernel
from tensorkiln.backends.cpu.kernels.loop_nest import loop_kernel
from tensorkiln.backends.cpu.kernels.maps import map_kernel
from tensorkiln.backends.cpu.kernels.matmul import product_kernel
from tensorkiln.backends.cpu.kernels.routines import routine_kernel
from tensorkiln.backends.cpu.kernels.sequential import scan_kernel, scatter_kernel
from tensorkiln.backends.cpu.kernels.sorting import sort_kernel, top_k_kernel
from tensorkiln.codegen import storage
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Computation, Instruction
from tensorkiln.hlo.contractions import Algorithm, Contraction, product_in
from tensorkiln.hlo.primitives import Fft, Scan, Scatter, Sort, TopK
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import covering
from tensorkiln.hlo.structure import Fusion, Map
from tensorkiln.hlo.types import TOKEN, tensor_type
from tensorkiln.support import deadlines
from tensorkiln.support.locks import Lock
from tensorkiln.support.target import Target

_MAX_KEPT_KERNELS = 1024


def _choose(it: Instruction, target: Target) -> Kernel:
    match it:
        case Routine():
            return routine_kernel(it, target)
        case Sort():
            return sort_kernel(it, target)
        case TopK():
            return top_k_kernel(it, target)
        case Chain():
            return chain_kernel(it.body, target, kernel_for)
        case Map():
            return map_kernel(it, target, kernel_for)
    assert isinstance(it, Fusion), it
    match product_in(it.body) or it.body.results[0]:
        case Contraction(algorithm=Algorithm.DEPTHWISE) as anchor:
            return Kernel([depthwise_phase(it.body, anchor, target)])
        case Contraction() as anchor:
            return product_kernel(it.body, anchor, target)
        case DepthwiseGradient() as anchor:
            return Kernel([depthwise_gradient_phase(it.body, anchor, target)])
        case winograd.WinogradInput() as anchor:
            return Kernel([winograd.input_phase(it.body, anchor, target)])
        case winograd.WinogradOutput() as anchor:
            return Kernel([winograd.output_phase(it.body, anchor, target)])
        case Scatter() as anchor:
            return scatter_kernel(it.body, anchor, target)
        case Fft() as anchor:
            return fft_kernel(it.body, anchor, target)
        case Scan() as anchor:
            return scan_kernel(it.body, anchor, target)
    return loop_kernel(it.body, target)


_kernels: OrderedDict[tuple[str, Target], NativeKernel] = OrderedDict()
_lock = Lock()


def kernel_for(instruction: Instruction, target: Target) -> NativeKernel:
    deadlines.check()
    # A copy on parameters of its own, which keeps no graph alive and has no name in it.
    it = instruction.with_operands(hlo.parameter(x.type) for x in instruction.operands)
    results = it.unpack()
    digest = hashlib.sha256(to_text(Computation(it.operands, results)).encode()).hexdigest()
    kernel = _kernels.get((digest, target))
    if kernel is None:
        tensors = [tensor for x in (*it.operands, *results) if (tensor := tensor_type(x.type))]
        dtypes = [*(storage.memory_dtype(x.dtype) for x in tensors), U8]
        size = covering(x.size for x in results if x.type != TOKEN)
        kernel = NativeKernel(f"kernel_{digest[:24]}", target, _choose(it, target), dtypes, size)
    with _lock:
        kernel = _kernels[digest, target] = _kernels.pop((digest, target), kernel)
        if len(_kernels) > _MAX_KEPT_KERNELS:
            _kernels.popitem(last=False)
    return kernel
