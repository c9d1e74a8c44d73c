"""Finds the best path, and lists a decoded path as a sparse tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.ctc.steps import step_count, step_of
from tensorkiln.backends.cpu.kernels.vectors import largest_lane, strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I32, I64, U64
from tensorkiln.hlo.routines.ctc import CtcBestPath, CtcSparsePath
from tensorkiln.hlo.sizes import Dim, hint
from tensorkiln.support.target import Target


def _first_largest(row: k.Pointer, length: Dim, lanes: int) -> k.Number:
    """A NaN in the first place stays the largest, and equals nothing. Any other is passed over."""
    best, place = k.Variable(k.splat(row[0], lanes)), k.Variable(0)
    for start, width, mask in strips(length, lanes):
        values = row.load(start.emit(), width, mask)
        values = k.shuffle(values, values, [lane % width for lane in range(lanes)])
        best.value = k.maximum(values if mask is None else k.select(mask, values, best.value), best.value)
    largest = largest_lane(best.value)
    with k.escapable() as finish:
        for start, width, mask in strips(length, lanes):
            equal = row.load(start.emit(), width, mask).eq(largest)
            with k.when(k.any_lane(equal if mask is None else equal & mask)):
                lane = k.convert(k.trailing_zeros(k.lane_bits(equal)), I64) if width > 1 else 0
                place.value = start.emit() + lane
                finish()
    return place.value


@kernel(CtcBestPath)
def best_path(it: CtcBestPath, target: Target) -> Kernel:
    x = it.operands[0]
    steps, examples, classes = x.shape

    def choose(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        logits, lengths, labels = buffers[:3]
        for step in k.loop(begin, end):
            for example in k.loop(examples):
                with k.when(step < step_count(it, lengths, example)):
                    row = step_of(it, logits, example, step)
                    best = _first_largest(row, classes, 2 * target.vector_bytes // x.dtype.itemsize)
                    labels[example * steps + step] = k.convert(best, I32)

    def shorten(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        logits, lengths, labels, counts, costs = buffers[:5]
        for example in k.loop(begin, end):
            path = labels + example * steps
            count, last, cost = k.Variable(0), k.Variable(-1), k.Variable(k.constant(0, x.dtype))
            for step in k.loop(step_count(it, lengths, example)):
                path[count.value] = label = path[step]
                label = k.convert(label, I64)
                cost.value -= step_of(it, logits, example, step)[label]
                count.value += k.convert(label.ne(it.blank) & label.ne(last.value if it.merges else -1), I64)
                last.value = label
            k.zero_bytes(path + count.value, (steps - count.value) * I32.itemsize)
            counts[example], costs[example] = count.value, cost.value

    rows = steps * examples
    return Kernel(
        [
            Phase(steps, hint(x.size) / 3 + 30 * hint(rows), choose, x.size),
            Phase(examples, 8 * hint(rows), shorten, rows),
        ]
    )


@kernel(CtcSparsePath)
def sparse_path(it: CtcSparsePath, target: Target) -> Kernel:
    paths, examples, steps = it.operands[0].shape

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        labels, counts, path, indices, values, shape = buffers[:6]
        done, longest = k.Variable(0), k.Variable(0)
        for example in k.loop(k.select(k.convert(path[0], U64) < paths, examples, 0)):
            row = path[0] * examples + example
            count = k.minimum(counts[row], steps)
            longest.value = k.maximum(longest.value, count)
            for column in k.loop(k.minimum(count, it.total - done.value)):
                indices[2 * done.value] = k.from_lanes([example, column])
                values[done.value] = k.convert(labels[row * steps + column], I64)
                done.value += 1
        for array, width in ((indices, 2), (values, 1)):
            k.zero_bytes(array + done.value * width, (it.total - done.value) * (width * I64.itemsize))
        shape[0], shape[1] = examples, longest.value

    return Kernel([Phase(1, 3 * hint(it.total), emit, it.total)])
