import numpy as np
import pytest
from support.differential import Row, floats, integers, reference, rejected, table, tensorflow, values

import tensorkiln
from tensorkiln import errors, ops
from tensorkiln.dtypes import BOOL, C64, F16, F32, F64, I32, I64, STRING, U8
from tensorkiln.graph.nodes import Endpoint, Function, Node
from tensorkiln.ops.sparse.serialization import serialize_many_sparse, serialize_sparse
from tensorkiln.runtime.session import Session


def sparse(*shape, dtype=F32, seed=0, shuffled=False):
    indices = np.argwhere(integers(*shape, seed=seed) > 2)
    if shuffled:
        np.random.default_rng(0).shuffle(indices)
    return indices, values(len(indices), dtype=dtype, seed=seed), np.array(shape)


EMPTY = np.empty((0, 2), I64), floats(0), np.array([3, 4])
NO_NUMBERS = EMPTY[0], integers(0), EMPTY[2]

test_moving = table(
    *(Row("SparseReorder", *x) for x in (sparse(3, 4, 2, dtype=STRING, shuffled=True), EMPTY)),
    *(Row("SparseReshape", sparse(3, 4, 2)[0], [3, 4, 2], new) for new in ([-1], [2, -1, 3], [3, 4, 2])),
    Row("SparseReshape", EMPTY[0], [0, 4], [-1, 2, 2]),
    *(rejected("SparseReshape", EMPTY[0], [3, 4], new) for new in ([5, -1], [-1, -1], [13], [-2, -6])),
    Row("SparseReshape", [[2**30, 5]], [2**31, 2**31], [4, -1]),
    Row("SparseReshape", [[0, 0]], [1, 1], []),
    Row("SparseReshape", np.empty((1, 0), I64), [], [1, -1]),
    rejected("SparseReshape", EMPTY[0], [0, 4], [0, -1]),
    rejected("SparseReshape", EMPTY[0], [2**32, 2**32], [0]),
    *(Row("SparseConcat", *zip(sparse(3, 4), EMPTY, sparse(3, 4, seed=1)), concat_dim=axis) for axis in (0, -1)),
    rejected("SparseConcat", *zip(sparse(3, 4), sparse(2, 4)), concat_dim=1),
    *(Row("SparseSlice", *sparse(5, 6), start, [3, 9]) for start in ([1, 2], [4, 0], [7, 7])),
    *(Row("SparseSplit", axis, *sparse(5, 7), num_split=3) for axis in (0, -1)),
    rejected("SparseSplit", 0, *sparse(2, 7), num_split=3),
    *(Row("SparseFillEmptyRows", *x, 9.0) for x in (sparse(9, 2), sparse(9, 2, shuffled=True), sparse(4, 9), EMPTY)),
    Row("SparseFillEmptyRows", *sparse(9, 2, dtype=STRING), ""),
    Row("SparseFillEmptyRows", *sparse(9, dtype=C64), 1j),
    Row("SparseFillEmptyRows", *EMPTY[:2], [0, 0], 9.0),
    rejected("SparseFillEmptyRows", [[3, 0]], [1.0], [3, 1], 0.0),
    *(Row(f"{kind}FillEmptyRowsGrad", [0, 3], floats(5)) for kind in ("Sparse", "Ragged")),
    rejected("SparseFillEmptyRowsGrad", [0, 5], floats(5)),
)

OUTSIDE = [
    (np.array(indices), floats(2), np.array([3, 4]))
    for indices in ([[0, 0], [1, 4]], [[0, 0], [3, 1]], [[0, -1], [1, 1]], [[-1, 0], [1, 1]])
]
REPEATED = np.array([[0, 1], [0, 1], [2, 2]]), floats(3), np.array([3, 4])
SCALAR = np.empty((1, 0), I64), floats(1), np.empty(0, I64)
FAR_APART = np.array([[0, 2**62], [2**62, 0]]), floats(2), np.array([2**62 + 1] * 2)
test_entries_out_of_place = table(
    *(rejected("SparseSplit", axis, *x, num_split=parts) for x in OUTSIDE for axis, parts in ((0, 1), (1, 2))),
    *(rejected(f"SparseSparse{op}", *x, *sparse(3, 4)) for x in OUTSIDE for op in ("Maximum", "Minimum")),
    *(rejected("SparseSparseMaximum", *sparse(3, 4), *x) for x in OUTSIDE),
    *(Row("SparseSlice", *x, [0, 0], [9, 9]) for x in OUTSIDE),
    *(Row("SparseReshape", x[0], [3, 4], [2, 2, 3]) for x in OUTSIDE),
    *(Row("SparseAdd", *x, *sparse(3, 4), 0.0) for x in (*OUTSIDE, REPEATED, sparse(3, 4, shuffled=True))),
    Row("SparseSparseMinimum", *sparse(3, 4), *REPEATED),
)

