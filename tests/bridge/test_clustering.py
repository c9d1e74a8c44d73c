"""What goes into which cluster, and what `auto` does when a cluster turns out not to compile."""

import numpy as np
import pytest
from support.engine_testing import UNCOMPILED, Engine, Engines, request
from support.twins import after, counted, handle, raw, read, tf, tf1, twins

from tensorkiln import flags
from tensorkiln.bridge.clustering import CLUSTER, ClusteringOptions, cluster
from tensorkiln.bridge.survey import Survey
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.pruning import execution_order
from tensorkiln.hlo.structure import While
from tensorkiln.runtime.forecast import forecast


@pytest.fixture(autouse=True)
def x():
    with twins():
        yield tf1.placeholder(tf.float32, [None], "x")


def clusters(fetches, *feeds, min_size=1, max_size=1000):
    """The ops of each cluster, in the order in which the clusters run."""
    function = cluster(request(fetches, *feeds), Survey(()), ClusteringOptions(min_size, max_size)).function
    bodies = [node.attrs["f"].function for node in execution_order(function) if node.op == CLUSTER]
    return [sorted(node.op for node in body.nodes.values() if node.op not in ("_Arg", "Const")) for body in bodies]


def on_host(x):
    return raw.Print(input=x, data=[x], first_n=0)


def test_a_host_op_splits_only_what_would_make_a_cycle(x):
    before = tf.exp(x)
    out = tf.sin(on_host(before)) + tf.cos(before)
    assert clusters(out, x) == [["Cos", "Exp"], ["AddV2", "Sin"]]
    Engines(UNCOMPILED).agree(out, {x: [1, 2]})


def test_a_host_op_on_inputs_and_constants_splits_nothing(x):
    out = tf.exp(x) + on_host(on_host([1.0]))
    assert clusters(out, x) == [["AddV2", "Exp"]]


def test_constants_that_wait_for_a_cluster_are_part_of_it(x):
    items = raw.TensorListFromTensor(tensor=x, element_shape=-1)
    with after(items):
        first = tf.constant(0)
    with after(first):
        index = tf.constant(1)
    out = raw.TensorListGetItem(input_handle=items, index=index, element_shape=-1, element_dtype=tf.float32)
    assert clusters(out, x) == [["TensorListFromTensor", "TensorListGetItem"]]


def test_a_table_is_part_of_a_cluster(x):
    table = tf.identity(raw.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.float32))
    out = raw.LookupTableFindV2(table_handle=table, keys=tf.cast(x, tf.int64), default_value=1.0)
    assert clusters(out, x) == [["Cast", "Identity", "LookupTableFindV2", "MutableHashTableV2"]]


def test_weights_are_prepared_in_the_cluster_that_uses_them(x):
    weight = tf.negative(read(handle(tf.float32), tf.float32))
    out = on_host(tf.exp(x)) * weight
    assert clusters(out, x) == [["Exp"], ["Mul", "Neg", "ReadVariableOp", "VarHandleOp"]]


def test_reads_and_writes_keep_their_order_across_clusters(x):
    variable = handle(tf.float32)
    initializer = raw.AssignVariableOp(resource=variable, value=[1.0])
    old = read(variable, tf.float32)
    with after(old):
        write = raw.AssignVariableOp(resource=variable, value=on_host(x * 2))
    out = old + read(variable, tf.float32, write)
    engines = Engines(UNCOMPILED)
    engines.agree(initializer)
    for _ in range(2):
        engines.agree(out, {x: [3, 3]})


def test_nodes_of_different_deadness_never_share_a_cluster(x):
    low, high = raw.Switch(data=x, pred=tf1.placeholder_with_default(True, []))
    out = [tf.sin(tf.exp(low)), tf.cos(high + tf.tanh(x))]
    assert sorted(clusters(out, x)) == [["AddV2", "Cos"], ["Exp", "Sin"], ["PlaceholderWithDefault", "Tanh"]]


def test_a_constant_input_that_comes_from_data_starts_a_new_cluster(x):
    from_data = tf.fill(tf.cast(x, tf.int32), 1.0)
    assert clusters([from_data, tf.fill(tf.shape(x), 2.0)], x) == [["Cast", "Fill", "Shape"], ["Fill"]]


def test_a_list_stays_in_one_cluster_with_all_its_ops(x):
    empty = raw.TensorListReserve(element_shape=-1, num_elements=tf.size(x), element_dtype=tf.float32)
    full = raw.TensorListSetItem(input_handle=empty, index=0, item=on_host(tf.exp(x)))
    out = raw.TensorListStack(input_handle=full, element_shape=-1, element_dtype=tf.float32)
    assert clusters(out, x) == [["Exp", "Size"], ["TensorListReserve", "TensorListSetItem", "TensorListStack"]]
    Engines(UNCOMPILED).agree(out, {x: [1, 2]})


