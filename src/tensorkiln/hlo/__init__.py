"""HLO, the tensor IR. It knows nothing of TensorFlow.

Code that builds HLO needs only the names here. Code that looks into instructions imports their classes from `ir`,
`primitives`, `structure` and `contractions`.
"""

from tensorkiln.hlo.builder import (
    as_value,
    bitcast,
    broadcast,
    call,
    concatenate,
    convert,
    convolution,
    dot,
    dynamic_slice,
    dynamic_update_slice,
    equal,
    fft,
    gather,
    iota,
    list_from_tensor,
    list_get,
    list_length,
    list_new,
    list_resize,
    list_set,
    list_to_tensor,
    not_equal,
    pad,
    reduce,
    reduce_window,
    reshape,
    reverse,
    rng_bit_generator,
    scan,
    scatter,
    select,
    slice,
    sort,
    top_k,
    transpose,
)
from tensorkiln.hlo.composites import (
    clamp,
    expand_dims,
    full,
    full_like,
    index_axis,
    is_finite,
    is_inf,
    is_nan,
    move_axis,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_min,
    reduce_product,
    reduce_sum,
    slice_axis,
    split,
    stack,
    swap_last_axes,
    unstack,
    zeros,
)
from tensorkiln.hlo.elementwise import *  # noqa: F403
from tensorkiln.hlo.evaluator import evaluate
from tensorkiln.hlo.ir import (
    Computation,
    Instruction,
    Operand,
    Origin,
    Value,
    broadcast_shapes,
    broadcast_to,
    constant,
    origin,
    parameter,
    unify,
)
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.tracing import check, cond, for_loop, load, new_ref, scope, store, switch, trace, while_loop
from tensorkiln.hlo.types import Axes, ListType, RefType, Shape, TensorType, Type
