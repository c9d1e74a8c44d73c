"""TensorList, TensorArray, Stack and Optional in compiled programs."""

import pytest
from support.differential import floats
from support.twins import after, counted, raw, tf, tf1, twins

from tensorkiln.ops.symbolic import NotCompilableError

# `tf.TensorArray` is a TensorList in functional graphs, and a TensorArrayV3 in the others.
both_forms = pytest.mark.parametrize("functional", [True, False])


@both_forms
def test_an_array_grows_in_a_loop_and_is_a_result(functional):
    with twins(functional=functional, native=True) as both:
        x, trips = tf1.placeholder("float32", [2]), tf1.placeholder("int32", [])
        start = tf.TensorArray("float32", 0, dynamic_size=True, element_shape=[2])
        (array,) = counted(trips, lambda i, a: [a.write(2 * i, x * tf.cast(i, "float32"))], [start])
        out = [array.stack(), array.size()]
        for count in (3, 0, 40):
            both.agree(out, {x: floats(2), trips: count})
        assert len(both.backend.computations) == 1


@both_forms
def test_the_element_shape_is_learnt_in_the_loop(functional):
    with twins(functional=functional) as both:
        x, trips = tf1.placeholder("float32"), tf1.placeholder("int32", [])
        (array,) = counted(
            trips, lambda i, a: [a.write(i, x + tf.cast(i, "float32"))], [tf.TensorArray("float32", trips)]
        )
        out = tf.exp(array.stack())
        for count, shape in ((2, [3]), (3, [2, 2])):
            both.agree(out, {x: floats(*shape), trips: count})


@both_forms
def test_scan_and_its_gradient(functional):
    with twins(functional=functional, native=True) as both:
        xs, w = tf1.placeholder("float32", [None, None, 3]), tf.constant(floats(3, 3))
        out = tf.scan(lambda h, x: tf.tanh(h @ w + x), xs, tf.zeros_like(xs[0]))
        both.agree([out, tf.gradients(out * out, [xs, w])], {xs: floats(4, 2, 3)}, tolerance=1e-4)


@both_forms
def test_gather_scatter_split_concat_and_their_gradients(functional):
    with twins(functional=functional) as both:
        rows, where = tf1.placeholder("float32", [4, 2]), tf1.placeholder("int32", [4])
        array = tf.TensorArray("float32", 6, element_shape=[2], clear_after_read=False).scatter(where, rows)
        picked = array.gather(where[::-1] // 2) * array.read(1) + tf.reduce_sum(array.stack())
        pieces = tf.TensorArray("float32", 2, infer_shape=False, clear_after_read=False).split(rows, [2, 2])
        out = [picked, pieces.read(1), pieces.concat(), tf.gradients([picked, pieces.read(1)], rows)]
        both.agree(out, {rows: floats(4, 2), where: [5, 1, 0, 2]})


def test_an_array_is_written_once_and_read_once():
    with twins(functional=False) as both:
        index = tf1.placeholder("int32", [])
        array = tf.TensorArray("float32", 3, element_shape=[]).write(0, 1.0).write(1, 2.0)
        with after(array.read(0)):
            value = raw.TensorArrayReadV3(
                handle=array.handle, index=index, flow_in=array.flow, dtype="float32", name="read"
            )
        flow = raw.TensorArrayWriteV3(handle=array.handle, index=index, value=3.0, flow_in=array.flow, name="write")
        both.agree(value, {index: 1})
        both.agree(flow, {index: 2})
        for bad in (0, 3, -1):
            both.both_fail(value, {index: bad}, at="read")
            both.both_fail(flow, {index: bad}, at="write")


def test_a_stack_pops_in_reverse_order_until_it_is_empty():
    with twins() as both:
        stack = last = raw.StackV2(max_size=2, elem_type="int32")
        for value in (4, 5):
            with after(last):
                last = raw.StackPushV2(handle=stack, elem=value)
        with after(last):
            both.both_fail(raw.StackPushV2(handle=stack, elem=6, name="overflow"), at="overflow")
        popped = [last]
        for name in ("pop", "pop", "underflow"):
            with after(popped[-1]):
                popped.append(raw.StackPopV2(handle=stack, elem_type="int32", name=name))
        both.agree(popped[1:3])
        both.both_fail(popped[3], at="underflow")


def stacked(items, **options):
    return raw.TensorListStack(input_handle=items, element_shape=-1, element_dtype="float32", **options)


def test_a_list_is_a_value_that_branches_can_change():
    with twins() as both:
        p, size = tf1.placeholder("bool", []), tf1.placeholder("int32", [])
        old = raw.TensorListFromTensor(tensor=floats(3, 2), element_shape=[-1])
        pushed = tf.cond(p, lambda: raw.TensorListPushBack(input_handle=old, tensor=floats(2)), lambda: old)
        rest, top = raw.TensorListPopBack(input_handle=pushed, element_shape=-1, element_dtype="float32")
        resized = raw.TensorListResize(input_handle=rest, size=size)
        total = tf.add_n([old, old, raw.ZerosLike(x=old)])
        shape = raw.TensorListElementShape(input_handle=resized, shape_type="int64")
        out = [top, shape, *map(stacked, (old, pushed, resized, total))]
        both.agree(out, {p: True, size: 5})
        both.agree(out, {p: False, size: 1})


def test_list_errors():
    with twins() as both:
        x, index = tf1.placeholder("float32"), tf1.placeholder("int32", [])
        empty = raw.EmptyTensorList(element_shape=[2], max_num_elements=1, element_dtype="float32")
        one = raw.TensorListPushBack(input_handle=empty, tensor=x, name="push")
        typed = {"element_shape": -1, "element_dtype": "float32"}
        for misuse in [
            stacked(raw.TensorListPushBack(input_handle=one, tensor=x, name="full/misuse")),
            stacked(raw.TensorListSetItem(input_handle=one, index=index, item=x, name="set/misuse")),
            stacked(one, num_elements=2, name="count/misuse"),
            stacked(raw.EmptyTensorList(max_num_elements=-1, **typed), name="shapeless/misuse"),
            raw.TensorListGetItem(input_handle=one, index=index, **typed, name="get/misuse"),
            raw.TensorListGather(input_handle=one, indices=[0, index], **typed, name="gather/misuse"),
            raw.TensorListPopBack(input_handle=empty, **typed, name="pop/misuse")[1],
        ]:
            both.both_fail(misuse, {x: floats(2), index: 1}, at="misuse")
        both.both_fail(stacked(one), {x: floats(3)}, at="push")


def test_a_ragged_list_is_refused():
    with twins() as both:
        items = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype="float32")
        for size in (1, 2):
            items = raw.TensorListPushBack(input_handle=items, tensor=floats(size))
        with pytest.raises(NotCompilableError, match=r"both f32\[1\] and f32\[2\]"):
            both.ours(raw.TensorListLength(input_handle=items))


def test_an_optional_may_have_no_value():
    with twins() as both:
        p = tf1.placeholder("bool", [])
        optional = tf.cond(p, lambda: raw.OptionalFromValue(components=[floats(2), 3]), raw.OptionalNone)
        types = {"output_types": ["float32", "int32"], "output_shapes": [[2], []]}
        values = raw.OptionalGetValue(optional=optional, **types, name="get")
        both.agree(values, {p: True})
        both.agree(raw.OptionalHasValue(optional=optional), {p: False})
        both.both_fail(values, {p: False}, at="get")
