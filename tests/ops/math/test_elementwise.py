import numpy as np
import pytest
from support.differential import Row, evaluated, extremes, floats, integers, ordered, reference, rejected, table, values

from tensorkiln import dtypes
from tensorkiln.dtypes import (
    BF16,
    BOOL,
    C64,
    C128,
    COMPLEX,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    INDICES,
    INTEGERS,
    SIGNED,
    STRING,
    U8,
    U32,
)

ANALYTIC = ["Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Reciprocal", "Inv", "Sign"]
HYPERBOLIC = ["Tanh", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]
CIRCULAR = ["Sin", "Cos", "Tan"]
ORDERED = ["Maximum", "Minimum", "Less", "LessEqual", "Greater", "GreaterEqual"]
ARITHMETIC = ["AddV2", "Sub", "Mul", "Equal", "NotEqual"]
GUARDED = ["DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py"]


def pairs(dtype):
    """Operands that broadcast to every pair of extreme values."""
    return extremes(dtype)[:, None], extremes(dtype)


def divisions(dtype):
    x, y = pairs(dtype)
    return x, y[(y != 0) & (y.astype(float) != -1)]


test_unary = table(
    *(
        Row(op, extremes(dtype))
        for op in [*ANALYTIC, *HYPERBOLIC, *["Abs", "Floor", "Ceil", "Round", "Erfc", "IsNan", "IsInf", "IsFinite"]]
        for dtype in ordered(FLOATS)
    ),
    *(Row(op, floats(3, 5, dtype=dtype)) for op in CIRCULAR for dtype in ordered(FLOATS)),
    *(Row(op, floats(3, 5, dtype=dtype)) for op in ANALYTIC + HYPERBOLIC + CIRCULAR for dtype in ordered(COMPLEX)),
    *(Row(op, np.array([-2, 2, 2j, -2j, 0, 0.5], C128)) for op in [*HYPERBOLIC, "Sign"]),
    *(Row(op, extremes(dtype)) for op in ("Abs", "Neg", "Sign", "Square") for dtype in ordered(SIGNED)),
    *(Row(op, extremes(dtype)) for op in ("Invert", "PopulationCount") for dtype in ordered(INTEGERS)),
    *(Row(op, [88.9, 89.3, -89.3, 17.0]) for op in ("Sinh", "Cosh")),
    *(Row("Erf", x) for x in (extremes(F16), extremes(F32), floats(20, dtype=F64, low=-7, high=7))),
    Row("Rint", extremes(F32)),
    Row("Round", extremes(I32)),
    Row("LogicalNot", [True, False]),
    Row("Exp", 1.0),
    Row("Exp", floats(0, 3)),
    rejected("Exp", integers(2)),
)


@pytest.mark.parametrize("op", ["Sinh", "Asin", "Atan", "Asinh", "Atanh"])
def test_odd_functions_keep_their_relative_accuracy_near_zero(op):
    x = np.array([1e-30, -1e-10, 1e-5, -1e-2], F32)
    np.testing.assert_allclose(evaluated(Row(op, x))[0], reference(Row(op, x))[0], rtol=1e-6)


