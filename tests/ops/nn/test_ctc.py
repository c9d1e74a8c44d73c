import numpy as np
from support.differential import Row, floats, rejected, table

from tensorkiln.dtypes import F32, F64

test_ctc = table(
    *(
        Row("CTCGreedyDecoder", floats(9, 3, 4), [9, 0, 5], merge_repeated=merge, blank_index=blank)
        for merge in (True, False)
        for blank in (-1, 0, -2)
    ),
    rejected("CTCGreedyDecoder", floats(2, 1, 4), [3]),
    *(
        Row(
            "CTCBeamSearchDecoder",
            floats(9, 3, 4, dtype=t),
            [9, 2, 5],
            beam_width=width,
            top_paths=2,
            merge_repeated=m,
            tolerance=1e-6,
        )
        for t, width, m in ((F32, 2, True), (F32, 5, False), (F64, 100, False))
    ),
    *(
        Row("CTCBeamSearchDecoder", floats(20, 30, n), [20] * 30, beam_width=width, top_paths=width)
        for n, width in ((3, 1), (3, 3), (4, 4), (6, 2), (6, 8))
    ),
    rejected("CTCBeamSearchDecoder", floats(2, 1, 4), [2], beam_width=1, top_paths=2),
)

LABELS = np.array([[0, 0], [0, 1], [0, 2], [1, 0], [2, 0], [2, 1]]), [1, 1, 2, 1, 0, 2]

test_ctc_loss = table(
    *(
        Row("CTCLoss", floats(6, 3, 4), *LABELS, [6, 2, 4], ctc_merge_repeated=merge, preprocess_collapse_repeated=pre)
        for merge in (True, False)
        for pre in (True, False)
    ),
    Row("CTCLoss", floats(6, 3, 4, dtype=F64), *LABELS, [3, 1, 2]),
    Row("CTCLoss", floats(6, 3, 4), *LABELS, [2, 0, 4], ignore_longer_outputs_than_inputs=True),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [2, 0, 4]),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [7, 0, 4]),
    Row("CTCLoss", floats(6, 3, 3), *LABELS, [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 3), LABELS[0], [2, 1, 1, 1, 1, 1], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 4, 3), *LABELS, [6, 2, 4, 4]),
    rejected("CTCLoss", floats(6, 2, 2), *LABELS, [6, 2, 4]),
)
