"""Each op on lists, optionals, TensorArrays and Stacks as native code. tests/bridge takes them through control flow."""

from functools import partial

import pytest
from support.differential import floats
from support.native import native
from support.twins import after, raw, tf, tf1, twins

FLOAT = {"element_dtype": tf.float32}
PAIRS = {"element_shape": [2], **FLOAT}


@pytest.fixture
def both():
    with twins() as both:
        yield both


@pytest.fixture
def rows(both):
    return tf1.placeholder("float32", [4, 2])


@pytest.fixture
def indices(both):
    return tf1.placeholder("int32", [4])


@pytest.fixture
def agree(both, rows, indices):
    return partial(both.agree, feeds={rows: floats(4, 2), indices: [2, 0, 3, 1]})


def stacked(items):
    return raw.TensorListStack(input_handle=items, **PAIRS)


@native("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", "TensorListResize", "TensorListStack")
@native("TensorListPushBack", "TensorListPopBack", "TensorListGetItem", "TensorListSetItem")
@native("TensorListLength", "TensorListElementShape")
def test_list_elements(agree, rows, indices):
    index, full = indices[0], raw.TensorListFromTensor(tensor=rows, element_shape=[2])
    pushed = raw.TensorListPushBack(input_handle=raw.EmptyTensorList(max_num_elements=-1, **PAIRS), tensor=rows[0])
    reserved = raw.TensorListReserve(num_elements=index + 1, **PAIRS)
    written = raw.TensorListSetItem(input_handle=reserved, index=index, item=rows[1])
    rest, top = raw.TensorListPopBack(input_handle=full, **PAIRS)
    resized = raw.TensorListResize(input_handle=full, size=index + 3)
    agree(
        [
            *map(stacked, (pushed, written, rest, resized)),
            top,
            raw.TensorListGetItem(input_handle=full, index=index, **PAIRS),
            raw.TensorListLength(input_handle=resized),
            raw.TensorListElementShape(input_handle=full, shape_type=tf.int32),
        ]
    )


@native("TensorListScatter", "TensorListScatterV2", "TensorListScatterIntoExistingList", "TensorListGather")
@native("TensorListSplit", "TensorListConcat", "TensorListConcatV2")
def test_whole_lists(agree, rows, indices):
    first = raw.TensorListScatter(tensor=rows, indices=indices, element_shape=[2])
    second = raw.TensorListScatterV2(tensor=rows, indices=indices, element_shape=[2], num_elements=5)
    third = raw.TensorListScatterIntoExistingList(input_handle=first, tensor=-rows, indices=indices + 2)
    halves = raw.TensorListSplit(tensor=rows, element_shape=[2, 2], lengths=[2, 2])
    agree(
        [
            *map(stacked, (first, second, third)),
            raw.TensorListGather(input_handle=second, indices=indices + 1, **PAIRS),
            raw.TensorListConcat(input_handle=halves, element_shape=[2, 2], **FLOAT),
            raw.TensorListConcatV2(input_handle=halves, element_shape=[2, 2], leading_dims=[], **FLOAT),
        ]
    )


@native("OptionalNone", "OptionalFromValue", "OptionalHasValue", "OptionalGetValue")
def test_optionals(agree, rows, indices):
    present, absent = (
        tf.cond(indices[0] > limit, lambda: raw.OptionalFromValue(components=[rows]), raw.OptionalNone)
        for limit in (0, 9)
    )
    value = raw.OptionalGetValue(optional=present, output_types=[tf.float32], output_shapes=[[4, 2]])
    agree([value, raw.OptionalHasValue(optional=present), raw.OptionalHasValue(optional=absent)])


@native("TensorArrayV3", "TensorArrayGradV3", "TensorArraySizeV3", "TensorArrayReadV3", "TensorArrayWriteV3")
@native("TensorArrayScatterV3", "TensorArrayGatherV3", "TensorArraySplitV3", "TensorArrayConcatV3")
@native("TensorArrayCloseV3", "_TensorArrayStack")
def test_tensor_arrays(agree, rows, indices):
    handle, flow = raw.TensorArrayV3(size=4, dtype=tf.float32, clear_after_read=False)
    flow = raw.TensorArrayScatterV3(handle=handle, indices=indices, value=rows, flow_in=flow)
    size = raw.TensorArraySizeV3(handle=handle, flow_in=flow)
    gather = partial(raw.TensorArrayGatherV3, handle=handle, flow_in=flow, dtype=tf.float32)

    gradient, flow = raw.TensorArrayGradV3(handle=handle, flow_in=flow, source="g")
    for row in (0, 1):
        flow = raw.TensorArrayWriteV3(handle=gradient, index=indices[0], value=rows[row], flow_in=flow)
    total = raw.TensorArrayReadV3(handle=gradient, index=indices[0], flow_in=flow, dtype=tf.float32)

    halves, flow = raw.TensorArrayV3(size=2, dtype=tf.float32)
    flow = raw.TensorArraySplitV3(handle=halves, value=rows, lengths=[2, 2], flow_in=flow)
    joined = raw.TensorArrayConcatV3(handle=halves, flow_in=flow, dtype=tf.float32)
    with after(joined):
        closed = raw.TensorArrayCloseV3(handle=halves)
    agree([gather(indices=indices // 2), gather(indices=tf.range(0, size)), total, joined, closed])


@native("Stack", "StackPush", "StackPop", "StackClose", "StackV2", "StackPushV2", "StackPopV2", "StackCloseV2")
def test_stacks(agree, rows):
    fetches = []
    for stack, push, pop, close in [
        (raw.Stack(elem_type=tf.float32), raw.StackPush, raw.StackPop, raw.StackClose),
        (raw.StackV2(max_size=2, elem_type=tf.float32), raw.StackPushV2, raw.StackPopV2, raw.StackCloseV2),
    ]:
        steps = [partial(push, elem=rows[0]), partial(push, elem=rows[1]), *[partial(pop, elem_type=tf.float32)] * 2]
        for step in [*steps, close]:
            with after(fetches[-1:]):
                fetches.append(step(handle=stack))
    agree(fetches)
