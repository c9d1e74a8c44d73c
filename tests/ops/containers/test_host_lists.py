"""The executor's lists, optionals, TensorArrays and Stacks, against TensorFlow."""

import random

import numpy as np
import pytest
from support.engine_testing import UNCOMPILED, Engines
from support.twins import after, counted, raw, tf, tf1, twins

from tensorkiln.ops.containers.host_list_items import PersistentList

FLOAT = {"element_dtype": tf.float32}
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def agree(*fetches):
    Engines(UNCOMPILED).agree(fetches)


def hidden(value, dtype=tf.int32):
    """A constant of which TensorFlow's shape inference knows nothing."""
    return tf1.placeholder_with_default(tf.constant(value, dtype), None)


def reserved(count, shape=-1):
    return raw.TensorListReserve(element_shape=hidden(shape), num_elements=hidden(count), **FLOAT)


def put(items, index, x, **attrs):
    return raw.TensorListSetItem(input_handle=items, index=index, item=hidden(x, tf.float32), **attrs)


def stack(items, **attrs):
    return raw.TensorListStack(input_handle=items, element_shape=-1, **FLOAT | attrs)


def test_items_behave_as_a_list_and_leave_older_versions_alone():
    choose, versions = random.Random(1), [(PersistentList(), [])]
    for step in range(200):
        items, model = choose.choice(versions)
        if model and choose.random() < 0.6:
            at = choose.randrange(len(model))
            versions.append((items.with_item(at, step), [*model[:at], step, *model[at + 1 :]]))
        else:
            length = choose.choice([0, 1, 511, 512, 513, 1024, 1500])
            versions.append((items.resized(length), (model + [None] * length)[:length]))
    for items, model in versions:
        assert list(items) == [items[index] for index in range(len(items))] == model


def test_unwritten_elements_are_zeros_of_the_others_shape():
    items = put(reserved(3), 1, [1, 2])
    agree(
        stack(items),
        raw.TensorListGetItem(input_handle=items, index=0, element_shape=-1, **FLOAT),
        raw.TensorListGather(input_handle=items, indices=[2, 1], element_shape=-1, **FLOAT),
        stack(put(items, 4, [3, 4], resize_if_index_out_of_bounds=True)),
        stack(raw.TensorListResize(input_handle=items, size=2)),
        raw.TensorListElementShape(input_handle=reserved(1, [-1, 2]), shape_type=tf.int64),
        raw.Shape(input=items),
    )


def test_ragged_lists_concatenate():
    pieces = raw.TensorListSplit(tensor=ROWS, element_shape=[-1, 2], lengths=[1, 0, 5])
    padded = raw.TensorListResize(input_handle=pieces, size=4)
    agree(
        raw.TensorListConcat(input_handle=pieces, **FLOAT),
        raw.TensorListConcatV2(input_handle=padded, element_shape=-1, leading_dims=[0, 0, 0, 3], **FLOAT),
        raw.TensorListConcat(input_handle=put(reserved(2), 0, ROWS), **FLOAT),
    )


def test_scatters_make_room():
    items = raw.TensorListScatterV2(tensor=ROWS[:2], indices=[3, 0], element_shape=[2], num_elements=5)
    agree(
        stack(items),
        stack(raw.TensorListScatter(tensor=ROWS[:2], indices=[2, 1], element_shape=[2])),
        stack(raw.TensorListScatterIntoExistingList(input_handle=items, tensor=ROWS[4:], indices=[5, 0])),
    )


def test_lists_hold_strings_and_lists():
    words = raw.TensorListFromTensor(tensor=[b"a", b"\0"], element_shape=tf.zeros([0], tf.int32))
    outer = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.variant)
    outer = raw.TensorListPushBack(input_handle=outer, tensor=raw.TensorListResize(input_handle=words, size=3))
    rest, inner = raw.TensorListPopBack(input_handle=outer, element_shape=-1, element_dtype=tf.variant)
    agree(stack(inner, element_dtype=tf.string), raw.TensorListLength(input_handle=rest))


