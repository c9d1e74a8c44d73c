import numpy as np
import pytest
from support.differential import floats, integers
from support.native import native, native_params
from support.twins import after, handle, raw, read, tf, tf1, twins

import tensorkiln
from tensorkiln import errors, ops

SCATTERS = sorted(name for name in ops.all_ops() if name.startswith(("Scatter", "ResourceScatter")))
SCATTERS = [name for name in SCATTERS if name not in ("ScatterNd", "ScatterNdNonAliasingAdd")]


def scatter(name, variable, indices, updates):
    target = {ops.lookup(name).inputs[0].name: variable}
    return getattr(raw, name)(**target, indices=indices, updates=updates, name="scatter")


@pytest.mark.parametrize("name", native_params(SCATTERS))
def test_scatter(name):
    indices = np.array([3, 0, 1 if name.endswith("Update") else 3])
    with twins() as both:
        for start, updates in [(floats(4, 2), floats(3, 2)), (integers(4, 2) * 9, integers(3, 2, low=1) * [1, -1])]:
            variable = both.variable(start, reference=not name.startswith("Resource"))
            write = scatter(name, variable, indices[:, None] if "Nd" in name else indices, updates.astype(start.dtype))
            both.agree(read(variable, start.dtype, write))


@pytest.mark.parametrize("name", ["ResourceScatterAdd", "ScatterUpdate", "ResourceScatterNdSub"])
def test_a_failed_scatter_leaves_the_variable_untouched(name):
    with twins() as both:
        variable = both.variable(floats(4, 2), reference=not name.startswith("Resource"))
        indices = tf1.placeholder("int64", [2])
        write = scatter(name, variable, indices[:, None] if "Nd" in name else indices, floats(2, 2))
        for stray in (4, -1, 2**32):
            both.both_fail(write, {indices: [0, stray]}, at="scatter")
        np.testing.assert_array_equal(both.ours(read(variable, "float32"))[0], floats(4, 2))


def test_scatter_refuses_to_divide_by_zero():
    with twins() as both:
        both.both_fail(scatter("ResourceScatterDiv", both.variable([4, 6]), [0, 1], [2, 0]), at="scatter")


@pytest.mark.parametrize(("batch_dims", "indices"), [(0, [[2, 0]]), (1, [[1], [0], [3]])])
@native("ResourceGather", "ResourceGatherNd")
def test_gather(batch_dims, indices):
    with twins() as both:
        variable = both.variable(floats(3, 4, 2))
        both.agree(raw.ResourceGather(resource=variable, indices=indices, dtype="float32", batch_dims=batch_dims))
        both.agree(raw.ResourceGatherNd(resource=variable, indices=[[2, 3]], dtype="float32"))


@pytest.mark.parametrize("name", native_params(["StridedSliceAssign", "ResourceStridedSliceAssign"]))
def test_slice_assignment(name):
    assign, reference = getattr(raw, name), not name.startswith("Resource")
    with twins() as both:
        variable, row = both.variable(floats(4, 6), reference=reference), tf1.placeholder("int32", [])
        bounds = {"begin": [row, 5], "end": [row + 1, 0], "strides": [1, -2], "shrink_axis_mask": 1}
        value = read(variable, "float32", assign(ref=variable, **bounds, value=floats(3)))
        both.agree(value, {row: 1})
        both.agree(value, {row: -1})


@pytest.mark.parametrize("name", native_params(["Assign", "AssignAdd", "AssignSub"]))
def test_reference_updates_chain_and_keep_the_shape(name):
    update = getattr(raw, name)
    with twins() as both:
        variable, x = both.variable(floats(3), reference=True), tf1.placeholder("float32")
        twice = raw.AssignAdd(ref=update(ref=variable, value=x, name="update"), value=x)
        both.agree(twice, {x: floats(3, seed=1)})
        both.both_fail(twice, {x: floats(2)}, at="update")
        both.agree(variable)


@native("VarHandleOp", "VarIsInitializedOp", "AssignVariableOp", "ReadVariableOp", "VariableShape")
def test_assignment_changes_the_shape_twice_in_one_step():
    with twins(native=True) as both:
        variable, x = handle("float32"), tf1.placeholder("float32")
        before = raw.VarIsInitializedOp(resource=variable)
        with after(before):
            first = read(variable, "float32", raw.AssignVariableOp(resource=variable, value=x))
        with after(raw.AssignVariableOp(resource=variable, value=tf.stack([first, -first]))):
            shape = raw.VariableShape(input=variable)
        for sizes in ([2], [2], [0, 3]):
            both.agree([before, first, shape], {x: floats(*sizes)})
            both.agree(read(variable, "float32"))