test_arithmetic = table(
    *(
        Row("SparseTensorDenseMatMul", *sparse(5, 5, dtype=t, shuffled=True), values(5, 5, dtype=t), **adjoints)
        for t in (F32, F16, C64, I32)
        for adjoints in ({}, {"adjoint_a": True}, {"adjoint_b": True})
    ),
    Row("SparseTensorDenseMatMul", *EMPTY, floats(4, 2)),
    rejected("SparseTensorDenseMatMul", *sparse(3, 4), floats(3, 2)),
    rejected("SparseTensorDenseMatMul", [[0, 4]], [1.0], [3, 4], floats(4, 2)),
    Row("SparseTensorDenseAdd", *sparse(3, 4), floats(3, 4)),
    *(Row("SparseAdd", *sparse(5, 6), *sparse(5, 6, seed=1), threshold) for threshold in (0.0, 1.0)),
    Row("SparseAdd", *EMPTY, *EMPTY, 0.0),
    rejected("SparseAdd", *sparse(5, 6), *EMPTY, 0.0),
    rejected("SparseAdd", *sparse(3), *EMPTY, 0.0),
    rejected("SparseAdd", *EMPTY, *EMPTY, [0.0]),
    rejected("SparseAdd", *SCALAR, *SCALAR, 0.0),
    *(Row("SparseAdd", *a, *b, 9.0) for a, b in [(sparse(3, 4), EMPTY), (EMPTY, sparse(3, 4))]),
    *(
        Row("SparseAdd", *sparse(4, 3, 5, dtype=t), *sparse(4, 3, 5, dtype=t, seed=1), np.array(2, real))
        for t, real in [(C64, F32), (I32, I32), (F64, F64)]
    ),
    Row("SparseAdd", *FAR_APART, *FAR_APART, 0.0),
    Row("SparseAdd", [[0], [1], [2]], [np.nan, np.nan, 1], [4], [[1], [2], [3]], [1, -1, np.nan], [4], 0.0),
    *(Row("SparseSparseMaximum", *a, *b) for a, b in [(sparse(3, 4), EMPTY), (EMPTY, sparse(3, 4)), (EMPTY, EMPTY)]),
    *(Row("SparseSparseMinimum", *sparse(40, dtype=t), *sparse(40, dtype=t, seed=1)) for t in (F16, U8, I64)),
    rejected("SparseSparseMinimum", *sparse(5, 6), *EMPTY),
    rejected("SparseSparseMinimum", *SCALAR, *SCALAR),
    *(Row(f"SparseSparse{op}", *sparse(5, 6), *sparse(5, 6, seed=1)) for op in ("Maximum", "Minimum")),
    *(
        Row(f"SparseDenseCwise{op}", *sparse(3, 4), floats(*s))
        for op in ("Add", "Mul", "Div")
        for s in ((), (4,), (3, 1))
    ),
    Row("SparseDenseCwiseDiv", *sparse(3, 4, dtype=I32), [2, -2, 3, -3]),
    rejected("SparseDenseCwiseMul", *sparse(3, 4), floats(3)),
    *(
        Row(f"SparseReduce{op}", *sparse(3, 4, 2, shuffled=True), axes, keep_dims=keep)
        for op in ("Sum", "Max", "SumSparse", "MaxSparse")
        for axes, keep in ((-1, False), ([0, 2], True), ([0, 1, 2], False), ([], False))
    ),
    Row("SparseReduceSum", *EMPTY, [0, 1]),
    Row("SparseSoftmax", *sparse(3, 2, 6, dtype=F64)),
)

A, B = sparse(5, 6)[0], sparse(5, 6, seed=1)[0]
SUM = np.unique(np.concatenate([A, B]), axis=0)[::2]
test_gradients = table(
    Row("SparseAddGrad", floats(len(SUM)), A, B, SUM),
    Row("SparseSliceGrad", floats(2), [[0, 0], [1, 2], [2, 1], [3, 3]], [1, 1], [[0, 1], [1, 0]]),
)

