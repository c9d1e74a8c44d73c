"""A depthwise convolution and the products on either side of it, line by line of the image.

The tensors between them are the widest in a mobile network, and cost more to write and read again than to compute.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tensorkiln.backends.cpu.kernels.chains.links import BY_ROWS, contraction_of, feeds, only_user, operands_of
from tensorkiln.backends.cpu.kernels.depthwise import depthwise_phase, lines_reached
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.kernels.matmul import product_phase
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.contractions import Algorithm
from tensorkiln.hlo.sizes import Dim, hint, product
from tensorkiln.hlo.structure import Group
from tensorkiln.hlo.types import Shape
from tensorkiln.support.target import Target

_MIN_PIXELS = 12  # in a line, so that it fills a product's tiles


def _has_pixels_as_rows(x: Value, image: Shape, target: Target) -> bool:
    """Tells whether `x` is a product with a row for each pixel, and with weights that stay in L2 from line to line."""
    it = contraction_of(x, *BY_ROWS)
    if it is None or hint(image[2]) < _MIN_PIXELS:
        return False
    is_small = hint(it.right.size) * it.dtype.itemsize <= target.l2_bytes // 4
    return is_small and it.batch == 1 and it.rows == product(image[:3])


def chain_around(
    middle: Instruction, computation: Computation, taken: Container[Value], target: Target
) -> list[Instruction]:
    it = contraction_of(middle, Algorithm.DEPTHWISE)
    if it is None or it.window is None:
        return []

    def likely_bytes(shape: Shape) -> int:
        return hint(product(shape)) * it.dtype.itemsize

    image, room = it.left.shape, min(target.l2_bytes // 2, MAX_WINDOW_BYTES * 2 // 3)
    chain = [middle]
    if likely_bytes(image) > target.l2_bytes and lines_reached(it.window) * likely_bytes(image[2:]) <= room:
        chain[:0] = [
            x for x in operands_of(middle) if _has_pixels_as_rows(x, image, target) and feeds(x, middle, computation)
        ]
    after = only_user(middle, computation)
    following = contraction_of(after, *BY_ROWS)
    if after and following and following.window is None and _has_pixels_as_rows(after, it.shape, target):
        is_worth_it = len(chain) > 1 or likely_bytes(it.shape) > target.l2_bytes
        if is_worth_it and likely_bytes(it.shape[2:]) <= room // 2 and feeds(middle, after, computation):
            chain.append(after)
    return [x for x in chain if x not in taken]


def kernel(parameters: Sequence[Value], fusions: Sequence[Group], target: Target) -> Kernel:
    """A task is a line of the result. A thread computes again the lines above its first that the filter reaches."""
    contractions = {x: it for x in fusions if (it := contraction_of(x, *Algorithm))}
    ((middle, it),) = [pair for pair in contractions.items() if pair[1].algorithm is Algorithm.DEPTHWISE]
    before, after = (None if x is middle else x for x in (fusions[0], fusions[-1]))
    (images, rows, columns, _), (_, height, width, _) = it.shape, it.left.shape
    assert it.window
    ring, (top, _), stride = lines_reached(it.window), it.window.padding[0], it.window.strides[0]

    lines: dict[Value, Dim] = {x: images * (height if x is before else rows) for x in fusions}
    phases: dict[Value, Phase] = {middle: depthwise_phase(middle.body, it, target, is_ring=before is not None)}
    phases |= {
        x: product_phase(x.body, contractions[x], target, width if x is before else columns)
        for x in (before, after)
        if x
    }

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        places: dict[Value, k.Pointer] = dict(zip([*parameters, fusions[-1]], buffers))
        for x in fusions[:-1]:
            places[x] = k.thread_array(storage.memory_dtype(x.dtype), x.size // lines[x] * (ring if x is before else 1))

        def compute(x: Instruction, line: k.Number, moved: Value | None = None, slot: k.Operand = 0) -> None:
            """`moved` is given the address that puts this line of it in a slot of its window."""
            pointers = dict(places)
            if moved:
                pointers[moved] += (slot - line) * (moved.size // lines[moved])
            tasks = phases[x].tasks // lines[x]
            phases[x].emit([pointers[y] for y in (*operands_of(x), x)], line * tasks, (line + 1) * tasks)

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

    cycles = sum(phase.cycles for phase in phases.values())
    return Kernel([Phase(images * rows, cycles, emit, it.size, grains=8)])
