"""Ops that only retired APIs, serving wrappers or gradients write."""

import numpy as np
import pytest
from support.differential import floats
from support.engine_testing import UNCOMPILED, Engine, Engines
from support.twins import after, handle, raw, read, tf, tf1, twins

import tensorkiln


@pytest.fixture(autouse=True)
def graph():
    with twins(functional=False):
        yield


def test_tensor_arrays_of_tensorflow_0_12_in_a_loop(tmp_path):
    x = tf1.placeholder(tf.float32, [3, 2])
    source, target = (raw.TensorArrayV3(size=3, dtype=tf.float32, name=name).handle for name in "ab")
    filled = raw.TensorArrayScatterV3(handle=source, indices=[2, 0, 1], value=x, flow_in=0.0)

    def step(i, flow):
        row = raw.TensorArrayReadV3(handle=source, index=i, flow_in=filled, dtype=tf.float32)
        return i + 1, raw.TensorArrayWriteV3(handle=target, index=i, value=row * 2, flow_in=flow)

    _, flow = tf1.while_loop(lambda i, _: i < 3, step, [0, 0.0])
    indices = tf.range(raw.TensorArraySizeV3(handle=target, flow_in=flow))
    y = raw.TensorArrayGatherV3(handle=target, indices=indices, flow_in=flow, dtype=tf.float32)
    old = tf1.get_default_graph().as_graph_def()
    for node in old.node:
        node.op = node.op.replace("V3", "V2")
        if "T" in node.attr and node.attr["T"].type == tf.resource:
            node.attr["T"].type = tf.string.as_datatype_enum
    path = tmp_path / "old.pb"
    path.write_bytes(old.SerializeToString())
    for engine in ("compiled", "dataflow"):
        (found,) = tensorkiln.load(path, engine=engine).run([y.name], {x.name: floats(3, 2)})
        np.testing.assert_array_equal(found, floats(3, 2)[[1, 2, 0]] * 2)


def test_a_batched_function_runs_on_the_request_alone():
    x, scale = tf1.placeholder(tf.float32, [None, 2]), tf.constant(3.0) + 1
    batched = tf.nondifferentiable_batch_function(1, 8, 10)(lambda rows: rows * scale)
    fetches = [batched(x), tf.function(lambda rows: batched(rows) + 1)(x)]
    Engines().agree(fetches, {x: floats(3, 2)})


def test_hints_pass_their_input_on():
    x = tf.constant(floats(2))
    fetches = [tf.guarantee_const(x), raw.DebugGradientIdentity(input=x), raw.DeviceIndex(device_names=["GPU", "CPU"])]
    Engines().agree(fetches)


@pytest.mark.parametrize("bounds", [(0, 4, 1), (7, 0, -3), (2, 2, 0)])
def test_for(bounds):
    body = tf.function(lambda i, x: x * 2 + i).get_concrete_function(*[tf.TensorSpec([], tf.int32)] * 2)
    result = raw.For.__wrapped__(*bounds, input=[1], body=body)
    Engines(UNCOMPILED).agree(result)


@pytest.mark.parametrize("functional", [True, False])
def test_the_gradient_of_a_map_over_ragged_rows(functional):
    with twins(functional=functional):
        values = tf.constant(floats(6))
        rows = tf.RaggedTensor.from_nested_row_lengths(values, [[1, 0, 3], [2, 0, 3, 1]])
        squares = tf.map_fn(lambda row: row * row, rows).flat_values
        gradient = tf.gradients(squares, values)
        Engines(UNCOMPILED).agree(gradient)


@pytest.mark.parametrize("serialize", [tf.io.serialize_sparse, tf.io.serialize_many_sparse])
def test_sparse_tensors_as_variants(serialize):
    encoded = serialize(tf.SparseTensor([[0, 1], [2, 0]], ["a", "b"], [3, 2]), tf.variant)
    decoded = list(raw.DeserializeSparse(serialized_sparse=encoded, dtype=tf.string))
    Engines(UNCOMPILED).agree(decoded)


def test_an_anonymous_variable_is_new_each_time():
    fetches = []
    for start in (1.0, 2.0):
        variable = raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name="cd2c89b7-88b7-44c8-ad83-06c2a9158347")
        had_a_value = raw.VarIsInitializedOp(resource=variable)
        with after(had_a_value, fetches):
            assigned = raw.AssignVariableOp(resource=variable, value=start)
        with after(assigned):
            added = raw.AssignAddVariableOp(resource=variable, value=10.0)
        fetches += [had_a_value, read(variable, tf.float32, added)]
    engines = Engines()
    engines.agree(fetches)
    engines.agree(fetches)


def test_resources_and_lists_are_elements_like_any_other():
    variables = [handle(tf.float32), handle(tf.float32)]
    assigned = [raw.AssignVariableOp(resource=x, value=float(k)) for k, x in enumerate(variables)]
    lists = [raw.TensorListFromTensor(tensor=floats(rows, 2), element_shape=[2]) for rows in (1, 3)]
    fetches = [
        read(tf.unstack(tf.stack(variables))[1], tf.float32, assigned),
        raw.Shape(input=variables[0]),
        raw.TensorListStack(input_handle=tf.stack(lists)[1], element_shape=[2], element_dtype=tf.float32),
    ]
    Engines(UNCOMPILED).agree(fetches)
    with pytest.raises(tensorkiln.errors.UnimplementedError, match=r"\(Pack\): cannot compile this op for resources"):
        Engine("compiled").run(fetches[0])


def test_a_tensor_of_ragged_rows_is_never_given_to_native_code():
    rows = tf.RaggedTensor.from_row_lengths(floats(6), [2, 0, 3, 1])._to_variant(batched_input=True)
    picked = tf.RaggedTensor._from_variant(tf.gather(tf.reshape(rows, [2, 2])[1], [1, 0]), tf.float32, 1, 0)
    Engines(UNCOMPILED, native=True).agree([picked.values, picked.row_splits])
