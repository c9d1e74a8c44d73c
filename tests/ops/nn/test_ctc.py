import numpy as np
from support.differential import Row, floats, integers, rejected, table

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


def with_value(x, place, value):
    x = x.copy()
    x[place] = value
    return x


LONG_LABELS = np.argwhere(np.arange(17) < np.array([[17], [8], [4]])), integers(29, low=0, high=3)
test_long_and_special_inputs = table(
    Row("CTCGreedyDecoder", floats(9, 3, 37).round(), [9, -1, 5], merge_repeated=True),
    *(
        Row("CTCGreedyDecoder", with_value(floats(9, 3, 4), np.s_[::2, 0, c], np.nan), [9, 0, 5], merge_repeated=True)
        for c in (0, 2)
    ),
    Row("CTCBeamSearchDecoder", 4 * floats(70, 3, 19), [70, 9, 1], beam_width=8, top_paths=8),
    Row(
        "CTCBeamSearchDecoder",
        with_value(floats(9, 2, 4), np.s_[::2, :, 1:], -np.inf),
        [9, 0],
        beam_width=1,
        top_paths=1,
    ),
    rejected("CTCBeamSearchDecoder", floats(2, 2, 4), [2, 0], beam_width=3, top_paths=3),
    *(Row("CTCLoss", floats(25, 3, 9) / 4, *LONG_LABELS, [25, 12, 9], ctc_merge_repeated=m) for m in (True, False)),
    # A probability that underflows leaves no path.
    *(Row("CTCLoss", with_value(floats(6, 3, 4), np.s_[:, 1, 1], x), *LABELS, [6, 2, 4]) for x in (-200, -np.inf)),
    Row("CTCLoss", with_value(floats(6, 3, 4), (2, 0, 0), np.nan), *LABELS, [6, 2, 4]),
    Row("CTCLoss", floats(6, 3, 2), LABELS[0], [1] * 6, [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [2, 2, 4], preprocess_collapse_repeated=True),
    rejected("CTCLoss", floats(6, 3, 4), LABELS[0][::-1], LABELS[1], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 4), with_value(LABELS[0], (1, 1), 0), LABELS[1], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 4), with_value(LABELS[0], (5, 0), 3), LABELS[1], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 4), LABELS[0], [1, -1, 2, 1, 0, 2], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [6, -1, 4], ignore_longer_outputs_than_inputs=True),
)