test_binary = table(
    *(Row(op, *pairs(dtype)) for op in ARITHMETIC + ORDERED for dtype in (F16, F32, I8, I64, U32)),
    *(Row(op, *pairs(dtype)) for op in [*GUARDED, "RealDiv", "Atan2", "Pow"] for dtype in (F16, F32, F64)),
    *(
        Row(op, *pairs(dtype))
        for op in ("FloorMod", "Mod", "TruncateMod", "FloorDiv", "TruncateDiv")
        for dtype in (F32, F64)
    ),
    *(
        Row(op, *divisions(dtype))
        for op in ("Div", "FloorDiv", "FloorMod", "TruncateDiv")
        for dtype in ordered(INTEGERS)
    ),
    *(Row(op, *divisions(dtype)) for op in ("Mod", "TruncateMod") for dtype in ordered(INDICES)),
    *(Row(op, extremes(I32), -1) for op in ("Div", "FloorDiv", "FloorMod", "Mod")),
    *(rejected(op, [1, 2], [1, 0]) for op in ("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")),
    Row("FloorDiv", integers(0), 0),
    *(
        Row(op, *pairs(dtype))
        for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")
        for dtype in (I8, I32, I64, U8, U32)
    ),
    *(
        Row(op, floats(2, 3, dtype=C64), floats(3, dtype=C64))
        for op in [*ARITHMETIC, *GUARDED, "RealDiv", "Pow", "SquaredDifference"]
    ),
    *(Row("SquaredDifference", *pairs(dtype)) for dtype in (F32, I32)),
    *(Row(op, [[True], [False]], [True, False]) for op in ("LogicalAnd", "LogicalOr", "Equal")),
    *(Row(op, values(2, 3, dtype=STRING), values(3, dtype=STRING)) for op in ("Add", "Equal", "NotEqual")),
    *(Row(op, floats(2), floats(3), incompatible_shape_error=False) for op in ("Equal", "NotEqual")),
    *(rejected(op, floats(2), floats(3)) for op in ("Equal", "AddV2")),
    Row("Mul", floats(2, 1, 0), floats(3, 1)),
    Row("ApproximateEqual", [1.0, 1.0, 1.0, np.nan], [1.0, 1.000001, 1.1, np.nan]),
    rejected("ApproximateEqual", floats(2), floats(1)),
    *(Row("NextAfter", *pairs(dtype), tolerance=0) for dtype in (F32, F64)),
)

test_power = table(
    *(Row("Pow", extremes(F32), float(y), _literals=[1]) for y in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5, np.nan)),
    Row("Pow", floats(3, dtype=F16), [[3.0]], _literals=[1]),
    *(Row("Pow", extremes(dtype)[:, None], [0, 1, 2, 5, 31, 127]) for dtype in ordered(SIGNED)),
    *(Row("Pow", extremes(I64), y, _literals=[1]) for y in (0, 3, 2**62 + 1)),
    rejected("Pow", [2, 3], [1, -1]),
    rejected("Pow", [2, 3], -1, _literals=[1]),
)

test_gradients = table(
    *(
        Row(op, floats(2, 3, dtype=dtype), floats(2, 3, dtype=dtype, seed=1))
        for op in ("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad")
        for dtype in (F16, F32, C64)
    ),
    *(
        Row(op, *np.meshgrid(*[np.array([0, 1, -2, np.inf, np.nan], F32)] * 2))
        for op in ("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad")
    ),
    rejected("TanhGrad", floats(2), floats(3)),
)

test_selection = table(
    *(Row("Select", values(*shape, dtype=BOOL), floats(4, 3), floats(4, 3, seed=1)) for shape in ((), (4,), (4, 3))),
    Row("Select", [True, False], ["a", "b"], ["c", "d"]),
    rejected("Select", values(3, dtype=BOOL), floats(4, 3), floats(4, 3)),
    rejected("Select", True, floats(3), floats(1)),
    Row("SelectV2", values(4, 1, dtype=BOOL), floats(3), 1.0),
    rejected("SelectV2", values(2, dtype=BOOL), floats(3), 1.0),
    *(
        Row("AddN", [values(2, 3, dtype=dtype, seed=i) for i in range(count)])
        for dtype in (F16, I32, C64)
        for count in (1, 5)
    ),
    rejected("AddN", [floats(2), floats(1)]),
    Row("ClipByValue", extremes(F32), -1.0, 2.0),
    Row("ClipByValue", integers(9), 3, -3),
    Row("ClipByValue", floats(9), np.nan, 1.0),
    Row("ClipByValue", floats(9, dtype=C64), -1 - 0.5j, 0.5 + 1j),
    Row("ClipByValue", integers(9), integers(9, seed=1), 3),
    Row("ClipByValue", floats(9), floats(9, seed=1), floats(9, seed=2)),
    rejected("ClipByValue", floats(2, 3), floats(3), 1.0),
    *(
        Row("Cross", values(*shape, dtype=dtype), values(*shape, dtype=dtype, seed=1))
        for shape in ((3,), (2, 4, 3))
        for dtype in (F32, I32)
    ),
    rejected("Cross", floats(2), floats(2)),
    Row("CheckNumerics", floats(3), message="m"),
    Row("CheckNumerics", floats(0), message="m"),
    *(rejected("CheckNumerics", [1.0, bad], message="m") for bad in (np.nan, -np.inf)),
)

