import pytest
from support.engine_testing import UNCOMPILED, Engines
from support.twins import raw, tf, twins


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def test_maps_are_values():
    first = raw.TensorMapInsert(input_handle=raw.EmptyTensorMap(), key=1, value=[1.0, 2.0])
    second = raw.TensorMapInsert(input_handle=first, key=2, value=3.0)
    erased = raw.TensorMapErase(input_handle=second, key=1, value_dtype=tf.float32)
    fetches = [
        [raw.TensorMapSize(input_handle=x) for x in (first, second, erased)],
        [raw.TensorMapHasKey(input_handle=x, key=1) for x in (first, erased)],
        raw.TensorMapLookup(input_handle=second, key=1, value_dtype=tf.float32),
        raw.TensorMapStackKeys(input_handle=erased, key_dtype=tf.int32),
    ]
    missing = raw.TensorMapLookup(input_handle=first, key=2, value_dtype=tf.float32, name="missing")
    engines = Engines(UNCOMPILED)
    engines.agree(fetches)
    engines.all_fail(missing, at="missing")