def test_a_list_that_a_host_op_interrupts_is_left_to_the_executor(x):
    items = raw.TensorListFromTensor(tensor=x[:, None], element_shape=-1)
    first = raw.TensorListGetItem(input_handle=items, index=0, element_shape=-1, element_dtype=tf.float32)
    changed = raw.TensorListSetItem(input_handle=items, index=1, item=on_host(first))
    out = raw.TensorListStack(input_handle=changed, element_shape=-1, element_dtype=tf.float32)
    assert clusters(out, x) == [["StridedSlice"]]
    Engines(UNCOMPILED).agree(out, {x: [1, 2]})


def test_cluster_sizes_are_bounded(x):
    out = tf.sin(on_host(tf.exp(tf.cos(tf.tanh(x)))))
    assert clusters(out, x, max_size=2) == [["Cos", "Tanh"], ["Exp"], ["Sin"]]
    assert clusters(out, x, min_size=2) == [["Cos", "Exp", "Tanh"]]


def test_auto_jit_off_compiles_no_loop(x):
    out = counted(3, lambda i, h: [h * 2], [x])
    on, off = Engine("auto"), Engine("auto", tf_xla_auto_jit=-1)
    np.testing.assert_array_equal(on.run(out, {x: [1]}), off.run(out, {x: [1]}))
    assert While in on.compiled_primitives() - off.compiled_primitives()


def test_a_loop_is_compiled_behind_strings_and_data_dependent_shapes(x):
    numbers = tf.strings.to_number(tf.as_string(tf.boolean_mask(x, x > 0)))
    with after(tf.debugging.assert_positive(numbers, message="constant text")):
        out = tf.scan(lambda total, y: total * 2 + y, numbers)
    engines = Engines(UNCOMPILED)
    for values in ([1, -2, 3], [4, 5, 6]):
        engines.agree(out, {x: values})
    assert While in engines.engines["auto"].compiled_primitives()


def test_a_loop_whose_length_comes_from_data_is_compiled_apart_from_what_takes_its_list(x):
    def body(i, h, items):
        return i + 1, h * 2, items.write(i, h)

    start = [0, x * x, tf.TensorArray(tf.float32, 0, dynamic_size=True)]
    out = tf.transpose(tf.while_loop(lambda i, h, _: tf.reduce_sum(h) < 99, body, start)[2].stack())
    engines = Engines(UNCOMPILED)
    for values in ([1, 2], [3, 4]):
        engines.agree(out, {x: values})
    assert While in engines.engines["auto"].compiled_primitives()


def test_a_loop_whose_ranks_change_runs_on_the_executor(x):
    shapes = [tf.TensorShape([]), tf.TensorShape(None)]
    (grown,) = counted(tf.size(x), lambda i, h: [tf.stack([h, h * 2], 0)], [x], shape_invariants=shapes)
    out = counted(3, lambda i, h: [h + 1], [grown])
    engines = Engines(UNCOMPILED)
    engines.agree(out, {x: [1, 2]})
    assert While in engines.engines["auto"].compiled_primitives()
    with pytest.raises(UnimplementedError, match=r"'while'.*auto"):
        Engine("compiled").run(out, {x: [1, 2]})


def test_many_nodes_that_do_not_compile_are_all_found(x):
    shapes, out = [tf.TensorShape([]), tf.TensorShape(None)], x
    for _ in range(9):
        out = counted(1, lambda i, h: [h[None]], [out + 1], shape_invariants=shapes)[0]
    Engines(["auto"]).agree(out, {x: [1]})


def uncompiled(pruned):
    return [(fate.node, fate.reason) for fate in forecast(pruned).values() if fate.reason]


def test_what_is_not_compiled_is_listed_with_reasons(x):
    def stopping(y):
        with after(tf.exp(y), raw.Abort(name="stop")):
            return y + 1

    out = tf.function(stopping)(tf.sin(tf.cos(x)))
    reasons = {node.op: reason for node, reason in uncompiled(request(out, x))}
    assert reasons["Abort"] == "its op runs only on the host"
    assert "'stop' (Abort)" in reasons["PartitionedCall"]
    assert not {"Sin", "Cos", "Exp"} & reasons.keys()
    assert uncompiled(request(tf.sin(tf.cos(x)), x)) == []
    ((called, reason),) = uncompiled(request(tf.sin(on_host(tf.cos(x))), x))
    assert (called.op, reason) == ("Print", "it is a host call of the one program")
    with flags.overridden(flags.Flags(tf_xla_auto_jit=-1)):
        assert {reason for _, reason in uncompiled(request(out, x))} == {"clustering is turned off"}