test_casts = table(
    *(
        Row("Cast", integers(7, low=0).astype(a), DstT=b)
        for a in ordered(dtypes.PLAIN)
        for b in (BOOL, U8, I64, BF16, F64, C64)
    ),
    *(Row("Cast", extremes(a), DstT=b, tolerance=0) for a in ordered(FLOATS) for b in (BOOL, F16, BF16, F32)),
    Row("Cast", np.array([5, 0x8005, 0x8000, 0], np.uint16).view(BF16), DstT=BOOL),  # denormals and zeros
    *(Row("Cast", extremes(a), DstT=b, tolerance=0) for a in (I8, I64, dtypes.U64) for b in (U8, I32, F16, F32)),
    *(Row("Cast", floats(9, low=-100, high=100), DstT=dtype) for dtype in ordered(SIGNED)),
    *(Row("Cast", np.array([1j, 0, 2.5 - 1j], C64), DstT=dtype) for dtype in (BOOL, I32, F32, C128)),
    *(
        Row("Cast", np.append(floats(20, dtype=a), a.type(np.nan)), DstT=b, Truncate=True, tolerance=0)
        for a, b in ((F32, BF16), (F32, F16), (F64, F32), (F64, F16), (F64, BF16), (C128, C64), (F32, F64))
    ),
    *(Row("Cast", floats(64, low=-70000, high=70000), DstT=dtype) for dtype in (I8, U8, dtypes.I16, dtypes.U16)),
    Row("Cast", ["a"], DstT=STRING),
    rejected("Cast", ["1"], DstT=F32),
    *(Row("Bitcast", floats(2, 3), type=dtype, tolerance=0) for dtype in (I32, U8, dtypes.I16)),
    *(Row("Bitcast", floats(3, 2), type=dtype, tolerance=0) for dtype in (I64, F64, C64)),
    *(Row("Bitcast", floats(3, dtype=C128), type=dtype, tolerance=0) for dtype in (U8, F64, I32)),
    Row("Bitcast", floats(3, dtype=C64), type=I64),
    Row("Bitcast", integers(4, dtype=I8), type=I32),
    Row("Bitcast", integers(0, 4, dtype=U8), type=F32),
    rejected("Bitcast", integers(3, dtype=U8), type=I32),
    Row("Complex", floats(2, 3), floats(3)),
    Row("Complex", floats(3, dtype=F64), floats(dtype=F64), T=F64, Tout=C128),
    *(Row(op, floats(2, 3, dtype=C64)) for op in ("Real", "Imag", "Angle", "ComplexAbs", "Conj")),
    Row("Real", floats(2, dtype=C128), Tout=F64),
    rejected("Real", floats(2, dtype=C128), Tout=F32),
)

POWERS = np.array([0, 1, 2, -2, 1j, 2 + 1j, -2 + 1j, np.inf, np.nan])
SCALES = np.array([0, 1e-30, 1e-25j, 1e-10, 1 + 1j])
test_complex_edges = table(
    *(Row("Pow", np.zeros(9, dtype), POWERS.astype(dtype)) for dtype in ordered(COMPLEX)),
    *(Row("Pow", POWERS.astype(dtype), np.zeros((), dtype)) for dtype in ordered(COMPLEX)),
    Row("DivNoNan", SCALES.astype(np.complex64)[:, None], SCALES.astype(np.complex64)),
    Row("DivNoNan", SCALES[:, None] * 1e-140, SCALES * 1e-140),
)


TERMS = [floats(2, 3, seed=seed) for seed in range(3)]
test_other_versions = table(
    Row("Add", *TERMS[:2]),
    Row("AccumulateNV2", TERMS, shape=(2, 3), like=Row("AddN", TERMS)),
    Row("CheckNumericsV2", floats(2, 3), message="checked"),
)
