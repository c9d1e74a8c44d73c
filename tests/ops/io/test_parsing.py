from functools import partial

import numpy as np
import pytest
from support.differential import (
    Row,
    _node_and_inputs,
    assert_matches,
    floats,
    lower,
    ordered,
    reference,
    rejected,
    run_natively,
    table,
    values,
)
from support.twins import tf, tf1, twins

from tensorkiln import dtypes, errors, flags, hlo
from tensorkiln.backends.cpu.compiler import translate
from tensorkiln.dtypes import F32, I32, I64, STRING
from tensorkiln.formats.messages import Example, SequenceExample
from tensorkiln.hlo import parser, printer
from tensorkiln.support import target

NO_NAMES = np.empty(0, object)
TYPES = [F32, I64, STRING]


def feature(key, items):
    kind = {"f": "float_list", "i": "int64_list", "s": "bytes_list"}[key]
    return {} if items is None else {kind: {"value": items}}


def features(**lists):
    return {"feature": {key: feature(key, items) for key, items in lists.items()}}


def example(**lists):
    return Example(features=features(**lists)).SerializeToString(deterministic=True)


def sequence(context, **lists):
    steps = {key: {"feature": [feature(key, items) for items in rows]} for key, rows in lists.items()}
    return SequenceExample(context=features(**context), feature_lists={"feature_list": steps}).SerializeToString(
        deterministic=True
    )


FULL = example(f=[1.5, 2.5], i=[-1, 2**40, 3, 4], s=[b"a\0"])
BATCH = [FULL, b"", example(f=None, i=[5, 6], s=[b""])]


def parse(serialized, sparse=(), ragged=(), make=Row, **dense):
    def keys(names):
        return np.array([name.encode() for name in names], object)

    def types(names):
        return [TYPES["fis".index(name)] for name in names]

    return make(
        "ParseExampleV2",
        serialized,
        NO_NAMES,
        *map(keys, (sparse, dense, ragged)),
        [default for _, default in dense.values()],
        num_sparse=len(sparse),
        sparse_types=types(sparse),
        ragged_value_types=types(ragged),
        ragged_split_types=[I32] * len(ragged),
        dense_shapes=[shape for shape, _ in dense.values()],
    )


OLD = {"sparse_types": [I64], "dense_shapes": [(2,), (-1,)]}
test_examples = table(
    *(parse(x, sparse="fis") for x in (BATCH, FULL, b"", NO_NAMES)),
    *(parse(x, ragged="fis") for x in (BATCH, NO_NAMES)),
    parse(FULL, ragged="fis", make=partial(Row, compare=range(3))),  # A lone record's row splits mean nothing.
    *(
        parse(x, f=((2, 1), floats(2, 1)), s=((), "none"), i=((-1, 2), np.array(9)))
        for x in (BATCH, FULL, b"", NO_NAMES)
    ),
    parse([FULL + example(f=[7.0])], sparse="fi"),
    parse([FULL], f=((2,), floats(0))),
    parse(BATCH, make=rejected, f=((2,), floats(0))),
    parse(BATCH, make=rejected, f=((3,), floats(3))),
    parse([example(f=[])], make=rejected, f=((1,), floats(1))),
    parse(BATCH, make=rejected, i=((-1, 3), np.array(0))),
    parse(BATCH, make=rejected, i=((-1,), 0.0)),
    parse([b"\x07"], sparse="f", make=rejected),
    Row("ParseExample", BATCH, NO_NAMES, ["i"], ["f", "s"], [floats(2), "pad"], **OLD),
    Row("ParseSingleExample", FULL, [floats(2), "pad"], num_sparse=1, sparse_keys=["i"], dense_keys=["f", "s"], **OLD),
)

STORY = sequence(
    {"f": [1.0], "i": [1, 2], "s": [b"x"]}, f=[[1, 2], [3, 4], [5, 6]], i=[[1], [], [2, 3]], s=[[b"a"], []]
)
STORIES = [STORY, b"", sequence({"i": [3]}, f=[[7, 8]], i=[None, [4]])]
SEQUENCE = {
    "Ncontext_sparse": 1,
    "context_sparse_types": [I64],
    "context_dense_shapes": [()],
    "Nfeature_list_sparse": 1,
    "feature_list_sparse_types": [I64],
    "Nfeature_list_dense": 1,
    "feature_list_dense_types": [F32],
    "feature_list_dense_shapes": [(2,)],
}
RAGGED = {
    f"{part}_ragged_{kind}_types": [dtype]
    for part in ("context", "feature_list")
    for kind, dtype in (("value", STRING), ("split", I64))
}
KEYS = [["i"], ["f"], ["s"]] * 2
UNBATCHED = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 13]  # all outputs but the splits between records
test_sequence_examples = table(
    *(
        Row("ParseSequenceExampleV2", x, NO_NAMES, *KEYS, [True], [9.0], compare=compare, **SEQUENCE, **RAGGED)
        for x, compare in ((STORIES, None), (STORY, UNBATCHED), (b"", UNBATCHED))
    ),
    rejected("ParseSequenceExampleV2", STORIES, NO_NAMES, *KEYS, [False], [9.0], **SEQUENCE, **RAGGED),
    *(Row("ParseSingleSequenceExample", x, ["f"], ["i"], ["f"], ["i"], ["f"], [9.0], "", **SEQUENCE) for x in STORIES),
    Row(
        "ParseSequenceExample",
        STORIES,
        NO_NAMES,
        [9.0],
        Ncontext_dense=1,
        feature_list_dense_missing_assumed_empty=["f"],
        **{
            f"{part}_{kind}_keys": [key]
            for part in ("context", "feature_list")
            for kind, key in (("sparse", "i"), ("dense", "f"))
        },
        **SEQUENCE,
    ),
)