STORED = np.stack([serialize_sparse(*x) for x in (sparse(2, 5), EMPTY)])
MANY = {t: serialize_many_sparse(*sparse(9, 2, 2, dtype=t)) for t in (U8, F32, STRING)}
# The same tensor, in as many bytes, with its dtype last.
REORDERED = STORED[[0, 0]]
REORDERED[0, 1] = STORED[0, 1][2:] + STORED[0, 1][:2]
test_storage = table(
    *(Row("DeserializeSparse", x.reshape(3, 3, 3), dtype=t) for t, x in MANY.items()),
    Row("DeserializeSparse", REORDERED, dtype=F32),
    Row("SerializeManySparse", *EMPTY),
    rejected("DeserializeSparse", np.stack([STORED[0], MANY[F32][0]])[:, [2, 1, 0]], dtype=F32),
    *(Row(op, *sparse(7, 2, dtype=t)) for op in ("SerializeSparse", "SerializeManySparse") for t in (F32, STRING)),
    *(Row("SerializeSparse", *x) for x in (EMPTY, sparse(30, 20, dtype=C64), sparse(300, dtype=STRING))),
    rejected("SerializeSparse", *EMPTY[:2], [[3, 4]]),
    *(Row("DeserializeSparse", x, dtype=F32) for x in (STORED, STORED[0], STORED[None])),
    Row("DeserializeManySparse", STORED, dtype=F32),
    rejected("DeserializeSparse", STORED, dtype=I32),
)

test_sets = table(
    *(
        Row(op, *inputs, set_operation=operation)
        for operation in ("a-b", "b-a", "intersection", "union")
        for op, inputs in (
            ("DenseToDenseSetOperation", (values(2, 2, 9, dtype=STRING), values(2, 2, 7, dtype=STRING))),
            ("DenseToSparseSetOperation", (values(3, 9, dtype=U8), *sparse(3, 8, dtype=U8))),
            ("SparseToSparseSetOperation", (*sparse(3, 20, dtype=I64), *sparse(3, 8, dtype=I64))),
        )
    ),
    rejected("DenseToDenseSetOperation", integers(2, 3), integers(3, 3), set_operation="union"),
    Row("SetSize", *sparse(2, 3, 20, dtype=I32)),
    rejected("SetSize", *sparse(3, 20, dtype=I32, shuffled=True)),
    *(Row("EditDistance", *sparse(9, 3, dtype=U8), *sparse(9, 4, dtype=U8), normalize=n) for n in (True, False)),
    *(Row("SetSize", *x) for x in (sparse(4, 60, dtype=STRING), sparse(9, 2, dtype=U8), NO_NUMBERS)),
    Row("SetSize", [[0, 1], [0, 0], [0, 0], [2, 0]], [5, 6, 5, 5], [3, 2], validate_indices=False),
    Row("SetSize", *NO_NUMBERS[:2], [0, 4]),
    *(rejected("SetSize", indices, [1, 2], shape) for indices, _, shape in OUTSIDE),
    rejected("SetSize", REPEATED[0], [1, 2, 3], REPEATED[2]),
    rejected("SetSize", *sparse(9, dtype=I32)),
    *(
        Row("EditDistance", *sparse(2, 3, 20, dtype=t), *sparse(3, 3, 30, dtype=t, seed=1))
        for t in (STRING, BOOL, I64, F32, C64)
    ),
    *(Row("EditDistance", *sparse(3, a, dtype=U8), *sparse(3, b, dtype=U8, seed=1)) for a, b in [(700, 400), (9, 500)]),
    Row("EditDistance", [[0, 0], [0, 1]], [np.nan, 0.0], [1, 2], [[0, 0], [0, 1]], [np.nan, -0.0], [1, 2]),
    *(Row("EditDistance", *a, *b) for a, b in [(sparse(3, 4), EMPTY), (EMPTY, sparse(3, 4)), (EMPTY, EMPTY)]),
    rejected("EditDistance", *sparse(9), *sparse(9)),
    rejected("EditDistance", *sparse(3, 4), *sparse(3, 4, 2)),
    rejected("EditDistance", *OUTSIDE[1], *sparse(3, 4)),
)

