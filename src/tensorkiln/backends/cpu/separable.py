"""Runs a depthwise convolution and the products on either side of it line by line of the image.

The tensors between them are the widest in a mobile network, and cost more to write and read again than to compute.
Here each is only a few lines, which stay in the cache. The pass makes such a chain one `call`, which the kernel runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.depthwise import depthwise_kernel, lines_reached
from tensorkiln.backends.cpu.kernel import MAX_STACK_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.matmul import product_kernel
from tensorkiln.backends.cpu.products import as_product
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.kernels import loops as k
from tensorkiln.kernels import storage
from tensorkiln.kernels.products import has_product, product_in
from tensorkiln.target import Target

_MIN_PIXELS = 12  # in a line, so that it fills a product's tiles


def _kind(x: Value) -> str | None:
    is_product = x.opcode is Opcode.FUSION and isinstance(x.type, TensorType) and has_product(x.body)
    return product_in(x.body).kind if is_product else None


def _arithmetic(fusion: Instruction) -> Instruction:
    return product_in(fusion.body).body.results[0]


def _only_user(x: Value, computation: Computation) -> Instruction | None:
    """What reads `x`, under any reshapes, if that is all the use it has."""
    users = computation.users[x]
    if x in computation.results or len(users) != 1:
        return None
    (user,) = users
    if user.operands.count(x) > 1:
        return None
    return _only_user(user, computation) if user.opcode is Opcode.RESHAPE else user


def _feeds(x: Value, fusion: Instruction, computation: Computation) -> bool:
    """Whether `x`, as it lies in memory, is the left side of the fusion's product and nothing else."""
    if _only_user(x, computation) is not fusion:
        return False
    product, parameter = product_in(fusion.body), fusion.body.parameters[_operands(fusion).index(x)]
    return (
        _only_user(parameter, fusion.body) is product
        and without_reshapes(product.operands[0]) is parameter
        and without_reshapes(_arithmetic(fusion).operands[0]) is product.body.parameters[0]
    )


def _operands(x: Instruction) -> list[Value]:
    return [without_reshapes(operand) for operand in x.operands]


def _has_pixels_as_rows(x: Value, image: Value, target: Target) -> bool:
    """Whether `x` is a product with a row for each pixel, and with weights that stay in L2 from line to line."""
    if _kind(x) not in ("packed", "direct", "narrow") or image.shape[2] < _MIN_PIXELS:
        return False
    product = as_product(_arithmetic(x))
    is_small = product.right.type.nbytes <= target.l2_bytes // 4
    return is_small and product.batch == 1 and product.rows == image.size // image.shape[3]


def _line_bytes(image: Value) -> int:
    return image.shape[2] * image.shape[3] * image.dtype.itemsize


def _chain(middle: Instruction, computation: Computation, target: Target) -> list[Instruction]:
    it = _arithmetic(middle)
    image, room = it.operands[0], min(target.l2_bytes, MAX_STACK_BYTES) // 2
    chain, ring_bytes = [middle], lines_reached(it) * _line_bytes(image)
    if image.type.nbytes > target.l2_bytes and ring_bytes <= room:
        chain[:0] = [
            x for x in _operands(middle) if _has_pixels_as_rows(x, image, target) and _feeds(x, middle, computation)
        ]
    after = _only_user(middle, computation)
    if after and _has_pixels_as_rows(after, it, target) and _arithmetic(after).opcode is Opcode.DOT:
        is_worth_it = len(chain) > 1 or it.type.nbytes > target.l2_bytes
        if is_worth_it and _line_bytes(it) <= room // 2 and _feeds(middle, after, computation):
            chain.append(after)
    return chain


def _join(members: Sequence[Instruction], outputs: Sequence[Instruction], new: Mapping[Value, Value]) -> Instruction:
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}
    for x in members:
        sources = [inner.get(y) or inputs.setdefault(y, hlo.parameter(y.type)) for y in _operands(x)]
        inner[x] = x.replace([hlo.reshape(source, y.shape) for source, y in zip(sources, x.operands)])
    return Instruction(Opcode.CALL, [new[x] for x in inputs], body=Computation(inputs.values(), [inner[members[-1]]]))


def join_separable(entry: Computation, target: Target) -> Computation:
    @in_every_region
    def join_in(computation: Computation) -> Computation:
        chains, taken = [], set[Instruction]()
        for x in computation.instructions:
            if _kind(x) == "depthwise":
                chain = [member for member in _chain(x, computation, target) if member not in taken]
                if len(chain) > 1:
                    chains.append(chain)
                    taken.update(chain)
        return replace_groups(computation, chains, _join)

    return join_in(entry)


def separable_kernel(body: Computation, target: Target) -> Kernel:
    """A task is a line of the result. A thread computes again the lines above its first that the filter reaches."""
    fusions = [x for x in body.instructions if x.opcode is Opcode.FUSION]
    (middle,) = [x for x in fusions if _kind(x) == "depthwise"]
    before, after = (None if x is middle else x for x in (fusions[0], fusions[-1]))
    it = _arithmetic(middle)
    (images, rows, columns, _), (_, height, width, _) = it.shape, it.operands[0].shape
    ring, (top, _), stride = lines_reached(it), it.padding[0], it.strides[0]

    lines = {x: images * (height if x is before else rows) for x in fusions}
    kernels = {x: product_kernel(x.body, target, width if x is before else columns) for x in (before, after) if x}
    kernels[middle] = depthwise_kernel(middle.body, target, is_ring=before is not None)

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        places: dict[Value, k.Pointer] = dict(zip([*body.parameters, fusions[-1]], buffers))
        for x in fusions[:-1]:
            places[x] = k.stack_array(storage.memory_dtype(x.dtype), x.size // lines[x] * (ring if x is before else 1))

        def compute(x: Instruction, line: k.Number, moved: Value | None = None, slot: k.Operand = 0) -> None:
            """The kernels see whole tensors, so `moved` is given the address that puts this line in its slot."""
            pointers = dict(places)
            if moved:
                pointers[moved] += (slot - line) * (moved.size // lines[moved])
            (phase,) = kernels[x].phases
            tasks = phase.tasks // lines[x]
            phase.emit([pointers[y] for y in (*_operands(x), x)], line * tasks, (line + 1) * tasks)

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