def test_lists_and_optionals_add_and_have_zeros():
    a, b = put(reserved(3), 0, [1, 2]), put(put(reserved(3), 0, [3, 4]), 2, [5, 6])
    some = raw.OptionalFromValue(components=[ROWS])
    doubled = raw.AddN(inputs=[some, raw.ZerosLike(x=some), some])
    agree(
        stack(raw.AddN(inputs=[a, b, raw.ZerosLike(x=a)])),
        raw.OptionalGetValue(optional=doubled, output_types=[tf.float32], output_shapes=[None]),
        raw.OptionalHasValue(optional=raw.ZerosLike(x=raw.OptionalNone())),
    )


def test_the_second_gradient_of_a_loop():
    x = tf.constant([0.5, 1.0])
    (y,) = counted(3, lambda i, h: [tf.sin(h) * x], [x])
    agree(tf.gradients(tf.gradients(y, x), x))


def array(size, **attrs):
    return raw.TensorArrayV3(size=size, dtype=tf.float32, **attrs)


def write(handle, flow, index, x, **attrs):
    return raw.TensorArrayWriteV3(handle=handle, index=index, value=hidden(x, tf.float32), flow_in=flow, **attrs)


def element(handle, flow, index, **attrs):
    return raw.TensorArrayReadV3(handle=handle, index=index, flow_in=flow, dtype=tf.float32, **attrs)


def test_tensor_arrays_grow_split_and_concatenate():
    handle, flow = array(1, dynamic_size=True, clear_after_read=False)
    flow = raw.TensorArraySplitV3(handle=handle, value=ROWS, lengths=[2, 0, 4], flow_in=flow)
    agree(
        raw.TensorArrayConcatV3(handle=handle, flow_in=flow, dtype=tf.float32),
        raw.TensorArraySizeV3(handle=handle, flow_in=flow),
        raw.TensorArrayGatherV3(handle=handle, indices=[2, 2], flow_in=flow, dtype=tf.float32),
    )


def test_a_gradient_array_adds_and_has_the_forward_shapes():
    handle, flow = array(2)
    flow = write(handle, write(handle, flow, 0, [1]), 1, ROWS)
    gradient, flow = raw.TensorArrayGradV3(handle=handle, flow_in=flow, source="g")
    flow = write(gradient, write(gradient, flow, 0, [2]), 0, [3])
    agree(element(gradient, flow, 0), element(gradient, flow, 1))


def read_twice():
    handle, flow = array(1)
    flow = write(handle, flow, 0, 1)
    with after(element(handle, flow, 0)):
        return element(handle, flow, 0, name="misuse")


def write_twice():
    handle, flow = array(1)
    return write(handle, write(handle, flow, 0, 1), 0, 2, name="misuse")


def pop_too_often():
    handle = raw.StackV2(max_size=-1, elem_type=tf.int32)
    with after(raw.StackPushV2(handle=handle, elem=1)):
        first = raw.StackPopV2(handle=handle, elem_type=tf.int32)
    with after(first):
        return raw.StackPopV2(handle=handle, elem_type=tf.int32, name="misuse")


@pytest.mark.parametrize(
    "misuse",
    [
        read_twice,
        write_twice,
        pop_too_often,
        lambda: write(*array(1), 1, 1, name="misuse"),
        lambda: write(*array(1, element_shape=[2]), 0, [1], name="misuse"),
        lambda: element(*array(1), 0, name="misuse"),
        lambda: stack(put(put(reserved(2), 0, [1]), 1, [1, 2]), name="misuse"),
        lambda: stack(reserved(2), name="misuse"),
        lambda: stack(reserved(2, [1]), num_elements=3, name="misuse"),
        lambda: stack(put(reserved(2), 2, 1, name="misuse")),
        lambda: stack(put(reserved(2, [2]), 0, [1], name="misuse")),
        lambda: stack(raw.AddN(inputs=[reserved(1, [1]), reserved(2, [1])], name="misuse")),
        lambda: raw.TensorListPopBack(input_handle=reserved(0), element_shape=-1, name="misuse", **FLOAT)[1],
        lambda: raw.OptionalGetValue(
            optional=raw.OptionalNone(), output_types=[tf.int32], output_shapes=[[]], name="misuse"
        ),
    ],
)
def test_misuse_is_an_error(misuse):
    out = misuse()
    Engines(UNCOMPILED).all_fail(out, at="misuse")
