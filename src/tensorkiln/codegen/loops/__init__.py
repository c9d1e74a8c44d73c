"""The loop-level IR and its builder. Kernels import it as `k`.

Python code that runs inside `k.function` appends statements to that function:

    with k.function("scale", [k.pointer_to(F32), I64]) as scale:
        data, count = scale.parameters
        for i in k.loop(count):
            data.store(8 * i, data.load(8 * i, lanes=8) * 2)
"""

from tensorkiln.codegen.loops.control import (
    NumberVariable,
    Variable,
    call,
    escapable,
    forever,
    function,
    function_address,
    interleave,
    leave_if,
    loop,
    once_per_block,
    otherwise,
    return_,
    when,
)
from tensorkiln.codegen.loops.ir import ADDRESS, VOID, Function, Kind, Op, Statement, pointer_to
from tensorkiln.codegen.loops.sizes import divide_by_size, open_sizes, saturated, size_table
from tensorkiln.codegen.loops.system import cpuid, format_text, global_words, saved_registers, static_bytes, text
from tensorkiln.codegen.loops.thread_memory import thread_array, thread_memory
from tensorkiln.codegen.loops.values import (
    Number,
    Operand,
    Pointer,
    absolute,
    any_lane,
    as_number,
    bitcast,
    ceil,
    concatenate,
    constant,
    convert,
    copy_bytes,
    floor,
    flush_denormals,
    fma,
    from_half,
    from_lanes,
    keep_order,
    lane_bits,
    lane_ids,
    maximum,
    minimum,
    multiply_pairs,
    null,
    popcount,
    restore_float_mode,
    round_even,
    select,
    shuffle,
    spin_hint,
    splat,
    sqrt,
    stack_array,
    trailing_zeros,
    transpose,
    zero_bytes,
)
