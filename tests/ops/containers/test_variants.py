"""Lists and maps inside tensors, variables and constants, and composite tensors."""

import numpy as np
import pytest
from support.differential import floats
from support.engine_testing import UNCOMPILED, Engines
from support.twins import after, handle, raw, tf, tf1, twins
from tensorflow.python.eager import context
from tensorflow.python.ops import composite_tensor_ops, list_ops


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def list_of(*shape):
    return list_ops.tensor_list_from_tensor(floats(*shape), shape[1:])


def contents(list_):
    return list_ops.tensor_list_stack(list_, tf.float32)


def test_batches_of_lists():
    lists = tf.stack([list_of(1, 3), list_of(2, 3)])
    pushed = raw.TensorListPushBackBatch(input_handles=lists, tensor=floats(2, 3))
    joined = raw.TensorListConcatLists(input_a=pushed, input_b=lists, element_dtype=tf.float32)
    lone = raw.TensorListConcatLists(input_a=lists[0], input_b=lists[1], element_dtype=tf.float32)
    restacked = list_ops.tensor_list_stack(
        list_ops.tensor_list_push_back(list_ops.tensor_list_from_tensor(lists, []), lone), tf.variant
    )
    wide = tf1.placeholder_with_default(floats(2, 4), None)
    misshapen = raw.TensorListPushBackBatch(input_handles=lists, tensor=wide, name="misshapen")
    fetches = list(map(contents, [*tf.unstack(joined, 2), lone, *tf.unstack(restacked, 3)]))
    engines = Engines(UNCOMPILED)
    engines.agree(fetches)
    engines.all_fail(misshapen.op, at="misshapen")


def test_a_variable_holds_a_list():
    variable = handle(tf.variant, [])
    start = raw.AssignVariableOp(resource=variable, value=list_of(2, 3))
    longer = list_ops.tensor_list_push_back(raw.ReadVariableOp(resource=variable, dtype=tf.variant), floats(3))
    with after(raw.AssignVariableOp(resource=variable, value=longer)):
        grown = contents(raw.ReadVariableOp(resource=variable, dtype=tf.variant))
    engines = Engines(UNCOMPILED)
    for step in (start, grown, grown):
        engines.agree(step)


def test_constants_of_variants():
    with context.eager_mode():
        list_ = list_ops.tensor_list_set_item(list_ops.tensor_list_reserve([2], 3, tf.float32), 1, floats(2))
        stored = [tf.io.serialize_tensor(x).numpy() for x in (list_, raw.OptionalFromValue(components=[7, list_]))]
    kind = type(tf.make_tensor_proto(0))
    other = kind(
        dtype=tf.variant.as_datatype_enum, tensor_shape={}, variant_val=[{"type_name": "int", "metadata": bytes(4)}]
    )
    list_, optional, other = (tf.constant(x) for x in (*map(kind.FromString, stored), other))
    number, held = raw.OptionalGetValue(optional=optional, output_types=[tf.int32, tf.variant], output_shapes=[[], []])
    fetches = [contents(list_), number, contents(held), tf.identity(other).op]
    Engines(UNCOMPILED).agree(fetches)


def test_maps_add_up_by_key():
    def map_of(entries):
        result = raw.EmptyTensorMap()
        for key, value in entries.items():
            result = raw.TensorMapInsert(input_handle=result, key=key, value=value)
        return result

    total = tf.add_n([map_of({1: 1.0, 2: 2.0}), map_of({2: 20.0, 3: 30.0})])
    values = [raw.TensorMapLookup(input_handle=total, key=key, value_dtype=tf.float32) for key in (1, 2, 3)]
    fetches = [values, raw.TensorMapSize(input_handle=raw.ZerosLike(x=total))]
    Engines(UNCOMPILED).agree(fetches)


def test_a_gradient_array_with_leading_axes():
    array, flow = raw.TensorArrayV3(size=2, dtype=tf.float32, element_shape=[3])
    flow = raw.TensorArrayWriteV3(handle=array, index=0, value=floats(3), flow_in=flow)
    gradient, flow = raw.TensorArrayGradWithShape(handle=array, flow_in=flow, shape_to_prepend=[4], source="g")
    flow = raw.TensorArrayWriteV3(handle=gradient, index=1, value=floats(4, 3), flow_in=flow)
    fetches = raw.TensorArrayGatherV3(handle=gradient, indices=[0, 1], flow_in=flow, dtype=tf.float32)
    Engines(UNCOMPILED).agree(fetches)


def test_a_composite_tensor_as_a_variant():
    ragged = tf.ragged.constant([[1, 2], [3]])
    encoded = composite_tensor_ops.composite_tensor_to_variants(ragged)
    decoded = composite_tensor_ops.composite_tensor_from_variant(encoded, tf.type_spec_from_value(ragged))
    specs = [tf.RaggedTensorSpec([2, None], tf.float32), tf.SparseTensorSpec([2], tf.int32)]
    wrong = [composite_tensor_ops.composite_tensor_from_variant(encoded, spec, name="wrong").values for spec in specs]
    engines = Engines(UNCOMPILED)
    engines.agree([decoded.values, decoded.row_splits])
    for values in wrong:
        engines.all_fail(values, at="wrong")


def test_a_function_mapped_over_rows():
    function = tf.function(lambda x, y: (x * y, tf.size(x))).get_concrete_function(*[tf.TensorSpec(None)] * 2)

    def mapped(x, shape, name=None):
        types, shapes = [tf.float32, tf.int32], [shape, []]
        x = tf1.placeholder_with_default(x, None)
        return raw.MapDefun(
            arguments=[x], captured_inputs=[2.0], output_types=types, output_shapes=shapes, f=function, name=name
        )

    results, wrong = (
        [mapped(floats(3, 2), None), mapped(np.zeros((0, 2), "f"), [2])],
        mapped(floats(3, 2), [5], "wrong"),
    )
    engines = Engines(["auto"])
    engines.agree(results)
    engines.all_fail(wrong, at="wrong")
