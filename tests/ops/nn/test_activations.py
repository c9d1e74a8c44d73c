import numpy as np
from support.differential import Row, extremes, floats, integers, ordered, rejected, table

from tensorkiln.dtypes import BF16, F16, F32, F64, FLOATS, I8, I64

SMOOTH = ["Elu", "Selu", "Softplus", "Softsign"]
PIECEWISE = ["Relu", "Relu6", "LeakyRelu"]
SPECIAL = np.array([0, 1, -0.5, 6, 7, np.inf, -np.inf, np.nan], F32)

test_activations = table(
    *(Row(op, extremes(dtype)) for op in SMOOTH + PIECEWISE for dtype in ordered(FLOATS)),
    *(Row(op, extremes(I8)) for op in ("Relu", "Relu6")),
    *(Row("LeakyRelu", extremes(F32), alpha=alpha) for alpha in (0.0, 3.0, -0.5)),
    *(
        Row(f"{op}Grad", floats(9, dtype=dtype), floats(9, dtype=dtype, seed=1))
        for op in SMOOTH + PIECEWISE
        for dtype in (F16, F64)
    ),
    *(Row(f"{op}Grad", *np.meshgrid(SPECIAL, SPECIAL)) for op in SMOOTH + PIECEWISE),
    rejected("ReluGrad", floats(2, 3), floats(3)),
)

test_softmax = table(
    *(
        Row(op, x)
        for op in ("Softmax", "LogSoftmax")
        for x in (
            floats(5),
            floats(2, 3, 7, low=-100, high=100),
            floats(2, 40, dtype=F16),
            floats(2, 9, dtype=BF16),
            floats(0, 3),
            floats(3, 0),
            [[0.0, -np.inf], [-np.inf, -np.inf], [np.inf, 1.0], [np.nan, 1.0]],
        )
    ),
    rejected("Softmax", 1.0),
)

test_losses = table(
    *(
        Row("SoftmaxCrossEntropyWithLogits", floats(*logits), floats(*labels, low=0, seed=1))
        for logits, labels in (((3, 5), (3, 5)), ((3, 5), (5,)), ((1, 5), (3, 1)), ((0, 4), (0, 4)))
    ),
    Row("SoftmaxCrossEntropyWithLogits", [[0.0, -np.inf], [1.0, 2.0]], [[1.0, 0.0], [0.5, 0.5]]),
    rejected("SoftmaxCrossEntropyWithLogits", floats(4), floats(4)),
    *(Row("SparseSoftmaxCrossEntropyWithLogits", floats(3, 5, dtype=dtype), [4, 0, 2]) for dtype in (F16, F32, F64)),
    Row("SparseSoftmaxCrossEntropyWithLogits", [[0.0, -np.inf]] * 2, integers(2, dtype=I64, low=0, high=2)),
    Row("SparseSoftmaxCrossEntropyWithLogits", floats(0, 5), []),
    *(rejected("SparseSoftmaxCrossEntropyWithLogits", floats(2, 5), labels) for labels in ([0, 5], [-1, 0], [0])),
    *(Row("L2Loss", floats(*shape)) for shape in ((), (0,), (3, 4))),
    *(Row("InTopKV2", integers(6, 5, dtype=F32, low=0, high=4), [0, 1, 4, 5, -1, 2], k) for k in (0, 1, 3, 9)),
    Row("InTopKV2", [[1.0, np.nan], [np.inf, 0.0], [1.0, -np.inf]], [0, 0, 0], 1),
    Row("InTopK", floats(3, 4), [0, 1, 2], k=2),
)