def test_a_variable_has_one_dtype():
    with twins() as both:
        variable = handle("float32")
        both.agree(raw.AssignVariableOp(resource=variable, value=1.0))
        alias = raw.VarHandleOp(dtype="int32", shape=[], shared_name=variable.op.get_attr("shared_name"))
        both.both_fail(raw.ReadVariableOp(resource=alias, dtype="int32", name="misread"), at="misread")
        both.both_fail(raw.AssignVariableOp(resource=alias, value=1, name="miswrite"), at="miswrite")


def test_an_uninitialised_variable_is_named():
    with twins() as both, pytest.raises(errors.FailedPreconditionError, match="'blank' has no value"):
        both.ours(raw.VariableV2(shape=[], dtype="int32", name="blank") + 1)


@native("CountUpTo")
def test_count_up_to():
    with twins() as both:
        ticket = raw.CountUpTo(ref=both.variable(np.int64(1), reference=True), limit=3, name="ticket")
        both.agree(ticket)
        both.agree(ticket)
        both.both_fail(ticket, at="ticket")


@native("TemporaryVariable", "DestroyTemporaryVariable")
def test_temporary_variable():
    with twins() as both:
        total = raw.Assign(ref=raw.TemporaryVariable(shape=[3], dtype="float32", var_name="sum"), value=floats(3))
        result = raw.DestroyTemporaryVariable(ref=raw.AssignAdd(ref=total, value=floats(3, seed=1)), var_name="sum")
        both.agree(result)
        both.agree(result)
        assert not both.resources.items


@pytest.mark.parametrize("count", [7, 8, 100])
def test_a_variable_holds_a_vector_of_lists(tmp_path, count):
    with tf.Graph().as_default() as graph:
        lists = [raw.TensorListFromTensor(tensor=tf.zeros([n]), element_shape=-1) for n in range(count)]
        handle = raw.VarHandleOp(dtype=tf.variant, shape=[count], shared_name="lists")
        with tf.control_dependencies([raw.AssignVariableOp(resource=handle, value=tf.stack(lists))]):
            held = raw.ReadVariableOp(resource=handle, dtype=tf.variant)
        raw.TensorListLength(input_handle=held[count - 1], name="length")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert tensorkiln.load(tmp_path / "graph.pb").run("length:0") == count - 1


@native("AssignAddVariableOp", "AssignSubVariableOp", "ResourceCountUpTo", "DisableCopyOnRead")
def test_resource_updates():
    with twins() as both:
        variable, counter, x = both.variable(floats(3)), both.variable(1), tf1.placeholder("float32")
        with (
            after(raw.DisableCopyOnRead(resource=variable)),
            after(raw.AssignAddVariableOp(resource=variable, value=x)),
        ):
            value = read(variable, "float32", raw.AssignSubVariableOp(resource=variable, value=x * x))
        ticket = raw.ResourceCountUpTo(resource=counter, limit=9, T="int32")
        for seed in (1, 2):
            both.agree([value, ticket], {x: floats(3, seed=seed)})


@native("Variable", "VariableV2", "RefIdentity", "IsVariableInitialized", "_AnonymousVarHandleOp")
def test_each_kind_of_variable_takes_a_first_value():
    with twins() as both:
        x = tf1.placeholder("float32", [3])
        first, second, unused = (make(shape=[3], dtype="float32") for make in (raw.Variable, *[raw.VariableV2] * 2))
        anonymous = raw.VarHandleOp(dtype="float32", shape=[3], shared_name="cd2c89b7-88b7-44c8-ad83-06c2a9158347")
        assigned = [raw.Assign(ref=first, value=x), raw.RefIdentity(input=raw.Assign(ref=second, value=-x))]
        values = [*assigned, read(anonymous, "float32", raw.AssignVariableOp(resource=anonymous, value=x * x))]
        both.agree([*(value + 1 for value in values), raw.IsVariableInitialized(ref=unused)], {x: floats(3)})
