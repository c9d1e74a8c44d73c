"""A depthwise convolution and the products on either side of it, line by line of the image.

The tensors between them are the widest in a mobile network, and cost more to write and read again than to compute.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tensorkiln.backends.cpu.kernels.chains.links import TILED, arithmetic_of, feeds, kind_of, only_user, operands_of
from tensorkiln.backends.cpu.kernels.depthwise import depthwise_kernel, lines_reached
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.kernels.matmul import product_kernel
from tensorkiln.backends.cpu.kernels.products import as_product
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.support.target import Target

_MIN_PIXELS = 12  # in a line, so that it fills a product's tiles


def _has_pixels_as_rows(x: Value, image: Value, target: Target) -> bool:
    """Whether `x` is a product with a row for each pixel, and with weights that stay in L2 from line to line."""
    if kind_of(x) not in TILED or image.shape[2] < _MIN_PIXELS:
        return False
    product = as_product(arithmetic_of(x))
    is_small = product.right.type.nbytes <= target.l2_bytes // 4
    return is_small and product.batch == 1 and product.rows == image.size // image.shape[3]


def _line_bytes(image: Value) -> int:
    return image.shape[2] * image.shape[3] * image.dtype.itemsize


def chain_around(
    middle: Instruction, computation: Computation, taken: Container[Value], target: Target
) -> list[Instruction]:
    if kind_of(middle) != "depthwise":
        return []
    it = arithmetic_of(middle)
    image, room = it.operands[0], min(target.l2_bytes // 2, MAX_WINDOW_BYTES * 2 // 3)
    chain, ring_bytes = [middle], lines_reached(it) * _line_bytes(image)
    if image.type.nbytes > target.l2_bytes and ring_bytes <= room:
        chain[:0] = [
            x for x in operands_of(middle) if _has_pixels_as_rows(x, image, target) and feeds(x, middle, computation)
        ]
    after = only_user(middle, computation)
    if after and _has_pixels_as_rows(after, it, target) and arithmetic_of(after).opcode is Opcode.DOT:
        is_worth_it = len(chain) > 1 or it.type.nbytes > target.l2_bytes
        if is_worth_it and _line_bytes(it) <= room // 2 and feeds(middle, after, computation):
            chain.append(after)
    return [x for x in chain if x not in taken]


def kernel(parameters: Sequence[Value], fusions: Sequence[Instruction], target: Target) -> Kernel:
    """A task is a line of the result. A thread computes again the lines above its first that the filter reaches."""
    (middle,) = [x for x in fusions if kind_of(x) == "depthwise"]
    before, after = (None if x is middle else x for x in (fusions[0], fusions[-1]))
    it = arithmetic_of(middle)
    (images, rows, columns, _), (_, height, width, _) = it.shape, it.operands[0].shape
    ring, (top, _), stride = lines_reached(it), it.padding[0], it.strides[0]

    lines = {x: images * (height if x is before else rows) for x in fusions}
    kernels = {x: product_kernel(x.body, target, width if x is before else columns) for x in (before, after) if x}
    kernels[middle] = depthwise_kernel(middle.body, target, is_ring=before is not None)

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        places: dict[Value, k.Pointer] = dict(zip([*parameters, fusions[-1]], buffers))
        for x in fusions[:-1]:
            places[x] = k.thread_array(storage.memory_dtype(x.dtype), x.size // lines[x] * (ring if x is before else 1))

        def compute(x: Instruction, line: k.Number, moved: Value | None = None, slot: k.Operand = 0) -> None:
            """`moved` is given the address that puts this line of it in a slot of its window."""
            pointers = dict(places)
            if moved:
                pointers[moved] += (slot - line) * (moved.size // lines[moved])
            (phase,) = kernels[x].phases
            tasks = phase.tasks // lines[x]
            phase.emit([pointers[y] for y in (*operands_of(x), x)], line * tasks, (line + 1) * tasks)

        done = k.Variable(0)  # the lines of `before` from here on are still to come
        for line in k.loop(begin, end):
            if before:
                image, first = line // rows * height, line % rows * stride - top
                last = image + k.minimum(first + ring, height)
                for source in k.loop(k.maximum(done.value, image + k.maximum(first, 0)), last):
                    compute(before, source, before, (source - image) % ring)
                done.value = k.maximum(done.value, last)
            compute(middle, line, middle if after else None)
            if after:
                compute(after, line, middle)

    cycles = sum(phase.cycles for kernel in kernels.values() for phase in kernel.phases)
    return Kernel([Phase(images * rows, cycles, emit, grains=8)])
