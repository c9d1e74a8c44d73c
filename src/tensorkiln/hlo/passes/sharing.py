"""Keeps a wide or unrolled graph from needing a kernel for each of its parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I64, Array, DType
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Constant
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.cse import attribute_key
from tensorkiln.hlo.passes.rewriting import Rebuilder, Replacement, rebuild
from tensorkiln.hlo.primitives import Concatenate, Slice
from tensorkiln.hlo.sizes import Dim, fixed_factor, is_fixed
from tensorkiln.hlo.structure import Fusion

# A concatenate's kernel has a loop for each piece.
_MAX_PIECES = 48
# Fewer fusions than this are each compiled for their own constants.
_MIN_VARIANTS = 16


def _offset(start: Dim) -> Value:
    """Keeps an open offset's fixed factor apart, so that `share_fusions` sees a scalar constant."""
    factor = fixed_factor(start)
    return hlo.constant(start, I64) if is_fixed(start) or factor == 1 else hlo.constant(start // factor, I64) * factor


@in_every_region
def split_wide_concatenates(computation: Computation) -> Computation:
    """Each piece is written in place by an update, and those differ only in their offsets."""

    def visit(it: Instruction) -> Replacement:
        if not isinstance(it, Concatenate) or len(it.operands) <= _MAX_PIECES:
            return None
        whole, zero = hlo.zeros(it.shape, it.dtype), hlo.constant(0, I64)
        start: Dim = 0
        for piece in it.operands:
            starts = [_offset(start) if axis == it.axis else zero for axis in range(it.rank)]
            whole = hlo.dynamic_update_slice(whole, piece, starts)
            start += piece.shape[it.axis]
        return whole

    return rebuild(computation, visit)


def _numbers_of(x: Instruction) -> list[Array] | None:
    """The scalars that `x` has built in, if it could as well read them."""
    if isinstance(x, Constant) and not x.shape:
        return [x.value]
    if isinstance(x, Slice) and set(x.steps) == {1} and is_fixed(*x.starts):
        return [np.array(start, I64) for start in x.starts]
    return None


def _form_and_numbers(body: Computation) -> tuple[Hashable, list[Array]]:
    position = {x: i for i, x in enumerate(body.instructions)}
    form: list[Hashable] = [*map(position.get, body.results)]
    numbers: list[Array] = []
    for x in body.instructions:
        own = _numbers_of(x)
        attrs = tuple(map(attribute_key, x.attributes.values())) if own is None else None
        form.append((x.opcode, x.type, attrs, *map(position.get, x.operands)))
        numbers += own or ()
    return tuple(form), numbers


def _generalized(body: Computation, tables: dict[DType, list[int]]) -> Computation:
    """`body` with a parameter for each table, from which it reads the numbers at the table's places."""
    parameters = [hlo.parameter(hlo.TensorType(dtype, (len(places),))) for dtype, places in tables.items()]
    read = {
        place: hlo.reshape(hlo.slice_axis(table, 0, i, i + 1), ())
        for table, places in zip(parameters, tables.values())
        for i, place in enumerate(places)
    }
    rebuilder, first = Rebuilder(), 0
    for x in body.instructions:
        rebuilder.add(x)
        own = dict(enumerate(_numbers_of(x) or (), first))
        first += len(own)
        if not read.keys().isdisjoint(own):
            scalars = [read.get(place) or hlo.constant(number) for place, number in own.items()]
            is_slice = isinstance(x, Slice)
            rebuilder.set(
                x, hlo.dynamic_slice(rebuilder.values[x.operands[0]], scalars, x.shape) if is_slice else scalars
            )
    return Computation([*body.parameters, *parameters], [rebuilder.values[x] for x in body.results])


def _shared(variants: dict[Computation, list[Array]]) -> dict[Computation, tuple[Computation, Sequence[Value]]]:
    """For each body of one form, the body that they can share and its further operands."""
    rows = {tuple(number.tobytes() for number in numbers) for numbers in variants.values()}
    if len(rows) < _MIN_VARIANTS:
        return {}
    example, numbers = next(iter(variants.items()))
    tables: defaultdict[DType, list[int]] = defaultdict(list)
    for place, column in enumerate(zip(*rows)):
        if len(set(column)) > 1:
            tables[numbers[place].dtype].append(place)
    general = _generalized(example, tables)
    return {
        body: (general, [hlo.constant(np.array([own[place] for place in places])) for places in tables.values()])
        for body, own in variants.items()
    }


@in_every_region
def share_fusions(computation: Computation) -> Computation:
    """Many fusions that differ only in scalar constants and in where slices start get one body, so one kernel."""
    bodies = [x.body for x in computation.instructions if isinstance(x, Fusion)]
    if len(bodies) < _MIN_VARIANTS:
        return computation
    by_form: defaultdict[Hashable, dict[Computation, list[Array]]] = defaultdict(dict)
    for body in bodies:
        form, numbers = _form_and_numbers(body)
        by_form[form][body] = numbers
    shared = {body: new for variants in by_form.values() for body, new in _shared(variants).items()}

    def visit(it: Instruction) -> Replacement:
        if not isinstance(it, Fusion) or it.body not in shared:
            return None
        body, tables = shared[it.body]
        return replace(it, operands=(*it.operands, *tables), body=body)

    return rebuild(computation, visit)
