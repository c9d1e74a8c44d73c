"""Reads a number from each string."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.cpu.kernels import numerals, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.faults import FaultLog
from tensorkiln.backends.cpu.kernels.scanning import each_string
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import FLOATS, U32, U64
from tensorkiln.hlo.routines.numerals import MAX_SHOWN_BYTES, ParseNumbers
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_NUMBER = 70


@kernel(ParseNumbers)
def parse_numbers(it: ParseNumbers, target: Target) -> Kernel:
    count, dtype = it.operands[0].size, it.number_dtype
    log, word = FaultLog(count, 1), {4: U32, 8: U64}[dtype.itemsize]

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i, string in each_string(buffers[0], begin, end):
            bits, fault = k.Variable(k.constant(0, U64)), k.Variable(1)
            with k.escapable() as fail:
                if dtype in FLOATS:
                    bits.value = numerals.float_bits(string, k.constant(dtype.itemsize).eq(8), fail)
                else:
                    highest = k.constant(np.iinfo(dtype).max, U64)
                    bits.value = numerals.integer_bits(string, highest, dtype.kind == "i", fail)
                fault.value = 0
            buffers[1].cast(word)[i] = k.convert(bits.value, word)
            log.note(buffers, i, fault.value)

    def report(buffers: Sequence[k.Pointer], first: k.Number, words: Sequence[k.Number]) -> None:
        buffers[2][0], buffers[3][0] = -1, 0
        with k.when(words[0].ne(0)):
            string = text.read(buffers[0], first)
            shown = string.part(0, k.minimum(string.length, MAX_SHOWN_BYTES))
            buffers[2][0], buffers[3][0] = first, text.Heap().join(shown)

    return Kernel([Phase(count, _CYCLES_PER_NUMBER * hint(count), emit, count), log.phase(report)], log.scratch_bytes)
