import numpy as np
from support.differential import Row, floats, rejected, table, values

from tensorkiln.dtypes import C64, I32, I64, STRING

TEXTS = [bytes(range(200 - size, 200)) for size in (*range(70), 127, 128, 129, 192, 200)]

test_buckets = table(
    *(
        Row(op, x, num_buckets=2**62 + 1)
        for op in ("StringToHashBucket", "StringToHashBucketFast")
        for x in (TEXTS, "a")
    ),
    Row("StringToHashBucketStrong", TEXTS, num_buckets=1000003, key=[-5, 2**40]),
    rejected("StringToHashBucketStrong", TEXTS, num_buckets=3, key=[1]),
    *(Row("Fingerprint", x, "farmhash64") for x in (floats(3, 2, 2), TEXTS, values(2, 3, dtype=STRING), floats(0, 2))),
    *(Row("Fingerprint", x, "farmhash64") for x in (floats(2, 9, dtype=C64), values(2, 1, dtype=STRING))),
    rejected("Fingerprint", TEXTS, "md5"),
)

INDICES = [[[0, 0], [0, 1], [2, 0]], [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2]]]
VALUES = [["a", "b", "c"], np.array([1, -2, 3, 2**40, 5])]
SHAPES = [[3, 2], [3, 3]]
DENSE = [values(3, 2, dtype=STRING), values(3, 1, dtype=I64)]


def cross(hashed, **attrs):
    out_type = I64 if hashed else STRING
    return {"hashed_output": hashed, "hash_key": 956888297470, "num_buckets": 0, "out_type": out_type, **attrs}


def ragged_cross(hashed):
    attrs = cross(hashed, input_order="SDRD", out_row_splits_type=I32)
    attrs["out_values_type"] = attrs.pop("out_type")
    return Row("RaggedCross", [["x", "y", "z"]], [[0, 1, 1, 3]], INDICES[1:], VALUES[1:], SHAPES[1:], DENSE, **attrs)


test_crosses = table(
    Row("SparseCross", INDICES, VALUES, SHAPES, DENSE, **cross(False, internal_type=I64)),
    *(
        Row("SparseCross", INDICES, VALUES, SHAPES, DENSE, **cross(True, internal_type=I64, num_buckets=n))
        for n in (0, 9)
    ),
    Row("SparseCross", [], [], [], DENSE, **cross(True, internal_type=I64)),
    Row("SparseCross", INDICES, VALUES, SHAPES, [], **cross(True, internal_type=I64, hash_key=-1)),
    rejected("SparseCross", INDICES, VALUES, SHAPES, [DENSE[0][:2]], **cross(True, internal_type=I64)),
    Row("SparseCrossV2", INDICES, VALUES, SHAPES, DENSE, "+"),
    Row("SparseCrossHashed", INDICES, VALUES, SHAPES, DENSE, 0, False, [1, 2]),
    Row("SparseCrossHashed", INDICES, VALUES, SHAPES, DENSE[:1], 1000, True, [137, 173]),
    ragged_cross(False),
    ragged_cross(True),
)