test_serializing = table(
    *(Row("SerializeTensor", x) for x in (floats(2, 3), 1, floats(0, 2), values(2, dtype=STRING))),
    *(Row("SerializeTensor", values(3, 2, dtype=dtype)) for dtype in ordered(dtypes.ALL)),
    *(Row("SerializeTensor", floats(*shape)) for shape in [(127,), (1, 128), (16384, 1), (2**40, 0), (1,) * 31]),
    *(Row("SerializeTensor", x) for x in ("", ["", "a" * 127, "b" * 128, "c" * 20000], values(0, dtype=STRING))),
    rejected("ParseTensor", b"\xff", out_type=F32),
    rejected("ParseTensor", b"\x08\x03\x12\x00", out_type=F32),
)


def test_tensors_that_tensorflow_serialized_parse():
    for dtype in ordered(dtypes.ALL):
        (serialized,) = reference(Row("SerializeTensor", values(2, 3, dtype=dtype)))
        assert_matches(Row("ParseTensor", serialized, out_type=dtype))


def test_a_large_tensor_parses_wherever_its_content_lies():
    (serialized,) = reference(Row("SerializeTensor", floats(200, 300)))
    (other,) = reference(Row("SerializeTensor", floats(200, 300) + 1))
    whole, content = serialized.item(), other.item()[-(200 * 300 * 4 + 4) :]
    version = b"\x18\x01"
    for record in (whole, whole + version, whole + content, content + whole, version * 5 + whole):
        assert_matches(Row("ParseTensor", record, out_type=F32))
    for record in (whole[:-1], whole + b"\xff", b"\x12\x01\xff" + whole):
        assert_matches(rejected("ParseTensor", record, out_type=F32))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (FULL[:-2], "could not parse record 700 as an Example"),
        (FULL.replace(b"\x80\x80\x20\x03\x04", b"\x80\x80\x20\x03\x84"), "in record 700, the feature 'i' is malformed"),
        (example(i=[1, 2]), "in record 700, the feature 'f' is required but could not be found"),
        (example(f=[1.0] * 3), r"'f' must have shape \[2\], but the number of its values is 3"),
        (example(f=[1.0] * 2, i=[1]), r"'i' must have shape \[-1, 2\], but the number of its values is 1"),
        (example(s=[b"a"]).replace(b"\x01s", b"\x01f"), "'f' holds values of another type than float32"),
    ],
)
def test_an_error_names_the_node_the_key_and_the_first_faulty_record(record, message):
    records = [*[FULL] * 700, record, *[FULL] * 700, b"\x07"]
    with pytest.raises(errors.InvalidArgumentError, match=f"'tested'.*{message}"):
        run_natively(parse(records, f=((2,), floats(0)), i=((-1, 2), np.array(0))))


def test_features_of_one_kind_share_their_kernels():
    def kernels(count):
        with twins(native=True) as both:
            x = tf1.placeholder("string", [None])
            wanted = {f"f{i}": tf.io.FixedLenFeature([], "float32", i) for i in range(count)}
            wanted |= {f"s{i}": tf.io.VarLenFeature("string") for i in range(count)}
            results = tf.nest.flatten(tf.io.parse_example(x, wanted), expand_composites=True)
            record = Example(features={"feature": {"f1": feature("f", [5.0]), "s1": feature("s", [b"a"])}})
            both.agree(results, {x: [record.SerializeToString(deterministic=True), b""]})
            (computation,) = both.backend.computations
        return len(translate(computation, target.host(), flags.current()).kernels)

    assert kernels(18) == kernels(30)


def test_the_features_survive_hlo_text():
    computation, arguments = lower(*_node_and_inputs(parse(BATCH, f=((2,), floats(2)), s=((), "none"))))
    parsed = parser.parse(printer.to_text(computation))
    for found, expected in zip(hlo.evaluate(parsed, arguments), hlo.evaluate(computation, arguments), strict=True):
        np.testing.assert_array_equal(found, expected)
