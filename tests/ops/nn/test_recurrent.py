from support.differential import Row, floats, rejected, table

from tensorkiln.dtypes import F16, F32


def lstm_inputs(*time, batch=2, inputs=3, cells=4, dtype=F32):
    shapes = [(*time, batch, inputs), (batch, cells), (batch, cells), (inputs + cells, 4 * cells)]
    shapes += [(cells,)] * 3 + [(4 * cells,)]
    return [floats(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


OPTIONS = [{}, {"use_peephole": True, "cell_clip": 0.5}, {"cell_clip": -1.0}]
GRU_INPUTS = [floats(*shape) for shape in [(2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,)]]

test_cells = table(
    *(Row("LSTMBlockCell", *lstm_inputs(), forget_bias=0.3, **options) for options in OPTIONS),
    Row("LSTMBlockCell", *lstm_inputs(dtype=F16), tolerance=2e-2),
    Row("GRUBlockCell", *GRU_INPUTS),
    rejected("LSTMBlockCell", floats(2, 5), *lstm_inputs()[1:]),
    rejected("LSTMBlockCell", floats(3, 3), *lstm_inputs()[1:]),
    rejected("GRUBlockCell", *GRU_INPUTS[:-1], floats(5)),
)

test_sequences = table(
    *(Row(op, 5, *lstm_inputs(5), **options) for op in ("BlockLSTM", "BlockLSTMV2") for options in OPTIONS),
    # Past seq_len_max, TensorFlow fills in only the cell and hidden states.
    *(Row("BlockLSTM", length, *lstm_inputs(5), compare=[1, 6]) for length in (0, 3)),
    rejected("BlockLSTM", [5], *lstm_inputs(5)),
    rejected("BlockLSTM", 1, *lstm_inputs()),
)


def saved(count, *shape):
    """Stand-ins for what the forward op gave, and for the gradients that come back."""
    return [floats(*shape, low=0, high=1, seed=seed) for seed in range(count)]


test_gradients = table(
    *(Row("LSTMBlockCellGrad", *lstm_inputs(), *saved(8, 2, 4), use_peephole=peep) for peep in (False, True)),
    *(
        Row(op, length, *lstm_inputs(5), *saved(9, 5, 2, 4), use_peephole=peep, tolerance=1e-4)
        for op in ("BlockLSTMGrad", "BlockLSTMGradV2")
        for length, peep in [(5, False), (5, True), (3, True), (0, False)]
    ),
    Row("GRUBlockCellGrad", *GRU_INPUTS, *saved(4, 2, 4)),
    rejected("LSTMBlockCellGrad", *lstm_inputs(), *saved(8, 2, 3), use_peephole=False),
    rejected("GRUBlockCellGrad", *GRU_INPUTS, *saved(4, 1, 4)),
)
