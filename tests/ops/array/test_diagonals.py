import numpy as np
from support.differential import Row, floats, rejected, table, values

from tensorkiln.dtypes import BOOL, C64, F16, F64, I32, I64

ALIGNMENTS = ["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]
# Matrix shape, k, and the shape of those diagonals.
BANDS = [
    ((3, 4), 0, (3,)),
    ((3, 4), [2], (2,)),
    ((3, 4), -1, (2,)),
    ((3, 4), [-2, 3], (6, 3)),
    ((5, 3), [-3, -1], (3, 3)),
    ((4, 4), [1, 2], (2, 3)),
]
CASES = [(*band, align) for band in BANDS for align in ALIGNMENTS]

test_bands = table(
    *(Row("MatrixDiagV3", floats(2, *packed), k, *shape, 7.0, align=align) for shape, k, packed, align in CASES),
    *(Row("MatrixDiagPartV3", floats(2, *shape), k, 7.0, align=align) for shape, k, _, align in CASES),
    *(Row("MatrixSetDiagV3", floats(*shape), floats(*packed), k, align=align) for shape, k, packed, align in CASES),
    *(Row("MatrixDiagV2", floats(3, 2), [-1, 1], *shape, 7.0) for shape in [(-1, -1), (2, -1), (-1, 4)]),
    Row("MatrixDiagV2", floats(3), 2, -1, -1, 0.0),
    Row("MatrixDiagPartV2", floats(3, 4), [-2, 3], 7.0),
    Row("MatrixSetDiagV2", floats(3, 4), floats(6, 3), [-2, 3]),
    rejected("MatrixDiagV3", floats(3), 0, 2, 3, 0.0),
    rejected("MatrixDiagV3", floats(3), 0, 4, 4, 0.0),
    rejected("MatrixDiagV3", floats(2, 3), [-1, 1], -1, -1, 0.0),
    rejected("MatrixDiagV3", floats(3), [0, 1, 2], -1, -1, 0.0),
    rejected("MatrixDiagPartV3", floats(3, 4), 4, 0.0),
    rejected("MatrixDiagPartV3", floats(3, 4), [1, 0], 0.0),
    rejected("MatrixSetDiagV3", floats(3, 4), floats(4), 0),
)

test_main_diagonals = table(
    *(Row("MatrixDiag", values(2, 3, dtype=t)) for t in (BOOL, F16, C64, I64)),
    *(Row("MatrixDiagPart", values(2, 3, 4, dtype=t)) for t in (BOOL, F64, I32)),
    Row("MatrixSetDiag", floats(2, 4, 3), floats(2, 3)),
    Row("MatrixDiag", floats(2, 0)),
    Row("MatrixDiagPart", floats(2, 0, 3)),
    Row("MatrixSetDiag", floats(0, 3), floats(0)),
    *(Row("Diag", values(*shape, dtype=t)) for shape in [(3,), (2, 3), (0,)] for t in (F64, I32, C64)),
    *(Row("DiagPart", floats(*shape, *shape)) for shape in [(3,), (2, 3), (0,)]),
    rejected("MatrixDiag", floats()),
    rejected("MatrixDiagPart", floats(3)),
    rejected("Diag", floats()),
    rejected("DiagPart", floats(2, 3)),
    rejected("DiagPart", floats(2, 2, 2)),
)

test_band_part = table(
    *(Row("MatrixBandPart", floats(2, 3, 5), *band) for band in [(0, -1), (-1, 0), (1, 2), (3, 5), (-4, -4), (0, 0)]),
    *(Row("MatrixBandPart", values(3, 3, dtype=t), 0, 1, Tindex=I64) for t in (BOOL, C64)),
    Row("MatrixBandPart", floats(0, 3), 0, 1),
    rejected("MatrixBandPart", floats(3, 5), 4, 0),
    rejected("MatrixBandPart", floats(3, 5), [1], 0),
    rejected("MatrixBandPart", floats(3), 0, 0),
)


test_retired_names = table(
    *(
        Row(f"Batch{op}", *inputs, like=Row(op, *inputs))
        for op, *inputs in [
            ("MatrixDiag", floats(2, 3)),
            ("MatrixDiagPart", floats(2, 3, 4)),
            ("MatrixSetDiag", floats(2, 3, 4), floats(2, 3)),
            ("MatrixBandPart", floats(2, 3, 4), np.int64(1), np.int64(0)),
        ]
    )
)
