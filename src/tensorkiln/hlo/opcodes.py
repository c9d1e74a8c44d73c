"""The primitives of HLO.

Every primitive without a token is total: it cannot fail or touch memory out of bounds, whatever its operands
hold. Errors come only from `check`. The evaluator is the definition of what is not said here.
"""

from __future__ import annotations

from enum import Enum, auto


class Opcode(Enum):
    # Leaves.
    PARAMETER = auto()  # type; weight=True promises that it seldom changes between calls
    CONSTANT = auto()  # value
    IOTA = auto()  # type, axis
    SIZES = auto()  # value: an s64 constant that holds open sizes; it is gone before anything runs

    # Elementwise. Operands have one shape and one dtype. f16 and bf16 are computed in f32 and rounded.
    # Each rounds its own result: ops rely on a multiply and an add never becoming an FMA.
    ABS = auto()
    NEGATE = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()  # halves go to even
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOGISTIC = auto()
    TANH = auto()
    ERF = auto()
    ERFC = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    NOT = auto()
    POPCOUNT = auto()
    REAL = auto()
    IMAG = auto()
    CONVERT = auto()  # to; a float becomes an integer by truncating and saturating, and NaN becomes 0
    BITCAST = auto()  # to, of the same size
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # integers truncate; x / 0 is 0, and the lowest value over -1 wraps
    REMAINDER = auto()  # with the dividend's sign; for integers x % 0 is 0
    POWER = auto()
    ATAN2 = auto()
    MAXIMUM = auto()  # NaN wins; which of two zeros of opposite sign is returned is not defined
    MINIMUM = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()  # the count is taken modulo the width
    SHIFT_RIGHT = auto()  # arithmetic for signed types, logical for unsigned ones
    COMPLEX = auto()
    COMPARE = auto()  # direction: eq, ne, lt, le, gt or ge
    SELECT = auto()

    # Data movement.
    BROADCAST = auto()  # sizes, axes: where the operand's axes go, in increasing order
    RESHAPE = auto()  # sizes
    TRANSPOSE = auto()  # permutation
    SLICE = auto()  # starts, stops, steps
    CONCATENATE = auto()  # axis
    PAD = auto()  # (x, fill); low, high, interior; a negative edge crops
    REVERSE = auto()  # axes
    DYNAMIC_SLICE = auto()  # (x, *starts); sizes; starts are clamped
    DYNAMIC_UPDATE_SLICE = auto()  # (x, update, *starts); starts are clamped
    GATHER = auto()  # (x, *indices); axis: the first of the indexed axes; indices are clamped
    SCATTER = auto()  # (x, updates, *indices); combiner; in index order, dropping what is out of range

    # Many elements to one. A reducer takes the accumulators, then the elements.
    DOT = auto()  # [..., m, k] times [..., k, n]
    CONVOLUTION = auto()  # channels last; strides, padding, dilation, input_dilation, groups
    REDUCE = auto()  # (*xs, *identities); axes, reducer, which must be associative and commutative
    REDUCE_WINDOW = auto()  # (*xs, *identities); window, strides, padding, dilation, reducer
    SCAN = auto()  # inclusive; axis, reverse, reducer
    SORT = auto()  # along the last axis, always stable; comparator
    TOP_K = auto()  # k; along the last axis, lower index first among ties, NaN above all else
    RNG_BIT_GENERATOR = auto()  # (state); algorithm, type -> (state, bits)

    # Structure.
    GET = auto()  # index
    CALL = auto()  # body, which has no effects
    FUSION = auto()  # body, which becomes one kernel; kind, if a backend has chosen a special one
    # body, mapped, rows, height: the mapped operands and the flat results are `rows` equal parts, and the body runs on
    # `height` of those at a time. The last block overlaps the one before if they do not come out even.
    MAP = auto()
    WHILE = auto()  # (token, *state, *captures); condition, body -> (token, *state)
    CONDITIONAL = auto()  # (token, index, *captures); branches -> (token, *results); a bad index takes the last

    # Effects.
    TOKEN = auto()  # the start of a computation's effects
    CHECK = auto()  # (token, holds, *scalars); error, message: the text around the scalars
    NEW_REF = auto()  # (token, value) -> (token, ref)
    LOAD = auto()  # (token, ref): what the ref holds at that token
    STORE = auto()  # (token, ref, value)

    # Lists. Lengths and indices are s32 scalars, and a negative length counts as 0.
    LIST_NEW = auto()  # (length); element; filled with zeros
    LIST_FROM_TENSOR = auto()
    LIST_TO_TENSOR = auto()  # length; cut or filled with zeros to that length
    LIST_LENGTH = auto()
    LIST_GET = auto()  # (list, index); zeros if out of range
    LIST_SET = auto()  # (list, index, value); dropped if out of range
    LIST_RESIZE = auto()  # (list, length); new elements are zeros

    # Members are singletons, and Enum's own hash is a slow Python function.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


# A float sum's error grows with the terms that one total takes in a row, so a longer sum is taken in blocks.
SUM_BLOCK = 384


def _between(first: Opcode, last: Opcode) -> frozenset[Opcode]:
    return frozenset(opcode for opcode in Opcode if first.value <= opcode.value <= last.value)


ELEMENTWISE = _between(Opcode.ABS, Opcode.SELECT)
TRANSCENDENTAL = _between(Opcode.EXP, Opcode.TAN) | {Opcode.POWER, Opcode.ATAN2}
# Each only looks at its operand differently.
VIEWS = frozenset({Opcode.BROADCAST, Opcode.RESHAPE, Opcode.TRANSPOSE, Opcode.SLICE, Opcode.REVERSE})
LISTS = _between(Opcode.LIST_NEW, Opcode.LIST_RESIZE)
CONTROL_FLOW = frozenset({Opcode.WHILE, Opcode.CONDITIONAL})
# Each takes a token as its first operand and gives the next one.
EFFECTS = CONTROL_FLOW | {Opcode.CHECK, Opcode.NEW_REF, Opcode.STORE}
