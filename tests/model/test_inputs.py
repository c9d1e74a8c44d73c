import os

import numpy as np
import pytest
from support.saved_files import WEIGHTS, X, tf, tf1, write_graph, write_saved_model

import tensorkiln
from tensorkiln import dtypes, errors
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.model.inputs import convert
from tensorkiln.runtime.session import ENGINES

CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __dlpack__(self, **options):
        return CLEAN.__dlpack__(**options)

    def __dlpack_device__(self):
        return CLEAN.__dlpack_device__()


FORMS = [
    CLEAN.tolist(),
    [[0, 1, 2], (3, 4, 5)],
    CLEAN.astype(np.float64),
    CLEAN.astype(dtypes.BF16),
    CLEAN.astype(np.uint8),
    CLEAN.astype(">f4"),
    CLEAN.astype(object),
    np.asfortranarray(CLEAN),
    CLEAN.repeat(2, axis=1)[:, ::2],
    np.frombuffer(b"\0" + CLEAN.tobytes(), np.float32, offset=1).reshape(2, 3),
    np.frombuffer(CLEAN.tobytes(), np.float32).reshape(2, 3),
    CLEAN[::-1].copy()[::-1],
    memoryview(CLEAN),
    OnlyDLPack(),
]


@pytest.mark.parametrize("value", FORMS)
def test_every_form_gives_the_clean_array(value):
    array = convert(value, TensorSpec(dtypes.F32, (None, 3)), "x")
    np.testing.assert_array_equal(array, CLEAN, strict=True)
    assert array.flags.c_contiguous and array.flags.aligned


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (3, dtypes.I8, 3),
        (3.0, dtypes.I32, 3),
        ([1.0, 2], dtypes.I64, [1, 2]),
        ([2**64 - 1, 1], dtypes.U64, [2**64 - 1, 1]),
        ([0, 1], dtypes.BOOL, [False, True]),
        ([], dtypes.I32, []),
        ([], dtypes.STRING, []),
        (1e300, dtypes.F32, np.inf),
        ([1, 2], dtypes.BF16, [1, 2]),
        (2, dtypes.C64, 2),
        ("é", dtypes.STRING, "é".encode()),
        ([b"a\0", "b"], dtypes.STRING, [b"a\0", b"b"]),
        (np.array([["ab", "c"]]), dtypes.STRING, [[b"ab", b"c"]]),
    ],
)
def test_casts(value, dtype, expected):
    array = convert(value, TensorSpec(dtype, None), "x")
    assert (array.dtype, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([1, 2**31], dtypes.I32, "holds 2147483648, which int32 cannot represent"),
        (-1, dtypes.U64, "holds -1"),
        (np.uint64(2**63), dtypes.I64, "holds 9223372036854775808"),
        (2**70, dtypes.I64, "too large"),
        (2**24 + 1, dtypes.F32, "holds 16777217"),
        (2**63 - 1, dtypes.F64, "holds 9223372036854775807"),
        ([1.5], dtypes.I32, "holds 1.5"),
        (np.array([np.nan]), dtypes.I32, "holds nan"),
        (2, dtypes.BOOL, "holds 2"),
        (1j, dtypes.F32, "it is complex128"),
        (["1"], dtypes.F32, "holds strings"),
        (None, dtypes.F32, "no numbers"),
        ([[1], [1, 2]], dtypes.F32, "no rectangular array"),
        (np.ones(2), dtypes.STRING, "type float"),
    ],
)
def test_refusals(value, dtype, message):
    with pytest.raises(errors.InvalidArgumentError, match=f"the input must be {dtypes.name(dtype)}, but .*{message}"):
        convert(value, TensorSpec(dtype, None), "the input")


@pytest.mark.parametrize("engine", ENGINES)
def test_every_form_gives_the_clean_result_and_is_left_alone(tmp_path, engine):
    folder = tmp_path / "my [new] модель 模型 #1"
    path = write_graph(folder / "é *.pb", lambda: tf.square(tf1.placeholder(tf.float32, [None, 3], "x"), "y"))
    model = tensorkiln.load(path, engine=engine)
    for value in [CLEAN, *FORMS]:  # The clean array first, so that the others meet the path of a warm call.
        for name in ("x", "x:0"):
            np.testing.assert_array_equal(model.run("y:0", {name: value}), CLEAN**2, strict=True)
    np.testing.assert_array_equal(CLEAN.ravel(), range(6))


def test_a_saved_model_and_its_checkpoint_in_any_alphabet(tmp_path):
    folder = write_saved_model(tmp_path / "plain").rename(tmp_path / os.fsdecode("模型 [1] ".encode() + b"\xe9"))
    tensorkiln.load(folder).save_checkpoint(folder / "точка *" / "é 1")
    model = tensorkiln.load(folder, checkpoint=folder / "точка *")
    np.testing.assert_array_equal(model.signatures["serving_default"](x=X)["y"], X @ WEIGHTS)


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_graph_from_any_editor(tmp_path, start, line_end):
    lines = [
        "# café",
        'node { name: "名前" op: "Const" attr { key: "dtype" value { type: DT_STRING } }  # a comment',
        '  attr { key: "value" value { tensor { dtype: DT_STRING string_val: "é\\r\\n # ✅" } } } }',
    ]
    (tmp_path / "GRAPH.PBTXT").write_bytes((start + line_end.join(lines)).encode())
    assert tensorkiln.load(tmp_path / "GRAPH.PBTXT").run("名前:0").item() == "é\r\n # ✅".encode()