NESTED = [np.array([0, 2, 2, 5]), np.array([0, 1, 4, 4, 6, 7])]
ROW_IDS = [np.array(4), np.array([0, 0, 2, 2, 2]), np.array([0, 1, 1, 1, 3, 3, 4])]
SPLITS, BY_IDS = ["ROW_SPLITS"] * 2, ["FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"]
test_ragged = table(
    *(
        Row("RaggedGather", NESTED, values(7, 2, dtype=STRING), rows, OUTPUT_RAGGED_RANK=1 + np.ndim(rows))
        for rows in (2, [2, 1, 0, 2], [], [[0, 1, 2], [2, 2, 0]])
    ),
    rejected("RaggedGather", NESTED, floats(7), [3], OUTPUT_RAGGED_RANK=2),
    rejected("RaggedGather", NESTED, floats(6), [0], OUTPUT_RAGGED_RANK=2),
    Row("RaggedRange", [0, 5, 8, -3], [3, 0, 8, 9], [1, -2, 1, -1]),
    Row("RaggedRange", 0.5, [2.0, -1.0], 0.3, Tsplits=I32),
    Row("RaggedRange", -(2**31), 2**31 - 1, 2**30),
    Row("RaggedRange", np.array([2**62, 5]), np.array([-(2**62) + 1, 5]), np.array(-(2**61))),
    rejected("RaggedRange", 0.0, np.inf, 1.0),
    rejected("RaggedRange", 0, 5, 0),
    rejected("RaggedRange", [0, 1], [5], 1),
    *(Row("RaggedTensorToSparse", NESTED, floats(7, *inner)) for inner in ((), (2, 3))),
    rejected("RaggedTensorToSparse", [np.array([1, 2])], floats(2)),
    *(
        Row("RaggedTensorToTensor", shape, floats(7, 2), default, parts, row_partition_types=kinds)
        for parts, kinds in ((NESTED, SPLITS), (ROW_IDS, BY_IDS))
        for shape, default in ((-1, 9.0), ([2, -1, 2, -1], [8.0, 9.0]), ([5, 4, 0, 2], [1.0]))
    ),
    Row("RaggedTensorToTensor", -1, np.empty(0, object), "", [[0, 0]], row_partition_types=SPLITS[:1]),
    rejected("RaggedTensorToTensor", [1, 2], floats(7), 0.0, NESTED, row_partition_types=SPLITS),
    rejected("RaggedTensorToTensor", -1, floats(7, 2), floats(3), NESTED, row_partition_types=SPLITS),
    Row("RaggedFillEmptyRows", [2, 0, 2], floats(3), 4, 9.0),
)


def test_variants_hold_rows_that_can_be_picked_and_stacked_again():
    def run(op, inputs, **attrs):
        definition = ops.lookup(op)
        return definition.invoke(definition.host, Node("n", op, attrs={**definition.defaults, **attrs}), inputs, None)

    (rows,) = run("RaggedTensorToVariant", [*NESTED, floats(7, 2)], RAGGED_RANK=2, batched_input=True)
    for picks in np.array([2, 1, 0]), np.array([[0], [2]]), np.array(2):
        rank = 1 + picks.ndim
        found = run(
            "RaggedTensorFromVariant", [rows[picks, ...]], input_ragged_rank=-1, output_ragged_rank=rank, Tvalues=F32
        )
        expected = reference(Row("RaggedGather", NESTED, floats(7, 2), picks, OUTPUT_RAGGED_RANK=rank))
        np.testing.assert_equal(found, expected)


def test_a_result_too_large_to_address_exhausts_resources():
    inputs = {"indices": EMPTY[0], "values": EMPTY[1], "shape": np.array([2**62, 4]), "axes": np.array(1, I32)}
    nodes = {name: Node(name, "Const", attrs={"value": x, "dtype": x.dtype}) for name, x in inputs.items()}
    nodes["sum"] = Node("sum", "SparseReduceSum", tuple(map(Endpoint, inputs)), attrs={"T": F32, "keep_dims": False})
    request = Session(Function("graph", nodes), engine="dataflow").prepare([], [Endpoint("sum")], [])
    with pytest.raises(errors.ResourceExhaustedError, match="'sum'"):
        request([], None)


@pytest.mark.parametrize("engine", ["auto", "dataflow"])
def test_map_fn_over_ragged_rows(tmp_path, engine):
    tf = tensorflow()

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")], autograph=False)
    def reverse_words(text):
        row = tf.RaggedTensorSpec([None], tf.string)
        return {
            "words": tf.map_fn(lambda words: words[::-1], tf.strings.split(text), fn_output_signature=row).to_tensor()
        }

    tf.saved_model.save(tf.Module(), tmp_path, reverse_words)
    with tensorkiln.load(tmp_path, engine=engine) as model:
        found = model.signatures["serving_default"](text=np.array([b"a b c", b"", b"d"], object))
    assert found["words"].tolist() == [[b"c", b"b", b"a"], [b"", b"", b""], [b"d", b"", b""]]
