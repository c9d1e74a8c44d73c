import io

import numpy as np
import pytest
import tensorflow as tf

from tensorkiln import dtypes, errors
from tensorkiln.formats import messages, tensors, wire


def read(proto):
    return tensors.to_array(messages.parse(messages.TensorProto, proto.SerializeToString()))


def from_text(text):
    return tensors.to_array(messages.parse_text(messages.TensorProto, text.encode()))


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL, key=str), ids=dtypes.name)
def test_each_dtype_is_read_and_written_as_tensorflow_does(dtype):
    values = np.array([b"a\0", b"", b"\xff"], object) if dtype.hasobject else np.array([3, 0, 100]).astype(dtype)
    for proto in (tf.make_tensor_proto(values), tf.make_tensor_proto(values[0], tf.as_dtype(dtype), [2, 40])):
        array = read(proto)
        np.testing.assert_array_equal(array, tf.make_ndarray(proto), strict=True)
        assert not array.flags.writeable
    assert tensors.from_array(values).SerializeToString() == tf.io.serialize_tensor(values).numpy()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dtype: DT_INT32 tensor_shape { dim { size: 4 } } int_val: [1, 2]", [1, 2, 2, 2]),
        ("dtype: DT_FLOAT tensor_shape { dim { size: 2 } }", [0, 0]),
        ("dtype: DT_STRING tensor_shape { dim { size: 2 } }", [b"", b""]),
        ("dtype: DT_QINT8 int_val: -3 version_number: 0", -3),
        (r'dtype: DT_STRING tensor_shape { dim { size: 2 } } tensor_content: "\001\002abc"', [b"a", b"bc"]),
        (r'dtype: DT_BOOL tensor_shape { dim { size: 2 } } tensor_content: "\002\000"', [True, False]),
    ],
)
def test_short_forms(text, expected):
    assert from_text(text).tolist() == expected


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('dtype: DT_FLOAT tensor_content: "abc"', errors.InvalidArgumentError),
        ("dtype: DT_FLOAT tensor_shape { dim { size: -1 } }", errors.InvalidArgumentError),
        ("dtype: DT_FLOAT tensor_shape { dim { size: 1000000000000 } } float_val: 1", errors.ResourceExhaustedError),
        ("dtype: DT_VARIANT", errors.UnimplementedError),
        ("dtype: DT_FLOAT float_val: [1", errors.DataLossError),
    ],
)
def test_bad_tensors(text, error):
    with pytest.raises(error):
        from_text(text)


def test_a_large_message_of_small_fields_is_read_whole():
    proto = tf.make_tensor_proto([b"x" * (size % 300) for size in range(3000)] + [b"y" * wire.LARGE_BYTES, b"z"])
    read_back, _ = wire.read_message(messages.TensorProto, io.BufferedReader(io.BytesIO(proto.SerializeToString())))
    assert list(read_back.string_val) == list(proto.string_val)


def test_a_large_tensor_bypasses_the_parser_and_is_aligned():
    values = np.arange(wire.LARGE_BYTES, dtype=np.float32)
    data = tf.make_tensor_proto(values).SerializeToString()
    proto, contents = wire.read_message(messages.TensorProto, io.BufferedReader(io.BytesIO(data)))
    array = tensors.to_array(proto, contents)
    np.testing.assert_array_equal(array, values)
    assert not proto.tensor_content
    assert np.shares_memory(array, *contents.values())
    assert array.ctypes.data % 64 == 0
    with pytest.raises(errors.DataLossError):
        wire.read_message(messages.TensorProto, io.BufferedReader(io.BytesIO(data[:-1])))
